"""What must hold of a shared rate limit, whatever its store. A subclass's module has the fixture `shared`."""

import pickle
import subprocess
import sys
import time

import anyio
import pytest

from cleanstop import CleanstopError, RateLimiter, run_in_thread
from cleanstop.testing import cancel_everywhere

from .loops import on_every_loop

HOUR = 3600
CHILD = """
import sys
from cleanstop import RateLimiter
limiter = RateLimiter(100, per=10**6, shared=sys.argv[1], name="api")
"""


def child(shared, code):
    return subprocess.Popen([sys.executable, "-c", CHILD + code, shared], stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def pair(shared, rate, per=HOUR, **options):
    return [RateLimiter(rate, per, shared=shared, name="api", **options) for _ in range(2)]


class SharedLimit:
    def age(self, shared, seconds):
        """Make it seem that the limit was last used so much earlier."""
        raise NotImplementedError

    def test_units_come_back_a_whole_period_after_they_were_taken(self, shared):
        one, other = pair(shared, 4, per=0.2)
        start = time.monotonic()
        one.acquire_sync(4)
        other.acquire_sync()
        assert time.monotonic() - start > 0.2 - 0.02  # a token bucket would take 0.05 s

    @pytest.mark.parametrize("change", [{"rate": 4}, {"per": 2 * HOUR}, {"rate": 5, "burst": 5}], ids=str)
    def test_another_rate_is_an_error_until_the_old_one_is_out_of_use(self, shared, change):
        old, _ = pair(shared, 3)
        new, _ = pair(shared, **{"rate": 3} | change)
        assert old.try_acquire()
        with pytest.raises(CleanstopError, match="in use with a limit of 3 in 3600 s"):
            new.try_acquire()
        assert old.try_acquire()
        self.age(shared, 11)
        assert [new.try_acquire(3), new.try_acquire()] == [False, True]  # what the old one took still counts
        with pytest.raises(CleanstopError, match="same rate"):
            old.try_acquire()

    def test_units_refunds_and_pauses_are_shared_by_name(self, shared):
        one, other = pair(shared, 3)
        assert [one.try_acquire(2), other.try_acquire(2), other.try_acquire(0.5)] == [True, False, True]
        assert other.statistics().available == pytest.approx(0.5, abs=0.1)
        assert RateLimiter(3, HOUR, shared=shared, name="another").try_acquire(3)
        one.refund(100)
        assert [other.try_acquire(4), pickle.loads(pickle.dumps(other)).try_acquire(2)] == [False, True]
        one.pause(HOUR)
        other.pause(0)
        assert not other.try_acquire()

    def test_waits_keep_to_the_rate_and_a_pause_ends(self, shared):
        one, other = pair(shared, 100, per=1, burst=1)
        start = time.monotonic()
        one.pause(0.05)
        other.acquire_sync(3)
        with one:
            assert time.monotonic() - start > 0.05 + 0.03 - 0.02  # Windows' clock is coarse

    @on_every_loop("asyncio", "trio")
    async def test_a_waiter_is_not_overtaken_and_gives_up_its_place_when_cancelled(self, shared):
        one, other = pair(shared, 3)
        async with anyio.create_task_group() as group:
            group.start_soon(one.acquire, 4)
            while await other.try_acquire_async(0):
                await anyio.sleep(0.001)
            assert not await other.try_acquire_async()
            group.cancel_scope.cancel()
        assert await other.try_acquire_async(3)
        other.refund(2)  # from a thread, with no further call to carry it
        await run_in_thread(until, lambda: one.try_acquire(2))

    async def test_a_cancellation_costs_no_token(self, shared):
        (one, other), passed = pair(shared, 1000, per=10**9), []

        async def call():
            async with one:
                passed.append(1)

        async def check():
            assert await other.try_acquire_async(0)
            assert round(other.statistics().available) == 1000 - len(passed)

        assert await cancel_everywhere(call, check)

    def test_processes_that_race_take_each_unit_once(self, shared):
        code = "print(flush=True); input(); print(sum(limiter.try_acquire() for _ in range(80)))"
        with child(shared, code) as one, child(shared, code) as other:
            for process in (one, other):
                process.stdout.readline()
            for process in (one, other):
                process.stdin.write(b"\n")
                process.stdin.flush()
            assert int(one.stdout.read()) + int(other.stdout.read()) == 100

    def check_a_killed_waiter_loses_its_place(self, shared):
        limiter, _ = pair(shared, 100, per=10**6)
        with child(shared, "limiter.acquire_sync(200)") as process:
            until(lambda: not limiter.try_acquire(0))
            process.kill()
        until(lambda: limiter.try_acquire(100))
