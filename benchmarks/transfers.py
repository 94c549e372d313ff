"""Whole processes that fetch from nginx: ours beside curl, aria2, fsspec and the usual loop."""

from __future__ import annotations

import sys
from pathlib import Path

from .bed import MIB, Bed, Command, Run, fetch, require

FAST, CORE, USUAL, CURL = "cleanstop[fast]", "cleanstop, core", "httpx + aiofiles", "curl, then openssl"
CURL_SYNC = "curl, then sync"
LARGE = 768 * MIB
_PEERS = Path(__file__).with_name("peers.py")


def _aria2(bed: Bed, *arguments: object) -> Command:
    require("aria2c")
    return ["aria2c", "-q", "--no-conf", f"--ca-certificate={bed.ca}", *arguments]


def _small_files(bed: Bed, count: int = 10_000) -> tuple[list[str], dict[str, str]]:
    names = [f"{number}.bin" for number in range(bed.scaled(count))]
    urls = [bed.serve(f"small/{name}", 16 << 10) for name in names]
    return urls, {name: bed.sha256[f"small/{name}"] for name in names}


def large(bed: Bed) -> dict[str, float]:
    require("curl", "openssl")
    url, sha256 = bed.serve("large.bin", bed.scaled(LARGE)), bed.sha256["large.bin"]
    curl = f"curl -sSfO --cacert {bed.ca} {url} && openssl dgst -sha256 large.bin | grep -q {sha256}"
    commands = {
        FAST: fetch("--engine=fast", url, "--checksum", sha256),
        CORE: fetch("--engine=httpx", url, "--checksum", sha256),
        CURL: ["sh", "-c", curl],
        USUAL: [sys.executable, _PEERS, "usual", bed.listing([url]), sha256],
    }
    return bed.race(commands, bed.memory, {"large.bin": sha256}, once=[CORE, USUAL])


def _curl(bed: Bed, urls: list[str]) -> Command:
    require("curl")
    config = bed.listing([f"url = {url}" for url in urls], "curl.txt")
    parallel = ["-Z", "--parallel-max", "16", "--remote-name-all"]
    return ["curl", "-sSf", "--no-progress-meter", "--cacert", bed.ca, *parallel, "--config", config]


def small(bed: Bed) -> dict[str, float]:
    urls, expected = _small_files(bed)
    listing = bed.listing(urls)
    commands = {FAST: fetch("--engine=fast", "-i", listing), "fsspec": [sys.executable, _PEERS, "fsspec", listing]}
    return bed.race(commands, bed.memory, expected)


def small_on_disk(bed: Bed) -> dict[str, float]:
    urls, expected = _small_files(bed)
    commands = {
        FAST: fetch("--engine=fast", "-i", bed.listing(urls)),
        CURL_SYNC: ["sh", "-c", '"$@" && sync -f .', "sh", *_curl(bed, urls)],
    }
    return bed.race(commands, bed.disk, expected)


def small_core(bed: Bed) -> dict[str, float]:
    urls, expected = _small_files(bed, 2000)
    listing = bed.listing(urls)
    commands = {CORE: fetch("--engine=httpx", "-i", listing), USUAL: [sys.executable, _PEERS, "usual", listing]}
    return bed.race(commands, bed.memory, expected, once=commands)  # both, since the best of three would flatter ours


def rerun(bed: Bed) -> dict[str, float]:
    """A first run with checksums, and a second one that finds every file there."""
    _, expected = _small_files(bed)
    sums = bed.listing([f"{sha256}  {name}" for name, sha256 in expected.items()], "SHA256SUMS")
    command = fetch("--engine=fast", "-i", sums, "--base-url", bed.base + "small/")
    first = bed.run(command, bed.disk, expected, keep=True)
    return {"first": first.seconds, "second": bed.run(command, bed.disk, expected).seconds}


def capped(bed: Bed) -> dict[str, float]:
    bed.serve("medium.bin", bed.scaled(256 * MIB))
    url, sha256 = bed.base + "capped/medium.bin", bed.sha256["medium.bin"]
    commands = {
        FAST: fetch("--engine=fast", url, "--checksum", sha256),
        "aria2 -x8": _aria2(bed, "-x8", "-s8", "-k8M", f"--checksum=sha-256={sha256}", url),
    }
    return bed.race(commands, bed.memory, {"medium.bin": sha256})


def growth_with_size(bed: Bed) -> list[Run]:
    """For 768 MiB and for ten times that, to a real disk."""
    runs = []
    for times in (1, 10):
        url = bed.serve(name := f"zeros-{times}.bin", bed.scaled(times * LARGE), sparse=True)
        command = fetch("--engine=fast", url, "--checksum", bed.sha256[name])
        runs.append(bed.run(command, bed.disk, {name: bed.sha256[name]}))
    return runs


def growth_with_count(bed: Bed) -> list[Run]:
    """For 10,000 and for 100,000 small files."""
    _, one_set = _small_files(bed)

    def measure(copies: int) -> Run:
        names = {f"{copy}/small/{name}": sha for copy in range(copies) for name, sha in one_set.items()}
        command = fetch("--engine=fast", "-i", bed.listing(list(names)), "--base-url", bed.base + "copies/")
        return bed.run(command, bed.memory, names)

    return [measure(1), measure(10)]
