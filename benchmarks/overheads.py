"""What the library costs inside a process, beside its peers."""

from __future__ import annotations

import asyncio
import gc
import os
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import aiofiles
import backoff
import opnieuw
import stamina
import tenacity

import cleanstop

from .bed import best_of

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


def call() -> dict[str, float]:
    """Seconds for a decorated call that succeeds."""

    async def measure(decorator: Callable[[Any], Any], calls: int = 20_000) -> float:
        @decorator
        async def one() -> int:
            return 1

        total, start = 0, time.perf_counter()
        for _ in range(calls):
            total += await one()
        assert total == calls
        return (time.perf_counter() - start) / calls

    return best_of({name: lambda each=each: asyncio.run(measure(each)) for name, each in DECORATORS.items()}, 7)


def timed_call() -> dict[str, float]:
    """Seconds for a call that succeeds within a time-out."""

    async def one() -> int:
        return 1

    async def native() -> int:
        async with asyncio.timeout(60):
            return await one()

    async def measure(fn: Any, calls: int = 20_000) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            await fn()
        return (time.perf_counter() - start) / calls

    contenders = {"cleanstop": cleanstop.retrying(timeout=60)(one), "asyncio.timeout": native}
    return best_of({name: lambda each=each: asyncio.run(measure(each)) for name, each in contenders.items()}, 7)


def waiting() -> dict[str, float]:
    """Bytes for each task that has failed once and waits to retry, the task itself included."""

    async def measure(decorator: Callable[[Any], Any], tasks: int = 10_000) -> float:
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


def writes(folder: Path) -> dict[str, float]:
    """Seconds for a million writes of 100 bytes."""
    line, path = b"x" * 99 + b"\n", folder / "lines"

    async def measure(opener: Any) -> float:
        start = time.perf_counter()
        async with opener(path, "wb") as file:
            for _ in range(1_000_000):
                await file.write(line)
        seconds = time.perf_counter() - start
        assert path.read_bytes() == line * 1_000_000
        path.unlink()
        return seconds

    ours = best_of({"cleanstop": lambda: asyncio.run(measure(cleanstop.atomic_write))})
    return ours | {"aiofiles": asyncio.run(measure(aiofiles.open))}  # a minute is steady enough to run once


def importing() -> dict[str, float]:
    """Seconds for an import, after ``import asyncio``."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}

    def measure(module: str) -> float:
        code = f"import asyncio, time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
        return float(subprocess.check_output([sys.executable, "-c", code], env=environment))

    return best_of({name: partial(measure, name) for name in ("cleanstop", "tenacity")}, 15)
