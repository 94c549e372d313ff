"""The folders that a run writes to: make them, clear them of dead runs' leftovers, and tidy up. Everything blocks."""

from __future__ import annotations

import asyncio
import errno
import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from ..._core.threads import cleaning_up
from ..._disk import leftovers, system
from ..._disk.floor import full_disk_as_space_error
from ..._disk.locks import CLEANUP_GRACE, retry_if_locked
from ..._disk.quota import Space
from ..._disk.sweep import sweep_folder

# A program that downloads file after file into one large folder must not list it each time.
_next_listing: dict[str, float] = {}
_LARGE_FOLDER = 1000
_REST_AFTER_LISTING = 50  # times as long as it took


class Subfolders:
    """``check`` raises for a folder that must not be made or written to. Those beneath ``root`` count in ``space``."""

    def __init__(self, space: Space, check: Callable[[str], None]) -> None:
        self.made: set[str] = set()
        self.ready: set[str] = set()
        self.root_remade = False  # it went after the run had begun to use it
        self._root_was_there = False
        self._space = space
        self._check = check

    def make(self, folder: str, root: str) -> None:
        """Create ``folder`` and its parents."""
        if folder in self.ready:
            return
        self._check(folder)
        if os.path.isdir(folder):
            remove_leftovers(folder)
        else:
            self._create(folder, root)
        self.ready.add(folder)
        self._root_was_there = True

    def _create(self, folder: str, root: str) -> None:
        self.root_remade |= self._root_was_there and len(folder) <= len(root)
        parent = os.path.dirname(folder)
        if parent != folder and not os.path.isdir(parent):
            self._check(parent)
            self._create(parent, root)
        self.ready.add(parent)
        mkdir = partial(retry_if_locked, os.mkdir, folder)
        try:
            with full_disk_as_space_error(folder):
                if len(folder) > len(root):
                    self._space.create_folder(parent, folder, mkdir)
                else:  # the run must start, to report what does not fit
                    mkdir()
            self.made.add(folder)
        except FileExistsError:
            if not os.path.isdir(folder):
                raise NotADirectoryError(errno.ENOTDIR, "A file is where a folder should go", folder) from None
        except FileNotFoundError:
            if parent == folder or os.path.lexists(parent):
                raise
            self._create(folder, root)  # another run has just removed the parent, as empty

    def close(self, *, keep: str | None, durable: bool) -> None:
        """Remove those that the run made and left empty, and sync the rest, each once for all its files."""
        with cleaning_up(asyncio.CancelledError(), CLEANUP_GRACE):  # an empty folder is not worth a long wait
            for folder in sorted(self.made - {keep}, key=len, reverse=True):
                with suppress(OSError, asyncio.CancelledError):
                    retry_if_locked(os.rmdir, folder)
        for folder in self.ready if durable else ():
            with suppress(FileNotFoundError):
                system.sync_folder(folder)


def remove_leftovers(folder: str) -> None:
    """Remove the temp files and folders in ``folder`` whose owners are dead."""
    start = time.monotonic()
    if start < _next_listing.get(folder, 0):
        return
    try:
        entries = os.listdir(folder)
    except OSError:
        return
    if len(entries) > _LARGE_FOLDER:
        _next_listing[folder] = start + _REST_AFTER_LISTING * (time.monotonic() - start)
    if any(name.startswith(leftovers.PREFIX) for name in entries):
        with suppress(FileNotFoundError):
            sweep_folder(folder, recursive=False, age=math.inf, partials=False, dry_run=False)
