"""Walk, measure, sync and remove folder trees. Nothing here follows a link.

``walk`` serves all that only reads. ``Removal`` cannot use it: where the system allows, it reaches each folder through
a handle on its parent, so that it deletes nothing outside the tree even if a folder is swapped for a link meanwhile.
"""

from __future__ import annotations

import io
import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

from .._core.contexts import contextmanager
from .._core.threads import check_cancelled
from .._core.units import Duration
from .._retry.classify import file_locked
from . import system
from .locks import LOCK_TIMEOUT, retry_if_locked

_MANY_FILES = 64  # with fewer, a sync of each is quicker than one of the filesystem
_JUNCTION = 0xA0000003  # IO_REPARSE_TAG_MOUNT_POINT


def is_real_folder(info: os.stat_result) -> bool:
    """A folder, and not a link or Windows junction to one."""
    return stat.S_ISDIR(info.st_mode) and getattr(info, "st_reparse_tag", 0) != _JUNCTION


def walk(top: str, entering: Callable[[str], object] | None = None) -> Iterator[tuple[str, os.stat_result]]:
    """``top`` and all beneath it, children before their folder. Stops between entries when cancelled."""
    # A stack, since a tree may be deeper than Python can recurse. A folder is pushed again with its status, to be
    # yielded once its children have been.
    pending: list[tuple[str, os.stat_result | None]] = [(top, None)]
    while pending:
        check_cancelled()
        path, info = pending.pop()
        if info is None:
            try:
                info = retry_if_locked(os.lstat, path)
                if is_real_folder(info):
                    if entering is not None:
                        entering(path)
                    children = retry_if_locked(os.listdir, path)
                    pending += [(path, info), *((os.path.join(path, name), None) for name in children)]
                    continue
            except (FileNotFoundError, NotADirectoryError):  # somebody removed or replaced it meanwhile
                continue
        yield path, info


def tree_size(top: str) -> int:
    return sum(info.st_size for _, info in walk(top) if stat.S_ISREG(info.st_mode))


def open_to_sync(path: str) -> int:
    writable = sys.platform == "win32" and os.access(path, os.W_OK)  # Windows syncs only what it may write
    return retry_if_locked(os.open, path, (os.O_RDWR if writable else os.O_RDONLY) | system.O_BINARY)


def sync_tree(top: str, filesystem: int | None = None) -> None:
    """Force a tree to the medium. With ``system.open_filesystem``'s descriptor, many files may take one call."""
    if filesystem is not None and _sync_at_once(top, filesystem):
        return system.sync_folder(top)
    for path, info in walk(top):
        if stat.S_ISDIR(info.st_mode):
            system.sync_folder(path)
        else:
            _with_open_file(system.sync, path, info)


def _sync_at_once(top: str, filesystem: int) -> bool:
    """Start each file's write-back, until so little is unwritten that the filesystem can be synced.

    False if that never happens, or the sync fails. Syncing each file is then quicker, and shows whose failure it was.
    """
    for count, (path, info) in enumerate(walk(top), 1):
        if count % _MANY_FILES == 0 and system.little_to_sync(filesystem):
            return system.sync_filesystem(filesystem)
        _with_open_file(system.start_write_back, path, info)
    return False


def _with_open_file(call: Callable[[int], None], path: str, info: os.stat_result) -> None:
    if stat.S_ISREG(info.st_mode) and os.access(path, os.W_OK if sys.platform == "win32" else os.R_OK):
        fd = open_to_sync(path)
        try:
            call(fd)
        finally:
            os.close(fd)


def is_within(part: str, whole: str) -> bool:
    """Does the folder ``whole`` hold each name in ``part``, with the same bytes or link target?"""
    for path, info in walk(part):
        twin_path = whole + path[len(part) :]
        try:
            twin = retry_if_locked(os.lstat, twin_path)
        except (FileNotFoundError, NotADirectoryError):
            return False
        if stat.S_IFMT(twin.st_mode) != stat.S_IFMT(info.st_mode):
            return False
        if stat.S_ISLNK(info.st_mode) and os.readlink(path) != os.readlink(twin_path):
            return False
        if stat.S_ISREG(info.st_mode) and (info.st_size != twin.st_size or not _same_bytes(path, twin_path)):
            return False
    return True


