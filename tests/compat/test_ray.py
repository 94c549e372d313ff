import asyncio
import inspect
import random
import subprocess
import sys
import threading
from contextlib import aclosing

import anyio
import pytest
from support import on_every_loop

from cleanstop import run_in_thread
from cleanstop.compat import ray, streaming
from cleanstop.testing import instant_retries


@pytest.fixture
def waits(monkeypatch):
    monkeypatch.setattr(random, "random", lambda: 0.5)
    monkeypatch.setattr(random, "uniform", lambda low, high: {(0.8, 1.2): 1.125}[low, high])
    with instant_retries() as recorded:
        yield recorded


def fail(error):
    raise error


def test_waits_double_up_to_the_limit_and_the_last_error_comes_through(waits):
    error = KeyError("x")
    with pytest.raises(KeyError) as raised:
        ray.call_with_retry(lambda: fail(error), "look up")
    assert raised.value is error
    assert waits == [1.125 * wait for wait in (1, 2, 4, 8, 16, 32, 32, 32, 32)]


@pytest.mark.parametrize(
    ("match", "message", "retries"),
    [
        (None, "x", 1),
        ([], "x", 0),
        (["no", "OSError: slow"], "slow down", 1),
        (["OSError: "], "", 1),
        ([r"status 5\d\d"], "status 503", 1),
        (["a(b"], "a(b", 1),
        (["a(b"], "ab", 0),
        ("slow", "lost", 0),
        (ray.DEFAULT_RETRIED_IO_ERRORS, "AWS Error UNKNOWN (HTTP status 503) during PutObject", 1),
        (ray.DEFAULT_RETRIED_IO_ERRORS, "AWS Error UNKNOWN (HTTP status 400)", 0),
        (ray.AWS_RETRYABLE_TOKENS, "AWS Error UNKNOWN (HTTP status 400)", 1),
        (ray.AWS_RETRYABLE_TOKENS, "AWS Error ACCESS_DENIED", 0),
    ],
)
def test_match_is_a_substring_or_else_a_pattern(match, message, retries, waits):
    with pytest.raises(OSError):
        ray.call_with_retry(fail, "fail", match, 2, 32, OSError(message))
    assert len(waits) == retries


def test_a_decorated_method_gets_its_arguments_and_keeps_its_name(waits):
    class Backend:
        @ray.retry("put")
        def put(self, key, *, description):
            return (self, key, description) if waits else fail(OSError())

    store = Backend()
    assert store.put(1, description=2) == (store, 1, 2)
    assert Backend.put.__name__ == "put"


def test_an_awaitable_handle_is_a_result(waits):
    class ObjectRef:
        def __await__(self):
            yield

    ref = ObjectRef()
    assert ray.call_with_retry(lambda: ref, "submit") is ref
    assert list(ray.iterate_with_retry(lambda: [ref], "submit")) == [ref]


@on_every_loop
async def test_async_functions_are_retried():
    async def work(value):
        return value if len(waits) % 2 else fail(OSError())

    assert inspect.iscoroutinefunction(ray.retry("work")(work))
    for call in (
        lambda: ray.call_with_retry(work, "work", value=7),
        lambda: ray.call_with_retry(lambda: work(7), "work"),
        lambda: ray.retry("work")(work)(7),
    ):
        with instant_retries() as waits:
            assert await call() == 7
        assert len(waits) == 1


async def drain(work):
    async def items():
        yield await work()

    return [item async for item in ray.iterate_with_retry(items, "work")]


