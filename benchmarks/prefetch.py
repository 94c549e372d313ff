"""``prefetching``: how long a slow consumer waits, and the memory for a short and a long dataset."""

from __future__ import annotations

import sys

from .bed import MIB, Bed

_CONSUMER = """
import sys, time
from cleanstop import sync

url, count, size, pause = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4])
began, waits = time.perf_counter(), []
with sync.prefetching(map(url.format, range(count)), budget=8 * size, dir=".") as files:
    asked = began
    for result in files:
        waits.append(time.perf_counter() - asked)
        assert result.path.stat().st_size == size
        time.sleep(pause)
        asked = time.perf_counter()
    assert len(waits) == count
print(sum(waits) / (time.perf_counter() - began), waits[0])
"""


def _consume(bed: Bed, count: int, size: int, pause: float) -> int:
    bed.serve(name := f"shard-{size}", size)
    command = [sys.executable, "-c", _CONSUMER, f"{bed.base}copies/{{}}/{name}", count, size, pause]
    return bed.run(command, bed.memory, {}).peak_bytes


def waiting(bed: Bed) -> tuple[float, float]:
    """The share of its time that a consumer of 40 shards waits, from the start; and the seconds for the first."""
    _consume(bed, bed.scaled(40), 8 * MIB, 0.3)
    share, first = map(float, bed.output.read_bytes().split()[:2])
    return share, first


def peak_memory(bed: Bed) -> tuple[int, int]:
    """Peak bytes for 400 and for 4,000 files."""
    return _consume(bed, bed.scaled(400), 16 << 10, 0), _consume(bed, bed.scaled(4000), 16 << 10, 0)
