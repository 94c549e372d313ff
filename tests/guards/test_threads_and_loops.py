import asyncio
import copy
import os
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import anyio
import pytest
from support import on_every_loop, on_virtual_clock

from cleanstop import (
    AdaptiveLimit,
    Bulkhead,
    BulkheadFull,
    CircuitBreaker,
    CircuitOpen,
    RateLimiter,
    fallback,
    hedge,
    run_in_thread,
    timeout,
)

each_plain_guard = pytest.mark.parametrize(
    "make",
    [CircuitBreaker, lambda: Bulkhead(1), AdaptiveLimit, lambda: fallback(repr)],
    ids=["breaker", "bulkhead", "adaptive", "fallback"],
)


async def double(n):
    return 2 * n


def plain():
    raise ConnectionError


@each_plain_guard
def test_a_plain_function_stays_plain(make):
    assert make()(abs)(-1) == make()(lambda: 1)() == 1


@each_plain_guard
def test_a_plain_function_or_lambda_may_return_a_coroutine(make):
    def starts(n):
        return double(n)

    async def main():
        return await make()(starts)(1), await make()(lambda: double(2))()

    assert asyncio.run(main()) == (2, 4)
    assert asyncio.run(make()(lambda: double(3))()) == 6


def test_the_coroutine_of_a_plain_function_is_what_is_guarded():
    async def dead():
        raise ConnectionError

    def starts():
        return dead()

    breaker = CircuitBreaker()
    assert asyncio.run(fallback(type)(breaker(starts))()) is ConnectionError
    assert (breaker.statistics().calls, breaker.statistics().failures) == (1, 1)


def test_plain_code_is_refused_and_falls_back():
    call = fallback(type)(CircuitBreaker(min_calls=1)(plain))
    assert [call(), call()] == [ConnectionError, CircuitOpen]
    with Bulkhead(1, queue=0, name="db") as bulkhead, pytest.raises(BulkheadFull, match="bulkhead 'db'") as caught:
        bulkhead(plain)()
    assert pickle.loads(pickle.dumps(caught.value)).name == "db"


def test_ctrl_c_that_became_an_error_is_no_failure_and_gets_no_fallback():
    breaker = CircuitBreaker()

    @fallback(type)
    @breaker
    def interrupted():
        raise ConnectionError from KeyboardInterrupt()

    with pytest.raises(ConnectionError):
        interrupted()
    assert breaker.statistics().calls == 0


def test_timeout_and_hedge_say_that_they_cannot_interrupt_plain_code():
    for guard in timeout(1), hedge(1):
        with pytest.raises(TypeError, match="cannot interrupt plain code"):
            guard(plain)
    with pytest.raises(TypeError, match="cannot interrupt plain code"), timeout(1):
        pass


def test_threads_and_loops_of_both_kinds_share_one_limit_and_one_breaker():
    bulkhead, breaker, inside, counts = Bulkhead(2), CircuitBreaker(window=3600), [], []

    def work():
        inside.append(1)
        time.sleep(0.0002)
        counts.append(len(inside))
        inside.pop()

    async def task():
        for _ in range(10):
            async with breaker, bulkhead:
                await anyio.sleep(0)
                work()

    async def tasks():
        async with anyio.create_task_group() as group:
            for _ in range(3):
                group.start_soon(task)

    def run(backend):
        if backend is not None:
            return anyio.run(tasks, backend=backend)
        for _ in range(30):
            with breaker, bulkhead:
                work()

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(run, ["asyncio", "trio", None] * 2))
    assert max(counts) <= 2
    assert (len(counts), breaker.statistics().calls, bulkhead.statistics().running) == (180, 180, 0)


@on_every_loop
async def test_cancelling_a_thread_that_waits_costs_no_slot():
    async with Bulkhead(1) as bulkhead, anyio.create_task_group() as group:
        group.start_soon(run_in_thread, bulkhead(plain))
        while not bulkhead.statistics().waiting:
            await anyio.sleep(0.001)
        group.cancel_scope.cancel()
    assert (bulkhead.statistics().running, bulkhead.statistics().waiting) == (0, 0)


