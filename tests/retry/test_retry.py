import asyncio
import dataclasses
import functools
import gc
import inspect
import math
import pickle
import re
import sys
import time
import weakref
from collections.abc import Awaitable
from datetime import timedelta
from typing import Union

import anyio
import pytest
from support import on_every_loop, on_virtual_clock

from cleanstop import Backoff, ResultRejected, RetryBudget, UnusedRetryWarning, retrying

QUICK = retrying(attempts=3, wait=0)


class Flaky:
    def __init__(self, failures=math.inf, error=ConnectionError, takes=0):
        self.failures, self.error, self.takes, self.calls = failures, error, takes, 0

    def plain(self, *args, **kwargs):
        self.calls += 1
        if self.calls <= self.failures:
            raise self.error()
        return args, kwargs

    async def __call__(self, *args, **kwargs):
        if self.takes:
            await anyio.sleep(self.takes)
        return self.plain(*args, **kwargs)


async def failure_of(call, kind=ConnectionError):
    """The error, and how long it took to come."""
    start = anyio.current_time()
    with pytest.raises(kind) as caught:
        await call
    return caught.value, pytest.approx(anyio.current_time() - start, abs=1e-5)


async def looped(policy, fn):
    async with policy as retry:
        async for attempt in retry:
            with attempt:
                await fn()


async def in_block(policy, fn):
    async with policy as retry:
        await retry(fn)


async def called(policy, fn):
    await policy.call(fn)


every_form = pytest.mark.parametrize("form", [called, in_block, looped])


@retrying(attempts=2)
async def documented(url: str, *, n: int = 1) -> bytes:
    """Text."""


@pytest.mark.parametrize(
    "kind", [lambda f: f, lambda f: f.__call__, functools.partial, lambda f: lambda *a, **k: f(*a, **k)]
)
@on_every_loop
async def test_the_decorator_takes_every_kind_of_async_callable(kind):
    flaky = Flaky(2)
    assert await QUICK(kind(flaky))(1, fn=2) == ((1,), {"fn": 2})
    assert flaky.calls == 3


@on_every_loop
async def test_the_decorator_takes_methods():
    class Client:
        @QUICK
        async def method(self, flaky):
            return self, await flaky()

        @QUICK
        @classmethod
        async def shared(cls, flaky):
            return cls, await flaky()

    client = Client()
    assert (await client.method(Flaky(2)))[0] is client
    assert (await client.shared(Flaky(2)))[0] is Client


@on_virtual_clock
async def test_a_function_declared_to_return_an_awaitable_waits_on_the_loop():
    flaky = Flaky(1)

    @retrying(wait=7, attempt_timeout=5)
    def start() -> Awaitable[None]:
        flaky.plain()
        return anyio.sleep(0)

    before = anyio.current_time()
    await start()
    assert anyio.current_time() - before == pytest.approx(7)


def test_the_decorator_keeps_name_signature_and_pickling():
    assert str(inspect.signature(documented)) == "(url: str, *, n: int = 1) -> bytes"
    assert documented.__doc__ == "Text."
    assert inspect.iscoroutinefunction(documented)
    assert pickle.loads(pickle.dumps(documented)) is documented


def test_a_policy_is_immutable_and_pickles():
    policy = retrying(on=[OSError], match=re.compile("x"), wait=Backoff(1), timeout=timedelta(seconds=3))
    assert repr(pickle.loads(pickle.dumps(policy))) == repr(policy)
    assert repr(QUICK.replace(attempts=9)) == "retrying(attempts=9, wait=0)"
    assert repr(QUICK) == "retrying(attempts=3, wait=0)"
    with pytest.raises(AttributeError, match="replace"):
        QUICK.attempts = 1


def test_a_plain_function_stays_sync_and_checks_its_timeout_between_attempts():
    assert QUICK(Flaky(2).plain)(1) == ((1,), {})
    flaky = Flaky()
    with pytest.raises(ConnectionError, match="deadline"):
        retrying(wait=1000, timeout=100)(flaky.plain)()
    assert flaky.calls == 1


@pytest.mark.parametrize("given", [{"attempt_timeout": 1}, {"cleanup": Flaky()}, {"on_retry": Flaky()}])
def test_a_plain_function_refuses_what_needs_a_loop(given):
    with pytest.raises(TypeError, match=next(iter(given))):
        retrying(**given)(Flaky().plain)


