"""A cache hit, for a small file and a large one."""

from __future__ import annotations

import asyncio
import shutil
import time
from functools import partial

import cleanstop

from .bed import MIB, Bed, best_of, digest


def hits(bed: Bed) -> dict[str, float]:
    """Seconds to ``download`` a cached file of 1 MiB, and one of 1 GiB, onto the cache's own disk."""
    cache = cleanstop.Cache(bed.root / "cache")

    async def measure(name: str) -> float:
        source = cleanstop.Source(bed.root / "www" / name, checksum=bed.sha256[name])
        start = time.perf_counter()
        await cleanstop.download(source, bed.disk / name, cache=cache)
        return time.perf_counter() - start

    def seconds(name: str, *, check: bool = False) -> float:
        took = asyncio.run(measure(name))
        assert not check or digest(bed.disk / name) == bed.sha256[name]
        shutil.rmtree(bed.disk)
        return took

    sizes = {"cached-small": MIB, "cached-large": bed.scaled(1024) * MIB}
    for name, size in sizes.items():
        bed.serve(name, size)
        seconds(name, check=True)  # fills the cache
    took = best_of({name.removeprefix("cached-"): partial(seconds, name) for name in sizes}, 10 * bed.rounds)
    shutil.rmtree(cache.dir)
    return took
