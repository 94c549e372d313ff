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
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from . import bed as beds
from . import cache, checkpoints, hub, latency, local, prefetch, shards, transfers, upload
from .bed import Bed
from .transfers import CORE, CURL, DURABLE, FAST, RCLONE, USUAL

Row = dict[str, str]


@dataclass
class Results:
    """The rows of each table, and the seconds for each panel of the plot."""

    tables: dict[str, list[Row]] = field(default_factory=dict)
    races: dict[str, dict[str, float]] = field(default_factory=dict)

    def add(self, table: str, row: Row) -> None:
        print("; ".join(f"{heading}: {text}" for heading, text in row.items()), flush=True)
        self.tables.setdefault(table, []).append(row)

    def race(self, title: str, seconds: dict[str, float]) -> None:
        print(f"{title}:", "; ".join(f"{name} {took:.2f} s" for name, took in seconds.items()), flush=True)
        self.races[title] = seconds

    def target(self, work: str, target: str, figure: str, met: bool) -> None:
        verdict = "yes" if met else "**no**"
        self.add("targets", {"Work": work, "Target, at most": target, "Measured": figure, "Met": verdict})

    def ratio(self, work: str, ours: float, most: float, peer: str, theirs: float, unit: str = "s") -> None:
        """A target of the form "at most ``most`` times the peer's"."""
        scale = {"s": 1, "ms": 1e3, "µs": 1e6, "kB": 1e-3}[unit]
        shown = (lambda value: f"1/{1 / value:.0f}") if most < 0.1 else "{:.2f}".format
        figure = f"{ours * scale:.3g} {unit} against {theirs * scale:.3g} {unit}: {shown(ours / theirs)}"
        self.target(work, f"{shown(most)} of {peer}", figure, ours / theirs <= most)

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
    out.race("1 GiB with SHA-256", took := transfers.large(bed))
    out.ratio("1 GiB with SHA-256, `[fast]`", took[FAST], 0.85, CURL, took[CURL])
    out.ratio("The same", took[FAST], 0.65, "aria2", took["aria2"])
    out.ratio("The same, core install", took[CORE], 0.4, "the usual loop", took[USUAL])


def small(bed: Bed, out: Results) -> None:
    out.race("10,000 files of 16 KiB", took := transfers.small(bed))
    out.ratio("10,000 files of 16 KiB, `[fast]`", took[FAST], 1, "fsspec", took["fsspec"])
    out.ratio("The same, as a further aim", took[FAST], 1.5, "curl", took["curl"])


def small_core(bed: Bed, out: Results) -> None:
    took = transfers.small_core(bed)
    out.races.get("10,000 files of 16 KiB", {}).update(took)
    out.ratio("10,000 files of 16 KiB, core install", took[CORE], 0.4, "the usual loop", took[USUAL])


def rerun(bed: Bed, out: Results) -> None:
    took = transfers.rerun(bed)
    out.ratio("10,000 unchanged files with checksums", took["second"], 0.5, "the first run", took["first"])


def cache_hit(bed: Bed, out: Results) -> None:
    took = cache.hits(bed)
    out.ratio("A cache hit on 1 GiB, linked", took["large"], 1.5, "one on 1 MiB", took["small"], "ms")


def capped(bed: Bed, out: Results) -> None:
    out.race("256 MiB, capped", took := transfers.capped(bed))
    out.ratio("256 MiB with SHA-256, capped, `[fast]`", took[FAST], 1, "aria2 -x8", took["aria2 -x8"])


def snapshots(bed: Bed, out: Results) -> None:
    for work, measure in {"600 files of 16 KiB": hub.small_files, "4 files of 128 MiB": hub.large_files}.items():
        took = measure(bed)
        out.ratio(f"`snapshot_download`, {work}, `[fast]`", took[FAST], 0.7, hub.THEIRS, took[hub.THEIRS])
        out.ratio("The same, core install", took[CORE], 0.7, hub.THEIRS, took[hub.THEIRS])


def uploading(bed: Bed, out: Results) -> None:
    runs = upload.large(bed)
    ours = runs["cleanstop"]
    out.ratio("Uploading 1 GiB to SeaweedFS", ours.seconds, 1, "boto3", runs["boto3"].seconds)
    out.ratio("The same", ours.seconds, 1, "rclone", runs["rclone"].seconds)
    out.target("The same, peak memory", "200 MB", f"{ours.peak_bytes / 1e6:.0f} MB", ours.peak_bytes < 200e6)


def dry_run(bed: Bed, out: Results) -> None:
    ours, reader = local.dry_run(bed)
    out.ratio("`--dry-run` of a million-line CSV", ours.seconds, 6, "`csv.DictReader`", reader.seconds)
    peak = ours.peak_bytes / beds.MIB
    out.target("The same, peak memory", "500 MiB", f"{peak:.0f} MiB", peak <= 500)


