"""Quotas and the free-space floor. Bytes are counted before they are written, from any thread."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TypeVar

from ..._core import units
from ..._core.errors import SpaceError
from ..._core.units import format_size
from ..system import identity
from ..tree import tree_size
from .floor import BLOCK, FEW, SMALL, MinFree, check_floor, check_inodes, parse_floor
from .signal_safe_lock import SignalSafeLock

T = TypeVar("T")

_FAR_FROM_FLOOR = 512 << 20  # more than all our threads can have in flight
_FAR_FROM_INODE_FLOOR = 1024

_counting = SignalSafeLock()
_near_floor = SignalSafeLock()
_watched: dict[str, Space] = {}


class Space:
    """The bytes of one file, folder, manager or run. They count against the spaces ``within`` which it lies."""

    def __init__(
        self,
        *within: Space | None,
        limit: units.Size | None = None,
        name: str = "quota",
        min_free: MinFree = None,
    ) -> None:
        self.name = name
        self.limit = None if limit is None else units.size(limit, name)
        self.min_free, self.auto = parse_floor(min_free)
        self.used = 0
        self._finished = 0  # the part of `used` that is in whole files, which the user may delete
        self._entries = 0  # the files and folders ever created in it
        self._watched = False
        self._outer: list[Space] = []
        for space in within:
            self.join(space)

    def join(self, outer: Space | None) -> None:
        """Lie within ``outer`` too. Only for a space that is still empty."""
        if outer is not None:
            self._outer += [space for space in (outer, *outer._outer) if space not in self._outer]

    @property
    def headroom(self) -> float:
        spaces = (self, *self._outer)
        return min((space.limit - space.used for space in spaces if space.limit is not None), default=float("inf"))

    def take(self, amount: int, what: str) -> None:
        """Count ``amount`` more bytes, or raise ``SpaceError``. A negative amount gives bytes back."""
        with _counting.held():
            self.check_quota(amount, what)
            self._add(amount)

    def check_quota(self, amount: int, what: str) -> None:
        for space in (self, *self._outer):
            if amount > 0 and space.limit is not None and space.used + amount > space.limit:
                space._recount()
                if space.used + amount > space.limit:
                    raise SpaceError(
                        f"{what} needs at least {format_size(space.used + amount)} in all, but {space.name} is "
                        f"{format_size(space.limit)}. Raise {space.name}, or write less."
                    )

    def check_move(self, keeper: Space | None, what: str) -> None:
        """Raise ``SpaceError`` unless these bytes fit in ``keeper``, where they do not count already."""
        if keeper is not None and set(keeper._outer).isdisjoint(self._outer):
            keeper.check_quota(self.used, what)

    def floor_only(self) -> Space:
        """An empty space with the same floor and no quota."""
        spaces = (self, *self._outer)
        other = Space(min_free=max(space.min_free for space in spaces))
        other.auto = any(space.auto for space in spaces)
        return other

    def release(self) -> None:
        """The bytes are gone from the disk."""
        with _counting.held():
            self._add(-self.used, -self._finished)

    def settle(self, keeper: Space | None, replaced: int = 0) -> None:
        """The bytes are a whole file now, in place of ``replaced`` bytes, and count against ``keeper`` alone."""
        with _counting.held():
            amount = self.used
            self.release()
            if keeper is not None:
                keeper._add(amount, amount)
                if keeper._watched:
                    gone = min(replaced, keeper._finished - amount)
                    keeper._add(-gone, -gone)

    def reclaim(self, keeper: Space) -> None:
        """Undo ``settle``, for a ``keeper`` that holds nothing else."""
        with _counting.held():
            self._add(keeper.used)
            keeper.release()

    def _add(self, amount: int, finished: int = 0) -> None:
        for space in (self, *self._outer):
            space.used += amount
            space._finished += finished

    def _recount(self) -> None:
        """Stop counting files that have been deleted."""
        with _counting.held():
            for path, space in list(_watched.items()):
                if self in space._outer and (gone := space._finished - tree_size(path)) > 0:
                    space._add(-gone, -gone)

    def check_disk(self, folder: str, amount: int, what: str) -> float:
        """Raise ``SpaceError`` unless ``amount`` fits above the floor. Returns what would be left above it."""
        spaces = (self, *self._outer)
        floor = max(space.min_free for space in spaces)
        auto = any(space.auto for space in spaces)
        # Each file beyond the first may waste a block, however short it is.
        taken = max(amount, *(space.used + (space._entries - 1) * BLOCK for space in spaces), self.used)
        return check_floor(folder, amount, what, floor=floor, auto=auto, small=taken < SMALL)

    def create_entry(self, folder: str, what: str, create: Callable[[], T]) -> T:
        """Call ``create``, which makes one file, folder or link in ``folder``, if that leaves some inodes free."""
        spaces = (self, *self._outer)
        for space in spaces:
            space._entries += 1  # an estimate, which needs no lock
        if not any(space.auto or space.min_free for space in spaces):
            return create()
        few = max(space._entries for space in spaces) <= FEW
        if check_inodes(folder, 1, what, few=few) > _FAR_FROM_INODE_FLOOR:
            return create()
        with _near_floor.held():
            check_inodes(folder, 1, what, few=few)
            return create()

    def create_folder(self, parent: str, what: str, create: Callable[[], T]) -> T:
        """``create_entry`` for a folder, which takes a block too."""
        return self.create_entry(parent, what, lambda: self.above_floor(parent, BLOCK, what, create))

    def above_floor(self, folder: str, amount: int, what: str, write: Callable[[], T]) -> T:
        """Call ``write``, which takes ``amount`` bytes, if that leaves ``min_free``."""
        if self.check_disk(folder, amount, what) > _FAR_FROM_FLOOR:
            return write()
        with _near_floor.held():  # or several writers would each find room for one
            self.check_disk(folder, amount, what)
            return write()


def watch(path: str, space: Space) -> str:
    """From now on, our writes at or beneath ``path`` count against ``space``. Returns the key for ``unwatch``."""
    space._watched = True
    _watched[key := identity(path)] = space
    return key


def unwatch(key: str) -> None:
    with _counting.held():
        space = _watched.pop(key)
        space._add(-space._finished, -space._finished)  # files that are still open give their own bytes back


def space_at(path: str) -> Space | None:
    """The watched space that ``path`` lies in, if any."""
    if not _watched:
        return None
    path = identity(path)
    while (space := _watched.get(path)) is None and path != (parent := os.path.dirname(path)):
        path = parent
    return space


def _forget_parent() -> None:
    global _counting, _near_floor  # a thread that held one did not come along
    _counting, _near_floor = SignalSafeLock(), SignalSafeLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
