"""Run the speed benchmarks, and judge each against its target.

With no names it runs them all, and writes the tables and the plot. With names, or --trial, it only prints.
"""

from __future__ import annotations

import argparse
import os
import platform
import re
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from . import bed as beds
from . import buckets, cache, checkpoints, hub, latency, local, prefetch, shards, transfers
from .bed import Bed, Run
from .transfers import CORE, CURL, CURL_SYNC, FAST, LARGE, USUAL

Row = dict[str, str]


class Headline(NamedTuple):
    """A job that users care about, in seconds. The words must be clear with no key."""

    job: str
    ours: float
    tool: str
    theirs: float

    def row(self) -> Row:
        times = {"cleanstop": _time(self.ours), "Other tool": self.tool, "Its time": _time(self.theirs)}
        return {"Job": self.job, **times, "Our time ÷ its time": f"{self.ours / self.theirs:.2f}"}


def _time(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 0.1 else (1e3, "ms") if seconds >= 1e-4 else (1e6, "µs")
    return f"{seconds * scale:.{2 if seconds * scale < 1 else 1}f} {unit}"


@dataclass
class Results:
    """The rows of each table for contributors, and those of the one for users."""

    tables: dict[str, list[Row]] = field(default_factory=dict)
    headlines: list[Headline] = field(default_factory=list)

    def add(self, table: str, row: Row) -> None:
        print("; ".join(f"{heading}: {text}" for heading, text in row.items()), flush=True)
        self.tables.setdefault(table, []).append(row)

    def headline(self, job: str, ours: float, tool: str, theirs: float) -> None:
        self.headlines.append(Headline(job, ours, tool, theirs))

    def target(self, work: str, target: str, figure: str, met: bool | None) -> None:
        verdict = {True: "yes", False: "**no**", None: ""}[met]
        self.add("targets", {"Work": work, "Target, at most": target, "Measured": figure, "Met": verdict})

    def ratio(self, work: str, ours: float, most: float, peer: str, theirs: float, unit: str = "s") -> None:
        """A target of the form "at most ``most`` times the peer's"."""
        scale = {"s": 1, "ms": 1e3, "µs": 1e6, "kB": 1e-3}[unit]
        shown = (lambda value: f"1/{1 / value:.0f}") if most < 0.1 else "{:.2f}".format
        figure = f"{ours * scale:.3g} {unit} against {theirs * scale:.3g} {unit}: {shown(ours / theirs)}"
        self.target(work, f"{shown(most)} of {peer}", figure, ours / theirs <= most)

    def flat(self, work: str, less: Run, more: Run) -> None:
        """The peak memory of two runs, of which the second has ten times the work."""
        figure = f"{less.peak_bytes / 1e6:.0f} and {more.peak_bytes / 1e6:.0f} MB"
        self.target(f"Peak memory, {work}", "10% more", figure, more.peak_bytes <= 1.1 * less.peak_bytes)

    def tail(self, work: str, samples: list[float], most: float) -> None:
        p50, p99, worst = (1e3 * each for each in (statistics.median(samples), latency.p99(samples), max(samples)))
        figure = f"p99 {p99:.0f} ms (median {p50:.1f}, worst {worst:.0f})"
        self.target(work, f"{most * 1e3:.0f} ms at p99", figure, p99 <= most * 1e3)


def calls(bed: Bed, out: Results) -> None:
    from . import overheads  # it needs the peer libraries, which the other rows do without

    call, timed, waiting = overheads.call(bed), overheads.timed_call(bed), overheads.waiting(bed)
    out.add("calls", {name: f"{seconds * 1e6:.2f} µs" for name, seconds in call.items()})
    out.ratio("A decorated call that succeeds", call["cleanstop"], 1, "opnieuw", call["opnieuw"], "µs")
    out.ratio("The same", call["cleanstop"], 1 / 15, "tenacity", call["tenacity"], "µs")
    out.headline("Call a function that has a retry decorator", call["cleanstop"], "tenacity", call["tenacity"])
    out.ratio("The same with a time-out", timed["cleanstop"], 1.5, "`asyncio.timeout`", timed["asyncio.timeout"], "µs")
    out.ratio("A task waiting to retry", waiting["cleanstop"], 0.5, "tenacity", waiting["tenacity"], "kB")
    added = overheads.guarded_call(bed)
    retrying = added.pop("retrying")
    for name, seconds in added.items():
        out.ratio(f"What an uncontended `{name}` adds", seconds, 3, "`@retrying`", retrying, "µs")


def writes(bed: Bed, out: Results) -> None:
    took = local.writes(bed)
    out.ratio("A million 100-byte writes", took["cleanstop"], 1 / 30, "aiofiles", took["aiofiles"])


def importing(bed: Bed, out: Results) -> None:
    took = local.importing(bed)
    out.ratio("`import cleanstop`", took["cleanstop"], 2, "tenacity", took["tenacity"], "ms")


def large(bed: Bed, out: Results) -> None:
    took = transfers.large(bed)
    out.ratio("768 MiB with SHA-256, `[fast]`", took[FAST], 0.85, CURL, took[CURL])
    out.ratio("The same, core install", took[CORE], 0.4, "the usual loop", took[USUAL])
    out.headline("Download 768 MiB and check its SHA-256", took[FAST], CURL, took[CURL])


def disk(bed: Bed, out: Results) -> None:
    took = transfers.small_on_disk(bed)
    out.ratio("10,000 files of 16 KiB to a real disk, `[fast]`", took[FAST], 2.5, CURL_SYNC, took[CURL_SYNC])
    out.headline("Download 10,000 files of 16 KiB to disk", took[FAST], CURL_SYNC, took[CURL_SYNC])


def small(bed: Bed, out: Results) -> None:
    took = transfers.small(bed)
    out.ratio("10,000 files of 16 KiB to tmpfs, `[fast]`", took[FAST], 1, "fsspec", took["fsspec"])
    out.headline("Download 10,000 files of 16 KiB to a RAM disk", took[FAST], "fsspec", took["fsspec"])


def small_core(bed: Bed, out: Results) -> None:
    took = transfers.small_core(bed)
    out.ratio("2,000 files of 16 KiB to tmpfs, core install", took[CORE], 0.4, "the usual loop", took[USUAL])
    job = "Download 2,000 files of 16 KiB, with no extra installed"
    out.headline(job, took[CORE], "httpx with aiofiles", took[USUAL])


def rerun(bed: Bed, out: Results) -> None:
    took = transfers.rerun(bed)
    out.ratio("10,000 unchanged files with checksums", took["second"], 0.5, "the first run", took["first"])


def cache_hit(bed: Bed, out: Results) -> None:
    took = cache.hit(bed)
    figure = f"{_time(took['cleanstop'])} against {_time(took[cache.CP])} for `cp`, then `sync`"
    out.target("A cache hit on 256 MiB, copied and checked", "none", figure, None)


def capped(bed: Bed, out: Results) -> None:
    took = transfers.capped(bed)
    out.ratio("256 MiB with SHA-256, capped, `[fast]`", took[FAST], 1, "aria2 -x8", took["aria2 -x8"])
    job = "Download 256 MiB at 20 MB/s a connection"
    out.headline(job, took[FAST], "aria2 with 8 connections", took["aria2 -x8"])


def snapshots(bed: Bed, out: Results) -> None:
    for work, measure in {"600 files of 16 KiB": hub.small_files, "4 files of 128 MiB": hub.large_files}.items():
        took = measure(bed)
        out.ratio(f"`snapshot_download`, {work}, `[fast]`", took[FAST], 0.7, hub.THEIRS, took[hub.THEIRS])
        out.ratio("The same, core install", took[CORE], 0.7, hub.THEIRS, took[hub.THEIRS])
    out.headline(f"Download a Hugging Face model, {work}", took[FAST], hub.THEIRS, took[hub.THEIRS])


def _both_ways(out: Results, work: str, runs: Sequence[dict[str, Run]], most: Sequence[float]) -> None:
    for (verb, way), each, limit in zip([("Upload", "to"), ("Download", "from")], runs, most, strict=True):
        ours, theirs = each[buckets.OURS].seconds, each[buckets.S5CMD].seconds
        out.ratio(f"{work} {way} MinIO, `[fast]`", ours, limit, buckets.S5CMD, theirs)
        out.headline(f"{verb} {work} {way} an S3 bucket", ours, buckets.S5CMD, theirs)


def bucket_small(bed: Bed, out: Results) -> None:
    with buckets.minio(bed) as store:
        tenth = buckets.ours(bed, store, bed.scaled(500), 16 << 10)
        runs = buckets.race(bed, store, bed.scaled(5000), 16 << 10)
    _both_ways(out, "5,000 files of 16 KiB", runs, (2, 1.5))
    for way, less, more in zip(("to", "from"), tenth, runs, strict=True):
        out.flat(f"500 and 5,000 files {way} MinIO", less, more[buckets.OURS])


def bucket_large(bed: Bed, out: Results) -> None:
    with buckets.minio(bed) as store:
        tenth = buckets.ours(bed, store, 1, bed.scaled(LARGE // 10))
        runs = buckets.race(bed, store, 1, bed.scaled(LARGE))
    _both_ways(out, "768 MiB", runs, (1.1, 1.1))
    for way, less, more in zip(("to", "from"), tenth, runs, strict=True):
        out.flat(f"77 and 768 MiB {way} MinIO", less, more[buckets.OURS])


def dry_run(bed: Bed, out: Results) -> None:
    ours, reader = local.dry_run(bed)
    out.ratio("`--dry-run` of a million-line CSV", ours.seconds, 6, "`csv.DictReader`", reader.seconds)
    peak = ours.peak_bytes / beds.MIB
    out.target("The same, peak memory", "500 MiB", f"{peak:.0f} MiB", peak <= 500)


def extract(bed: Bed, out: Results) -> None:
    took = local.extract(bed)
    out.ratio("Extracting 8,000 small members", took["cleanstop"], 2, "unzip, then sync", took["unzip"])
    out.headline("Unzip 8,000 small files to disk", took["cleanstop"], "unzip, then sync", took["unzip"])


def cancel(bed: Bed, out: Results) -> None:
    out.tail("From `cancel()` to a clean folder", latency.cancellation(bed), 0.05)


def stalls(bed: Bed, out: Results) -> None:
    out.tail("The loop held, while decompressing", latency.loop_holds(bed), 0.02)


def timers(bed: Bed, out: Results) -> None:
    late = latency.timer_lateness(bed)
    out.ratio("A 1 ms timer's lateness at p99, beside 16 downloads", late[FAST], 2, "the usual loop", late[USUAL], "ms")


def memory(bed: Bed, out: Results) -> None:
    out.flat("768 MiB and 7.5 GiB", *transfers.growth_with_size(bed))


def scaling(bed: Bed, out: Results) -> None:
    few, many = transfers.growth_with_count(bed)
    out.ratio("100,000 files of 16 KiB", many.seconds, 12, "10,000", few.seconds)
    out.flat("10,000 and 100,000 files", few, many)


def prefetching(bed: Bed, out: Results) -> None:
    share, first = prefetch.waiting(bed)
    figure = f"{share:.1%}, of which {first:.2f} s for the first file"
    out.target("A slow consumer waits for `prefetching`", "2% of its time", figure, share <= 0.02)
    few, many = (peak / 1e6 for peak in prefetch.peak_memory(bed))
    out.target("Its peak memory, 400 and 4,000 files", "10% more", f"{few:.0f} and {many:.0f} MB", many <= 1.1 * few)


def sharding(bed: Bed, out: Results) -> None:
    took = shards.writing(bed)
    plain = took.pop("plain")
    for how, ours in took.items():
        work = f"A million records to resumable shards, by `{how}`"
        out.ratio(work, ours.seconds, 1.5, "a `gzip.open` loop", plain.seconds)
        out.ratio("The same, processor time", ours.cpu_seconds, 1.5, "that loop", plain.cpu_seconds)
    (few, early), (many, late) = (shards.growth(bed, records) for records in (400_000, 4_000_000))
    figure = f"{few.peak_bytes / 1e6:.0f} and {many.peak_bytes / 1e6:.0f} MB"
    out.target(
        "Its peak memory, 0.4 and 4 million records", "10% more", figure, many.peak_bytes <= 1.1 * few.peak_bytes
    )
    out.ratio("Resuming after 4 million records", late.seconds, 1.5, "after 0.4 million", early.seconds, "ms")


def saves(bed: Bed, out: Results) -> None:
    took = checkpoints.saves(bed)
    out.ratio("`save` of a 1 GiB checkpoint", took["save"], 1.3, "a plain write and sync", took["plain"])
    out.headline("Save a checkpoint of 1 GiB, with its checksum", took["save"], "a plain write and sync", took["plain"])
    share = took["save_later"] / took["plain"]
    figure = f"{took['save_later'] * 1e3:.1f} ms: {share:.2%}"
    out.target("The loop held by `save_later`", "1% of that write", figure, share < 0.01)


ROWS: dict[str, Callable[[Bed, Results], None]] = {
    "large": large,
    "capped": capped,
    "disk": disk,
    "small": small,
    "small-core": small_core,
    "bucket-small": bucket_small,
    "bucket-large": bucket_large,
    "hub": snapshots,
    "rerun": rerun,
    "cache-hit": cache_hit,
    "dry-run": dry_run,
    "extract": extract,
    "cancel": cancel,
    "stalls": stalls,
    "timers": timers,
    "memory": memory,
    "scaling": scaling,
    "prefetching": prefetching,
    "shards": sharding,
    "checkpoints": saves,
    "calls": calls,
    "writes": writes,
    "import": importing,
}


def _publish(results: Results, rounds: int) -> None:
    from . import publish

    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = {"Processor": processor[1] if processor else platform.machine(), "Cores": str(os.cpu_count())}
    machine |= {"Python": platform.python_version(), "Rounds": str(rounds)}
    for name, rows in (results.tables | {"machine": [machine]}).items():
        publish.table(name, rows)
    headlines = results.headlines
    publish.table("speed", [each.row() for each in headlines], publish.SPEED)
    title = "cleanstop's time as a multiple of the other tool's; shorter is better"
    with publish.plot("speed", title, row_height=0.4 * len(headlines)) as axes:
        panel = axes[0, 0]
        labels = [f"{each.job}\nbeside {each.tool}" for each in headlines]
        panel.bar_label(panel.barh(labels, [each.ours / each.theirs for each in headlines]), fmt="%.2f", padding=2)
        panel.axvline(1, color="0.3", linestyle="--", zorder=0)
        panel.margins(x=0.08, y=0.02)
        panel.invert_yaxis()
        panel.grid(False)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(ROWS))
    parser.add_argument("--trial", action="store_true", help="a hundredth of the work, once, to see that it runs")
    parser.add_argument("--rounds", type=int, default=beds.ROUNDS, help="turns for each contender; the best counts")
    given = parser.parse_args()
    if unknown := set(given.names) - ROWS.keys():
        parser.error(f"no benchmark is called {min(unknown)!r}; there are {', '.join(ROWS)}")
    if given.rounds < 1:
        parser.error("--rounds must be at least 1")
    if given.trial:
        print("A trial: the work is smaller than its labels say, and the figures mean nothing.")
    if not given.names:  # now, and not after some minutes
        beds.require("nginx", "curl", "aria2c", "openssl", "unzip")
    results = Results()
    with beds.running(rounds=1 if given.trial else given.rounds, shrink=100 if given.trial else 1) as bed:
        for name in given.names or ROWS:
            start = time.monotonic()
            ROWS[name](bed, results)
            print(f"[{name} took {time.monotonic() - start:.0f} s]", flush=True)
    if not given.names and not given.trial:
        _publish(results, given.rounds)


if __name__ == "__main__":
    main()