@on_every_loop
async def test_plain_code_does_not_block_the_loop_that_holds_the_slot():
    async with Bulkhead(1) as bulkhead:
        with pytest.raises(RuntimeError, match="async with"):
            bulkhead(plain)()
        assert bulkhead.statistics().waiting == 0


def test_a_waiter_whose_loop_has_closed_is_passed_over():
    loop = asyncio.new_event_loop()
    with Bulkhead(1) as bulkhead:
        waiter = bulkhead(double)(1)

        async def begin():
            waiter.send(None)

        loop.run_until_complete(begin())
        loop.close()
    waiter.close()
    assert (bulkhead.statistics().running, bulkhead.statistics().waiting) == (0, 0)


def half_open_breaker():
    breaker = CircuitBreaker()
    breaker.open(0)
    return breaker


def leave_on_a_loop(guard, calls):
    """A loop that has stopped with `calls` inside the guard or waiting for it, and their coroutines."""
    loop = asyncio.new_event_loop()
    coroutines = [guard(asyncio.Event().wait)() for _ in range(calls)]

    async def begin():
        for coroutine in coroutines:
            coroutine.send(None)

    loop.run_until_complete(begin())
    return loop, coroutines


@pytest.mark.parametrize(
    ("make", "calls"),
    [(lambda: Bulkhead(1, queue=2), 3), (AdaptiveLimit, 6), (half_open_breaker, 1)],
    ids=["bulkhead", "adaptive", "probe"],
)
@pytest.mark.parametrize("backend", ["asyncio", "trio", None])
def test_a_closed_loops_tasks_hold_no_slot(make, calls, backend):
    guard = make()
    loop, coroutines = leave_on_a_loop(guard, calls)
    loop.close()
    assert (anyio.run(guard(double), 1, backend=backend) if backend else guard(abs)(-2)) == 2
    for coroutine in coroutines:
        coroutine.close()


def test_a_closed_loops_task_does_not_keep_a_limiters_turn():
    limiter = RateLimiter(1, per=3600)
    assert limiter.try_acquire()
    loop, (coroutine,) = leave_on_a_loop(limiter, 1)
    loop.close()
    limiter.refund(1)
    assert (limiter.try_acquire(), limiter.statistics().waiting) == (True, 0)
    with suppress(RuntimeError):  # its cancel scope has no task to leave
        coroutine.close()


def test_a_task_that_is_collected_after_its_loop_closed_frees_no_slot_of_another():
    bulkhead = Bulkhead(1)
    loop, (coroutine,) = leave_on_a_loop(bulkhead, 1)
    loop.close()
    with bulkhead:
        coroutine.close()
        assert bulkhead.statistics().running == 1


@on_virtual_clock
async def test_a_waiter_notices_that_the_holders_loop_has_closed():
    bulkhead = Bulkhead(1)
    with ThreadPoolExecutor(1) as threads:
        loop, (coroutine,) = threads.submit(leave_on_a_loop, bulkhead, 1).result()
    with anyio.fail_after(60):
        async with anyio.create_task_group() as group:
            group.start_soon(bulkhead(double), 1)
            await anyio.sleep(10)
            assert bulkhead.statistics().waiting == 1
            loop.close()
    coroutine.close()


def test_a_copy_has_its_own_slots():
    bulkhead = Bulkhead(1, queue=0, name="db")
    for other in pickle.loads(pickle.dumps(bulkhead)), copy.deepcopy(bulkhead):
        with bulkhead, other:
            assert other.name == "db"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="platform: no fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_the_slots_and_probes_of_the_parents_threads():
    bulkhead, breaker = Bulkhead(1, queue=0), CircuitBreaker()
    breaker.open(0)
    inside, done = threading.Event(), threading.Event()

    def hold():
        with breaker, bulkhead:
            inside.set()
            done.wait()

    with ThreadPoolExecutor(1) as threads:
        threads.submit(hold)
        inside.wait()
        if (child := os.fork()) == 0:
            with suppress(BaseException), breaker, bulkhead:
                os._exit(0)
            os._exit(1)
        done.set()
    assert os.waitpid(child, 0)[1] == 0
