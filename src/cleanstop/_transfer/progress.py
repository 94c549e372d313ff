"""The one tally of a run, which ``run.progress`` and the progress bar read.

A run only notes each file's start and end. The bytes in flight are added up when someone asks.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from .report import Result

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


class Counts(Protocol):
    @property
    def received(self) -> int: ...

    @property
    def size(self) -> int | None: ...


class Reported(NamedTuple):
    """The counts of bytes that pass through no copy here."""

    received: int
    size: int | None


@dataclass(slots=True, eq=False)
class FileProgress:
    """One file under way."""

    listed_size: int | None = None
    counts: Counts | None = None
    resumed: int = 0  # the bytes that did not have to be fetched

    def received_so_far(self) -> int | None:
        """None when no bytes are awaited."""
        counts = self.counts
        return None if counts is None or counts.received == counts.size else counts.received


_current: ContextVar[FileProgress] = ContextVar("cleanstop.file_progress")


def current_file() -> FileProgress:
    """The file that this task works on."""
    return _current.get(None) or FileProgress()


class Tally:
    """Told of files on the loop, and read from any thread."""

    def __init__(self) -> None:
        self.expected = 0  # the files that planning has announced
        self.all_listed = False
        self.ended = False
        self.retries = 0
        self._lock = threading.RLock()  # a signal handler may read
        self._planned = self._done = 0
        self._waiting_sized = self._waiting_bytes = 0  # the files that have not begun, and whose size is known
        self._done_sized = self._done_bytes = self._fetched = 0
        self._active: set[FileProgress] = set()
        self._samples = deque([(time.monotonic(), 0)])

    def expect(self, files: int) -> None:
        with self._lock:
            self.expected += files

    def plan(self, sizes: Sequence[int | None]) -> None:
        """Count files that will begin, by their sizes as far as those are known."""
        known = [size for size in sizes if size is not None]
        with self._lock:
            self._planned += len(sizes)
            self._waiting_sized += len(known)
            self._waiting_bytes += sum(known)

    def begin(self, size: int | None) -> FileProgress:
        """A planned file becomes this task's ``current_file``."""
        file = FileProgress(size)
        _current.set(file)
        with self._lock:
            self._active.add(file)
            if size is not None:
                self._waiting_sized -= 1
                self._waiting_bytes -= size
        return file

    def end(self, file: FileProgress, result: Result | None) -> None:
        with self._lock:
            self._active.remove(file)
            if result is None:
                return
            self._done += 1
            if result.status == "failed":
                return
            size = (file.listed_size or 0) if result.size is None else result.size
            self._done_sized += 1
            self._done_bytes += size
            if result.status == "done":
                self._fetched += size - file.resumed

    def read(self) -> Progress:
        return self.read_with_estimate()[0]

    def read_with_estimate(self) -> tuple[Progress, float | None]:
        """Also the bytes in all, with files of unknown size taken to be average."""
        with self._lock:
            done = self._done_bytes
            fetched = self._fetched
            sized = self._waiting_sized
            known = self._done_bytes + self._waiting_bytes
            for file in list(self._active):
                size = file.listed_size
                if (counts := file.counts) is not None:
                    done += counts.received
                    fetched += counts.received - file.resumed
                    size = size if counts.size is None else counts.size
                if size is not None:
                    sized += 1
                    known += size
            rate = 0.0 if self.ended else self._rate(fetched)
            if not (self.all_listed or self.expected >= max(self._planned, 1)):
                return Progress(self._done, None, done, None, rate, None), None
            files = self._planned if self.all_listed else self.expected
            unsized = files - self._done - sized
            sized += self._done_sized
            estimate = max(done, known + unsized * known / sized) if sized else None
            seconds = None
            if self._done == files:
                seconds = 0.0
            elif rate and estimate is not None:
                seconds = (estimate - done) / rate
            return Progress(self._done, files, done, None if unsized else max(known, done), rate, seconds), estimate

    def _rate(self, fetched: int) -> float:
        now = time.monotonic()
        samples = self._samples
        while len(samples) > 1 and now - samples[1][0] >= _RATE_SECONDS:
            samples.popleft()
        if now - samples[-1][0] >= _SAMPLE_EVERY:
            samples.append((now, fetched))
        then, before = samples[0]
        return max(0, fetched - before) / (now - then) if now > then else 0.0
