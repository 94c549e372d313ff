"""The one commit step: build a file or folder beside its final name, then rename it into place.

A final name holds the old content or the whole new content. With ``durable``, that holds after a power
cut too. Everything here blocks. Each object exists before what it owns, so ``discard`` is always safe.
"""

from __future__ import annotations

import errno
import os
import stat
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Self

from .._core.stop import check_cancelled
from .._core.units import Duration
from . import _leftovers, _system
from ._locks import LOCK_TIMEOUT, patiently
from ._target import Target, exists_error
from ._tree import walk

CHUNK = 2 << 20
"""The most that is written between two looks for a cancellation."""
_WRITE_BACK_EVERY = 16 << 20
_SYNC_EVERY = 256 << 20  # where write-back cannot be started without waiting for it


class Staged:
    path: str | None = None
    committed = False
    lock_timeout: Duration = LOCK_TIMEOUT

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.discard(error)

    def discard(self, after: BaseException | None = None) -> None:
        """Remove whatever still bears the temp name. Twice is harmless."""
        if self.path is not None:
            _leftovers.discard(self.path, after)

    def _rename(self, path: str, target: Target, overwrite: bool) -> None:
        try:
            rename = os.replace if overwrite else _system.rename_new
            patiently(rename, path, target.path, lock_timeout=self.lock_timeout)
        except FileExistsError:
            raise exists_error(target.path) from None
        self.committed = True
        _leftovers.forget(path)


class StagedFile(Staged):
    fd = -1
    folder = ""

    def __init__(self, *, durable: bool = True) -> None:
        self.durable = durable
        self._unsynced = 0
        self._seeking = threading.Lock()

    def create(self, folder: str, *, named: bool = False, suffix: str = "", mode: int = 0o666) -> None:
        """Open an empty file in ``folder``. Unless ``named``, not even ``kill -9`` leaves it behind on Linux."""
        self.folder = folder
        if _system.O_TMPFILE and not named:
            with suppress(OSError):  # not on this filesystem; any other cause comes up again below
                self.fd = os.open(folder, _system.O_TMPFILE | os.O_RDWR, mode)
                return
        self.path = _leftovers.new_path(folder, suffix)
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL | _system.O_BINARY
        with _blaming(folder):
            self.fd = patiently(os.open, self.path, flags, mode, lock_timeout=self.lock_timeout)

    def create_for(self, target: Target) -> None:
        # No more readable while it is written than the file that it will replace.
        self.create(target.folder, mode=0o666 if target.old is None else 0o600)

    def adopt(self, path: str) -> None:
        """Take over a file that something else wrote."""
        self.path, self.folder = path, os.path.dirname(path)
        self.fd = _open_to_sync(path)

    def write_at(self, offset: int, data: bytes | memoryview) -> None:
        """Write all of ``data``. Several threads may write at once."""
        view = memoryview(data)
        while view:
            check_cancelled()
            written = self.write_some(offset, view[:CHUNK])  # a filling disk gives a short write first
            offset, view = offset + written, view[written:]

    def write_some(self, offset: int, data: memoryview) -> int:
        if sys.platform == "win32":
            with self._seeking:
                os.lseek(self.fd, offset, os.SEEK_SET)
                written = os.write(self.fd, data)
        else:
            written = os.pwrite(self.fd, data, offset)
        self._unsynced += written
        if self.durable and self._unsynced >= _WRITE_BACK_EVERY:
            if _system.write_back(self.fd):
                self._unsynced = 0
            elif self._unsynced >= _SYNC_EVERY:
                self._unsynced = 0
                _system.sync(self.fd)
        return written

    def read_at(self, offset: int, size: int) -> bytes:
        check_cancelled()
        if sys.platform == "win32":
            with self._seeking:
                os.lseek(self.fd, offset, os.SEEK_SET)
                return os.read(self.fd, size)
        return os.pread(self.fd, size, offset)

    def fill_from(self, fd: int) -> None:
        """Copy the rest of an open file into this one."""
        offset = 0
        while chunk := patiently(os.read, fd, CHUNK, lock_timeout=self.lock_timeout):
            self.write_at(offset, chunk)
            offset += len(chunk)

    def commit(
        self,
        target: Target,
        *,
        overwrite: bool = True,
        mode: int | None = None,
        mtime_ns: int | None = None,
        sync_folder: bool = True,
    ) -> None:
        """Give the file its final name. It keeps the old file's owner and, unless given one, its mode."""
        check_cancelled()
        if self.fd < 0 and self.path is not None:
            self.fd = _open_to_sync(self.path)
        handle = self.path or self.fd
        _inherit(handle, target.old, mode)
        if mtime_ns is not None and sys.platform != "win32":
            with suppress(PermissionError):  # mounted object stores refuse
                os.utime(self.fd, ns=(mtime_ns, mtime_ns))
        if self.durable:
            _system.sync(self.fd)
        if self.path is None:
            if not self.durable:
                os.close(os.dup(self.fd))  # some filesystems report a full disk only at close
            check_cancelled()
            self._link(target, overwrite)
        self.close()  # Windows cannot rename an open file
        if self.path is not None:
            if mtime_ns is not None and sys.platform == "win32":  # closing would set the time again
                patiently(os.utime, self.path, ns=(mtime_ns, mtime_ns), lock_timeout=self.lock_timeout)
            check_cancelled()
            self._rename(self.path, target, overwrite)
        if self.durable and sync_folder:
            _system.sync_folder(target.folder)

    def _link(self, target: Target, overwrite: bool) -> None:
        # Only with a dir_fd does Python call linkat, which follows the link in /proc. Absolute paths ignore it.
        source = f"/proc/self/fd/{self.fd}"
        try:
            os.link(source, target.path, dst_dir_fd=self.fd)
            self.committed = True
        except FileExistsError:
            if not overwrite:
                raise exists_error(target.path) from None
            self.path = _leftovers.new_path(target.folder)  # a link cannot replace, a rename can
            os.link(source, self.path, dst_dir_fd=self.fd)

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)

    def discard(self, after: BaseException | None = None) -> None:
        with suppress(OSError):
            self.close()
        super().discard(after)


