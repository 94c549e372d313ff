"""The folder that a run fills. Everything here blocks, except where it says."""

from __future__ import annotations

import asyncio
import errno
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Literal

from ..._core.errors import CleanstopError
from ..._core.threads.stop import check_cancelled, cleaning_up
from ..._disk import system
from ..._disk.cleanup.partial_names import PARTIAL_NAME
from ..._disk.locks import CLEANUP_GRACE, retry_if_locked
from ..._disk.space.floor import full_disk_as_space_error
from ..._disk.space.quota import space_at
from ..._disk.staging import StagedFolder
from ..._disk.target import StrPath, Target, absolute, folder_target, local_path
from ..options import Options
from ..report import Result
from . import links


class Destination:
    def __init__(self, path: StrPath, options: Options) -> None:
        self.shown = Path(local_path(path, "dest"))
        self.follows_links = False  # also those that lead out of it
        self.root = ""
        self.writers = 0  # at work now
        self.space = options.space()
        self._options = options
        self._staged = StagedFolder()  # for all_or_nothing
        self._final: Target | None = None
        self._partials: dict[str, dict[str, list[str]]] = {}
        self._made: set[str] = set()
        self._ready: set[str] = set()
        self._was_empty = False

    def open(self) -> None:
        self.root = absolute(self.shown)
        self.space.join(space_at(self.root))
        if os.path.lexists(self.root) and not os.path.isdir(self.root):
            raise NotADirectoryError(errno.ENOTDIR, "The destination must be a folder, but is a file", str(self.shown))
        if self._options.all_or_nothing:
            self._final = replaceable_folder(self.root, self._options.if_exists)
            self.root = self.stage(self._staged, self._final)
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
        self.refuse_linked_folders(folder)
        if not os.path.isdir(folder):
            if folder == self._staged.path:  # a new one would be published without the files that were in it
                raise self._removed("The temp folder")
            if (parent := os.path.dirname(folder)) != folder:
                self.make(parent, again=again)
            try:
                with full_disk_as_space_error(folder):
                    mkdir = partial(retry_if_locked, os.mkdir, folder)
                    if len(folder) > len(self.root):
                        self.space.create_folder(parent, folder, mkdir)
                    else:  # the run must start, to report what does not fit
                        mkdir()
                self._made.add(folder)
            except FileExistsError:
                if not os.path.isdir(folder):
                    raise NotADirectoryError(errno.ENOTDIR, "A file is where a folder should go", folder) from None
        self._ready.add(folder)

    def refuse_linked_folders(self, folder: str) -> None:
        if not self.follows_links:
            links.refuse_linked_folders(folder, self.root)

    def replaces_link(self, path: str) -> bool:
        """Is ``path`` a link that a commit must replace, and not write through?"""
        return not self.follows_links and links.leads_outside(path, self.root)

    def check_present(self, results: Sequence[Result]) -> None:
        if self._final is not None and not os.path.isdir(self.root):
            raise self._removed("The temp folder")
        names = [result.path.relative_to(self.shown).as_posix() for result in results if result.path is not None]
        if missing := [name for name in names if not _is_there(self.path(name))]:
            raise self._removed(f"{len(missing):,} of the {len(names):,} files, such as {missing[0]},")

    def _removed(self, what: str) -> CleanstopError:
        outcome = "is as it was" if self._final is not None else "is not complete"
        return CleanstopError(f"{what} vanished during the run, so {self.shown} {outcome}. Run it again.")

    def stage(self, staged: StagedFolder, target: Target) -> str:
        """Create the folder that will become ``target``."""
        self.make(target.folder)
        with full_disk_as_space_error(target.path):
            return staged.create(target.folder)

    def commit_folder(self, staged: StagedFolder, target: Target, mtime_ns: int | None = None) -> None:
        options = self._options
        with full_disk_as_space_error(target.path):
            overwrite: Literal[True, "empty"] = True if options.if_exists == "overwrite" else "empty"
            if links.is_link(target.path):  # one that is to be followed was resolved before
                overwrite = True
                if not os.path.isdir(target.path):
                    retry_if_locked(os.unlink, target.path)  # a folder cannot be renamed over it
            staged.commit(target, overwrite=overwrite, durable=options.durable, mtime_ns=mtime_ns)

    def publish(self) -> None:
        assert self._final is not None
        self.commit_folder(self._staged, self._final)

    @property
    def published(self) -> bool:
        return self._staged.committed

    def partials(self, folder: str) -> dict[str, list[str]]:
        """The kept partials that ``folder`` held when we first looked, by key."""
        if folder not in self._partials:
            self.refuse_linked_folders(folder)
            found: dict[str, list[str]] = {}
            with suppress(FileNotFoundError):
                for match in filter(None, map(PARTIAL_NAME.fullmatch, retry_if_locked(os.listdir, folder))):
                    found.setdefault(match["key"], []).append(match[0])
            self._partials[folder] = found
        return self._partials[folder]

    def close(self, *, complete: bool) -> None:
        """Remove the folders that the run made and left empty, and sync the rest, each once for all its files."""
        self._staged.discard(None if complete else asyncio.CancelledError())
        if self._final is not None and not self.published:
            self.space.release()
        with cleaning_up(asyncio.CancelledError(), CLEANUP_GRACE):  # an empty folder is not worth a long wait
            for folder in sorted(self._made, key=len, reverse=True):
                if not (complete and folder == self.root):
                    with suppress(OSError, asyncio.CancelledError):
                        retry_if_locked(os.rmdir, folder)
        if self._options.durable:
            for folder in self._ready:
                with suppress(FileNotFoundError):
                    system.sync_folder(folder)


def _is_there(path: str) -> bool:
    check_cancelled()
    folder, name = os.path.split(path)
    # A network filesystem may remember that a name was absent, after another machine has made it.
    return os.path.lexists(path) or (os.path.isdir(folder) and name in retry_if_locked(os.listdir, folder))


def replaceable_folder(path: str, if_exists: str) -> Target:
    """The target for a whole folder. One that holds anything is replaced only on the user's word."""
    target = folder_target(path)
    if target.old is not None and if_exists != "overwrite" and retry_if_locked(os.listdir, target.path):
        raise FileExistsError(errno.EEXIST, 'This folder is not empty (if_exists="overwrite" replaces it)', path)
    return target
