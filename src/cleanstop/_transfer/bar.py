"""The progress bar, or lines for a log: files, bytes, speed, time left and retries."""

from __future__ import annotations

import io
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import anyio

from .._core.contexts import contextmanager
from .._core.threads import entered_in_thread, run_io
from .._core.units import format_size, plural
from .progress import Tally

_REDRAW = 0.1
_FIRST_LINE = 5.0
_LINE_EVERY = 30.0

bars: list[Any] = []
"""Those on the screen, for whoever prints beside them."""


async def show(tally: Tally) -> None:
    """Show ``tally`` on stderr until this is cancelled."""
    if _is_a_log():
        return await _log(tally)
    async with entered_in_thread(_bar()) as bar:
        await _draw(bar, tally)


def _describe(tally: Tally) -> str:
    progress, total = tally.read_with_estimate()
    about = "~" if progress.bytes_total is None else ""
    parts = [
        f"{progress.files_done:,}" + (f"/{progress.files_total:,}" if progress.files_total else "") + " files",
        format_size(progress.bytes_done) + (f"/{about}{format_size(total)}" if total else ""),
        f"{format_size(progress.rate)}/s",
    ]
    if total and progress.rate and progress.seconds_left is not None:
        minutes, seconds = divmod(round(progress.seconds_left), 60)
        parts.append(f"{minutes // 60}h{minutes % 60:02} left" if minutes > 59 else f"{minutes}:{seconds:02} left")
    if tally.retries:
        parts.append(plural(tally.retries, "retry"))
    return ", ".join(parts)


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


async def _log(tally: Tally) -> None:
    """A whole line now and then: soon at first, to show that the run is alive."""
    start = anyio.current_time()
    while True:
        await anyio.sleep(min(max(anyio.current_time() - start, _FIRST_LINE), _LINE_EVERY))
        line = f"Progress after {anyio.current_time() - start:,.0f} s: {_describe(tally)}"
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


async def _draw(bar: Any, tally: Tally) -> None:
    """By the clock and not by events, so that the speed falls when a server stalls."""
    while True:
        progress, bar.total = tally.read_with_estimate()
        bar.n = progress.bytes_done
        bar.ncols = _width()
        bar.bar_format = "{percentage:3.0f}%|{bar}| {desc}" if bar.total else "{desc}"
        with suppress(OSError, ValueError):  # stderr has gone
            await run_io(bar.set_description_str, _describe(tally))
        await anyio.sleep(_REDRAW)
