"""Seeded runs of each guard beside a model that shares no code with it. Times are whole seconds, so exact."""

import random
from collections import Counter
from contextlib import asynccontextmanager

import anyio
import pytest
from support import on_virtual_clock

from cleanstop import Bulkhead, CircuitBreaker, RateLimiter, RetryBudget, fallback, hedge, retrying, timeout

seeded = pytest.mark.parametrize("seed", range(4))
ERRORS = {"fail": ConnectionError, "other": KeyError}


async def settle():
    for _ in range(12):
        await anyio.lowlevel.checkpoint()


class Call:
    """Waits inside `guard` until it is told how to end."""

    def __init__(self, group, guard, as_block=False):
        self.state, self.runs, self.ending = "waiting", 0, None
        self.scope, self.told = anyio.CancelScope(), anyio.Event()
        group.start_soon(self.run, guard, as_block)

    async def body(self):
        self.state = "running"
        self.runs += 1
        try:
            await self.told.wait()
        finally:
            if self.ending == "masked":
                raise ConnectionError
        if self.ending in ERRORS:
            self.told = anyio.Event()
            raise ERRORS[self.ending]

    async def run(self, guard, as_block):
        with self.scope:
            try:
                if as_block:
                    async with guard:
                        await self.body()
                else:
                    await guard(self.body)()
                self.state = "done"
            except Exception as error:
                self.state = type(error).__name__

    def end(self, ending):
        self.ending = ending
        self.scope.cancel() if ending in ("cancel", "masked") else self.told.set()


@asynccontextmanager
async def calls():
    async with anyio.create_task_group() as group:
        yield group
        group.cancel_scope.cancel()


@seeded
@on_virtual_clock
async def test_bulkhead_is_a_queue(seed):
    rng, bulkhead, line, rejected = random.Random(seed), Bulkhead(2, queue=3), [], 0
    async with calls() as group:
        for _ in range(150):
            if not line or rng.random() < 0.65:
                call = Call(group, bulkhead, rng.random() < 0.5)
                await settle()
                if len(line) == 5:
                    rejected += 1
                    assert call.state == "BulkheadFull"
                else:
                    line.append(call)
            else:
                for call in rng.sample(line, min(len(line), rng.randint(1, 2))):  # two at once race for the hand-over
                    call.end(rng.choice(["ok", "fail", "cancel", "masked"]) if call.runs else "cancel")
                    line.remove(call)
                await settle()
            assert [call.state for call in line] == (["running"] * 2 + ["waiting"] * 3)[: len(line)]
            seen = bulkhead.statistics()
            assert (seen.running, seen.waiting, seen.rejected) == (len(line[:2]), len(line[2:]), rejected)
    assert rejected


@seeded
@on_virtual_clock
async def test_limiter_is_a_bucket_with_a_queue(seed):
    rng, limiter, line, tokens, passed = random.Random(seed), RateLimiter(1, burst=3), [], 3, 0
    async with calls() as group:
        for _ in range(150):
            step = rng.choice(["call", "call", "tick", "tick", "cancel"])
            if step == "call":
                line.append(Call(group, limiter, rng.random() < 0.5))
            elif step == "tick":
                await anyio.sleep(1)
                tokens = min(3, tokens + 1)
            elif line:
                line.pop(rng.randrange(len(line))).end("cancel")
            await settle()
            while line and tokens:
                assert line.pop(0).state == "running"
                tokens, passed = tokens - 1, passed + 1
            assert not any(call.runs for call in line)
            seen = limiter.statistics()
            assert (seen.available, seen.waiting, seen.acquired) == (tokens, len(line), passed)


@seeded
@on_virtual_clock
async def test_breaker_follows_its_three_states(seed):
    rng, breaker = random.Random(seed), CircuitBreaker(min_calls=3, window=10, reset_after=3, probes=2)
    state, time, opened, history, good, visited = "closed", 0, 0, [], 0, set()
    running, counted = [], set()  # the second holds those admitted since the last change of state
    async with calls() as group:
        for _ in range(400):
            before, step = state, rng.choice(["call", "call", "end", "end", "tick"])
            if step == "call":
                call = Call(group, breaker, rng.random() < 0.5)
                await settle()
                admitted = state == "closed" or (state == "half_open" and len(counted) + good < 2)
                assert call.state == ("running" if admitted else "CircuitOpen")
                if admitted:
                    running.append(call)
                    counted.add(call)
            elif step == "tick":
                await anyio.sleep(1)
                time += 1
                history = [(at, failed) for at, failed in history if time - at < 10]
                if state == "open" and time - opened >= 3:
                    state = "half_open"
            elif running:
                call = running.pop(rng.randrange(len(running)))
                call.end(ending := rng.choice(["ok", "other", "fail", "fail", "cancel", "masked"]))
                await settle()
                if call in counted and ending not in ("cancel", "masked"):
                    if state == "closed":
                        history.append((time, ending == "fail"))
                        if 3 <= len(history) <= 2 * sum(failed for _, failed in history):
                            state = "open"
                    elif ending == "fail":
                        state = "open"
                    elif (good := good + 1) == 2:
                        state = "closed"
                counted.discard(call)
            if state != before:
                opened, history, good, counted = time, [], 0, set()
            visited.add(state)
            assert breaker.state == state
            if state == "closed":
                seen = breaker.statistics()
                assert (seen.calls, seen.failures) == (len(history), sum(failed for _, failed in history))
    assert len(visited) == 3


