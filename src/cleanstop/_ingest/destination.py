"""The folder that a run fills. Everything here blocks, except where it says."""

from __future__ import annotations

import errno
import os
from contextlib import suppress
from pathlib import Path

from .._temp.space import full_disk_as_space_error, space_at
from ..fs import _system
from ..fs._locks import patiently
from ..fs._target import StrPath, absolute
from .options import Options


class Destination:
    def __init__(self, path: StrPath, options: Options) -> None:
        self.shown = Path(path)
        self.root = ""
        self.space = options.space()
        self._durable = options.durable
        self._made: set[str] = set()
        self._ready: set[str] = set()
        self._was_empty = False

    def open(self) -> None:
        self.root = absolute(self.shown)
        self.space.join(space_at(self.root))
        if os.path.lexists(self.root) and not os.path.isdir(self.root):
            raise NotADirectoryError(errno.ENOTDIR, "The destination must be a folder, but is a file", str(self.shown))
        self.make(self.root)
        with suppress(OSError), os.scandir(self.root) as entries:
            self._was_empty = next(entries, None) is None

    def path(self, name: str) -> str:
        """Does not block."""
        return os.path.join(self.root, name.replace("/", os.sep))

    def may_hold(self, name: str) -> bool:
        """False if a look at the disk can be spared. Does not block."""
        return not self._was_empty and os.path.dirname(self.path(name)) not in self._made

    def make(self, folder: str, *, again: bool = False) -> None:
        """Create ``folder`` and its parents. ``again`` is for one that another run has removed as empty."""
        if folder in self._ready and not again:
            return
        if not os.path.isdir(folder):
            if (parent := os.path.dirname(folder)) != folder:
                self.make(parent, again=again)
            try:
                with full_disk_as_space_error(folder):
                    patiently(os.mkdir, folder)
                self._made.add(folder)
            except FileExistsError:
                if not os.path.isdir(folder):
                    raise NotADirectoryError(errno.ENOTDIR, "A file is where a folder should go", folder) from None
        self._ready.add(folder)

    def close(self, *, complete: bool) -> None:
        """Remove the folders that the run made and left empty, and sync the rest, each once for all its files."""
        for folder in sorted(self._made, key=len, reverse=True):
            if not (complete and folder == self.root):
                with suppress(OSError):
                    os.rmdir(folder)
        if self._durable:
            for folder in self._ready:
                with suppress(FileNotFoundError):
                    _system.sync_folder(folder)
