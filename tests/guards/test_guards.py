import inspect
import math
import traceback
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass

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
    RetryBudget,
    fallback,
    hedge,
    keyed,
    retrying,
    timeout,
)
from cleanstop.testing import cancel_everywhere

each_guard = pytest.mark.parametrize(
    "make",
    [
        lambda: timeout(5),
        CircuitBreaker,
        lambda: RateLimiter(5),
        lambda: Bulkhead(1),
        AdaptiveLimit,
        lambda: hedge(1),
        lambda: fallback(print),
    ],
    ids=["timeout", "breaker", "limiter", "bulkhead", "adaptive", "hedge", "fallback"],
)
masking = pytest.mark.parametrize("mask", [False, True], ids=["plain", "masked"])


async def dead():
    raise ConnectionError


async def nap(seconds=1, mask=False):
    try:
        await anyio.sleep(seconds)
    except anyio.get_cancelled_exc_class() as cancelled:
        if mask:
            raise ConnectionError("masked") from cancelled
        raise


async def unmasked(call):
    """Put back the cancellation that `nap` masked, which `cancel_everywhere` would report as an error."""
    try:
        return await call
    except ConnectionError as error:
        if error.args != ("masked",):
            raise
        raise error.__cause__ from None


async def trip(breaker):
    with pytest.raises(ConnectionError):
        await breaker(dead)()
    assert breaker.state == "open"


@masking
@on_virtual_clock
async def test_a_cancelled_probe_is_given_back_and_proves_nothing(mask):
    run = {}

    async def probe():
        run.update(breaker=CircuitBreaker(min_calls=1, reset_after=0), done=False)
        with suppress(ConnectionError):
            await run["breaker"](dead)()
        await unmasked(run["breaker"](nap)(1, mask))
        run["done"] = True

    async def check():
        assert run["breaker"].state == ("closed" if run["done"] else "half_open")
        if not run["done"] and run["breaker"]._circuit.spell > 2:
            pytest.fail("the cancellation opened the circuit again")
        assert run["breaker"]._circuit.probing == 0

    assert await cancel_everywhere(probe, check)


@masking
@on_virtual_clock
async def test_a_cancelled_call_is_not_counted_by_a_breaker(mask):
    breaker, finished = CircuitBreaker(min_calls=1, window=10**6), []

    async def call():
        async with breaker:
            await nap(1, mask)
        finished.append(1)

    def check():
        assert (breaker.statistics().calls, breaker.statistics().failures) == (len(finished), 0)

    assert await cancel_everywhere(lambda: unmasked(call()), check)


@on_virtual_clock
async def test_cancellation_costs_no_slot():
    bulkhead = Bulkhead(1)

    async def crowd():
        async with anyio.create_task_group() as group:
            for _ in range(3):
                group.start_soon(bulkhead(nap))

    def check():
        assert (bulkhead.statistics().running, bulkhead.statistics().waiting) == (0, 0)

    assert await cancel_everywhere(crowd, check)


@on_virtual_clock
async def test_cancellation_costs_no_token():
    limiter, passed = RateLimiter(1), []

    async def calls():
        for _ in range(3):
            async with limiter:
                passed.append(1)

    def check():
        seen = limiter.statistics()
        assert (seen.acquired, seen.waiting) == (len(passed), 0)

    assert await cancel_everywhere(calls, check)


@masking
@on_virtual_clock
async def test_only_retries_that_start_cost_the_budget(mask):
    budget, retries = RetryBudget(10, window=10**6), []

    async def call():
        attempts = []

        @retrying(budget=budget, wait=1)
        async def flaky():
            retries.extend(attempts[:1])
            attempts.append(1)
            await nap(1, mask)
            await anyio.lowlevel.checkpoint_if_cancelled()  # or the error below would come out as itself
            if len(attempts) < 3:
                raise ConnectionError

        await unmasked(flaky())

    def check():
        assert budget.statistics().retries == len(retries)

    assert await cancel_everywhere(call, check)


def test_a_plain_functions_retry_is_refunded_if_a_hook_ends_the_call():
    budget = RetryBudget()

    @retrying(budget=budget, on_retry=lambda event: 1 / 0)
    def plain():
        raise ConnectionError

    with pytest.raises(ZeroDivisionError):
        plain()
    assert budget.statistics().retries == 0


@masking
@pytest.mark.parametrize("name", ["timeout", "hedge", "fallback"])
@on_virtual_clock
async def test_cancellation_leaves_nothing_running_and_calls_no_handler(name, mask):
    running, handled = [], []

    @{"timeout": timeout(9), "hedge": hedge(1, copies=3), "fallback": fallback(handled.append)}[name]
    async def work():
        running.append(1)
        try:
            await nap(2.5, mask)
        finally:
            running.pop()

    def check():
        assert running == handled == []

    assert await cancel_everywhere(lambda: unmasked(work()), check)


