"""The folder that a run fills, and its subfolders. Everything here blocks, except where it says.

No file is written through a link, nor beneath one that leads out of the folder: caches such as DVC's and Hugging
Face's fill folders with links to their own files, which are not ours to change.
"""

from __future__ import annotations

import asyncio
import errno
import math
import os
import stat
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Literal, TypeAlias, TypeVar

import anyio

from ..._core.contexts import asynccontextmanager, contextmanager
from ..._core.errors import CleanstopError
from ..._core.signals import logger
from ..._core.threads import check_cancelled, cleaning_up, run_io, run_to_completion
from ..._disk import access, leftovers, system
from ..._disk.failures import name_step
from ..._disk.floor import full_disk_as_space_error
from ..._disk.leftovers import PARTIAL_NAME, PARTIAL_PREFIX, partial_key
from ..._disk.locks import CLEANUP_GRACE, retry_if_locked
from ..._disk.name_locks import NameLocks
from ..._disk.quota import Space, space_at
from ..._disk.staging import Staged, StagedFile, StagedFolder
from ..._disk.sweep import sweep_folder
from ..._disk.target import StrPath, Target, absolute, exists_error, folder_target, local_path
from ..._disk.tree import is_real_folder, is_within, tree_size
from ..report import Report, Result
from ..settings import Placement
from . import ownership, provenance
from .provenance import Provenance

T = TypeVar("T")


CommitHook: TypeAlias = Callable[[str, int, Staged], AbstractContextManager[object]]
"""Entered around each commit, with the final path, the size in bytes, and what is being committed."""

Note: TypeAlias = Callable[[str], None]

_TRIES_FOR_A_FOLDER = 5  # other runs may remove it while it is empty