def extract(bed: Bed, out: Results) -> None:
    took = local.extract(bed)
    out.ratio("Extracting 8,000 small members", took["cleanstop"], 2, "unzip, then sync", took["unzip"])


def cancel(bed: Bed, out: Results) -> None:
    out.tail("From `cancel()` to a clean folder", latency.cancellation(bed), 0.05)


def stalls(bed: Bed, out: Results) -> None:
    out.tail("The loop held, while decompressing", latency.loop_holds(bed), 0.02)


def memory(bed: Bed, out: Results) -> None:
    one, ten = (peak / 1e6 for peak in transfers.peak_memory(bed))
    flat = max(one, ten) <= min(120, 1.1 * min(one, ten))
    out.target("Peak memory, 1 GiB and 10 GiB", "120 MB, 10% apart", f"{one:.0f} and {ten:.0f} MB", flat)


def scaling(bed: Bed, out: Results) -> None:
    few, many = (seconds * 1e6 for seconds in transfers.time_a_file(bed))
    figure = f"{few:.0f} and {many:.0f} µs"
    out.target("Time a file, 10,000 and 100,000 files", "20% apart", figure, max(few, many) <= 1.2 * min(few, many))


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
    (few, early), (many, late) = (shards.growth(bed, records) for records in (1_000_000, 10_000_000))
    figure = f"{few.peak_bytes / 1e6:.0f} and {many.peak_bytes / 1e6:.0f} MB"
    out.target("Its peak memory, 1 and 10 million records", "10% more", figure, many.peak_bytes <= 1.1 * few.peak_bytes)
    out.ratio("Resuming after 10 million records", late.seconds, 1.5, "after 1 million", early.seconds, "ms")
    out.ratio("The same, processor time", late.cpu_seconds, 1.5, "after 1 million", early.cpu_seconds, "ms")


def saves(bed: Bed, out: Results) -> None:
    took = checkpoints.saves(bed)
    out.ratio("`save` of a 1 GiB checkpoint", took["save"], 1.3, "a plain write and sync", took["plain"])
    share = took["save_later"] / took["plain"]
    figure = f"{took['save_later'] * 1e3:.1f} ms: {share:.2%}"
    out.target("The loop held by `save_later`", "1% of that write", figure, share < 0.01)


def _on_disk(out: Results, work: str, took: dict[str, float], notes: dict[str, str] | None = None) -> None:
    figures = {name: f"{seconds:.2f} s{(notes or {}).get(name, '')}" for name, seconds in took.items()}
    out.add("durable", {"Work": work} | figures)


def disk(bed: Bed, out: Results) -> None:
    _on_disk(out, "1 GiB", transfers.large_on_disk(bed))
    _on_disk(out, "10,000 files of 16 KiB", transfers.small_on_disk(bed))


def slow_sync(bed: Bed, out: Results) -> None:
    took, syncs = transfers.small_with_slow_syncs(bed)
    notes = {name: f" (syncs: {count:,})" for name, count in syncs.items()}
    _on_disk(out, "The same, with 5 ms added to each sync", took, notes)
    if not syncs[DURABLE] or not syncs[RCLONE]:
        raise AssertionError(f"strace saw no sync to delay: {syncs}")


ROWS: dict[str, Callable[[Bed, Results], None]] = {
    "calls": calls,
    "writes": writes,
    "import": importing,
    "large": large,
    "small": small,
    "small-core": small_core,
    "rerun": rerun,
    "cache-hit": cache_hit,
    "capped": capped,
    "hub": snapshots,
    "upload": uploading,
    "dry-run": dry_run,
    "extract": extract,
    "cancel": cancel,
    "stalls": stalls,
    "memory": memory,
    "scaling": scaling,
    "prefetching": prefetching,
    "shards": sharding,
    "checkpoints": saves,
    "disk": disk,
    "slow-sync": slow_sync,
}


def _publish(results: Results, rounds: int) -> None:
    from . import publish

    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = {"Processor": processor[1] if processor else platform.machine(), "Cores": str(os.cpu_count())}
    machine |= {"Python": platform.python_version(), "Rounds": str(rounds)}
    for name, rows in (results.tables | {"machine": [machine]}).items():
        publish.table(name, rows)
    with publish.plot("transfers", "Whole-process seconds; shorter is better", columns=3) as axes:
        for panel, (title, seconds) in zip(axes[0], results.races.items(), strict=True):
            colours = ["C0" if name in (FAST, CORE) else "0.7" for name in seconds]
            panel.bar_label(panel.barh(list(seconds), list(seconds.values()), color=colours), fmt="%.2f", padding=2)
            panel.set(title=title, xlim=(0, max(seconds.values()) * 1.3))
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
        beds.require("nginx", "curl", "aria2c", "openssl", "rclone", "strace", "unzip")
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
