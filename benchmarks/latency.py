"""How soon a cancellation ends a run, and how long a run holds the event loop."""

from __future__ import annotations

import asyncio
import contextlib
import gzip
import os
import random
import shutil
import statistics
import time
from collections.abc import Callable, Coroutine
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import cleanstop

from . import peers
from .bed import MIB, Bed, best_of, digest
from .transfers import FAST, USUAL

_FILES = 16
_TRIALS = 20


def p99(values: list[float]) -> float:
    return statistics.quantiles(values, n=100, method="inclusive")[98]


def _copies(bed: Bed, name: str) -> list[cleanstop.Source]:
    return [cleanstop.Source(f"{bed.base}copies/{number}/{name}", f"{number}-{name}") for number in range(_FILES)]


def _open_in(folder: Path) -> list[str]:
    links = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
    return [link for link in links if link.startswith(str(folder))]


def cancellation(bed: Bed) -> list[float]:
    """Seconds from ``cancel()`` to the ended task, with 16 files of 64 MiB under way, at random instants."""
    bed.serve("shard.bin", bed.scaled(64 * MIB))
    sources, out, rng = _copies(bed, "shard.bin"), bed.memory, random.Random(0)

    async def measure() -> list[float]:
        durations, samples = [], []
        for _ in range(2):  # the first also loads modules
            start = time.perf_counter()
            await cleanstop.ingest(sources, out)
            durations.append(time.perf_counter() - start)
            shutil.rmtree(out)
        while len(samples) < bed.scaled(_TRIALS):
            task = asyncio.create_task(cleanstop.ingest(sources, out))
            await asyncio.sleep(rng.uniform(0, min(durations)))
            start = time.perf_counter()
            if task.cancel():
                await asyncio.wait([task])
                samples.append(time.perf_counter() - start)
            assert not _open_in(out) and all(digest(path) == bed.sha256["shard.bin"] for path in out.glob("*"))
            shutil.rmtree(out, ignore_errors=True)
        return samples

    with mock.patch.dict(os.environ, SSL_CERT_FILE=bed.ca, NO_PROXY="*", no_proxy="*"):
        return asyncio.run(measure())


async def _lateness(task: asyncio.Task[Any]) -> list[float]:
    """How late each timer of 1 ms fires until ``task`` is done."""
    samples = []
    while not task.done():
        start = time.perf_counter()
        await asyncio.sleep(0.001)
        samples.append(max(0.0, time.perf_counter() - start - 0.001))
    return samples


def timer_lateness(bed: Bed) -> dict[str, float]:
    """The p99 of a 1 ms timer's lateness beside 16 downloads of 32 MiB: ours, and those of the usual loop."""
    bed.serve("part.bin", bed.scaled(32 * MIB))
    # The usual loop names a file after the end of its URL.
    urls = [f"{bed.base}copies/{number}/part.bin?{number}" for number in range(_FILES)]

    def late(fetch: Callable[[], Coroutine[Any, Any, object]]) -> float:
        async def measure() -> list[float]:
            task = asyncio.create_task(fetch())
            samples = await _lateness(task)
            task.result()
            return samples

        bed.memory.mkdir(exist_ok=True)
        with contextlib.chdir(bed.memory):
            samples = asyncio.run(measure())
        assert [digest(path) for path in bed.memory.glob("*")] == [bed.sha256["part.bin"]] * _FILES
        shutil.rmtree(bed.memory)
        return p99(samples)

    contenders = {
        FAST: partial(late, lambda: cleanstop.ingest(_copies(bed, "part.bin"), bed.memory, engine="fast")),
        USUAL: partial(late, lambda: peers.usual(urls)),
    }
    with mock.patch.dict(os.environ, SSL_CERT_FILE=bed.ca, NO_PROXY="*", no_proxy="*"):
        return best_of(contenders, bed.rounds)


def loop_holds(bed: Bed) -> list[float]:
    """How late a 1 ms timer fires while 16 gzipped files of 64 MiB are fetched and decompressed."""
    text = random.Random(0).randbytes(bed.scaled(32 * MIB)).hex().encode()
    (bed.root / "www").mkdir(exist_ok=True)
    (bed.root / "www" / "rows.gz").write_bytes(gzip.compress(text, 1))

    async def measure() -> list[float]:
        task = asyncio.create_task(cleanstop.ingest(_copies(bed, "rows.gz"), bed.memory, decompress=True))
        samples = await _lateness(task)
        assert [result.path.read_bytes() == text for result in task.result().done] == [True] * _FILES
        shutil.rmtree(bed.memory)
        return samples

    with mock.patch.dict(os.environ, SSL_CERT_FILE=bed.ca, NO_PROXY="*", no_proxy="*"):
        return asyncio.run(measure())
