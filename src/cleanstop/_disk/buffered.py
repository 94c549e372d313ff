"""Open temp files whose writes may still be in memory. An operation on their path writes those out first."""

from __future__ import annotations

import os
from collections.abc import Callable

from .system import identity

_flushers: dict[str, Callable[[bool], None]] = {}


def register(path: str, flush: Callable[[bool], None]) -> str:
    """``flush`` is told whether the file is about to be moved. Returns the key for ``unregister``."""
    _flushers[key := identity(path)] = flush
    return key


def unregister(key: str) -> None:
    _flushers.pop(key, None)


def flush_temp_files(path: str, *, moving: bool) -> None:
    """Flush the open temp file at ``path``, or those beneath it."""
    if not _flushers:
        return
    top = identity(path)
    if (flush := _flushers.get(top)) is not None:
        flush(moving)
    elif os.path.isdir(top):
        inside = os.path.join(top, "")
        for key, flush in _flushers.copy().items():
            if key.startswith(inside):
                flush(moving)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_flushers.clear)
