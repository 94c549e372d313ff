"""Share a disk budget among files that are needed in order. No I/O.

A file reserves its expected size before it starts, and may grow into what no other has reserved. One that cannot is
dropped and queues again for more, so no thread or connection ever waits for room.

Invariants: the reservations add up to at most the budget. Files start in order. If later files hold room that an
earlier one cannot do without, they are evicted, so the next file always gets its turn.
"""

from __future__ import annotations

import heapq
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from ..._core import units

_SIZES_REMEMBERED = 16


@dataclass(order=True, slots=True)
class Reservation:
    """One file's room. ``need`` is None while its size is unknown. ``start`` and ``evict`` tell it what to do."""

    position: int
    need: int | None = field(compare=False)
    start: Callable[[], None] = field(compare=False)
    evict: Callable[[], None] = field(compare=False)
    size: int = field(default=0, compare=False)
    running: bool = field(default=False, compare=False)


class Budget:
    """``limit`` bytes, and ``concurrency`` downloads at once. Only ``grow`` may be called from other threads."""

    def __init__(self, limit: units.Size, concurrency: int) -> None:
        self.given = limit  # for its units
        self.limit = units.count(units.size(limit, "budget"), "budget")
        self.waiting: list[Reservation] = []  # a heap
        self._free = self.limit
        # Each finished file allows one more download, so the first ones do not share the network with many others.
        self._spare = min(2, concurrency)
        self._withheld = concurrency - self._spare
        self._holders: dict[int, Reservation] = {}
        self._recent: deque[int] = deque(maxlen=_SIZES_REMEMBERED)
        self._lock = threading.Lock()

    def request(self, file: Reservation) -> None:
        """Queue a file that has nothing on disk. It keeps its place in the order."""
        heapq.heappush(self.waiting, file)
        self.release(file)

    def grow(self, file: Reservation, size: int) -> bool:
        """Make the reservation at least ``size``, if that much is free."""
        with self._lock:
            more = max(0, size - file.size)
            if more > self._free:
                return False
            self._free -= more
            file.size += more
            return True

    def finish(self, file: Reservation, size: int, peak: int) -> None:
        """The file is whole. It takes ``size`` bytes, and took ``peak`` on the way."""
        file.need = peak
        self._recent.append(peak)
        if self._withheld:
            self._withheld -= 1
            self._spare += 1
        self._shrink(file, size)

    def release(self, file: Reservation) -> None:
        """The file has nothing on disk any more."""
        self._holders.pop(file.position, None)
        self._shrink(file, 0)

    def _shrink(self, file: Reservation, size: int) -> None:
        with self._lock:
            self._free += file.size - size
            file.size = size
        if file.running:
            file.running = False
            self._spare += 1
        self._start_what_fits()

    def _start_what_fits(self) -> None:
        while self.waiting and self._spare:
            file = self.waiting[0]
            # With no size to go by, a file runs alone.
            need = max(self._recent, default=self.limit) if file.need is None else file.need
            if not self.grow(file, need):
                self._evict_for(file, need)
                return
            heapq.heappop(self.waiting)
            self._holders[file.position] = file
            self._spare -= 1
            file.running = True
            file.start()

    def _evict_for(self, file: Reservation, need: int) -> None:
        later = sorted(other for other in self._holders.values() if other.position > file.position and other.size)
        held = sum(other.size for other in later)
        while later and need + held > self.limit:
            last = later.pop()
            held -= last.size
            last.evict()
