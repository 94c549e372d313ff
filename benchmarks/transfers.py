"""Whole processes that fetch from nginx: ours beside curl, aria2, rclone, fsspec and the usual loop."""

from __future__ import annotations

import re
import shlex
import sys
from pathlib import Path

from .bed import GIB, MIB, Bed, Command, fetch, require

FAST, CORE, USUAL, CURL = "cleanstop[fast]", "cleanstop, core", "httpx + aiofiles", "curl, then openssl"
DURABLE, NOT_DURABLE, RCLONE = "`durable=True`", "`durable=False`", "rclone, then sync"
_PEERS = Path(__file__).with_name("peers.py")
# The command line has no flag for `durable`.
_INGEST = (
    "import asyncio, sys, cleanstop as c; "
    "asyncio.run(c.ingest(c.read_manifest(sys.argv[1]), '.', engine='fast', durable=sys.argv[2] == 'True'))"
)
_SYNCS = "fsync,fdatasync,syncfs,sync"


def _aria2(bed: Bed, *arguments: object) -> Command:
    require("aria2c")
    return ["aria2c", "-q", "--no-conf", f"--ca-certificate={bed.ca}", *arguments]


def _small_files(bed: Bed) -> tuple[list[str], dict[str, str]]:
    names = [f"{number}.bin" for number in range(bed.scaled(10_000))]
    urls = [bed.serve(f"small/{name}", 16 << 10) for name in names]
    return urls, {name: bed.sha256[f"small/{name}"] for name in names}


def large(bed: Bed) -> dict[str, float]:
    require("curl", "openssl")
    url, sha256 = bed.serve("large.bin", bed.scaled(GIB)), bed.sha256["large.bin"]
    curl = f"curl -sSfO --cacert {bed.ca} {url} && openssl dgst -sha256 large.bin | grep -q {sha256}"
    commands = {
        FAST: fetch("--engine=fast", url, "--checksum", sha256),
        CORE: fetch("--engine=httpx", url, "--checksum", sha256),
        CURL: ["sh", "-c", curl],
        "aria2": _aria2(bed, f"--checksum=sha-256={sha256}", url),
        USUAL: [sys.executable, _PEERS, "usual", bed.listing([url]), sha256],
    }
    return bed.race(commands, bed.memory, {"large.bin": sha256}, once=[USUAL])


def small(bed: Bed) -> dict[str, float]:
    require("curl")
    urls, expected = _small_files(bed)
    listing = bed.listing(urls)
    curl = ["curl", "-sSf", "--no-progress-meter", "--cacert", bed.ca, "-Z", "--parallel-max", 16]
    commands = {
        FAST: fetch("--engine=fast", "-i", listing),
        "curl": [*curl, "--remote-name-all", *urls],
        "fsspec": [sys.executable, _PEERS, "fsspec", listing],
    }
    return bed.race(commands, bed.memory, expected)


def small_core(bed: Bed) -> dict[str, float]:
    urls, expected = _small_files(bed)
    listing = bed.listing(urls)
    commands = {CORE: fetch("--engine=httpx", "-i", listing), USUAL: [sys.executable, _PEERS, "usual", listing]}
    return bed.race(commands, bed.memory, expected, once=commands)  # both, since the best of three would flatter ours


def rerun(bed: Bed) -> dict[str, float]:
    """A first run with checksums, and a second one that finds every file there."""
    _, expected = _small_files(bed)
    sums = bed.listing([f"{sha256}  {name}" for name, sha256 in expected.items()], "SHA256SUMS")
    command = fetch("--engine=fast", "-i", sums, "--base-url", bed.base + "small/")
    pairs = []
    for _ in range(bed.rounds):
        first = bed.run(command, bed.disk, expected, keep=True).seconds
        pairs.append((first, bed.run(command, bed.disk, expected).seconds))
    return {"first": min(first for first, _ in pairs), "second": min(second for _, second in pairs)}


