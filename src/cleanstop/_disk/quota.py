"""Quotas and the free-space floor. Bytes are counted before they are written, from any thread.

Near the floor, writers take turns and each asks the filesystem first. Far from it, one answer serves until it is
``_READING_SECONDS`` old or this process has written ``_READING_BYTES`` more.
"""

from __future__ import annotations

import math
import os
import stat
import time
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple, TypeVar

from .._core import units
from .._core.errors import SpaceError
from .._core.locks import SignalSafeLock
from .._core.units import format_excess
from .floor import BLOCK, FEW, SMALL, Floor, MinFree, parse_floor
from .system import identity
from .tree import tree_size, walk

T = TypeVar("T")

_FAR_FROM_FLOOR = 512 << 20  # more than all our threads can have in flight
_FAR_FROM_INODE_FLOOR = 1024
_READING_SECONDS = 0.05
_READING_BYTES = 64 << 20
_READING_ENTRIES = 512
_ENTRY_WEIGHT = _READING_BYTES // _READING_ENTRIES
_MAX_READINGS = 256

# A signal handler may save a checkpoint while its own thread is in the middle of a write.
_counting = SignalSafeLock()
_near_floor = SignalSafeLock()
_watched: dict[str, Space] = {}
_written = 0  # by this process, on any disk, with each new file or folder as `_ENTRY_WEIGHT` bytes


class _Reading(NamedTuple):
    """Whether a folder's disk was far from the floor, and until when that may be believed."""

    far: bool
    until_written: int
    until_time: float


_NO_READING = _Reading(False, 0, -math.inf)


class MaxBytes(NamedTuple):
    """The limit on one file, for bytes that are counted on their way and not on a disk."""

    size: int
    given: units.Size  # as the user wrote it, for its units

    def check(self, size: int, what: object) -> None:
        if size > self.size:
            found, limit = format_excess(size, self.size, self.given)
            raise SpaceError(f"{what} has at least {found}, but max_bytes is {limit}. Raise max_bytes.", "max_bytes")


