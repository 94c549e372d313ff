"""The folder that a run fills. Everything here blocks, except where it says."""

from __future__ import annotations

import asyncio
import errno
import os
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Literal, TypeAlias, TypeVar

import anyio

from ..._core.contexts import asynccontextmanager
from ..._core.errors import CleanstopError
from ..._core.threads import check_cancelled, run_io, run_to_completion
from ..._disk.floor import full_disk_as_space_error
from ..._disk.leftovers import PARTIAL_NAME
from ..._disk.locks import retry_if_locked
from ..._disk.name_locks import NameLocks
from ..._disk.quota import space_at
from ..._disk.staging import Staged, StagedFile, StagedFolder
from ..._disk.target import StrPath, Target, absolute, folder_target, local_path
from ..._disk.tree import tree_size
from ..report import Report, Result
from ..settings import Placement
from . import links
from .provenance import Provenance
from .subfolders import Subfolders, remove_leftovers

T = TypeVar("T")


CommitHook: TypeAlias = Callable[[str, int, Staged], AbstractContextManager[object]]
"""Entered around each commit, with the final path, the size in bytes, and what is being committed."""

_TRIES_FOR_A_FOLDER = 5  # other runs may remove it while it is empty


class Destination:
    """With ``follows_links``, for a path that the caller named, also links that lead out of it are followed."""

    def __init__(
        self,
        path: StrPath,
        placement: Placement,
        *,
        follows_links: bool = False,
        around_commit: CommitHook | None = None,
    ) -> None:
        self.shown = Path(local_path(path, "dest"))
        self.label = os.path.join(self.shown, "").removeprefix("." + os.sep)  # before a name in messages
        self.root = ""
        self.writers = 0  # at work now
        self.space = placement.space()
        self.if_exists = placement.if_exists
        self.overwrites = placement.overwrites
        self.durable = placement.durable
        self.keep_partial = placement.keep_partial
        self.all_or_nothing = placement.all_or_nothing
        self.folders = Subfolders(self.space, self._check_folder)
        self.locks = NameLocks()
        self._follows_links = follows_links
        self._around_commit = around_commit
        self._staged = StagedFolder()  # for all_or_nothing
        self._final: Target | None = None
        self._partials: dict[str, dict[str, list[str]]] = {}
        self._was_empty = False
        self._writes_at_offsets: dict[str, bool] = {}

    def open(self) -> None:
        self.root = absolute(self.shown)
        self.space.join(space_at(self.root))
        if os.path.lexists(self.root) and not os.path.isdir(self.root):
            raise NotADirectoryError(errno.ENOTDIR, "The destination must be a folder, but is a file", str(self.shown))
        if self.all_or_nothing:
            remove_leftovers(os.path.dirname(os.path.realpath(self.root)))  # one may hold the old folder
            self._final = _replaceable_folder(self.root, self.if_exists)
            self.root = self.stage(self._staged, self._final)
        self.make(self.root)
        self.locks.open(self.root)
        with suppress(OSError), os.scandir(self.root) as entries:
            self._was_empty = next(entries, None) is None

    def path(self, name: str) -> str:
        """Does not block."""
        return self.root.removesuffix(os.sep) + os.sep + name.replace("/", os.sep)

    def may_hold(self, path: str) -> bool:
        """False if a look at the disk can be spared. Does not block."""
        return self.locks.others_seen or (not self._was_empty and os.path.dirname(path) not in self.folders.made)

    def make(self, folder: str) -> None:
        self.folders.make(folder, self.root)

    def in_folder(self, folder: str, action: Callable[[], T]) -> T:
        """Call ``action``, which creates something in ``folder``, once that exists."""
        tries_left = _TRIES_FOR_A_FOLDER
        while True:
            try:
                if folder not in self.folders.ready:
                    self.folders.make(folder, self.root)
                return action()
            except FileNotFoundError:
                tries_left -= 1
                if not tries_left:
                    raise
                self.folders.ready.discard(folder)

    def writes_at_offsets(self, folder: str) -> bool:
        """False on a filesystem that takes only sequential writes, as many bucket mounts do."""
        if folder not in self._writes_at_offsets:
            with StagedFile(durable=False) as probe:
                self.in_folder(folder, partial(probe.create_for, Target(os.path.join(folder, "probe"), None)))
                try:
                    probe.write_at(0, b"a")
                    works = probe.read_at(0, 1) == b"a"  # such mounts fail this at once, and the next only after a wait
                    if works:
                        probe.write_at(2, b"c")
                        probe.write_at(1, b"b")
                except OSError:
                    works = False
            self._writes_at_offsets[folder] = works
        return self._writes_at_offsets[folder]

    def _check_folder(self, folder: str) -> None:
        self.refuse_linked_folders(folder)
        if folder == self._staged.path and not os.path.isdir(folder):
            raise self._removed("The temp folder")  # a new one would be published without the files that were in it

    def refuse_linked_folders(self, folder: str) -> None:
        if not self._follows_links:
            links.refuse_linked_folders(folder, self.root)

    def replaces_link(self, path: str) -> bool:
        """Is ``path`` a link that a commit must replace, and not write through?"""
        return not self._follows_links and links.leads_outside(path, self.root)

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
        with full_disk_as_space_error(target.path):
            return self.in_folder(target.folder, partial(staged.create, target.folder))

    def commit_file(self, file: StagedFile, target: Target, record: Provenance) -> None:
        # The run syncs each folder once, unless a link led out of it.
        elsewhere = target.old is not None and not target.path.startswith(self.root + os.sep)
        commit = partial(
            file.commit,
            target,
            overwrite=self.overwrites,
            mtime_ns=record.mtime_ns,
            sync_folder=elsewhere,
            annotate=record.write,
        )
        if self._around_commit is None:
            return self.in_folder(file.folder, commit)
        with self._around_commit(target.path, file.space.used, file):
            return self.in_folder(file.folder, commit)

    def commit_folder(self, staged: StagedFolder, target: Target, mtime_ns: int | None = None) -> None:
        assert staged.path is not None
        hook = (
            self._around_commit(target.path, tree_size(staged.path), staged) if self._around_commit else nullcontext()
        )
        with hook, full_disk_as_space_error(target.path):
            overwrite: Literal[True, "empty"] = True if self.if_exists == "overwrite" else "empty"
            if links.is_link(target.path):  # one that is to be followed was resolved before
                overwrite = True
                if not os.path.isdir(target.path):
                    retry_if_locked(os.unlink, target.path)  # a folder cannot be renamed over it
            staged.commit(target, overwrite=overwrite, durable=self.durable, mtime_ns=mtime_ns)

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

    def forget_partials(self) -> None:
        """Another run may have left one since we looked. Does not block."""
        self._partials = {}

    @asynccontextmanager
    async def opened(self, report: Report | None = None) -> AsyncIterator[None]:
        """In a child task. A folder that this made and left empty stays only if ``report`` shows a whole run."""
        complete = False
        try:
            await run_io(self.open)
            yield
            complete = report is None or not report.failed
        finally:
            with anyio.CancelScope(shield=True):
                await run_to_completion(self.close, complete=complete)

    def close(self, *, complete: bool) -> None:
        self.locks.close()
        self._staged.discard(None if complete else asyncio.CancelledError())
        if self._final is not None and not self.published:
            self.space.release()
        self.folders.close(keep=self.root if complete else None, durable=self.durable)


def _is_there(path: str) -> bool:
    check_cancelled()
    folder, name = os.path.split(path)
    # A network filesystem may remember that a name was absent, after another machine has made it.
    return os.path.lexists(path) or (os.path.isdir(folder) and name in retry_if_locked(os.listdir, folder))


def _replaceable_folder(path: str, if_exists: str) -> Target:
    """The target for a whole folder. One that holds anything is replaced only on the user's word."""
    target = folder_target(path)
    if target.old is not None and if_exists != "overwrite" and retry_if_locked(os.listdir, target.path):
        raise FileExistsError(errno.EEXIST, 'This folder is not empty (if_exists="overwrite" replaces it)', path)
    return target