def capped(bed: Bed) -> dict[str, float]:
    bed.serve("medium.bin", bed.scaled(256 * MIB))
    url, sha256 = bed.base + "capped/medium.bin", bed.sha256["medium.bin"]
    commands = {
        FAST: fetch("--engine=fast", url, "--checksum", sha256),
        CORE: fetch("--engine=httpx", url, "--checksum", sha256),
        "aria2 -x8": _aria2(bed, "-x8", "-s8", "-k8M", f"--checksum=sha-256={sha256}", url),
    }
    return bed.race(commands, bed.memory, {"medium.bin": sha256})


def _to_disk(bed: Bed, folder: str, names: list[str]) -> dict[str, Command]:
    """Our two ways, and rclone, which syncs nothing by itself."""
    require("rclone")
    urls = bed.listing([f"{bed.base}{folder}{name}" for name in names])
    rclone = [
        "rclone",
        "copy",
        "-q",
        "--config=",
        f"--ca-cert={bed.ca}",
        f"--http-url={bed.base}{folder}",
        ":http:",
        ".",
    ]
    rclone += [
        f"--files-from-raw={bed.listing(names, 'names.txt')}",
        "--no-traverse",
        "--transfers=16",
        "--checkers=16",
    ]
    return {
        DURABLE: [sys.executable, "-c", _INGEST, urls, True],
        NOT_DURABLE: [sys.executable, "-c", _INGEST, urls, False],
        RCLONE: ["sh", "-c", f"{shlex.join(rclone)} && sync -f ."],
    }


def large_on_disk(bed: Bed) -> dict[str, float]:
    bed.serve("large.bin", bed.scaled(GIB))
    commands = _to_disk(bed, "", ["large.bin"])
    return bed.race(commands, bed.disk, {"large.bin": bed.sha256["large.bin"]}, once=commands)


def small_on_disk(bed: Bed) -> dict[str, float]:
    _, expected = _small_files(bed)
    commands = _to_disk(bed, "small/", list(expected))
    return bed.race(commands, bed.disk, expected, once=commands)


def small_with_slow_syncs(bed: Bed) -> tuple[dict[str, float], dict[str, int]]:
    """The seconds and the number of syncs of each. strace delays the calling thread only, so syncs can overlap."""
    require("strace")
    _, expected = _small_files(bed)
    log = bed.root / "strace.log"
    # strace stops a new thread at every call until it makes a traced one, so trace two that threads make as they start.
    traced = f"{_SYNCS},set_robust_list,sigaltstack"
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-o", log, f"--trace={traced}", "--signal=none"]
    strace.append(f"--inject={_SYNCS}:delay_exit=5ms")
    seconds, syncs = {}, {}
    for name, command in _to_disk(bed, "small/", list(expected)).items():
        seconds[name] = bed.run([*strace, *command], bed.disk, expected).seconds
        syncs[name] = len(re.findall(r"\(DELAYED\)", log.read_text()))
    return seconds, syncs


def peak_memory(bed: Bed) -> list[int]:
    """For 1 GiB and for 10 GiB."""
    peaks = []
    for size in (1, 10):
        url = bed.serve(name := f"zeros-{size}.bin", bed.scaled(size * GIB), sparse=True)
        command = fetch("--engine=fast", url, "--checksum", bed.sha256[name])
        peaks.append(bed.run(command, bed.disk, {name: bed.sha256[name]}).peak_bytes)
    return peaks


def time_a_file(bed: Bed) -> list[float]:
    """For 10,000 and for 100,000 small files."""
    _, one_set = _small_files(bed)

    def measure(copies: int) -> float:
        names = {f"{copy}/small/{name}": sha for copy in range(copies) for name, sha in one_set.items()}
        command = fetch("--engine=fast", "-i", bed.listing(list(names)), "--base-url", bed.base + "copies/")
        return bed.run(command, bed.memory, names).seconds / len(names)

    return [measure(1), measure(10)]
