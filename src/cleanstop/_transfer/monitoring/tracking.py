"""``run.progress``. A run only notes each file's start and end; the bytes in flight are added up when someone asks."""

from __future__ import annotations

import threading
import time
from collections import deque
from dataclasses import dataclass

from ..planning.items import Item
from ..report import Result

_RATE_SECONDS = 5.0
_SAMPLE_EVERY = 0.1


@dataclass(frozen=True, slots=True)
class Progress:
    """How far a run had come at one moment. Bytes are the sources' own, before any decompression.

    Attributes:
        files_done: The files that have ended: fetched, skipped or failed.
        files_total: None while it is unknown, as with a generator of sources. It grows as further prefixes are listed.
        bytes_done: Those of the files that were fetched or skipped, and those so far of the files under way.
        bytes_total: None until every size is known, from a listing, a ``Source`` or a reply. Failed files are left out.
        rate: Bytes fetched a second, over the last 5 s, or since the last look if that was earlier. 0 after the end.
        seconds_left: An estimate, which takes files of unknown size to be average. None if there is nothing to go by.
    """

    files_done: int
    files_total: int | None
    bytes_done: int
    bytes_total: int | None
    rate: float
    seconds_left: float | None


class Tracker:
    """Told of files on the loop, and read from any thread."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a signal handler may read
        self._planned = self._done = 0
        self._waiting_sized = self._waiting_bytes = 0  # the files that have not begun, and whose size is known
        self._done_sized = self._done_bytes = self._fetched = 0
        self._active: dict[int, tuple[object, int | None]] = {}  # each task, and any size known up front
        self._samples = deque([(time.monotonic(), 0)])

    def plan(self, items: list[Item]) -> None:
        sizes = [item.size for item in items if item.size is not None]
        with self._lock:
            self._planned += len(items)
            self._waiting_sized += len(sizes)
            self._waiting_bytes += sum(sizes)

    def begin(self, task: object, item: Item) -> None:
        """``task.state``, if there is one, has the bytes ``received`` so far, and the file's ``size``."""
        with self._lock:
            self._active[id(task)] = task, item.size
            if item.size is not None:
                self._waiting_sized -= 1
                self._waiting_bytes -= item.size

    def end(self, task: object, result: Result | None) -> None:
        with self._lock:
            _, listed = self._active.pop(id(task))
            if result is None:
                return
            self._done += 1
            if result.status != "failed":
                size = (listed or 0) if result.size is None else result.size
                self._done_sized += 1
                self._done_bytes += size
                if result.status == "done":
                    self._fetched += size - getattr(task, "resumed", 0)

    def read(self, expected: int, *, all_listed: bool, ended: bool) -> Progress:
        """``expected`` is the number of files that planning has announced."""
        with self._lock:
            done, fetched = self._done_bytes, self._fetched
            sized, known = self._waiting_sized, self._done_bytes + self._waiting_bytes
            for task, size in list(self._active.values()):
                if (state := getattr(task, "state", None)) is not None:
                    done += state.received
                    fetched += state.received - getattr(task, "resumed", 0)
                    size = size if state.size is None else state.size
                if size is not None:
                    sized, known = sized + 1, known + size
            rate = 0.0 if ended else self._rate(fetched)
            if not (all_listed or expected >= max(self._planned, 1)):
                return Progress(self._done, None, done, None, rate, None)
            files = self._planned if all_listed else expected
            unsized, sized = files - self._done - sized, sized + self._done_sized
            seconds = 0.0 if self._done == files else None
            if rate and sized and seconds is None:
                seconds = max(0.0, known + unsized * known / sized - done) / rate
            return Progress(self._done, files, done, None if unsized else max(known, done), rate, seconds)

    def _rate(self, fetched: int) -> float:
        now, samples = time.monotonic(), self._samples
        while len(samples) > 1 and now - samples[1][0] >= _RATE_SECONDS:
            samples.popleft()
        if now - samples[-1][0] >= _SAMPLE_EVERY:
            samples.append((now, fetched))
        then, before = samples[0]
        return max(0, fetched - before) / (now - then) if now > then else 0.0
