"""A cache hit, beside a plain copy of the file."""

from __future__ import annotations

import shutil

from .bed import MIB, Bed, fetch

CP = "cp, then sync"


def hit(bed: Bed) -> dict[str, float]:
    """Seconds to put a cached file of 256 MiB on the cache's own disk, for good."""
    url = bed.serve("medium.bin", bed.scaled(256 * MIB))
    expected = {"medium.bin": bed.sha256["medium.bin"]}
    options = ["--checksum", expected["medium.bin"], f"--cache={bed.root}/cache"]
    bed.run(fetch(url, *options), bed.disk, expected)  # fills the cache
    commands = {
        "cleanstop": fetch(f"{bed.base}absent/medium.bin", *options),  # so only a hit can succeed
        CP: ["sh", "-c", f"cp {bed.root}/www/medium.bin . && sync medium.bin ."],
    }
    took = bed.race(commands, bed.disk, expected)
    shutil.rmtree(bed.root / "cache")
    return took
