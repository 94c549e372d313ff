import logging
import math
from contextlib import suppress

import anyio
import pytest
from support import on_every_loop, on_virtual_clock

from cleanstop import Bulkhead, CircuitBreaker, CircuitOpen, hedge, retrying, timeout

our_time_outs = pytest.mark.parametrize(
    "limit",
    [timeout(0.01), retrying(attempts=1, attempt_timeout=0.01), retrying(timeout=0.01)],
    ids=["timeout", "attempt_timeout", "retrying_timeout"],
)


def fail(breaker, error=None):
    with suppress(ConnectionError), breaker:
        raise error or ConnectionError()


@our_time_outs
@on_every_loop
async def test_our_time_out_around_a_breaker_is_a_failure(limit):
    breaker = CircuitBreaker(min_calls=1)
    with pytest.raises(TimeoutError):
        await limit(breaker(anyio.sleep_forever))()
    with pytest.raises(CircuitOpen) as caught, breaker:
        pass
    assert isinstance(caught.value.__cause__, TimeoutError)


@our_time_outs
@on_every_loop
async def test_our_time_out_around_a_hedge_is_a_failure(limit):
    breaker = CircuitBreaker()
    with pytest.raises(TimeoutError):
        await limit(hedge(60)(breaker(anyio.sleep_forever)))()
    assert breaker.statistics().failures == 1


@our_time_outs
@on_every_loop
async def test_a_time_out_in_another_guards_queue_is_not_counted(limit):
    breaker, bulkhead = CircuitBreaker(), Bulkhead(1)
    async with bulkhead:
        with pytest.raises(TimeoutError):
            await limit(breaker(bulkhead(anyio.sleep_forever)))()
    assert breaker.statistics().calls == 0


@on_every_loop
async def test_a_cancellation_under_our_time_out_is_not_counted():
    breaker = CircuitBreaker()
    async with timeout(60):
        with anyio.move_on_after(0.01):
            await breaker(anyio.sleep_forever)()
    assert breaker.statistics().calls == 0


@on_every_loop
async def test_a_hedges_loser_is_not_counted():
    breaker, waits = CircuitBreaker(), [0, 60]

    @timeout(60)
    @hedge(0)
    @breaker
    async def work():
        await anyio.sleep(waits.pop())

    await work()
    assert (breaker.statistics().calls, breaker.statistics().failures) == (1, 0)


@on_virtual_clock
async def test_open_and_reset_by_hand_are_announced():
    changes = []
    breaker = CircuitBreaker(reset_after=10, on_change=lambda old, new: changes.append((old, new, breaker.state)))
    breaker.open()
    with pytest.raises(CircuitOpen, match=r"open\(\) was called"), breaker:
        pass
    await anyio.sleep(10)
    assert breaker.state == "half_open"
    breaker.open(math.inf)
    await anyio.sleep(10**6)
    with pytest.raises(CircuitOpen) as caught, breaker:
        pass
    assert caught.value.retry_after == 10
    breaker.reset()
    breaker.reset()
    states = ["closed", "open", "half_open", "open", "closed"]
    assert changes == list(zip(states, states[1:], states[1:], strict=False))


def test_reset_forgets_earlier_calls_and_those_still_running():
    breaker = CircuitBreaker()
    fail(breaker)
    with suppress(ConnectionError), breaker:
        breaker.reset()
        raise ConnectionError
    assert breaker.statistics().calls == 0


def test_a_refusal_has_the_name_and_the_last_failure():
    breaker, last = CircuitBreaker(min_calls=3, name="db"), ConnectionError("last")
    fail(breaker)
    fail(breaker, last)
    with breaker:  # the call that opens it is a success
        pass
    with pytest.raises(CircuitOpen, match="the circuit 'db' is open") as caught, breaker:
        pass
    assert (caught.value.name, caught.value.__cause__) == ("db", last)


def test_an_on_change_that_fails_costs_no_result_or_probe(caplog):
    breaker = CircuitBreaker(min_calls=1, reset_after=0, on_change=lambda old, new: 1 / 0)
    fail(breaker)
    assert breaker(abs)(-1) == 1
    assert breaker.state == "closed"
    assert sum(record.levelno == logging.ERROR for record in caplog.records) == 3


@on_virtual_clock
async def test_refused_calls_come_back_in_turn_and_the_first_as_soon_as_it_may():
    breaker, served = CircuitBreaker(min_calls=100, window=1), []
    for _ in range(100):
        fail(breaker)
    start = anyio.current_time()

    @retrying
    @breaker
    async def call():
        served.append(anyio.current_time() - start)

    async with anyio.create_task_group() as group:
        for _ in range(40):
            group.start_soon(call)
    assert served == pytest.approx([30 + turn / 20 for turn in range(40)])  # a fifth of 100 calls a second


@on_virtual_clock
async def test_a_call_that_would_have_no_time_left_does_not_wait_to_be_the_probe():
    breaker = CircuitBreaker()
    breaker.open(9.99)
    with pytest.raises(CircuitOpen):
        await retrying(timeout=10)(breaker(anyio.sleep))(0.05)
    await retrying(timeout=12)(breaker(anyio.sleep))(0.05)
    assert breaker.state == "closed"
