import asyncio
import itertools
import threading
from dataclasses import dataclass

import anyio
import pytest
from support import on_every_loop, on_virtual_clock

from cleanstop import CleanstopError, concurrently
from cleanstop.testing import cancel_everywhere


@dataclass(frozen=True)
class Frozen(Exception):
    pass


class Sleeper:
    """Sleeps for as long as its item says, or raises it."""

    running = most = 0

    async def __call__(self, item):
        self.running += 1
        self.most = max(self.most, self.running)
        try:
            await anyio.sleep(1.5 if isinstance(item, BaseException) else item)
            if isinstance(item, BaseException):
                raise item
            return item * 2
        finally:
            self.running -= 1


async def each_of(items):
    with anyio.CancelScope():
        for item in items:
            await anyio.lowlevel.checkpoint()
            yield item


async def collect(*args, into=None, **options):
    into = [] if into is None else into
    async with concurrently(*args, **options) as outcomes:
        async for outcome in outcomes:
            into.append(outcome)
    return into


@pytest.mark.parametrize("kind", [list, iter, each_of])
@pytest.mark.parametrize(("ordered", "expected"), [(True, [9, 1, 2, 3]), (False, [1, 2, 3, 9])])
@on_virtual_clock
async def test_each_item_has_an_outcome_within_the_limit(kind, ordered, expected):
    outcomes = await collect(fn := Sleeper(), kind([9, 1, 2, 3]), limit=2, ordered=ordered)
    assert [(o.item, o.value, o.error) for o in outcomes] == [(n, n * 2, None) for n in expected]
    assert fn.most == 2
    assert await collect(fn, kind([])) == []


@pytest.mark.parametrize(("ordered", "room"), [(True, 12), (False, 3)])
@on_virtual_clock
async def test_a_slow_item_or_consumer_holds_back_the_reading(ordered, room):
    count = itertools.count()
    async with concurrently(Sleeper(), (1 if n else 10**6 for n in count), limit=3, ordered=ordered):
        await anyio.sleep(1000)
    assert next(count) == room


@on_virtual_clock
async def test_an_error_cancels_the_others_and_follows_the_outcomes_that_were_ready():
    start, seen = anyio.current_time(), []
    with pytest.raises(Frozen) as caught:
        await collect(fn := Sleeper(), [1, 100, error := Frozen(), 1], into=seen)
    assert caught.value is error
    assert ([o.item for o in seen], fn.running, anyio.current_time() - start) == ([1], 0, 1.5)


@on_virtual_clock
async def test_an_error_that_was_not_taken_is_raised_by_the_block():
    with pytest.raises(KeyError):
        async with concurrently(Sleeper(), [KeyError()]):
            await anyio.sleep(2)


@on_virtual_clock
async def test_continue_makes_an_error_an_outcome():
    outcomes = await collect(Sleeper(), [error := KeyError(), 2], errors="continue")
    assert [(o.value, o.error) for o in outcomes] == [(None, error), (4, None)]


@on_virtual_clock
async def test_an_error_of_the_items_follows_the_outcomes_before_it():
    seen = []
    with pytest.raises(ZeroDivisionError):
        await collect(Sleeper(), (6 // n for n in [1, 2, 0]), errors="continue", into=seen)
    assert [o.item for o in seen] == [6, 3]


@pytest.mark.parametrize(
    ("error", "raised"), [(StopAsyncIteration, RuntimeError), (asyncio.CancelledError, CleanstopError)]
)
@on_virtual_clock("asyncio")
async def test_no_error_passes_for_the_end(error, raised):
    with pytest.raises(raised, match=error.__name__):
        await collect(Sleeper(), [error(), 5])


@on_virtual_clock
async def test_break_ends_the_calls_and_closes_a_generator():
    async with concurrently(fn := Sleeper(), items := each_of([1] + [100] * 99), limit=4) as outcomes:
        async for _ in outcomes:
            break
    assert (fn.running, items.ag_frame) == (0, None)
    with pytest.raises(RuntimeError, match="inside it"):
        await anext(outcomes)


@on_virtual_clock("asyncio")
async def test_clean_up_written_for_plain_asyncio_is_not_cancelled():
    cleaned = []

    async def query(item):
        try:
            await asyncio.sleep(100)
        finally:
            await asyncio.sleep(1)
            cleaned.append(item)

    with anyio.move_on_after(1):
        await collect(query, "ab")
    assert sorted(cleaned) == ["a", "b"]


@on_every_loop
async def test_plain_functions_run_in_threads_and_awaitables_are_awaited():
    barrier = threading.Barrier(3, timeout=60)
    assert {o.value for o in await collect(lambda _: barrier.wait(), range(3))} == {0, 1, 2}
    assert [o.value for o in await collect(lambda n: Sleeper()(n), [0])] == [0]


@on_every_loop("asyncio", "eager", "trio")
async def test_no_call_outlives_any_cancellation():
    fn = Sleeper()

    async def work():
        assert len(await collect(fn, each_of([0, 0, 0]), limit=2)) == 3

    def check():
        assert fn.running == 0

    assert await cancel_everywhere(work, check)


@pytest.mark.parametrize("wrong", [{"fn": 1}, {"items": 1}, {"limit": 0}, {"limit": 1.5}, {"errors": "skip"}])
def test_a_wrong_argument_is_named(wrong):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(wrong))} must"):
        concurrently(**{"fn": print, "items": []} | wrong)
