"""Notice forks. A forked child inherits every open file, and keeps a deleted one's space until it exits."""

from __future__ import annotations

import os

_count = 0


class ForkWatch:
    """Make one before a file is opened."""

    __slots__ = ("_count", "_pid")

    def __init__(self) -> None:
        self._count, self._pid = _count, os.getpid()

    @property
    def in_child(self) -> bool:
        """Did this process inherit the file?"""
        return os.getpid() != self._pid

    @property
    def shared_with_child(self) -> bool:
        """Did this process open the file, and fork since?"""
        return _count != self._count and not self.in_child


def _note_fork() -> None:
    global _count
    _count += 1


if hasattr(os, "register_at_fork"):  # on both sides, since another thread may open a file in between
    os.register_at_fork(before=_note_fork, after_in_parent=_note_fork)