WAYS = {
    "call": lambda work: ray.call_with_retry(work, "work"),
    "lambda": lambda work: ray.call_with_retry(lambda: work(), "work"),
    "iterate": drain,
    "streaming": lambda work: streaming.retry(BaseException)(work)(),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("masked", [False, True])
async def test_a_cancelled_task_is_not_retried(way, masked, waits):
    async def work():
        asyncio.current_task().cancel()
        try:
            await anyio.sleep_forever()
        finally:
            if masked:
                raise ConnectionError

    with pytest.raises(ConnectionError if masked else asyncio.CancelledError):
        await asyncio.ensure_future(WAYS[way](work))
    assert waits == []


async def test_a_cancellation_ends_the_wait_of_a_thread():
    calls, failed = [], threading.Event()

    @streaming.retry(initial_backoff=3600)
    def work():
        calls.append(1)
        failed.set()
        raise OSError

    task = asyncio.ensure_future(run_in_thread(work))
    await run_in_thread(failed.wait)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert calls == [1]


def breaking(*stops):
    stops = iter(stops)

    def numbers():
        stop = next(stops, None)
        for number in range(5):
            yield fail(OSError(stop)) if number == stop else number

    return numbers


def test_iteration_yields_each_item_once(waits):
    assert list(ray.iterate_with_retry(breaking(3, 1, 4), "read", max_backoff_s=5)) == [0, 1, 2, 3, 4]
    assert waits == [1, 2, 2.5]


def test_the_whole_iteration_shares_its_attempts(waits):
    items = ray.iterate_with_retry(breaking(1, 2), "read", max_attempts=2)
    assert [next(items), next(items)] == [0, 1]
    with pytest.raises(OSError, match="2"):
        next(items)
    assert list(items) == []


@on_every_loop
async def test_async_iteration_yields_each_item_once():
    async def generated():
        for number in numbers():
            yield number

    async def opened():
        return numbers()

    for factory in (generated, lambda: generated(), opened):
        numbers = breaking(3, 1, 4)
        with instant_retries() as waits:
            assert [item async for item in ray.iterate_with_retry(factory, "read")] == [0, 1, 2, 3, 4]
        assert len(waits) == 3


@on_every_loop
async def test_closing_closes_the_source():
    closed = []

    def numbers():
        try:
            yield from range(5)
        finally:
            closed.append(1)

    first, second = numbers(), numbers()
    items = ray.iterate_with_retry(lambda: first, "read")
    next(items)
    items.close()
    async with aclosing(ray.iterate_with_retry(lambda: second, "read")) as items:
        await anext(items)
    assert closed == [1, 1]


def test_a_plain_loop_over_an_async_source_is_refused_at_once(waits):
    async def numbers():
        yield 1

    with pytest.raises(TypeError, match="async for"):
        list(ray.iterate_with_retry(numbers, "read"))
    assert waits == []


@pytest.mark.parametrize("bad", [{"max_attempts": 0}, {"max_backoff_s": -1}, {"match": [OSError]}])
def test_a_bad_argument_is_named(bad):
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        ray.retry("work", **bad)


def test_importing_asks_for_neither_ray_nor_torch():
    script = """
import sys
class Spy:
    def find_spec(self, name, *rest):
        print(name)
sys.meta_path.insert(0, Spy())
import cleanstop.compat.ray, cleanstop.compat.streaming
"""
    asked = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "cleanstop.compat.streaming" in asked
    assert not asked & {"ray", "torch", "streaming", "httpx"}


def test_match_sees_the_module_the_notes_and_on_request_the_cause(waits):
    error = subprocess.SubprocessError("outer")
    error.add_note("a note")
    error.__cause__ = KeyError("inner")
    assert (
        ray.format_exception(error, include_cause=True) == "subprocess.SubprocessError: outer\na note KeyError: 'inner'"
    )
    for match, unwrap, retries in (
        ("subprocess.Sub", False, 1),
        ("a note", False, 1),
        ("inner", False, 0),
        ("inner", True, 1),
    ):
        waits.clear()
        with pytest.raises(subprocess.SubprocessError):
            list(
                ray.iterate_with_retry(lambda: fail(error), "read", match=[match], max_attempts=2, unwrap_cause=unwrap)
            )
        assert len(waits) == retries