class Space:
    """The bytes of one file, folder, manager or run. They also count against the outer spaces that it lies in."""

    on_full: Callable[[int], None] | None = None
    """Called with the total that would pass ``limit``, which it may raise. It runs in the thread that writes."""
    _kept: KeptFiles | None = None

    def __init__(
        self,
        outer: Space | None = None,
        *others: Space | None,
        limit: units.Size | None = None,
        name: Literal["quota", "max_bytes"] = "quota",
        min_free: MinFree = None,
    ) -> None:
        self.name = name
        self.limit = None if limit is None else units.size(limit, name)
        self._given_limit = limit
        self.used = 0
        self._finished = 0  # the part of `used` that is in whole files, which the user may delete
        self._entries = 0  # the files and folders ever created in it
        self._watched = False
        self._outer: list[Space] = [outer, *outer._outer] if outer else []
        self._floor: Floor | None = outer._floor if outer else None
        self._readings: dict[str, _Reading] = outer._readings if outer else {}  # shared while the floor is the same
        if min_free is not None:
            self._raise_floor(parse_floor(min_free))
        for other in others:
            self.join(other)

    def join(self, outer: Space | None) -> None:
        """Lie within ``outer`` too. Only for a space that is still empty, and has none within it."""
        if outer is not None:
            self._outer += [space for space in (outer, *outer._outer) if space not in self._outer]
            self._raise_floor(outer._floor)

    def _raise_floor(self, floor: Floor | None) -> None:
        if floor is not None:
            old = self._floor or floor
            self._floor = (old if old.size > floor.size else floor)._replace(auto=old.auto or floor.auto)
            self._readings = {}

    def floor_only(self) -> Space:
        """An empty space with the same floor and no quota."""
        other = Space()
        other._raise_floor(self._floor)
        return other

    @property
    def headroom(self) -> float:
        spaces = (self, *self._outer)
        return min((space.limit - space.used for space in spaces if space.limit is not None), default=math.inf)

    @_counting.synchronized
    def reserve(self, folder: str, what: str, total: int = 0, size: int = 0, entries: int = 0) -> bool:
        """Count a write of ``size`` bytes, or ``entries`` new names, after which this space holds at least ``total``.

        Raises ``SpaceError`` past a quota. Makes no system call: if it returns False, the floor may be near, and the
        work must go through ``above_floor``.
        """
        global _written
        spaces = (self, *self._outer)
        growth = total - self.used if total > self.used else 0
        for space in spaces:
            if growth and space.limit is not None and space.used + growth > space.limit:
                self.check_quota(growth, what)
        for space in spaces:
            space.used += growth
            space._entries += entries
        _written += size + entries * _ENTRY_WEIGHT
        far, until_written, until_time = self._readings.get(folder, _NO_READING)
        return self._floor is None or (far and _written < until_written and time.monotonic() < until_time)

    @_counting.synchronized
    def take(self, amount: int, what: str) -> None:
        """Count ``amount`` more bytes, or raise ``SpaceError``. A negative amount gives bytes back."""
        self.check_quota(amount, what)
        self._add(amount)

    def check_quota(self, amount: int, what: str) -> None:
        for space in (self, *self._outer):
            if amount > 0 and space.limit is not None and space.used + amount > space.limit:
                space._recount(amount)
                if space.used + amount > space.limit:
                    needed, limit = format_excess(space.used + amount, space.limit, space._given_limit)
                    raise SpaceError(
                        f"{what} needs at least {needed} in all, but {space.name} is {limit}. "
                        f"Raise {space.name}, or write less.",
                        space.name,
                    )

    def check_move(self, keeper: Space | None, what: str) -> None:
        """Raise ``SpaceError`` unless these bytes fit in ``keeper``, where they do not count already."""
        if keeper is not None and set(keeper._outer).isdisjoint(self._outer):
            keeper.check_quota(self.used, what)

    def release(self) -> None:
        """Stop counting these bytes, which are gone from the disk."""
        self.settle(None)

    @_counting.synchronized
    def settle(self, keeper: Space | None, replaced: int = 0, path: str | None = None) -> None:
        """Move these bytes to ``keeper``, as a whole file or folder that took the place of ``replaced`` bytes.

        If it is later gone from ``path``, it stops counting against the keeper's quota.
        """
        amount = self.used
        finished = self._finished
        for space in (self, *self._outer):
            space.used -= amount
            space._finished -= finished
        if keeper is not None:
            if keeper._watched:
                amount -= min(replaced, keeper._finished)
            for space in (keeper, *keeper._outer):
                space.used += amount
                space._finished += amount
            if path is not None and keeper.limit is not None and keeper.on_full is None:
                keeper._kept = keeper._kept or KeptFiles()
                keeper._kept.add(path, amount)

    @_counting.synchronized
    def reclaim(self, keeper: Space) -> None:
        """Undo ``settle``, for a ``keeper`` that holds nothing else."""
        self._add(keeper.used)
        keeper.release()

    def _add(self, amount: int, finished: int = 0) -> None:
        for space in (self, *self._outer):
            space.used += amount
            space._finished += finished

    @_counting.synchronized
    def _recount(self, amount: int) -> None:
        """Look for room for ``amount`` more: stop counting files that have been deleted, or ask ``on_full``."""
        if self.on_full is not None:
            self.on_full(self.used + amount)
        if self._kept is not None and self.limit is not None:
            for gone in self._kept.deleted(self.used + amount - self.limit):
                self.used -= gone  # the outer spaces are watched, and find out for themselves
                self._finished -= gone
        for path, space in list(_watched.items()):
            if self in space._outer:
                gone = space._finished - tree_size(path)
                if gone > 0:
                    space._add(-gone, -gone)

    def check_disk(self, folder: str, amount: int, what: str) -> None:
        """Raise ``SpaceError`` unless ``amount`` fits above the floor."""
        if self._floor is not None and not self._is_far(self._floor, folder, amount):
            self._check_bytes(self._floor, folder, amount, what)

    def create_entry(self, folder: str, what: str, create: Callable[[], T], size: int = 0) -> T:
        """Call ``create``, which makes one file, folder or link in ``folder``, if that stays above the floor."""
        self.reserve(folder, what, size=size, entries=1)
        return self.above_floor(folder, what, create, size=size, entries=1)

    def create_folder(self, parent: str, what: str, create: Callable[[], T]) -> T:
        """``create_entry`` for a folder, which takes a block too."""
        return self.create_entry(parent, what, create, BLOCK)

    def above_floor(self, folder: str, what: str, write: Callable[[], T], *, size: int = 0, entries: int = 0) -> T:
        """Call ``write``, whose ``size`` and ``entries`` were reserved, if that leaves ``min_free``."""
        if self._floor is None or self._is_far(self._floor, folder, size):
            return write()
        return self._write_near_floor(self._floor, folder, what, write, size, entries)

    def is_near_floor(self, folder: str) -> bool:
        return self._floor is not None and not self._is_far(self._floor, folder, 0)

    def _is_far(self, floor: Floor, folder: str, size: int) -> bool:
        reading = self._readings.get(folder, _NO_READING)
        now = time.monotonic()
        if _written >= reading.until_written or now >= reading.until_time:
            if len(self._readings) >= _MAX_READINGS:
                self._readings.clear()
            until_written = _written + _READING_BYTES
            far = floor.is_far(folder, _FAR_FROM_FLOOR + _READING_BYTES, _FAR_FROM_INODE_FLOOR + _READING_ENTRIES)
            reading = self._readings[folder] = _Reading(far, until_written, now + _READING_SECONDS)
        return reading.far and _written + size < reading.until_written

    @_near_floor.synchronized  # or several writers would each find room for one
    def _write_near_floor(
        self, floor: Floor, folder: str, what: str, write: Callable[[], T], size: int, entries: int
    ) -> T:
        if entries:
            few = max(space._entries for space in (self, *self._outer)) <= FEW
            floor.check_inodes(folder, entries, what, few=few)
        if size:
            self._check_bytes(floor, folder, size, what)
        return write()

    def _check_bytes(self, floor: Floor, folder: str, amount: int, what: str) -> None:
        # Each file beyond the first may waste a block, however short it is.
        taken = max(space.used + max(0, space._entries - 1) * BLOCK for space in (self, *self._outer))
        floor.check_bytes(folder, amount, what, small=max(amount, taken) < SMALL)


