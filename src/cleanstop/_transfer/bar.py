"""The progress bar, or lines for a log: files, bytes, speed, time left, and why it retries."""

from __future__ import annotations

import io
import os
import re
import sys
import threading
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

import anyio

from .._core.contexts import contextmanager
from .._core.errors import explain
from .._core.redact import printable
from .._core.threads import entered_in_thread, run_io
from .._core.units import format_size, plural
from .progress import Tally

_REDRAW = 0.1
_FIRST_LINE = 5.0
_LINE_EVERY = 30.0
_PERCENT = len("100% ")
_LEAST_BAR = len("|###|")

bars: list[Any] = []
"""Those on the screen, for whoever prints beside them."""


async def show(tally: Tally, failing: Collection[Exception]) -> None:
    """Show ``tally`` on stderr until this is cancelled. ``failing`` is a live view of what is being retried."""
    if _is_a_log():
        return await _log(tally, failing)
    async with entered_in_thread(_bar()) as bar:
        await _draw(bar, tally, failing)


def _describe(tally: Tally, failing: Collection[Exception] = (), room: int = sys.maxsize) -> str:
    """Leaves out what matters least until it fits ``room``. A reason for retrying always stays."""
    progress, total = tally.read_with_estimate()
    about = "~" if progress.bytes_total is None else ""
    parts = {
        "files": f"{progress.files_done:,}" + (f"/{progress.files_total:,}" if progress.files_total else "") + " files",
        "bytes": format_size(progress.bytes_done) + (f"/{about}{format_size(total)}" if total else ""),
        "rate": f"{format_size(progress.rate)}/s",
    }
    if total and progress.rate and progress.seconds_left is not None:
        minutes, seconds = divmod(round(progress.seconds_left), 60)
        parts["time"] = f"{minutes // 60}h{minutes % 60:02} left" if minutes > 59 else f"{minutes}:{seconds:02} left"
    if tally.retries:
        parts["retries"] = plural(tally.retries, "retry")
    if failing:
        parts["reason"] = f"retrying: {_reason(next(iter(failing)))}"
    amounts = ("files", "bytes") if progress.files_total == 1 else ("bytes", "files")
    for name in ("retries", "rate", amounts[0], "time", amounts[1]):
        if len(parts) > 1 and len(", ".join(parts.values())) > room:
            parts.pop(name, None)
    text = ", ".join(parts.values())
    return text if len(text) <= room else text[: max(0, room - 3)] + "..."


def _reason(error: Exception) -> str:
    """Without the URL and host that our messages begin with."""
    status = getattr(error, "status", None)
    if isinstance(status, int) and status >= 400:
        return f"HTTP {status}"
    return printable(re.sub(r"^\S+://\S+ (at \S+, )?", "", explain(error)))


def _width() -> int:
    """Short of the edge, since the terminal's echo of ^C would wrap there and leave a stale bar behind."""
    columns = 0
    with suppress(OSError, ValueError):
        columns = os.get_terminal_size(sys.stderr.fileno()).columns
    return max(10, (columns or 80) - 4)


def _is_a_log() -> bool:
    """Is stderr a file or a pipe? A notebook's is neither, and can redraw a line."""
    try:
        return isinstance(sys.stderr, io.TextIOWrapper) and not os.isatty(sys.stderr.fileno())
    except (OSError, ValueError):
        return False


async def _log(tally: Tally, failing: Collection[Exception]) -> None:
    """A whole line now and then: soon at first, to show that the run is alive."""
    start = anyio.current_time()
    while True:
        await anyio.sleep(min(max(anyio.current_time() - start, _FIRST_LINE), _LINE_EVERY))
        line = f"Progress after {anyio.current_time() - start:,.0f} s: {_describe(tally, failing)}"
        with suppress(OSError, ValueError):  # stderr has gone
            await run_io(_write_line, line)


def _write_line(line: str) -> None:
    sys.stderr.write(line + "\n")
    sys.stderr.flush()


@contextmanager
def _bar() -> Iterator[Any]:
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0  # no thread of its own

    Bar.set_lock(threading.RLock())  # the default one makes a semaphore between processes
    with Bar(file=sys.stderr, leave=False, ncols=_width(), nrows=2, bar_format="{desc}") as bar:
        bars.append(bar)
        try:
            yield bar
        finally:
            bars.remove(bar)


async def _draw(bar: Any, tally: Tally, failing: Collection[Exception]) -> None:
    """By the clock and not by events, so that the speed falls when a server stalls."""
    while True:
        progress, bar.total = tally.read_with_estimate()
        bar.n = progress.bytes_done
        bar.ncols = _width()
        room = bar.ncols - (_PERCENT if bar.total else 0)
        text = _describe(tally, failing, room)
        if not bar.total:
            bar.bar_format = "{desc}"
        elif room - len(text) < _LEAST_BAR:
            bar.bar_format = "{percentage:3.0f}% {desc}"
        else:
            bar.bar_format = "{percentage:3.0f}%|{bar}| {desc}"
        with suppress(OSError, ValueError):  # stderr has gone
            await run_io(bar.set_description_str, text)
        await anyio.sleep(_REDRAW)