@masking
@on_virtual_clock
async def test_cancellation_closes_an_iteration(mask):
    opened = []

    async def rows(start):
        opened.append(start)
        try:
            for row in range(start, 3):
                await nap(1, mask)
                yield row
                if row == 0:
                    raise ConnectionError
        finally:
            opened.pop()

    async def read():
        async with retrying(wait=1).iterate(rows) as items:
            assert [item async for item in items] == [0, 1, 2]

    def check():
        assert not opened

    assert await cancel_everywhere(lambda: unmasked(read()), check)


@on_virtual_clock
async def test_iterate_does_not_await_what_it_can_iterate():
    class Cursor:
        def __await__(self):
            raise AssertionError

        async def __aiter__(self):
            yield 1

    async with retrying().iterate(lambda start: Cursor()) as items:
        assert [item async for item in items] == [1]


@on_virtual_clock
async def test_attempt_timeout_bounds_one_item_and_timeout_the_iteration():
    async def rows(start):
        yield start
        await anyio.sleep_forever()

    got = []
    with pytest.raises(TimeoutError, match=r"timeout=2\.5"):
        async with retrying(attempt_timeout=1, timeout=2.5, wait=0).iterate(rows) as items:
            async for item in items:
                got.append(item)
    assert got == [0, 1, 2]


@on_every_loop
async def test_a_hedges_loser_has_cleaned_up_before_it_returns():
    log = []

    @hedge(0)
    async def work():
        log.append("start")
        if len(log) == 2:
            return "second"
        try:
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.sleep(0.01)
            log.append("cleaned")

    assert await work() == "second"
    assert log == ["start", "start", "cleaned"]


@on_virtual_clock
async def test_a_small_request_does_not_overtake_a_large_one():
    limiter, served, start = RateLimiter(1, burst=2), [], anyio.current_time()

    async def take(n):
        await limiter.acquire(n)
        served.append((n, anyio.current_time() - start))

    async with anyio.create_task_group() as group:
        group.start_soon(take, 10)
        await anyio.sleep(1)
        group.start_soon(take, 1)
    assert served == [(10, 8), (1, 9)]


@on_virtual_clock
async def test_retrying_waits_until_the_circuit_lets_a_probe_through():
    breaker, events = CircuitBreaker(min_calls=1, reset_after=30), []
    await trip(breaker)
    await anyio.sleep(10)
    await retrying(attempts=2, on_retry=events.append)(breaker(nap))()
    assert [(type(event.error), event.wait) for event in events] == [(CircuitOpen, 20)]
    assert breaker.state == "closed"


@on_virtual_clock
async def test_a_budget_keeps_a_dead_service_from_being_flooded():
    requests = []

    @retrying(attempts=5, budget=RetryBudget(0.2))
    async def request():
        requests.append(1)
        await anyio.sleep(0.01)
        raise ConnectionError

    async with anyio.create_task_group() as group:
        for _ in range(1000):
            group.start_soon(fallback(lambda error: None)(request))
    assert len(requests) == 1200


@masking
@on_virtual_clock
async def test_a_breaker_counts_a_timeout_inside_it_and_one_outside(mask):
    outer, inner = CircuitBreaker(), CircuitBreaker()
    with pytest.raises(ConnectionError if mask else TimeoutError):
        await outer(timeout(1)(inner(nap)))(5, mask)
    assert (outer.statistics().failures, inner.statistics().failures) == (1, 1)


@on_virtual_clock
async def test_a_breaker_does_not_count_another_guards_refusal():
    breaker, bulkhead = CircuitBreaker(min_calls=1), Bulkhead(1, queue=0)
    async with bulkhead:
        with pytest.raises(BulkheadFull):
            await breaker(bulkhead(nap))()
    assert breaker.statistics().calls == 0


@on_virtual_clock
async def test_the_whole_stack_falls_back_once_the_circuit_opens():
    breaker, bulkhead, limiter = CircuitBreaker(min_calls=2), Bulkhead(2), RateLimiter(100)
    call = anyio.sleep_forever
    for guard in [timeout(2), bulkhead, limiter, breaker, hedge(1), retrying(attempts=2), fallback(type)]:
        call = guard(call)
    assert await call() is CircuitOpen
    assert (breaker.statistics().failures, bulkhead.statistics().running) == (2, 0)


@on_virtual_clock
async def test_a_generators_block_closed_by_another_task_ends_its_own_entry():
    breaker = CircuitBreaker(min_calls=1, reset_after=1)

    async def rows():
        async with breaker:
            yield

    async with anyio.create_task_group() as group:
        group.start_soon((old := rows()).asend, None)
    await trip(breaker)
    await anyio.sleep(1)
    async with breaker:  # the probe
        await old.aclose()
    assert breaker.state == "closed"


@on_virtual_clock
async def test_one_guard_nests_and_works_in_exit_stacks():
    limit, ended, start = timeout(3), [], anyio.current_time()

    async def wait(delay):
        await anyio.sleep(delay)
        with pytest.raises(TimeoutError):
            async with limit, AsyncExitStack() as stack:
                await stack.enter_async_context(limit)
                await anyio.sleep_forever()
        ended.append(anyio.current_time() - start)

    async with anyio.create_task_group() as group:
        group.start_soon(wait, 0)
        group.start_soon(wait, 1)
    assert ended == [3, 4]


