"""A resumable ``shard_writer``: its time beside a plain gzip loop, and what grows with the records already written."""

from __future__ import annotations

import gzip
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from .bed import Bed

PAGE = 100  # records for each state

_JOB = """
import asyncio, gzip, os, random, sys, time
from cleanstop import shard_writer

how, folder, count = sys.argv[1], sys.argv[2], int(sys.argv[3])
rng = random.Random(0)
pages = [[b"%s%s\\n" % (rng.randbytes(20).hex().encode(), b"." * 59) for _ in range(100)] for _ in range(100)]

async def plain():
    with gzip.open(folder + "/part-0.gz", "wb", compresslevel=6) as file:
        for number in range(count):
            for record in pages[number % 100]:
                file.write(record)

async def ours():
    async with shard_writer(folder + "/part-{:05}.gz", max_bytes="10MB", marker="DONE", if_exists="resume") as out:
        if how == "resume":
            assert out.state > 0 and not out.finished
            report()
        for number in range(count):
            if how == "write":
                for index, record in enumerate(pages[number % 100], 1):
                    await out.write(record, state=number + 1 if index == 100 else None)
            else:
                await out.write_many(pages[number % 100], state=number + 1)
        if how == "die":
            await out.write_many([])  # waits for the full shards
            report()

def report():
    peak = int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) * 1024
    print(time.perf_counter() - began, time.process_time() - cpu, peak, flush=True)
    os._exit(0)

began, cpu = time.perf_counter(), time.process_time()
asyncio.run(plain() if how == "plain" else ours())
report()
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: float


def _run(how: str, folder: Path, records: int = 0) -> Cost:
    folder.mkdir(exist_ok=True)
    printed = subprocess.check_output([sys.executable, "-c", _JOB, how, folder, str(records // PAGE)])
    return Cost(*map(float, printed.split()))


def writing(bed: Bed) -> dict[str, Cost]:
    """The best run of each way to write a million records of 100 bytes to a real disk."""
    records = bed.scaled(1_000_000)

    def measure(how: str) -> Cost:
        cost = _run(how, bed.disk, records)
        assert sum(len(gzip.decompress(path.read_bytes())) for path in bed.disk.glob("part-*")) == 100 * records
        shutil.rmtree(bed.disk)
        return cost

    rounds = [{how: measure(how) for how in ("plain", "write_many", "write")} for _ in range(bed.rounds)]
    return {how: min(costs[how] for costs in rounds) for how in rounds[0]}


def growth(bed: Bed, records: int) -> tuple[Cost, Cost]:
    """A run that dies after so many records, and the best time of the next until it can write."""
    first = _run("die", bed.disk, max(100_000, bed.scaled(records)))  # at least one whole shard
    resumed = min(_run("resume", bed.disk) for _ in range(3 * bed.rounds))
    shutil.rmtree(bed.disk)
    return first, resumed
