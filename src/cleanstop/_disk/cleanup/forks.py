"""Notice forks. A forked child inherits every open file, and keeps a deleted one's space until it exits."""

from __future__ import annotations

import os


class Epoch:
    """The time between two forks. A file records the ``current`` one before it is opened."""

    forked_by: int | None = None

    @property
    def shared_with_child(self) -> bool:
        """Has this process forked since? False in the child."""
        return self.forked_by == os.getpid()


current = Epoch()


def _begin_epoch() -> None:
    global current
    current = Epoch()


def _end_epoch() -> None:
    global current
    ended, current = current, Epoch()
    ended.forked_by = os.getpid()


if hasattr(os, "register_at_fork"):  # on both sides, since another thread may open a file in between
    os.register_at_fork(before=_end_epoch, after_in_parent=_end_epoch, after_in_child=_begin_epoch)