def test_generator_functions_are_pointed_to_iterate():
    def plain():
        yield

    async def asynchronous():
        yield

    for fn in (plain, asynchronous):
        with pytest.raises(TypeError, match=r"policy\.iterate"):
            retrying(fn)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("attempts", value) for value in (0, 1.5, True)],
        *[("wait", value) for value in (-1, math.nan, Backoff)],
        *[("on", value) for value in ("ValueError", int)],
        *[(name, -1) for name in ("timeout", "attempt_timeout", "match", "until", "cleanup", "budget", "name")],
    ],
)
def test_a_bad_argument_is_named_at_once(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
        retrying(**{name: value})


def test_a_positional_class_or_coroutine_shows_the_right_form():
    with pytest.raises(TypeError, match="on=OSError"):
        retrying(OSError)
    with pytest.raises(TypeError, match="fn must be a function, not the coroutine"):
        retrying(documented("url"))


@pytest.mark.parametrize(
    ("given", "calls"),
    [
        ({}, 1),
        ({"on": ValueError}, 3),
        ({"on": [KeyError, ValueError]}, 3),
        ({"on": KeyError | ValueError}, 3),
        ({"on": Union[KeyError, ValueError]}, 3),  # noqa: UP007
        ({"on": lambda error: "busy" in str(error)}, 3),
        ({"match": "busy (1"}, 3),
        ({"match": ["other", re.compile(r"^busy")]}, 3),
        ({"match": "b.sy"}, 1),
        ({"match": "Error"}, 1),
        ({"match": "busy", "on": KeyError}, 1),
    ],
)
async def test_on_and_match_choose_what_is_retried(given, calls):
    flaky = Flaky(error=lambda: ValueError("busy (1)"))
    await failure_of(QUICK.replace(**given).call(flaky), ValueError)
    assert flaky.calls == calls


async def test_until_retries_results_and_hands_over_the_last():
    assert await QUICK.replace(until=lambda n: n == 2).call(iter(range(9)).__next__) == 2
    error, _ = await failure_of(QUICK.replace(until=lambda n: n > 5).call(iter(range(9)).__next__), ResultRejected)
    assert error.result == 2
    with pytest.raises(ResultRejected):
        QUICK.replace(until=bool)(lambda: 0)()


@every_form
@on_virtual_clock
async def test_giving_up_raises_the_last_error_with_its_cause_and_a_note(form):
    cause = KeyError()

    async def attempt():
        raise ConnectionError from cause

    error, took = await failure_of(form(retrying(attempts=4, wait=Backoff(1, jitter=0)), attempt))
    assert (error.__cause__, error.__context__, took) == (cause, None, 7)
    assert error.__notes__ == ["cleanstop: gave up after 4 attempts: no attempts left"]


@every_form
@on_virtual_clock
async def test_a_wait_past_a_deadline_gives_the_real_error_at_once(form):
    with anyio.fail_after(1):
        assert (await failure_of(form(retrying(wait=10), Flaky())))[1] == 0
    assert (await failure_of(form(retrying(wait=2, timeout=5), Flaky())))[1] == 4


@every_form
@on_virtual_clock
async def test_both_timeouts_interrupt_and_a_timed_out_attempt_is_retried(form):
    error, took = await failure_of(form(retrying(timeout=1), Flaky(takes=5)), TimeoutError)
    assert took == 1
    assert "timeout=1 s" in str(error)
    error, took = await failure_of(form(QUICK.replace(on=KeyError, attempt_timeout=1), Flaky(takes=5)), TimeoutError)
    assert took == 3
    assert "attempt_timeout=1 s" in str(error)


@every_form
@on_every_loop("asyncio", "uvloop", "eager")
async def test_a_zero_wait_lets_a_deadline_fire(form):
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.01):
            await form(retrying(attempts=None, wait=0), Flaky())


@every_form
@on_every_loop
async def test_tasks_that_share_a_policy_have_their_own_counters(form):
    calls = [Flaky() for _ in range(5)]
    async with anyio.create_task_group() as group:
        for flaky in calls:
            group.start_soon(failure_of, form(QUICK, flaky))
    assert [flaky.calls for flaky in calls] == [3] * 5


@on_virtual_clock("asyncio")
@pytest.mark.slow
async def test_many_attempts_a_circular_cause_and_a_jumping_clock_do_no_harm(monkeypatch, caplog):
    def circular():
        error = OSError("loop")
        error.__cause__ = error
        return error

    caplog.set_level("ERROR", "cleanstop")
    monkeypatch.setattr(time, "time", iter(range(0, 10**15, 10**6)).__next__)
    policy = retrying(on=OSError, attempts=10_000, timeout=10**6, wait=Backoff(1, cap=1, jitter=0))
    assert (await failure_of(policy.call(Flaky(error=circular)), OSError))[1] == 9999
    assert (await failure_of(retrying().call(Flaky(error=circular)), OSError))[1] == 0


@every_form
@on_every_loop
async def test_earlier_attempts_are_freed_without_the_collector(form):
    alive, counts = weakref.WeakSet(), []

    async def attempt():
        counts.append(len(alive))
        alive.add(large := Flaky())
        await large()

    gc.disable()
    try:
        await failure_of(form(QUICK.replace(attempts=20, on_retry=repr, cleanup=int), attempt))
    finally:
        gc.enable()
    assert counts == [0] * 20


