"""Async file operations that wait out locks. ``cleanstop.fs.sync`` has the same ones, blocking.

Each takes the standard library's arguments and ``lock_timeout=30``. A cancellation ends the wait for a lock, a copy
at its next chunk and a tree between entries; it leaves only once the operation's thread has stopped.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from .._core.exports import Exports as _Exports

if TYPE_CHECKING:
    from . import sync
    from ._async import (
        Opening,
        copy,
        exists,
        listdir,
        makedirs,
        move,
        open,
        remove,
        rename,
        replace,
        rmdir,
        rmtree,
        stat,
        wait_for_file,
    )

__all__ = [
    "Opening",
    "copy",
    "exists",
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

_exports = _Exports(__name__, {"_async": [name for name in __all__ if name != "sync"]})

if not TYPE_CHECKING:  # on first use, since the blocking ones need no aiofiles

    def __getattr__(name):
        return importlib.import_module(".sync", __name__) if name == "sync" else _exports.load(name)

    def __dir__():
        return sorted({*globals(), *__all__})
