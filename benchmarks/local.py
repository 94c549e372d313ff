"""Work with no network: short writes, the import, planning a long list, and extracting an archive."""

from __future__ import annotations

import asyncio
import hashlib
import os
import random
import subprocess
import sys
import time
import zipfile
from functools import partial
from typing import Any

import aiofiles

import cleanstop

from .bed import Bed, Run, best_of, fetch, require

_DICT_READER = "import csv, sys; print(sum(1 for row in csv.DictReader(open(sys.argv[1], newline=''))))"


def writes(bed: Bed) -> dict[str, float]:
    """Seconds for a million writes of 100 bytes. aiofiles makes a fiftieth of them, since each costs it the same."""
    line, path = b"x" * 99 + b"\n", bed.memory.with_name("lines")

    async def measure(opener: Any, count: int) -> float:
        start = time.perf_counter()
        async with opener(path, "wb") as file:
            for _ in range(count):
                await file.write(line)
        seconds = time.perf_counter() - start
        assert path.read_bytes() == line * count
        path.unlink()
        return seconds * 1_000_000 / count

    ours = {"cleanstop": lambda: asyncio.run(measure(cleanstop.atomic_write, bed.scaled(1_000_000)))}
    return best_of(ours, bed.rounds) | {"aiofiles": asyncio.run(measure(aiofiles.open, bed.scaled(20_000)))}


def importing(bed: Bed) -> dict[str, float]:
    """Seconds for an import, after ``import asyncio``."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}

    def measure(module: str) -> float:
        code = f"import asyncio, time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
        return float(subprocess.check_output([sys.executable, "-c", code], env=environment))

    return best_of({name: partial(measure, name) for name in ("cleanstop", "tenacity")}, 5 * bed.rounds)


def dry_run(bed: Bed) -> tuple[Run, Run]:
    """A run of ours, and one of ``csv.DictReader``, on a million lines of URL, path, size and SHA-256."""
    count, rng = bed.scaled(1_000_000), random.Random(0)
    names = (f"{number // 1000:04}/{number:07}.jpg" for number in range(count))
    lines = [f"{bed.base}{name},{name},{rng.randrange(1 << 20)},{rng.randbytes(32).hex()}" for name in names]
    listing = bed.listing(["url,path,size,sha256", *lines], "list.csv")
    command = [sys.executable, "-m", "cleanstop", "fetch", "--dry-run", "-i", listing]
    ours = bed.run(command, bed.memory, {})
    assert bed.output.read_bytes().count(b" <- ") == count
    theirs = bed.run([sys.executable, "-c", _DICT_READER, listing], bed.memory, {})
    assert int(bed.output.read_text().split()[0]) == count
    return ours, theirs


def extract(bed: Bed) -> dict[str, float]:
    """Seconds to put a local zip's 8,000 members of 4 KiB, in 80 folders, on the disk for good."""
    require("unzip")
    path, rng, expected = bed.root / "members.zip", random.Random(0), {}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for number in range(bed.scaled(8000)):
            name, content = f"{number // 100}/{number}.txt", rng.randbytes(2048).hex().encode()
            archive.writestr(name, content)
            expected[f"members/{name}"] = hashlib.sha256(content).hexdigest()
    commands = {
        "cleanstop": fetch("--extract", path),
        "unzip": ["sh", "-c", f"unzip -q {path} -d members && sync -f ."],
    }
    return bed.race(commands, bed.disk, expected)