class Destination:
    """A folder that gets files.

    Args:
        path: The folder.
        placement: How files are put into it.
        follows_links: The caller named the file, so a link of that name is written through.
        may_replace: The caller named what is written, so a file in the way is replaced, whoever's it is.
        original: The local path that this is a copy of, if that is a folder.
        only: The one name that will be written, if so.
        around_commit: For a quota that machines share.
    """

    def __init__(
        self,
        path: StrPath,
        placement: Placement,
        *,
        follows_links: bool = False,
        may_replace: bool = False,
        original: str | None = None,
        only: str | None = None,
        around_commit: CommitHook | None = None,
    ) -> None:
        self.shown = Path(local_path(path, "dest"))
        self.label = os.path.join(self.shown, "").removeprefix("." + os.sep)  # before a name in messages
        self.root = ""
        self.is_read_only = False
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
        self._guards_files = self.if_exists == "update" and not may_replace
        self._original = original
        self._only = only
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
        if self._original is not None and os.path.isdir(self._original):
            self.folders.originals[self.root] = self._original
        self.make(self.root)
        self.locks.open(self.root)
        with suppress(OSError, ValueError):  # the look at each file then tells what is wrong
            self._was_empty = self._is_empty()

    def _is_empty(self) -> bool:
        """Of all that could be in the way."""
        if self._only is None:
            with os.scandir(self.root) as entries:
                return next(entries, None) is None
        try:
            os.lstat(self.path(self._only))
        except FileNotFoundError:
            return True
        return False

    def open_to_look(self) -> None:
        """In place of ``open``, for a dry run: nothing is made, and no record is written."""
        self.root = absolute(self.shown)
        self.is_read_only = True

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
            refuse_linked_folders(folder, self.root)

    def replaces_link(self, path: str) -> bool:
        """Is ``path`` a link that a commit must replace, and not write through?"""
        return not self._follows_links and is_link(path)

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
            return self.in_folder(target.folder, partial(staged.create_for, target))

    def commit_file(self, file: StagedFile, target: Target, name: str, record: Provenance, note: Note) -> None:
        """Give ``file`` the ``name`` that is at ``target``. ``note`` is told of what was set aside for it."""
        try:
            # A link is no earlier version of the file, so naming the folder does not give it up.
            if not (self._guards_files or (self.if_exists == "update" and self.replaces_link(target.path))):
                return self._commit_file(file, target, record, overwrite=self.overwrites)
            if target.old is None:
                with suppress(FileExistsError):  # something may have come since the look, if there was one
                    return self._commit_file(file, target, record, overwrite=False)
            target = target.seen_again()  # before it is set aside
            size = file.space.used
            may_go = ownership.is_ours(target.path, name) or ownership.has_content(
                target.path, size, record.content_checksum
            )
            with nullcontext() if may_go else self._setting_aside(target, name, file, note):
                self._commit_file(file, target, record, overwrite=True)
        finally:
            if file.committed and not file.is_annotated:
                with suppress(OSError):
                    record.keep_apart(self._final_path(target), os.stat(target.path))

    def _commit_file(self, file: StagedFile, target: Target, record: Provenance, *, overwrite: bool) -> None:
        # The run syncs each folder once, unless a link led out of it.
        elsewhere = target.old is not None and not target.path.startswith(self.root + os.sep)
        commit = partial(
            file.commit,
            target,
            overwrite=overwrite,
            mtime_ns=record.mtime_ns,
            sync_folder=elsewhere,
            annotate=record.attach,
        )
        if self._around_commit is None:
            return self.in_folder(file.folder, commit)
        with self._around_commit(target.path, file.space.used, file):
            return self.in_folder(file.folder, commit)

    def commit_extracted(self, staged: StagedFolder, target: Target, name: str, record: Provenance, note: Note) -> None:
        """As ``commit_file``. ``staged`` stays uncommitted if the folder that is there has all that it has."""
        assert staged.path is not None
        path = target.path
        is_attached = record.attach_to_folder(staged.path)
        try:
            if not is_link(path) or self.if_exists == "overwrite":
                with suppress(FileExistsError):
                    return self._commit_folder(staged, target, record.mtime_ns, replace=self.if_exists == "overwrite")
            if self.if_exists == "error":
                raise exists_error(path)
            if self.if_exists == "skip":
                return None
            if is_link(path):
                may_go = False
            elif is_within(staged.path, path):  # another run was quicker, or the files were only touched
                return record.describing(path).write_on_folder(path, is_ours=is_within(path, staged.path))
            elif provenance.read(path) is None:
                raise exists_error(path)  # we never made it, so the destination is likely to be a mistake
            else:
                may_go = ownership.is_ours(path, name) or is_within(path, staged.path)
            with nullcontext() if may_go else self._setting_aside(target, name, staged, note):
                self._commit_folder(staged, target, record.mtime_ns, replace=may_go)
        finally:
            if staged.committed and not is_attached:
                record.keep_apart_for_folder(self._final_path(target))

    def _commit_folder(self, staged: StagedFolder, target: Target, mtime_ns: int | None, *, replace: bool) -> None:
        """Without ``replace``, only an empty folder may be in the way."""
        assert staged.path is not None
        hook = (
            self._around_commit(target.path, tree_size(staged.path), staged) if self._around_commit else nullcontext()
        )
        with hook, full_disk_as_space_error(target.path):
            if replace and is_link(target.path) and not os.path.isdir(target.path):
                retry_if_locked(os.unlink, target.path)  # a folder cannot be renamed over it
            overwrite: Literal[True, "empty"] = True if replace else "empty"
            staged.commit(target, overwrite=overwrite, durable=self.durable, mtime_ns=mtime_ns)

    @contextmanager
    def _setting_aside(self, target: Target, name: str, successor: Staged, note: Note) -> Iterator[None]:
        with ownership.setting_aside(target.path, self.root, name, successor, durable=self.durable) as kept:
            try:
                yield
            finally:
                if kept is not None and successor.committed:
                    note(f"what had this name was yours, or was changed, so it is kept as {self.label}{kept}")

    def _final_path(self, target: Target) -> str:
        """Where it will be once an ``all_or_nothing`` folder has its name."""
        return target.path if self._final is None else self._final.path + target.path[len(self.root) :]

    def publish(self) -> None:
        assert self._final is not None
        self._staged.keep_private(self._final)
        self._commit_folder(self._staged, self._final, None, replace=self.if_exists == "overwrite")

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

    def may_hold_partial(self, folder: str) -> bool:
        """False if ``holds_partial`` can be spared. Does not block."""
        return folder in self.folders.with_partials or not (self._was_empty or folder in self.folders.ready)

    def holds_partial(self, target: Target) -> bool:
        """Has an earlier run kept a part of this file? It costs no listing but the one for leftovers."""
        folder = target.folder
        if os.path.isdir(folder):
            self.make(folder)
        return folder in self.folders.with_partials and partial_key(target.path) in self.partials(folder)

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
            if report is not None:
                report._met_partials = bool(self.folders.with_partials)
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


# A program that downloads file after file into one large folder must not list it each time.
_next_listing: dict[str, float] = {}
_LARGE_FOLDER = 1000
_REST_AFTER_LISTING = 50  # times as long as it took


