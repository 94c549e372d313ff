"""Saving a checkpoint of 1 GiB on a real disk."""

from __future__ import annotations

import os
import random
import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from cleanstop import sync

from .bed import MIB, Bed, best_of


def saves(bed: Bed) -> dict[str, float]:
    """Seconds for a ``plain`` write and sync, for ``save``, and until ``save_later`` returns."""
    block, blocks = random.Random(0).randbytes(16 * MIB), bed.scaled(64)

    def write(folder: Path, *, synced: bool = False) -> None:
        with (folder / "model.pt").open("wb") as file:
            for _ in range(blocks):
                file.write(block)
            if synced:
                file.flush()
                os.fsync(file.fileno())

    def plain() -> float:
        start = time.perf_counter()
        write(bed.disk, synced=True)
        return time.perf_counter() - start

    def ours(*, later: bool) -> float:
        with sync.checkpoints(bed.disk) as run:
            start = time.perf_counter()
            if later:
                run.save_later(1, write)
            else:
                with run.save(1) as folder:
                    write(folder)
            return time.perf_counter() - start

    def seconds(measure: Callable[[], float]) -> float:
        bed.disk.mkdir(exist_ok=True)
        os.sync()
        took = measure()
        assert [path.stat().st_size for path in bed.disk.rglob("model.pt")] == [blocks * len(block)]
        shutil.rmtree(bed.disk)
        return took

    ways = {"plain": plain, "save": partial(ours, later=False), "save_later": partial(ours, later=True)}
    return best_of({name: partial(seconds, way) for name, way in ways.items()}, bed.rounds, once={"save_later"})
