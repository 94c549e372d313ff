"""What a service needs of a policy: shutdown, giving up, plain code, deadlines and context managers."""

import asyncio
import pickle
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager
from pathlib import Path

import anyio
import pytest
from support import on_every_loop, on_virtual_clock

import cleanstop
from cleanstop import RetryBudget, download, retrying, run_in_thread, time_left, timeout
from cleanstop.testing import Fault, FlakyServer, cancel_everywhere, instant_retries


def refuse(*args, **kwargs):
    raise ConnectionError


async def refuse_async(*args, **kwargs):
    raise ConnectionError


async def in_async_block(policy):
    async with policy as retry:
        async for attempt in retry:
            with attempt:
                refuse()


def in_plain_block(policy):
    with policy as retry:
        for attempt in retry:
            with attempt:
                refuse()


every_form = pytest.mark.parametrize(
    "form",
    [
        lambda policy: policy(refuse_async)(),
        lambda policy: run_in_thread(policy(refuse)),
        in_async_block,
        lambda policy: run_in_thread(in_plain_block, policy),
    ],
    ids=["async", "plain", "async block", "plain block"],
)


@on_every_loop
@every_form
async def test_the_last_wait_of_a_list_repeats_until_give_up_after(form):
    ends = []
    with instant_retries() as waits, pytest.raises(ConnectionError, match="give_up_after=70") as caught:
        await form(retrying(attempts=None, wait=[1, 5, 30], give_up_after=70, on_giveup=ends.append))
    assert waits == [1, 5, 30, 30]
    assert [(end.attempt, end.error, end.wait) for end in ends] == [(5, caught.value, 0)]


@on_every_loop
@every_form
@pytest.mark.parametrize("kind", [threading.Event, anyio.Event])
async def test_stop_ends_a_wait_with_the_last_error_and_costs_no_budget(form, kind):
    stop, ends, budget = kind(), [], RetryBudget()
    stop.is_set()  # an anyio event is bound to its loop on first use

    async def shut_down():
        while not budget.statistics().retries:
            await anyio.sleep(0.001)
        await anyio.sleep(0.005)
        stop.set()

    async with anyio.create_task_group() as group:
        group.start_soon(shut_down)
        with pytest.raises(ConnectionError, match="after 1 attempt: `stop` is set"):
            await form(retrying(wait=600, stop=stop, budget=budget, on_giveup=ends.append))
    assert (len(ends), budget.statistics().retries) == (1, 0)


def test_one_asyncio_event_serves_one_loop_after_another():
    policy = retrying(attempts=2, wait=0.001, stop=asyncio.Event())
    for _ in range(2):
        with pytest.raises(ConnectionError, match="no attempts left"):
            asyncio.run(policy(refuse_async)())


@on_every_loop
async def test_a_cancellation_is_no_give_up():
    ends = []

    async def work():
        with pytest.raises(ConnectionError):
            await retrying(attempts=2, wait=0.001, stop=anyio.Event(), on_giveup=ends.append)(refuse_async)()

    assert await cancel_everywhere(work, lambda: None) > 0
    assert all(end.attempt == 2 for end in ends)


@on_every_loop
async def test_a_transfer_takes_stop_and_on_giveup_from_its_block(tmp_path):
    stop, ends = threading.Event(), []
    with FlakyServer({"a": b"a"}) as server:
        server.always("a", Fault(status=503))
        async with retrying(wait=600, stop=stop, on_retry=lambda event: stop.set(), on_giveup=ends.append):
            with pytest.raises(cleanstop.SourceError, match="`stop` is set"):
                await download(server.url("a"), tmp_path / "a")
    assert (len(server.requests), len(ends)) == (1, 1)


@on_virtual_clock
async def test_on_giveup_hears_of_a_time_out_once():
    ends = []
    with pytest.raises(TimeoutError):
        await retrying(timeout=1, on_giveup=ends.append)(anyio.sleep)(5)
    assert [(type(end.error), end.args) for end in ends] == [(TimeoutError, (5,))]


def test_hooks_get_the_arguments_but_the_repr_the_log_and_pickles_do_not(caplog):
    events = []
    with pytest.raises(ConnectionError):
        retrying(attempts=2, wait=0, on_retry=events.append, on_giveup=events.append)(refuse)(1, key="hunter2")
    assert [(event.args, event.kwargs) for event in events] == [((1,), {"key": "hunter2"})] * 2
    (record,) = caplog.records
    assert "hunter2" not in f"{events} {vars(record)} {pickle.dumps(events)}"
    assert (record.cleanstop_name, record.cleanstop_attempt, record.cleanstop_error) == ("refuse", 1, "ConnectionError")


