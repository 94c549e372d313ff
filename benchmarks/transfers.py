"""Whole processes that fetch from nginx: ours beside curl, aria2, fsspec and the usual loop."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from .bed import GIB, MIB, SMALL_FILES, SMALL_SIZE, Bed, best_of

FAST, CORE, USUAL = "cleanstop[fast]", "cleanstop, core", "httpx + aiofiles"
_PEERS = Path(__file__).with_name("peers.py")
# The command line has no flag for `durable`.
_INGEST = (
    "import asyncio, sys, cleanstop as c; "
    "asyncio.run(c.ingest(c.read_manifest(sys.argv[1]), '.', durable=sys.argv[2] == 'True'))"
)


def _ours(engine: str, *arguments: object) -> list[object]:
    return [sys.executable, "-m", "cleanstop", "fetch", "-q", "--engine", engine, *arguments]


def _aria2(bed: Bed, *arguments: object) -> list[object]:
    return ["aria2c", "-q", "--no-conf", f"--ca-certificate={bed.ca}", *arguments]


def _race(
    bed: Bed, commands: Mapping[str, Sequence[object]], expected: Mapping[str, str], out: Path
) -> dict[str, float]:
    def seconds(command: Sequence[object]) -> float:
        return bed.run(command, out, expected).seconds

    return best_of({name: partial(seconds, command) for name, command in commands.items()})


def _small_files(bed: Bed) -> tuple[list[str], dict[str, str]]:
    urls = [bed.serve(f"small/{number}.bin", SMALL_SIZE) for number in range(SMALL_FILES)]
    return urls, {f"{number}.bin": bed.sha256[f"small/{number}.bin"] for number in range(SMALL_FILES)}


def large(bed: Bed) -> dict[str, float]:
    url, sha256 = bed.serve("large.bin", GIB), bed.sha256["large.bin"]
    curl = f"curl -sSfO --cacert {bed.ca} {url} && openssl dgst -sha256 large.bin | grep -q {sha256}"
    commands = {
        FAST: _ours("fast", url, "--checksum", sha256),
        CORE: _ours("httpx", url, "--checksum", sha256),
        "curl, then openssl": ["sh", "-c", curl],
        "aria2": _aria2(bed, f"--checksum=sha-256={sha256}", url),
        USUAL: [sys.executable, _PEERS, "usual", bed.listing([url]), sha256],
    }
    return _race(bed, commands, {"large.bin": sha256}, bed.memory)


def small(bed: Bed) -> dict[str, float]:
    urls, expected = _small_files(bed)
    listing = bed.listing(urls)
    commands = {
        FAST: _ours("fast", "-i", listing),
        CORE: _ours("httpx", "-i", listing),
        "curl": [
            "curl",
            "-sSf",
            "--no-progress-meter",
            "--cacert",
            bed.ca,
            "-Z",
            "--parallel-max",
            16,
            "--remote-name-all",
            *urls,
        ],
        "aria2": _aria2(bed, "-j16", "-i", listing),
        "fsspec": [sys.executable, _PEERS, "fsspec", listing],
        USUAL: [sys.executable, _PEERS, "usual", listing],
    }
    return _race(bed, commands, expected, bed.memory)


def capped(bed: Bed) -> dict[str, float]:
    bed.serve("medium.bin", 256 * MIB)
    url, sha256 = bed.base + "capped/medium.bin", bed.sha256["medium.bin"]
    commands = {
        FAST: _ours("fast", url, "--checksum", sha256),
        CORE: _ours("httpx", url, "--checksum", sha256),
        "aria2 -x8": _aria2(bed, "-x8", "-s8", "-k8M", f"--checksum=sha-256={sha256}", url),
    }
    return _race(bed, commands, {"medium.bin": sha256}, bed.memory)


def on_disk(bed: Bed) -> dict[str, dict[str, float]]:
    url, sha256 = bed.serve("large.bin", GIB), bed.sha256["large.bin"]
    works = {"1 GiB with SHA-256": ([url], {"large.bin": sha256}), "2,000 files of 16 KiB": _small_files(bed)}
    figures = {}
    for work, (urls, expected) in works.items():
        commands = {
            str(durable): [sys.executable, "-c", _INGEST, bed.listing(urls), durable] for durable in (True, False)
        }
        figures[work] = _race(bed, commands, expected, bed.disk)
    return figures


def peak_memory(bed: Bed) -> list[int]:
    """For 1 GiB and for 10 GiB."""
    peaks = []
    for size in (1, 10):
        url = bed.serve(name := f"zeros-{size}.bin", size * GIB, sparse=True)
        command = _ours("fast", url, "--checksum", bed.sha256[name])
        peaks.append(bed.run(command, bed.disk, {name: bed.sha256[name]}).peak_bytes)
    return peaks


def time_a_file(bed: Bed) -> list[float]:
    """For 10,000 and for 100,000 small files."""
    _, one_set = _small_files(bed)

    def measure(files: int) -> float:
        names = {f"{copy}/small/{name}": sha for copy in range(files // SMALL_FILES) for name, sha in one_set.items()}
        command = _ours("fast", "-i", bed.listing(list(names)), "--base-url", bed.base + "copies/")
        return bed.run(command, bed.memory, names).seconds / files

    return [measure(10_000), measure(100_000)]
