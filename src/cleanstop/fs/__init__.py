"""Async file operations that wait out locks. ``cleanstop.fs.sync`` has the same ones, blocking.

Each takes the standard library's arguments and ``lock_timeout=30``. A cancellation ends the wait for a lock, a copy
at its next chunk and a tree between entries; it leaves only once the operation's thread has stopped.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from . import sync
    from ._async import copy, listdir, makedirs, move, open, remove, rename, replace, rmdir, rmtree, stat, wait_for_file

__all__ = [
    "copy",
    "listdir",
    "makedirs",
    "move",
    "open",
    "remove",
    "rename",
    "replace",
    "rmdir",
    "rmtree",
    "stat",
    "sync",
    "wait_for_file",
]

if not TYPE_CHECKING:  # on first use, since every temp file and download loads this package

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = importlib.import_module(".sync" if name == "sync" else "._async", __name__)
        globals()[name] = value = value if name == "sync" else getattr(value, name)
        return value

    def __dir__():
        return sorted({*globals(), *__all__})
