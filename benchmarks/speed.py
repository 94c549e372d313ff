"""Run every speed benchmark, judge each against its target, and write the tables and the plot."""

from __future__ import annotations

import os
import platform
import re
import statistics
from pathlib import Path

from . import bed as beds
from . import latency, overheads, publish, transfers
from .transfers import CORE, FAST, USUAL


def _ratio(
    work: str, ours: float, peer: str, theirs: float, most: float, unit: str, scale: float = 1
) -> dict[str, str]:
    """A row for a target of the form "at most ``most`` times the peer's"."""
    ratio = ours / theirs
    shown = (lambda value: f"1/{1 / value:.0f}") if most < 0.1 else "{:.2f}".format
    figure = f"{ours * scale:.3g} {unit} against {theirs * scale:.3g} {unit}: {shown(ratio)}"
    return _row(work, f"{shown(most)} of {peer}", figure, ratio <= most)


def _row(work: str, target: str, figure: str, met: bool) -> dict[str, str]:
    print(work, figure, sep=": ", flush=True)
    return {"Work": work, "Target, at most": target, "Measured": figure, "Met": "yes" if met else "**no**"}


def _in_process(bed: beds.Bed) -> list[dict[str, str]]:
    call, waiting, imports = overheads.call(), overheads.waiting(), overheads.importing()
    writes, timed = overheads.writes(bed.memory.parent), overheads.timed_call()
    publish.table("calls", [{name: f"{seconds * 1e6:.2f} µs" for name, seconds in call.items()}])
    return [
        _ratio("A decorated call that succeeds", call["cleanstop"], "opnieuw", call["opnieuw"], 1, "µs", 1e6),
        _ratio("The same", call["cleanstop"], "tenacity", call["tenacity"], 1 / 15, "µs", 1e6),
        _ratio(
            "The same with a time-out",
            timed["cleanstop"],
            "`asyncio.timeout`",
            timed["asyncio.timeout"],
            1.5,
            "µs",
            1e6,
        ),
        _ratio("A task waiting to retry", waiting["cleanstop"], "tenacity", waiting["tenacity"], 0.5, "kB", 1e-3),
        _ratio("A million 100-byte writes", writes["cleanstop"], "aiofiles", writes["aiofiles"], 1 / 30, "s"),
        _ratio("`import cleanstop`", imports["cleanstop"], "tenacity", imports["tenacity"], 2, "ms", 1e3),
    ]


def _races(bed: beds.Bed) -> list[dict[str, str]]:
    large, small, capped = transfers.large(bed), transfers.small(bed), transfers.capped(bed)
    races = {"1 GiB with SHA-256": large, "2,000 files of 16 KiB": small, "256 MiB, capped": capped}
    with publish.plot("transfers", "Whole-process seconds; shorter is better", columns=3) as axes:
        for panel, (title, seconds) in zip(axes[0], races.items(), strict=True):
            colours = ["C0" if name in (FAST, CORE) else "0.7" for name in seconds]
            panel.bar_label(panel.barh(list(seconds), list(seconds.values()), color=colours), fmt="%.2f", padding=2)
            panel.set(title=title, xlim=(0, max(seconds.values()) * 1.3))
            panel.invert_yaxis()
            panel.grid(False)
    return [
        _ratio("1 GiB with SHA-256, `[fast]`", large[FAST], "curl, then openssl", large["curl, then openssl"], 1, "s"),
        _ratio("The same", large[FAST], "aria2", large["aria2"], 0.8, "s"),
        _ratio("The same, core install", large[CORE], "the usual loop", large[USUAL], 0.4, "s"),
        _ratio("2,000 files of 16 KiB, `[fast]`", small[FAST], "fsspec", small["fsspec"], 1.25, "s"),
        _ratio("The same, core install", small[CORE], "the usual loop", small[USUAL], 0.5, "s"),
        _ratio("256 MiB with SHA-256, capped, `[fast]`", capped[FAST], "aria2 -x8", capped["aria2 -x8"], 1, "s"),
    ]


def _limits(bed: beds.Bed) -> list[dict[str, str]]:
    rows = []
    for work, samples, most in [
        ("From `cancel()` to a clean folder", latency.cancellation(bed), 0.05),
        ("The loop held, while decompressing", latency.loop_holds(bed), 0.02),
    ]:
        p50, p99, worst = (1e3 * each for each in (statistics.median(samples), latency.p99(samples), max(samples)))
        figure = f"p99 {p99:.0f} ms (median {p50:.1f}, worst {worst:.0f})"
        rows.append(_row(work, f"{most * 1e3:.0f} ms at p99", figure, p99 <= most * 1e3))
    one, ten = (peak / 1e6 for peak in transfers.peak_memory(bed))
    flat = max(one, ten) <= min(120, 1.1 * min(one, ten))
    rows.append(_row("Peak memory, 1 GiB and 10 GiB", "120 MB, 10% apart", f"{one:.0f} and {ten:.0f} MB", flat))
    few, many = (seconds * 1e6 for seconds in transfers.time_a_file(bed))
    linear = max(few, many) <= 1.2 * min(few, many)
    rows.append(_row("Time a file, 10,000 and 100,000 files", "20% apart", f"{few:.0f} and {many:.0f} µs", linear))
    return rows


def main() -> None:
    with beds.running() as bed:
        publish.table("targets", [*_in_process(bed), *_races(bed), *_limits(bed)])
        publish.table(
            "durable",
            [
                {"Work": work, "`durable=True`": f"{took['True']:.2f} s", "`durable=False`": f"{took['False']:.2f} s"}
                for work, took in transfers.on_disk(bed).items()
            ],
        )
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = {"Processor": processor[1] if processor else platform.machine(), "Cores": str(os.cpu_count())}
    publish.table("machine", [machine | {"Python": platform.python_version()}])


if __name__ == "__main__":
    main()