class StagedFolder(Staged):
    def create(self, folder: str, mode: int = 0o777) -> str:
        self.path = _leftovers.new_path(folder)
        with _blaming(folder):
            patiently(os.mkdir, self.path, mode, lock_timeout=self.lock_timeout)
        return self.path

    def commit(self, target: Target, *, overwrite: bool, durable: bool, mtime_ns: int | None = None) -> None:
        """Give the folder its final name. ``discard`` then removes the one that it replaced."""
        assert self.path is not None
        _inherit(self.path, target.old, None)
        if mtime_ns is not None:
            patiently(os.utime, self.path, ns=(mtime_ns, mtime_ns))
        if durable:
            _sync_tree(self.path)
        check_cancelled()
        if not (overwrite and os.path.isdir(target.path)):
            self._rename(self.path, target, overwrite=False)
        elif _system.exchange(self.path, target.path):
            self.committed = True
        else:
            aside = _leftovers.new_path(target.folder, kind="a")
            try:
                os.mkdir(aside)
                patiently(os.rename, target.path, os.path.join(aside, os.path.basename(target.path)))
                self._rename(self.path, target, overwrite=False)
            finally:
                _leftovers.discard(aside, sys.exception())  # puts the old one back if the name is still free
        if durable:
            _system.sync_folder(target.folder)


def _inherit(handle: str | int, old: os.stat_result | None, mode: int | None) -> None:
    if sys.platform == "win32":
        return
    with suppress(OSError):  # only root may give a file away, and FAT has no modes
        if old is not None:
            with suppress(OSError):
                os.chown(handle, old.st_uid if os.geteuid() == 0 else -1, old.st_gid)
            mode = stat.S_IMODE(old.st_mode) if mode is None else mode
        if mode is not None:
            os.chmod(handle, mode)


def _open_to_sync(path: str) -> int:
    writable = sys.platform == "win32" and os.access(path, os.W_OK)  # Windows syncs only what it may write
    return patiently(os.open, path, (os.O_RDWR if writable else os.O_RDONLY) | _system.O_BINARY)


def _sync_tree(top: str) -> None:
    for path, info in walk(top):
        if stat.S_ISDIR(info.st_mode):
            _system.sync_folder(path)
        elif stat.S_ISREG(info.st_mode) and os.access(path, os.W_OK if sys.platform == "win32" else os.R_OK):
            fd = _open_to_sync(path)
            try:
                _system.sync(fd)
            finally:
                os.close(fd)


@contextmanager
def _blaming(folder: str) -> Iterator[None]:
    """Name the user's folder in an error, not a temp name that they never chose."""
    try:
        yield
    except OSError as error:
        error.filename = folder
        if error.errno == errno.ENOENT:
            error.strerror = "No such folder (create it first)"
        raise
