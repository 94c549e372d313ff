import asyncio
import math
import pickle
import random
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import anyio
import pytest
from support.loops import on_every_loop, on_virtual_clock

from cleanstop import RateLimiter, retrying, run_in_thread
from cleanstop.testing import instant_retries

HOUR = 3600


async def times_served(limiter, amounts, meanwhile=None):
    """When each of `amounts` is served, if `meanwhile()` is called after a second."""
    start, served = anyio.current_time(), []

    async def take():
        await limiter.acquire(amounts.pop(0))
        served.append(anyio.current_time() - start)

    async with anyio.create_task_group() as group:
        for _ in amounts:
            group.start_soon(take)
        if meanwhile:
            await anyio.sleep(1)
            meanwhile()
    return pytest.approx(served)


@on_virtual_clock
async def test_the_first_rate_go_at_once_and_a_burst_makes_a_token_bucket():
    assert await times_served(RateLimiter(2, per=60), [1] * 5) == [0, 0, 60, 60, 120]
    assert await times_served(RateLimiter(2, per=60, burst=2), [1] * 5) == [0, 0, 30, 60, 90]


@pytest.mark.parametrize("seed", range(3))
@on_virtual_clock
async def test_no_period_sees_more_than_the_rate_and_little_is_wasted(seed):
    rng, limiter, served = random.Random(seed), RateLimiter(50, per=60), []
    start = anyio.current_time()
    for _ in range(300):
        await anyio.sleep(rng.choice([0, 0, 0.1, 1]))
        n = rng.choice([0.5, 1, 3])
        await limiter.acquire(n)
        served.append((anyio.current_time(), n))
    assert max(sum(n for at, n in served if since <= at < since + 59.999) for since, _ in served) <= 50
    assert anyio.current_time() - start < 1.05 * sum(n for _, n in served) / 50 * 60


@on_virtual_clock
async def test_calls_larger_than_the_rate_keep_to_it_on_average():
    assert await times_served(RateLimiter(0.5), [1] * 3) == [1, 3, 5]
    assert await times_served(RateLimiter(0.3), [0.1] * 4) == [0, 0, 0, 1]


@on_virtual_clock
async def test_a_refund_does_not_free_a_later_calls_units_early():
    limiter = RateLimiter(10, per=60)
    await limiter.acquire(5)
    await anyio.sleep(30)
    await limiter.acquire(5)
    limiter.refund(5)
    assert await times_served(limiter, [5, 5]) == [0, 60]


def test_a_limiter_does_not_grow_with_its_calls():
    limiter = RateLimiter(10**9, per=HOUR)
    assert all(limiter.try_acquire() for _ in range(2000))
    assert len(pickle.dumps(limiter)) < 1000


@on_virtual_clock
async def test_trying_takes_all_or_nothing_and_does_not_overtake_a_waiter():
    limiter, tried = RateLimiter(1, burst=3), []
    assert [limiter.try_acquire(4), await limiter.try_acquire_async(2), limiter.try_acquire(2)] == [False, True, False]
    assert await times_served(limiter, [3], lambda: tried.append(limiter.try_acquire())) == [2]
    assert tried == [False]


@on_virtual_clock
async def test_a_refund_serves_a_waiter_at_once_and_never_overfills():
    limiter = RateLimiter(10, per=HOUR)
    await limiter.acquire(10)
    assert await times_served(limiter, [4], lambda: limiter.refund(4)) == [1]
    assert limiter.statistics().acquired == 10
    limiter.refund(100)
    assert limiter.statistics().available == 10


@on_virtual_clock
async def test_a_pause_holds_back_waiters_and_ends_with_one_burst_at_most():
    limiter = RateLimiter(1, per=2, burst=2)
    await limiter.acquire(2)

    def pause():
        limiter.pause(timedelta(seconds=99))
        limiter.pause(1)

    assert await times_served(limiter, [1] * 4, pause) == [100, 100, 102, 104]


@on_virtual_clock
async def test_nothing_is_available_during_a_pause():
    limiter = RateLimiter(5, burst=5)
    limiter.pause(10)
    assert (limiter.try_acquire(), limiter.statistics().available) == (False, 0)
    assert await times_served(limiter, [7]) == [10.4]


def test_skipped_waits_refill_the_bucket_and_lengthen_no_pause():
    limiter = RateLimiter(1, per=HOUR)
    assert limiter.try_acquire()
    with instant_retries() as waits:
        assert retrying(wait=HOUR, until=bool)(limiter.try_acquire)()
        limiter.refund(1)
        limiter.pause(0.001)
    limiter.acquire_sync()  # the clock has gone back an hour
    assert waits == [HOUR]


def test_threads_and_loops_draw_on_one_bucket():
    limiter, start = RateLimiter(200, burst=1), time.monotonic()

    def block():
        with limiter:
            pass

    ways = [block, limiter(time.time), lambda: asyncio.run(limiter.acquire()), limiter.acquire_sync]
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda way: way(), ways * 5))
    assert time.monotonic() - start > 18 / 200 - 0.02  # Windows' clock is coarse
    assert (limiter.statistics().acquired, limiter.statistics().waiting) == (20, 0)


@on_every_loop("asyncio", "trio")
async def test_a_thread_that_waits_can_be_cancelled_and_a_threads_refund_wakes_a_task():
    limiter = RateLimiter(1, per=HOUR)
    await limiter.acquire()
    with anyio.move_on_after(0.02):
        await run_in_thread(limiter.acquire_sync)
    assert (limiter.statistics().acquired, limiter.statistics().waiting) == (1, 0)
    async with anyio.create_task_group() as group:
        group.start_soon(limiter.acquire)
        await anyio.wait_all_tasks_blocked()
        await run_in_thread(limiter.refund, 1)
    assert limiter.statistics().acquired == 1


def test_a_pickle_keeps_the_limit():
    limiter = RateLimiter(2, per=HOUR, name="api")
    assert limiter.try_acquire()
    copy = pickle.loads(pickle.dumps(limiter))
    assert (copy.name, copy.try_acquire(), copy.try_acquire()) == ("api", True, False)


@pytest.mark.parametrize(
    ("mistake", "argument"),
    [
        (lambda: RateLimiter(1, name=1), "name"),
        (lambda: RateLimiter(1, shared=True), "shared"),
        (lambda: RateLimiter(1, shared=""), "shared"),
        (lambda: RateLimiter(1, shared="memcached://host"), "shared"),
        (lambda: RateLimiter(1, shared="redis://127.0.0.1"), "name"),
        (lambda: RateLimiter(1).try_acquire(-1), "n"),
        (lambda: RateLimiter(1).refund(math.nan), "n"),
        (lambda: RateLimiter(1).acquire_sync(math.inf), "n"),
        (lambda: RateLimiter(1).pause(math.inf), "seconds"),
    ],
)
def test_a_bad_argument_is_named(mistake, argument):
    with pytest.raises((TypeError, ValueError), match=f"^{argument} "):
        mistake()
