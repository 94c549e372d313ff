"""Copy and move, atomically at the destination. Everything here blocks, and stops at the next chunk."""

from __future__ import annotations

import errno
import io
import os
import shutil
import stat
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from .._core import units
from .._core.errors import add_note
from .._core.threads import cleaning_up, finish_cleanup
from . import access, metadata, system
from .failures import name_step
from .floor import BLOCK, FEW, SMALL, MinFree, full_disk_as_space_error, parse_floor, whole_blocks
from .locks import CLEANUP_GRACE, retry_if_locked
from .staging import StagedFile, StagedFolder
from .target import Target, absolute, check_replaceable, file_target
from .tree import Removal, is_real_folder, walk


class Copier:
    """The copies and moves of ``cleanstop.fs``, with their lock time-out and floor."""

    def __init__(self, lock_timeout: units.Duration, min_free: MinFree) -> None:
        self._lock_timeout = units.seconds(lock_timeout, "lock_timeout")
        self._floor = parse_floor(min_free)

    def copy(self, source: str, dest: str, *, follow_symlinks: bool) -> None:
        if os.path.exists(dest) and os.path.samefile(source, dest):
            raise shutil.SameFileError(f"{source!r} and {dest!r} are the same file")
        if not follow_symlinks and os.path.islink(source):
            check_replaceable(dest)
            self._copy_through_folder(source, dest, None, durable=False)
        else:
            self._copy_file(source, file_target(dest), times=False, durable=False)

    def move(self, source: str, dest: str, copy_function: Callable[[str, str], object] | None) -> None:
        is_folder = is_real_folder(retry_if_locked(os.lstat, source, lock_timeout=self._lock_timeout))
        if is_folder and os.path.realpath(dest).startswith(os.path.join(os.path.realpath(source), "")):
            raise shutil.Error(f"Cannot move a directory {source!r} into itself {dest!r}.")
        if not is_folder:
            check_replaceable(dest)
            return self._move(source, dest, copy_function)
        missing = [parent for parent in Path(absolute(dest)).parents if not os.path.lexists(parent)]
        try:
            if missing:  # shutil makes them for a folder, though not for a file
                retry_if_locked(os.makedirs, missing[0], exist_ok=True, lock_timeout=self._lock_timeout)
            self._move(source, dest, copy_function)
        except BaseException:
            for parent in missing:  # innermost first; one that another process has used meanwhile stays
                with suppress(OSError):
                    os.rmdir(parent)
            raise

    def _move(self, source: str, dest: str, copy_function: Callable[[str, str], object] | None) -> None:
        try:
            return retry_if_locked(os.replace, source, dest, lock_timeout=self._lock_timeout)
        except OSError as error:
            if error.errno != errno.EXDEV:  # only between filesystems does a move need a copy
                raise
        if _is_within(dest, source):
            raise shutil.Error(f"Cannot move {source!r} onto itself: {dest!r} is the same place, mounted twice.")
        self._copy_through_folder(source, dest, copy_function, durable=True)  # the only other copy is about to go
        finish_cleanup(partial(self._remove_source, source), None)  # half a source would pass for a whole one

    def _remove_source(self, source: str, after: BaseException | None) -> None:
        with cleaning_up(after, self._lock_timeout if after is None else CLEANUP_GRACE):
            try:
                Removal(self._lock_timeout, force=True).run(source)
            except OSError as error:
                add_note(error, "cleanstop: the new content is in place, but the source could not be removed")
                raise

    def _copy_file(self, source: str, target: Target, *, times: bool, durable: bool) -> None:
        mode = retry_if_locked(os.stat, source, lock_timeout=self._lock_timeout).st_mode
        if not stat.S_ISREG(mode):  # asked before opening it, which for a pipe would wait for a writer
            if stat.S_ISDIR(mode):
                raise IsADirectoryError(errno.EISDIR, "This is a folder; copy takes a file", source)
            raise shutil.SpecialFileError(f"{source} is a device, pipe or socket, which cannot be copied")
        staged = StagedFile(what=target.path, durable=durable)
        staged.lock_timeout = self._lock_timeout
        with staged, retry_if_locked(io.FileIO, source, lock_timeout=self._lock_timeout) as file:
            info = os.fstat(file.fileno())
            self._check_room(target, info.st_size, 1)
            target = target._replace(original=access.if_private(source))
            staged.create_for(target, private=True)
            staged.fill_from(file.fileno())
            staged.commit(target, most=stat.S_IMODE(mode), mtime_ns=info.st_mtime_ns if times else None)

    def _copy_through_folder(
        self, source: str, dest: str, copy_function: Callable[[str, str], object] | None, *, durable: bool
    ) -> None:
        """Build the copy of a file, link or tree in a temp folder, and rename it from there."""
        target = Target(absolute(dest).rstrip(os.sep), None)
        size = entries = 0
        for _, info in walk(source):
            size += whole_blocks(info.st_size) if stat.S_ISREG(info.st_mode) else BLOCK
            entries += 1
        self._check_room(target, size, entries)
        with StagedFolder() as staged, full_disk_as_space_error(target.path):
            top = os.path.join(staged.create(target.folder, 0o700, will_sync=durable), "copy")

            def copy_of(path: str) -> str:
                return os.path.normpath(os.path.join(top, os.path.relpath(path, source)))

            for path, info in walk(source, lambda path: os.mkdir(copy_of(path))):
                if is_real_folder(info):
                    metadata.copy(path, copy_of(path))  # after its children, whose creation changes its time
                elif os.path.islink(path):
                    os.symlink(os.readlink(path), copy_of(path), os.path.isdir(path))
                elif copy_function is not None:
                    retry_if_locked(copy_function, path, copy_of(path), lock_timeout=self._lock_timeout)
                else:
                    self._copy_file(path, Target(copy_of(path), None), times=True, durable=False)
                    metadata.copy(path, copy_of(path))
            step = "syncing the copy"
            try:
                if durable:
                    staged.sync()
                step = "giving the copy its name"
                retry_if_locked(os.replace, top, target.path, lock_timeout=self._lock_timeout)
                staged.committed = True
                if durable:
                    step = "syncing its folder"
                    system.sync_folder(target.folder)
            except OSError as error:
                name_step(error, target.path, step, in_place=staged.committed)
                raise

    def _check_room(self, target: Target, size: int, entries: int) -> None:
        if self._floor is not None:
            self._floor.check_bytes(target.folder, size, target.path, small=size < SMALL)
            self._floor.check_inodes(target.folder, entries, target.path, few=entries <= FEW)


def _is_within(dest: str, source: str) -> bool:
    """Is ``dest`` the entry ``source``, or beneath it? By inode, since two mounts of a folder have unrelated paths."""
    info = os.lstat(source)
    folder = Path(os.path.realpath(os.path.dirname(dest)))
    for path in (Path(dest), folder, *folder.parents):
        with suppress(OSError):
            if info.st_ino and os.path.samestat(info, os.lstat(path)):  # some filesystems give every file inode 0
                return True
    return False
