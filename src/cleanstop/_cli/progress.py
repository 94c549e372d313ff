"""The progress bar: files, bytes, speed, time left and retries."""

from __future__ import annotations

import asyncio
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING

from .._core.units import format_size
from . import output

if TYPE_CHECKING:
    from cleanstop import Event, Source

_REDRAW = 0.1
_SPEED_SAMPLES = 50


class Tally:
    """What the events so far add up to. ``expected`` is the number of files, or None if that is unknown."""

    def __init__(self, expected: int | None) -> None:
        self.expected = expected
        self.finished = 0
        self.retries = 0
        self.received = 0  # never goes back, so it gives the speed
        self._done_files = 0
        self._done_bytes = 0
        self._active: dict[Source, tuple[int, int | None]] = {}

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
            parts.append(count_retries(self.retries))
        return ", ".join(parts)


def count_retries(amount: int) -> str:
    return f"{amount:,} {'retry' if amount == 1 else 'retries'}"


def _width() -> int:
    """Short of the edge, since the terminal's echo of ^C would wrap there and leave a stale bar behind."""
    columns = 0
    with suppress(OSError):
        columns = os.get_terminal_size(sys.stderr.fileno()).columns
    return max(10, (columns or 80) - 4)


@contextmanager
def progress_bar(expected: int | None, *, wanted: bool = True) -> Iterator[Callable[[Event], None] | None]:
    """Show a bar on stderr for the length of the block, and give its ``on_event``; None if that is no terminal."""
    if not (wanted and sys.stderr.isatty()):
        yield None
        return
    from tqdm import tqdm

    tally = Tally(expected)
    samples = deque([(time.monotonic(), 0)], _SPEED_SAMPLES)
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    def draw() -> None:
        # By the clock and not by events, so that the speed falls when a server stalls.
        nonlocal timer
        timer = loop.call_later(_REDRAW, draw)
        samples.append((time.monotonic(), tally.received))
        (start, before), (end, after) = samples[0], samples[-1]
        bar.total, bar.n, bar.ncols = tally.total()[0], tally.bytes, _width()
        bar.bar_format = "{percentage:3.0f}%|{bar}| {desc}" if bar.total else "{desc}"
        with output.tolerating(sys.stderr):
            bar.set_description_str(tally.describe((after - before) / max(end - start, _REDRAW)))

    # The default lock is one between processes, whose helper would report it as leaked after a kill.
    tqdm.set_lock(threading.RLock())
    tqdm.monitor_interval = 0
    with tqdm(
        file=sys.stderr, leave=False, ncols=_width(), nrows=2, bar_format="{desc}", desc=tally.describe(0)
    ) as bar:
        timer = loop.call_later(_REDRAW, draw)
        output.make_room = lambda: tqdm.external_write_mode(sys.stderr)
        try:
            yield tally.add
        finally:
            output.make_room = nullcontext
            timer.cancel()