def _same_bytes(first: str, second: str) -> bool:
    with retry_if_locked(io.FileIO, first) as one, retry_if_locked(io.FileIO, second) as other:
        while (chunk := one.read(1 << 20)) == other.read(1 << 20):
            check_cancelled()
            if not chunk:
                return True
    return False


OnFailure: TypeAlias = Callable[[Callable[..., Any], str, OSError], object]

_BY_HANDLE = os.unlink in os.supports_dir_fd and os.listdir in os.supports_fd


class TreeEntry(NamedTuple):
    path: str  # as the user would write it
    name: str  # relative to `parent`, if there is one
    parent: int | None


class Removal:
    """The removal of one file or tree.

    ``force`` first makes our own read-only folders writable. With ``failed``, errors go to it and are not raised.
    """

    def __init__(self, lock_timeout: Duration, *, force: bool = False, failed: OnFailure | None = None) -> None:
        self._lock_timeout = lock_timeout
        self._force = force
        self._failed = failed
        self._open: list[tuple[TreeEntry, int | None, list[str]]] = []  # folders, with the names still in them

    def run(self, top: str, dir_fd: int | None = None) -> None:
        try:
            self._visit(TreeEntry(top, top, dir_fd))
            while self._open:
                check_cancelled()
                folder, fd, names = self._open[-1]
                if names:
                    name = names.pop()
                    path = os.path.join(folder.path, name)
                    self._visit(TreeEntry(path, path if fd is None else name, fd))
                else:
                    self._leave()
                    self._delete(os.rmdir, folder)
        finally:
            while self._open:
                self._leave()

    def _visit(self, entry: TreeEntry) -> None:
        info = None
        with self._reporting(os.lstat, entry), suppress(NotADirectoryError):
            info = retry_if_locked(os.lstat, entry.name, dir_fd=entry.parent, lock_timeout=self._lock_timeout)
            if sys.platform == "win32" and not info.st_mode & stat.S_IWRITE and not stat.S_ISLNK(info.st_mode):
                os.chmod(entry.path, stat.S_IWRITE)  # Windows will not delete what is read-only
        if info is not None and is_real_folder(info):
            self._enter(entry, info)
        elif info is not None:
            self._delete(os.rmdir if stat.S_ISDIR(info.st_mode) else os.unlink, entry)

    def _enter(self, entry: TreeEntry, info: os.stat_result) -> None:
        fd = None
        names: list[str] = []
        with self._reporting(os.scandir, entry):
            if sys.platform != "win32" and _BY_HANDLE:
                if self._force and info.st_mode & 0o700 != 0o700 and os.geteuid() == info.st_uid != 0:
                    os.chmod(entry.name, 0o700, dir_fd=entry.parent)
                # O_NOFOLLOW: fail if it has become a link since we looked.
                fd = os.open(entry.name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=entry.parent)
            self._open.append((entry, fd, names))  # first, so that it is closed even if the listing fails
            names += retry_if_locked(os.listdir, entry.name if fd is None else fd, lock_timeout=self._lock_timeout)

    def _leave(self) -> None:
        fd = self._open.pop()[1]
        if fd is not None:
            os.close(fd)

    def _delete(self, call: Callable[..., None], entry: TreeEntry) -> None:
        with self._reporting(call, entry):
            remove_entry(call, entry, self._lock_timeout)

    @contextmanager
    def _reporting(self, call: Callable[..., Any], entry: TreeEntry) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            pass
        except OSError as error:
            error.filename = entry.path
            if self._failed is None:
                raise
            if file_locked(error):
                self._lock_timeout = 0  # one wait for the whole tree, not one for each entry
            self._failed(call, entry.path, error)


def remove_entry(call: Callable[..., None], entry: TreeEntry, lock_timeout: Duration) -> None:
    options = {} if entry.parent is None else {"dir_fd": entry.parent}
    retry_if_locked(call, entry.name, lock_timeout=lock_timeout, **options)


def remove_any(top: str) -> None:
    """Remove a file or a tree that we made, whatever modes it was given, if it is there."""
    Removal(LOCK_TIMEOUT, force=True).run(top)
