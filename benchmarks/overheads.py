"""What the library costs inside a process, beside its peers."""

from __future__ import annotations

import asyncio
import gc
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import backoff
import opnieuw
import stamina
import tenacity

import cleanstop

from .bed import Bed, best_of

_WAIT = 3600
DECORATORS: dict[str, Callable[[Any], Any]] = {
    "cleanstop": cleanstop.retrying(on=ConnectionError, wait=_WAIT),
    "opnieuw": opnieuw.retry(retry_on_exceptions=ConnectionError, max_calls_total=5),
    "backoff": backoff.on_exception(backoff.expo, ConnectionError, max_tries=5),
    "stamina": stamina.retry(on=ConnectionError, attempts=5),
    "tenacity": tenacity.retry(
        retry=tenacity.retry_if_exception_type(ConnectionError),
        stop=tenacity.stop_after_attempt(5),
        wait=tenacity.wait_fixed(_WAIT),
    ),
}


def call(bed: Bed) -> dict[str, float]:
    """Seconds for a decorated call that succeeds."""
    calls = bed.scaled(20_000)

    async def measure(decorator: Callable[[Any], Any]) -> float:
        @decorator
        async def one() -> int:
            return 1

        total, start = 0, time.perf_counter()
        for _ in range(calls):
            total += await one()
        assert total == calls
        return (time.perf_counter() - start) / calls

    return best_of({name: lambda each=each: asyncio.run(measure(each)) for name, each in DECORATORS.items()}, 7)


def timed_call(bed: Bed) -> dict[str, float]:
    """Seconds for a call that succeeds within a time-out."""
    calls = bed.scaled(20_000)

    async def one() -> int:
        return 1

    async def native() -> int:
        async with asyncio.timeout(60):
            return await one()

    async def measure(fn: Any) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            await fn()
        return (time.perf_counter() - start) / calls

    contenders = {"cleanstop": cleanstop.retrying(timeout=60)(one), "asyncio.timeout": native}
    return best_of({name: lambda each=each: asyncio.run(measure(each)) for name, each in contenders.items()}, 7)


def guarded_call(bed: Bed) -> dict[str, float]:
    """Seconds that a guard with no contention adds to a call, beside what ``@retrying`` adds."""
    calls = bed.scaled(20_000)

    async def one() -> int:
        return 1

    async def measure(fn: Any) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            await fn()
        return (time.perf_counter() - start) / calls

    contenders = {
        "bare": one,
        "retrying": DECORATORS["cleanstop"](one),
        "Bulkhead": cleanstop.Bulkhead(8)(one),
        "AdaptiveLimit": cleanstop.AdaptiveLimit()(one),
        "CircuitBreaker": cleanstop.CircuitBreaker()(one),
        "RateLimiter": cleanstop.RateLimiter(1e9)(one),
        "fallback": cleanstop.fallback(repr)(one),
    }
    times = best_of({name: lambda each=each: asyncio.run(measure(each)) for name, each in contenders.items()}, 7)
    bare = times.pop("bare")
    return {name: seconds - bare for name, seconds in times.items()}


def waiting(bed: Bed) -> dict[str, float]:
    """Bytes for each task that has failed once and waits to retry, the task itself included."""
    tasks = bed.scaled(10_000)

    async def measure(decorator: Callable[[Any], Any]) -> float:
        failures = 0

        @decorator
        async def fail() -> None:
            nonlocal failures
            failures += 1
            raise ConnectionError("refused")

        tracemalloc.start()
        running = [asyncio.create_task(fail()) for _ in range(tasks)]
        for _ in range(10):
            await asyncio.sleep(0)
        gc.collect()
        used = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert failures == tasks and not any(task.done() for task in running)
        return used / tasks

    return {name: asyncio.run(measure(DECORATORS[name])) for name in ("cleanstop", "tenacity")}
