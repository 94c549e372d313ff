"""The progress bar, or lines for a log: files, bytes, speed, time left and retries."""

from __future__ import annotations

import io
import os
import sys
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import anyio

from ..._core.contexts import asynccontextmanager, contextmanager
from ..._core.tasks import TaskGroup
from ..._core.threads import entered_in_thread, run_io
from ..._core.units import format_size, plural
from ..report import Event
from ..source import Source

_REDRAW = 0.1
_SPEED_SAMPLES = 50
_FIRST_LINE = 5.0
_LINE_EVERY = 30.0


class ProgressTotals:
    """What the events so far add up to. ``expected`` is the number of files, or None if that is unknown."""

    def __init__(self, expected: int | None = None) -> None:
        self.expected = expected
        self.finished = 0
        self.retries = 0
        self.received = 0  # never goes back, so it gives the speed
        self._done_files = 0
        self._done_bytes = 0
        self._active: dict[Source, tuple[int, int | None]] = {}

    def expect(self, files: int) -> None:
        self.expected = (self.expected or 0) + files

    def add(self, event: Event) -> None:
        before, _ = self._active.pop(event.source, (0, None))
        if event.kind in ("progress", "done"):
            self.received += max(0, event.bytes_done - before)
        if event.result is None:
            self.retries += event.kind == "retry"
            self._active[event.source] = event.bytes_done, event.bytes_total
            return
        self.finished += 1
        if event.kind == "done":
            self._done_files += 1
            self._done_bytes += event.bytes_done

    @property
    def files(self) -> int | None:
        return self.expected if self.finished + len(self._active) <= (self.expected or 0) else None

    @property
    def bytes(self) -> int:
        return self._done_bytes + sum(done for done, _ in self._active.values())

    def total(self) -> tuple[float | None, bool]:
        """The bytes in all, and whether that is exact. Files of unknown size count as the mean of the others."""
        sizes = [size for _, size in self._active.values() if size is not None]
        if self.files is None or not (sizes or self._done_files):
            return None, False
        known = self._done_bytes + sum(sizes)
        unknown = self.files - self.finished - len(sizes)
        total = known + unknown * known / (self._done_files + len(sizes))
        return (total, not unknown) if total >= self.bytes else (None, False)

    def describe(self, speed: float) -> str:
        total, exact = self.total()
        parts = [
            f"{self.finished:,}" + (f"/{self.files:,}" if self.files else "") + " files",
            format_size(self.bytes) + (f"/{'' if exact else '~'}{format_size(total)}" if total else ""),
            f"{format_size(speed)}/s",
        ]
        if total and speed:
            minutes, seconds = divmod(round((total - self.bytes) / speed), 60)
            parts.append(f"{minutes // 60}h{minutes % 60:02} left" if minutes > 59 else f"{minutes}:{seconds:02} left")
        if self.retries:
            parts.append(plural(self.retries, "retry"))
        return ", ".join(parts)


def _width() -> int:
    """Short of the edge, since the terminal's echo of ^C would wrap there and leave a stale bar behind."""
    columns = 0
    with suppress(OSError, ValueError):
        columns = os.get_terminal_size(sys.stderr.fileno()).columns
    return max(10, (columns or 80) - 4)


@asynccontextmanager
async def showing(tally: ProgressTotals | None) -> AsyncIterator[None]:
    """Show ``tally``, if there is one, on stderr for the length of the block."""
    if tally is None:
        yield
        return
    async with nullcontext() if _is_a_log() else entered_in_thread(_bar(tally)) as bar, TaskGroup() as group:
        group.start_soon(partial(_log, tally) if bar is None else partial(_draw, bar, tally))
        try:
            yield
        finally:
            group.cancel()


def _is_a_log() -> bool:
    """Is stderr a file or a pipe? A notebook's is neither, and can redraw a line."""
    try:
        return isinstance(sys.stderr, io.TextIOWrapper) and not os.isatty(sys.stderr.fileno())
    except (OSError, ValueError):
        return False


async def _log(tally: ProgressTotals) -> None:
    """A whole line now and then: soon at first, to show that the run is alive."""
    start = then = anyio.current_time()
    while True:
        before = tally.received
        await anyio.sleep(min(max(then - start, _FIRST_LINE), _LINE_EVERY))
        now = anyio.current_time()
        with suppress(OSError, ValueError):  # stderr has gone
            line = tally.describe((tally.received - before) / max(now - then, _REDRAW))
            await run_io(_write_line, f"Progress after {now - start:,.0f} s: {line}")
        then = now


def _write_line(line: str) -> None:
    sys.stderr.write(line + "\n")
    sys.stderr.flush()


@contextmanager
def _bar(tally: ProgressTotals) -> Iterator[Any]:
    from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0  # no thread of its own

    Bar.set_lock(threading.RLock())  # the default one makes a semaphore between processes
    with Bar(file=sys.stderr, leave=False, ncols=_width(), nrows=2, bar_format="{desc}", desc=tally.describe(0)) as bar:
        bars.append(bar)
        try:
            yield bar
        finally:
            bars.remove(bar)


bars: list[Any] = []
"""Those on the screen, for whoever prints beside them."""


async def _draw(bar: Any, tally: ProgressTotals) -> None:
    """By the clock and not by events, so that the speed falls when a server stalls."""
    samples = deque([(time.monotonic(), 0)], _SPEED_SAMPLES)
    while True:
        await anyio.sleep(_REDRAW)
        samples.append((time.monotonic(), tally.received))
        (start, before), (end, after) = samples[0], samples[-1]
        bar.total, bar.n, bar.ncols = tally.total()[0], tally.bytes, _width()
        bar.bar_format = "{percentage:3.0f}%|{bar}| {desc}" if bar.total else "{desc}"
        with suppress(OSError, ValueError):  # stderr has gone
            await run_io(bar.set_description_str, tally.describe((after - before) / max(end - start, _REDRAW)))