@pytest.mark.parametrize(("most", "retries"), [(300, 0), (600, 1), (None, 1)])
def test_max_retry_after(most, retries):
    def throttled():
        raise cleanstop.CircuitOpen("open", retry_after=600)

    with instant_retries() as waits, pytest.raises(cleanstop.CircuitOpen):
        retrying(attempts=2, max_retry_after=most)(throttled)()
    assert waits == [600] * retries


def test_a_plain_block_lends_its_policy_and_raises_what_break_leaves():
    with instant_retries() as waits, retrying(attempts=2, wait=7) as retry:
        with pytest.raises(ConnectionError):
            retrying(refuse)()
        with pytest.raises(ConnectionError):
            retry(refuse)
    assert waits == [7, 7]
    with pytest.raises(ConnectionError, match="was left"), retrying() as retry:
        for attempt in retry:
            with attempt:
                refuse()
            break


@on_every_loop
async def test_a_plain_block_in_a_cancelled_task_does_not_retry():
    with anyio.CancelScope() as scope, instant_retries() as waits, pytest.raises(ConnectionError):
        scope.cancel()
        in_plain_block(retrying())
    assert waits == []


def test_deadlines_nest_in_plain_code():
    with instant_retries() as waits, retrying(timeout=25):
        with pytest.raises(ConnectionError, match="deadline"):
            retrying(attempts=None, wait=10, timeout=1000)(refuse)()
        assert 0 < retrying(timeout=1000)(time_left)() <= 5
    assert (waits, time_left()) == ([10, 10], None)


@on_every_loop
async def test_a_thread_sees_its_callers_deadline():
    assert time_left() is None
    async with timeout(100):
        assert 50 < await run_in_thread(time_left) <= 100.01
        with pytest.raises(ConnectionError, match="deadline"):
            await run_in_thread(retrying(wait=200)(refuse))
        with anyio.fail_after(50):
            assert 0 < time_left() <= 50.01


@on_every_loop
@pytest.mark.parametrize("decorator", [retrying, retrying(timeout=60)])
async def test_entering_is_retried_and_the_body_is_not(decorator):
    steps = []

    @contextmanager
    def connect():
        steps.append("enter")
        if len(steps) == 1:
            refuse()
        try:
            yield "connection"
        finally:
            steps.append("exit")

    def annotated() -> AbstractContextManager[str]:
        return connect()

    @decorator
    @asynccontextmanager
    async def connect_async():
        with connect() as connection:
            yield connection

    with instant_retries():
        for fn in connect, annotated:
            with pytest.raises(ConnectionError), decorator(fn)() as connection:
                refuse(steps.append(connection))
            assert steps == ["enter", "enter", "connection", "exit"]
            steps.clear()
        with pytest.raises(ConnectionError):
            async with connect_async() as connection:
                refuse(steps.append(connection))
    assert steps == ["enter", "enter", "connection", "exit"]


@on_every_loop
@pytest.mark.parametrize("decorator", [retrying, retrying(), retrying(timeout=60), retrying(on=KeyError)])
@pytest.mark.parametrize("fn", [refuse, refuse_async])
async def test_a_traceback_has_at_most_two_of_our_frames(decorator, fn):
    with instant_retries(), pytest.raises(ConnectionError) as caught:
        await decorator(fn)()
    frames = traceback.extract_tb(caught.tb)
    assert frames[-1].name == fn.__name__
    assert sum(Path(cleanstop.__file__).parent in Path(frame.filename).parents for frame in frames) <= 2


def test_instant_retries_covers_any_thread_and_moves_the_guards_clock():
    with instant_retries() as waits, ThreadPoolExecutor() as pool:
        assert type(pool.submit(retrying(attempts=2, wait=600)(refuse)).exception()) is ConnectionError
        assert waits == [600]
        budget = RetryBudget(window=10)
        with pytest.raises(ConnectionError):
            retrying(attempts=2, wait=60, budget=budget)(refuse)()
        assert budget.statistics().calls == 0


@pytest.mark.parametrize(
    "bad",
    [
        {"wait": []},
        {"wait": [1, -1]},
        {"wait": lambda attempt: 1},
        {"stop": threading.Event},
        {"stop": 3},
        {"give_up_after": "1m"},
        {"max_retry_after": -1},
        {"on_giveup": lambda: None},
        {"cleanup": lambda error: None},
    ],
    ids=lambda bad: next(iter(bad)),
)
def test_a_bad_argument_is_named_when_the_policy_is_made(bad):
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        retrying(**bad)