def watch(path: str, space: Space) -> str:
    """From now on, our writes at or beneath ``path`` count against ``space``. Returns the key for ``unwatch``."""
    space._watched = True
    key = identity(path)
    _watched[key] = space
    return key


@_counting.synchronized
def unwatch(key: str) -> None:
    space = _watched.pop(key)
    space._add(-space._finished, -space._finished)  # files that are still open give their own bytes back


def space_at(path: str) -> Space | None:
    """The watched space that ``path`` lies in, if any."""
    if not _watched:
        return None
    path = identity(path)
    while True:
        space = _watched.get(path)
        parent = os.path.dirname(path)
        if space is not None or parent == path:
            return space
        path = parent


_MANY = 1000
_LONG_SEARCH = 0.05
_REST_AFTER_SEARCH = 10  # times as long as it took


class KeptFiles:
    """The files that a run has finished, with their sizes, so that its quota can credit those that are deleted."""

    def __init__(self) -> None:
        self._sizes: dict[str, int] = {}
        self._next_search = 0.0

    def add(self, path: str, size: int) -> None:
        if size:
            self._sizes[path] = self._sizes.get(path, 0) + size

    def deleted(self, wanted: int) -> Iterator[int]:
        """The bytes that have gone from each path, newest first, until they add up to ``wanted``. Blocks."""
        began = time.monotonic()
        if began < self._next_search:
            return
        for path, size in reversed(list(self._sizes.items())):
            left = _size_at(path, size)
            if left < size:
                if left:
                    self._sizes[path] = left
                else:
                    del self._sizes[path]
                yield size - left
                wanted -= size - left
                if wanted <= 0:
                    return
        took = time.monotonic() - began
        # A large run that is out of quota must not look at every file again for each one that it refuses.
        if len(self._sizes) > _MANY and took > _LONG_SEARCH:
            self._next_search = time.monotonic() + _REST_AFTER_SEARCH * took


def _size_at(path: str, unknown: int) -> int:
    """Counted as when it was written: a file by its length, and each member of a folder as at least a block."""
    try:
        return sum(
            max(info.st_size if stat.S_ISREG(info.st_mode) else 0, 0 if entry == path else BLOCK)
            for entry, info in walk(path)
        )
    except OSError:
        return unknown