@each_guard
@on_virtual_clock
async def test_an_error_that_refuses_attributes_comes_through(make):
    @dataclass(frozen=True)
    class Frozen(Exception):
        pass

    @make()
    async def fail():
        raise Frozen

    with pytest.raises(Frozen):
        await fail()


@each_guard
def test_a_guard_keeps_the_signature_and_refuses_generators(make):
    async def generator():
        yield

    assert inspect.signature(make()(nap)) == inspect.signature(nap)
    with pytest.raises(TypeError, match="generator function"):
        make()(generator)
    with pytest.raises(TypeError, match="context manager"):
        make()(asynccontextmanager(generator))


@each_guard
@on_virtual_clock
async def test_an_errors_traceback_has_at_most_two_of_our_frames(make):
    @make()
    async def fail():
        raise KeyError

    with pytest.raises(KeyError) as caught:
        await fail()
    frames = [frame for frame, _ in traceback.walk_tb(caught.tb)]
    assert 1 <= sum(frame.f_globals["__name__"].startswith("cleanstop") for frame in frames) <= 2


@on_virtual_clock
async def test_a_hedge_starts_only_the_copies_that_its_budget_allows():
    budget, started = RetryBudget(0.1, min_retries=0, window=10**6), []

    @hedge(1, copies=3, budget=budget)
    async def work():
        started.append(1)
        await anyio.sleep(5)
        return "done"

    assert [await work() for _ in range(30)] == ["done"] * 30
    assert (len(started), budget.statistics().calls, budget.statistics().retries) == (33, 30, 3)


@on_virtual_clock
async def test_a_hedge_that_was_refused_a_copy_raises_the_first_ones_error():
    @hedge(1, budget=RetryBudget(0, min_retries=0))
    async def work():
        await anyio.sleep(5)
        raise KeyError

    with pytest.raises(KeyError):
        await work()


@on_virtual_clock
async def test_a_cancelled_hedge_pays_only_for_copies_that_started():
    budget, copies = RetryBudget(10, window=10**6), []

    async def call():
        started = []

        @hedge(1, copies=3, budget=budget)
        async def work():
            copies.extend(started[:1])
            started.append(1)
            await anyio.sleep(2.5)

        await work()

    def check():
        assert budget.statistics().retries == len(copies)

    assert await cancel_everywhere(call, check)


@on_virtual_clock
async def test_a_fallback_gets_the_calls_arguments():
    async def spare(error, key, *, fresh):
        return type(error), key, fresh

    @fallback(spare, with_args=True)
    async def get(key, *, fresh):
        raise ConnectionError

    assert await get(1, fresh=True) == (ConnectionError, 1, True)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: timeout(-1), "seconds"),
        (lambda: timeout(nap), "seconds"),
        (lambda: CircuitBreaker(failure_rate=0), "failure_rate"),
        (lambda: CircuitBreaker(failure_rate=50), "failure_rate"),
        (lambda: CircuitBreaker(probes=0), "probes"),
        (lambda: CircuitBreaker(window=0), "window"),
        (lambda: RateLimiter(0), "rate"),
        (lambda: RateLimiter(1, per=0), "per"),
        (lambda: RateLimiter(1, burst=math.nan), "burst"),
        (lambda: Bulkhead(1.5), "limit"),
        (lambda: Bulkhead(1, queue=-1), "queue"),
        (lambda: RetryBudget(-1), "ratio"),
        (lambda: retrying(budget=0.2), "budget"),
        (lambda: hedge("1s"), "after"),
        (lambda: hedge(1, copies=0), "copies"),
        (lambda: hedge(1, budget=0.2), "budget"),
        (lambda: hedge(1, name=1), "name"),
        (lambda: timeout(1, name=1), "name"),
        (lambda: Bulkhead(1, name=1), "name"),
        (lambda: CircuitBreaker(on_change="log"), "on_change"),
        (lambda: CircuitBreaker(on_change=nap), "on_change"),
        (lambda: CircuitBreaker(on_change=lambda: None), "on_change"),
        (lambda: CircuitBreaker().open(-1), "seconds"),
        (lambda: AdaptiveLimit(300), "initial"),
        (lambda: AdaptiveLimit(min=0), "min"),
        (lambda: AdaptiveLimit(min=4, max=3), "max"),
        (lambda: AdaptiveLimit(on=429), "on"),
        (lambda: keyed(Bulkhead(1)), "factory"),
        (lambda: keyed(CircuitBreaker), "factory"),
        (lambda: keyed(Bulkhead, max_keys=0), "max_keys"),
        (lambda: fallback(lambda: None), "handler"),
        (lambda: fallback(print, with_args="yes"), "with_args"),
        (lambda: fallback(nap)(print), "handler"),
        (lambda: fallback("spare"), "handler"),
        (lambda: retrying().iterate([1]), "factory"),
    ],
)
def test_a_bad_argument_is_named(make, name):
    with pytest.raises((TypeError, ValueError), match=f"^{name} must"):
        make()