class Subfolders:
    """``check`` raises for a folder that must not be made or written to. Those beneath ``root`` count in ``space``."""

    def __init__(self, space: Space, check: Callable[[str], None]) -> None:
        self.made: set[str] = set()
        self.ready: set[str] = set()
        self.with_partials: set[str] = set()  # the ready ones that held any
        self.root_remade = False  # it went after the run had begun to use it
        self.originals: dict[str, str] = {}  # the local folders that some are copies of
        self._root_was_there = False
        self._space = space
        self._check = check

    def note_copy(self, original: str, root: str, name: str) -> None:
        """A local file is copied to ``name``, and so are the folders that both paths end in. Does not block."""
        folder = name.rpartition("/")[0]
        original = os.path.dirname(original)
        while folder and os.path.basename(original) == folder.rpartition("/")[2]:
            self.originals[os.path.join(root, folder.replace("/", os.sep))] = original
            folder = folder.rpartition("/")[0]
            original = os.path.dirname(original)

    def make(self, folder: str, root: str) -> None:
        """Create ``folder`` and its parents."""
        if folder in self.ready:
            return
        self._check(folder)
        if not os.path.isdir(folder):
            self._create(folder, root)
        elif remove_leftovers(folder):
            self.with_partials.add(folder)
        self.ready.add(folder)
        self._root_was_there = True

    def _create(self, folder: str, root: str) -> None:
        self.root_remade |= self._root_was_there and len(folder) <= len(root)
        parent = os.path.dirname(folder)
        if parent != folder and not os.path.isdir(parent):
            self._check(parent)
            self._create(parent, root)
        self.ready.add(parent)
        original = self.originals.get(folder)
        private = original and access.for_copy(access.if_private(original), None, None, folder=True)
        mkdir = partial(retry_if_locked, os.mkdir, folder, 0o700 if private else 0o777)
        try:
            with full_disk_as_space_error(folder):
                if len(folder) > len(root):
                    self._space.create_folder(parent, folder, mkdir)
                else:  # the run must start, to report what does not fit
                    mkdir()
            self.made.add(folder)
            if private:
                access.apply(folder, private)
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
            try:
                system.sync_folder(folder)
            except FileNotFoundError:
                pass
            except OSError as error:
                if keep is not None:
                    name_step(error, folder, "syncing the folder", in_place=True)
                    raise
                # The run has failed, and this must not hide why.
                logger.warning("%s could not be synced (%s)", folder, error.strerror)


def remove_leftovers(folder: str) -> bool:
    """Remove the temp files and folders in ``folder`` whose owners are dead. True if it saw kept partials there."""
    start = time.monotonic()
    if start < _next_listing.get(folder, 0):
        return False
    try:
        entries = os.listdir(folder)
    except OSError:
        return False
    if len(entries) > _LARGE_FOLDER:
        _next_listing[folder] = start + _REST_AFTER_LISTING * (time.monotonic() - start)
    names = "/".join(entries)  # many times quicker to search than a list, and the sweep looks closely
    if leftovers.PREFIX in names:
        with suppress(FileNotFoundError):
            sweep_folder(folder, recursive=False, age=math.inf, partials=False, dry_run=False, only=_is_no_partial)
    return PARTIAL_PREFIX in names


def _is_no_partial(name: str) -> bool:
    return not name.startswith(PARTIAL_PREFIX)


def is_link(path: str) -> bool:
    """A symbolic link or a Windows junction."""
    try:
        info = retry_if_locked(os.lstat, path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return stat.S_ISLNK(info.st_mode) or (stat.S_ISDIR(info.st_mode) and not is_real_folder(info))


def leads_outside(path: str, root: str) -> bool:
    """Is ``path`` a link to anything that is not beneath ``root``?"""
    if not is_link(path):
        return False
    inside = os.path.normcase(os.path.join(os.path.realpath(root), ""))
    return not os.path.normcase(os.path.realpath(path)).startswith(inside)


def refuse_linked_folders(folder: str, root: str) -> None:
    """Raise if the way from ``root`` down to ``folder`` leaves ``root``.

    Such a link is not replaced, since that would take every other file behind it out of the dataset.
    """
    while folder.startswith(os.path.join(root, "")) and len(folder) > len(root):
        if leads_outside(folder, root) and os.path.realpath(folder) != os.path.realpath(root):
            message = "This link leads out of the destination; remove it, or make where it leads the destination"
            raise PermissionError(errno.EPERM, message, folder)
        folder = os.path.dirname(folder)


def content_behind(link: str, *, folder: bool) -> os.stat_result | None:
    """What ``link`` leads to, if that is a regular file, or with ``folder`` a folder that holds something."""
    try:
        info = retry_if_locked(os.stat, link)
        usable = bool(retry_if_locked(os.listdir, link)) if folder else stat.S_ISREG(info.st_mode)
    except OSError:  # it dangles, loops or may not be followed
        return None
    return info if usable else None