@every_form
@on_virtual_clock
async def test_hooks_and_the_log_see_each_retry(form, caplog):
    seen = []

    async def cleanup():
        seen.append("cleanup")

    policy = retrying(attempts=3, wait=lambda n, error: timedelta(seconds=n), cleanup=cleanup, on_retry=seen.append)
    await failure_of(form(policy.replace(name="job"), Flaky()))
    assert seen[::2] == ["cleanup"] * 3
    assert [(e.name, e.attempt, e.wait, round(e.elapsed)) for e in seen[1::2]] == [("job", 1, 1, 0), ("job", 2, 2, 1)]
    with pytest.raises(dataclasses.FrozenInstanceError):
        seen[1].wait = 0
    assert [(r.name, r.getMessage()) for r in caplog.records] == [
        ("cleanstop", f"job: attempt {n} failed (ConnectionError); retrying in {n} s") for n in (1, 2)
    ]


@every_form
async def test_a_failing_hook_ends_the_call_and_keeps_the_error(form):
    error, _ = await failure_of(form(QUICK.replace(cleanup=Flaky(error=KeyError)), Flaky()), KeyError)
    assert isinstance(error.__context__, ConnectionError)


@on_every_loop
async def test_attempts_count_from_one_and_break_loses_no_error():
    numbers = []
    with pytest.raises(ConnectionError):
        async with QUICK as retry:
            async for attempt in retry:
                numbers.append(attempt.number)
                with attempt:
                    raise ConnectionError
                if attempt.number == 2:
                    break
    assert numbers == [1, 2]


async def test_return_after_a_failed_attempt_loses_no_error():
    async def main():
        async with QUICK as retry:
            async for attempt in retry:
                with attempt:
                    raise ConnectionError
                return

    assert "was left" in (await failure_of(main()))[0].__notes__[0]


async def test_misusing_a_block_is_an_error():
    with pytest.raises(RuntimeError, match="with attempt"):
        async with QUICK as retry:
            async for _ in retry:
                pass
    with pytest.raises(RuntimeError, match="has ended"):
        await retry(Flaky())
    with pytest.raises(TypeError, match="async with"):
        aiter(QUICK)


@on_virtual_clock
async def test_a_blocks_timeout_counts_once():
    async def main():
        async with retrying(timeout=5) as retry:
            for _ in range(2):
                await retry(anyio.sleep, 3)

    assert (await failure_of(main(), TimeoutError))[1] == 5


@on_virtual_clock
async def test_a_bare_decorator_takes_the_block_which_never_multiplies_with_itself():
    flakies = bare, inner, own, plain, after = [Flaky() for _ in range(5)]
    async with QUICK as retry:
        await failure_of(retrying(bare)())
        await failure_of(retry(retrying(inner)))
        await failure_of(retry(retrying(attempts=2)(own)))
        with pytest.raises(ConnectionError):
            retrying(plain.plain)()
    await failure_of(retrying(after)())
    assert [flaky.calls for flaky in flakies] == [3, 3, 6, 3, 5]


@on_every_loop
async def test_an_error_that_no_attempt_saw_shows_the_right_form():
    with pytest.warns(UnusedRetryWarning) as warned, pytest.raises(ConnectionError, match="await retry"):
        async with QUICK:
            raise ConnectionError
    assert warned[0].filename == __file__
    with pytest.raises(ConnectionError, match="await retry"):
        async with QUICK as retry:
            await retry(Flaky(0))
            raise ConnectionError
    with pytest.raises(KeyError) as caught:
        async with QUICK:
            raise KeyError
    assert not hasattr(caught.value, "__notes__")


@every_form
@on_every_loop
async def test_a_success_within_its_timeouts_is_not_repeated(form):
    await form(QUICK.replace(timeout=99, attempt_timeout=99), flaky := Flaky(0))
    assert flaky.calls == 1


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated lazily from Python 3.14")
@pytest.mark.parametrize("decorator", [retrying, retrying(attempts=2)])
def test_annotations_may_name_what_is_not_defined_yet(decorator):
    def plain(row: NotYet) -> NotYet:  # noqa: F821
        return row

    def later(row: NotYet) -> Awaitable[NotYet]:  # noqa: F821
        return asyncio.sleep(0, row)

    assert decorator(plain)(1) == 1
    assert inspect.iscoroutinefunction(decorator(later))


def test_a_policy_with_a_budget_can_be_pickled_for_a_worker():
    budget = pickle.loads(pickle.dumps(RetryBudget(min_retries=1, name="db")))
    policy = pickle.loads(pickle.dumps(retrying(budget=budget, wait=0)))
    calls = []

    def fail():
        calls.append(1)
        raise ConnectionError

    with pytest.raises(ConnectionError):
        policy(fail)()
    assert len(calls) == 2
