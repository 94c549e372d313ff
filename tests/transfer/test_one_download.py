"""Runs and processes that want one file make one download, with a cache or a shared destination."""

import os
import random
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import anyio
import pytest
from support import on_every_loop
from support.ingestion import contents, noise, sha256
from support.matrix import scaled
from support.platforms import WINDOWS

from cleanstop import Cache, Source, ingest
from cleanstop.testing import Fault

DATA = noise(300_000)


@pytest.fixture(params=["cache", "dest"])
def options(request, tmp_path):
    """`options(n)` is for run number n."""
    if request.param == "cache":
        return lambda n: {"dest": tmp_path / f"out{n}", "cache": Cache(tmp_path / "cache")}
    return lambda n: {"dest": tmp_path / "out"}


async def requested(server, count=1):
    while len(server.requests) < count:
        await anyio.sleep(0.005)


@contextmanager
def python(*arguments, **options):
    with subprocess.Popen([sys.executable, *map(str, arguments)], **options) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("lock_files", [False, True])
@on_every_loop
@pytest.mark.storm
async def test_runs_share_the_work_and_leave_only_the_dataset(server, options, lock_files, monkeypatch):
    if lock_files:
        monkeypatch.setattr(sys, "maxsize", 2**31 - 1)  # as on any system but 64-bit Linux
    files = {f"{number % 3}/{number}": noise(10, number) for number in range(20)}
    for name, data in files.items():
        server.put(name, data)
        server.always(name, Fault(delay=0.02))
    sources = [Source(server.url(name), name, checksum=sha256(data)) for name, data in files.items()]
    async with anyio.create_task_group() as group:
        for n in range(4):
            group.start_soon(lambda n=n: ingest(sources, **options(n), durable=False))
    assert sorted(request.name for request in server.requests) == sorted(files)
    assert all(contents(options(n)["dest"]) == files for n in range(4))


@pytest.mark.storm
async def test_a_slow_holder_is_waited_for(server, options, sizes):
    sizes(holder_timeout=0.4)
    server.put("a", DATA)
    server.always("a", Fault(rate=400_000))
    async with anyio.create_task_group() as group:
        for n in range(2):
            group.start_soon(lambda n=n: ingest(Source(server.url("a"), checksum=sha256(DATA)), **options(n)))
    assert len(server.requests) == 1


@pytest.mark.parametrize("fate", ["killed", "stopped"])
@pytest.mark.storm
async def test_one_waiter_takes_over_from_a_holder_that_dies_or_hangs(server, options, sizes, fate):
    if fate == "stopped":
        if WINDOWS:
            pytest.skip("Windows has no SIGSTOP")
        sizes(holder_timeout=0.4)
    server.put("a", DATA)
    server.script("a", Fault(stall_after=1000))
    flags = ["-o", options(0)["dest"], *(["--cache", options(0)["cache"].dir] if "cache" in options(0) else [])]
    with python("-m", "cleanstop", "fetch", "-q", server.url("a"), "--checksum", sha256(DATA), *flags) as holder:
        await requested(server)
        async with anyio.create_task_group() as group:
            for n in (1, 2, 3):
                group.start_soon(lambda n=n: ingest(Source(server.url("a"), checksum=sha256(DATA)), **options(n)))
            holder.kill() if fate == "killed" else holder.send_signal(signal.SIGSTOP)
    assert len(server.requests) == 2
    assert all((options(n)["dest"] / "a").read_bytes() == DATA for n in (1, 2, 3))


WORKER = """
import asyncio, os, random, sys
from pathlib import Path
from cleanstop import Cache, Source, download

seed, base, root, max_size, *checksums = sys.argv[1:]
cache, choice = Cache(Path(root, "cache"), max_size=int(max_size)), random.Random(seed)


async def use(number):
    expected = random.Random(number).randbytes(100_000 * (1 + number % 4))
    source = Source(base + str(number), checksum=choice.choice([None, checksums[number]]))
    if choice.random() < 0.5:
        async with cache.open(source) as path:
            await asyncio.sleep(choice.random() / 20)
            assert path.read_bytes() == expected
    else:
        result = await download(source, Path(root, "out", seed, str(number)), cache=cache)
        assert result.path.read_bytes() == expected


async def main():
    while not os.path.exists(Path(root, "stop")):
        task = asyncio.create_task(use(choice.randrange(len(checksums))))
        await asyncio.wait([task], timeout=choice.choice([60, choice.random() / 30]))
        task.cancel()
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()
            print(flush=True)


asyncio.run(main())
"""


@pytest.mark.slow
def test_eight_processes_share_a_small_cache_under_cancellation_and_kills(server, tmp_path):
    files = [noise(100_000 * (1 + number % 4), number) for number in range(10)]
    for number, data in enumerate(files):
        server.put(str(number), data)
    limit, choice, cache = 800_000, random.Random(0), Cache(tmp_path / "cache")
    with ExitStack() as stack:

        def start(seed):
            arguments = [seed, server.url(""), tmp_path, limit, *map(sha256, files)]
            return stack.enter_context(python("-c", WORKER, *arguments, stdout=subprocess.PIPE))

        workers = [start(seed) for seed in range(8)]
        for seed in range(8, 8 + scaled(20)):
            victim = workers.pop(0)
            assert victim.stdout.readline(), "it failed before it had used a file"
            time.sleep(choice.random() / 10)
            assert victim.poll() is None
            victim.kill()
            victim.wait()
            workers.append(start(seed))
        assert all(worker.stdout.readline() for worker in workers)
        (tmp_path / "stop").touch()
        assert [worker.wait(60) for worker in workers] == [0] * 8
    entries = anyio.run(cache.entries)
    assert 0 < sum(entry.size for entry in entries) <= limit
    assert all(sha256(entry.path.read_bytes()) == entry.checksum for entry in entries)
    for path in (tmp_path / "out").glob("*/[0-9]"):
        assert path.read_bytes() == files[int(path.name)]
    anyio.run(lambda: cache.prune(max_size=0))
    assert [name for _, _, names in os.walk(cache.dir) for name in names] == []