@seeded
@on_virtual_clock
async def test_budget_is_a_ledger(seed):
    rng, budget = random.Random(seed), RetryBudget(0.5, min_retries=1, window=5)
    policy = retrying(budget=budget, wait=10_000)
    time, made, waiting, refused = 0, [], {}, 0
    async with calls() as group:
        for _ in range(200):
            step = rng.choice(["ok", "fail", "fail", "masked", "tick", "cancel a wait"])
            if step == "tick":
                await anyio.sleep(1)
                time += 1
            elif step == "cancel a wait":
                if waiting:
                    (call := rng.choice(list(waiting))).end("cancel")
                    del waiting[call]
            else:
                call = Call(group, policy)
                await settle()
                call.end(step)
                made.append(time)
            recent = sum(time - at < 5 for at in made)
            if step == "fail":
                if sum(time - at < 5 for at in waiting.values()) < max(1, recent // 2):
                    waiting[call] = time
                else:
                    refused += 1
            await settle()
            seen, retries = budget.statistics(), sum(time - at < 5 for at in waiting.values())
            assert (seen.calls, seen.retries, seen.refused) == (recent, retries, refused)
    assert refused


async def outcome_of(fn, cancel_at):
    start, outcome = anyio.current_time(), "cancelled"
    with anyio.move_on_after(cancel_at):
        try:
            outcome = await fn()
        except Exception as error:
            outcome = type(error), *error.args[: not isinstance(error, TimeoutError)]
    return anyio.current_time() - start, outcome


@seeded
@on_virtual_clock
async def test_timeout_and_fallback_end_with_whatever_comes_first(seed):
    rng = random.Random(seed)
    for _ in range(60):
        takes, limit, cancel_at = rng.sample(range(1, 9), 3)
        ending = rng.choice(["ok", "fail", "other"])

        @timeout(limit)
        async def work(takes=takes, ending=ending):
            await anyio.sleep(takes)
            if ending in ERRORS:
                raise ERRORS[ending]
            return "ok"

        first = min(takes, limit, cancel_at)
        own = (ERRORS[ending],) if ending in ERRORS else "ok"
        expected = {takes: own, limit: (TimeoutError,), cancel_at: "cancelled"}[first]
        assert await outcome_of(work, cancel_at) == (first, expected)
        expected = "spare" if expected in [(TimeoutError,), (ConnectionError,)] else expected
        assert await outcome_of(fallback(lambda error: "spare")(work), cancel_at) == (first, expected)


@seeded
@on_virtual_clock
async def test_hedge_ends_with_the_first_success_or_the_last_failure(seed):
    rng = random.Random(seed)
    for _ in range(60):
        # Each copy has its own last digit, so that no two events coincide.
        plan = [(10 * rng.randrange(5) + n + 1, rng.random() < 0.5) for n in range(3)]
        cancel_at, counts = 10 * rng.randrange(8) + 5, Counter()

        @hedge(10, copies=3)
        async def work(plan=plan, counts=counts):
            takes, succeeds = plan[number := counts["started"]]
            counts["started"] += 1
            try:
                await anyio.sleep(takes)
            finally:
                counts["ended"] += 1
            if not succeeds:
                raise ConnectionError(number)
            return number

        ends, expected = {}, "cancelled"
        for time in range(cancel_at + 1):
            if time in (0, 10, 20):
                ends[time + plan[time // 10][0]] = time // 10
            if (number := ends.pop(time, None)) is not None and (plan[number][1] or not ends):
                expected = number if plan[number][1] else (ConnectionError, 0)
                break
        assert await outcome_of(work, cancel_at) == (time, expected)
        assert counts["started"] == counts["ended"] == min(3, time // 10 + 1)


@seeded
@on_virtual_clock
async def test_iterate_delivers_each_item_once_until_attempts_run_out(seed):
    rng = random.Random(seed)
    for _ in range(30):
        breaks = sorted(rng.choices(range(8), k=rng.randrange(6)))
        left, asked, got, gave_up = breaks.copy(), [], [], False

        async def rows(start, left=left, asked=asked):
            asked.append(start)
            for row in range(start, 8):
                if left and left[0] == row:
                    raise ConnectionError(left.pop(0))
                yield row

        try:
            async with retrying(attempts=4).iterate(rows) as items:
                async for item in items:
                    got.append(item)
        except ConnectionError:
            gave_up = True
        assert gave_up == (len(breaks) >= 4)
        assert got == list(range(breaks[3] if gave_up else 8))
        assert asked == [0, *breaks[:3]]
