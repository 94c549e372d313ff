"""Open temp files: counted reads and writes at offsets, the writes still in memory, and what a fork does to them."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from functools import partial

from .._core.threads import check_cancelled
from .._core.units import Duration
from . import system
from .failures import name_step
from .floor import full_disk_as_space_error
from .locks import LOCK_TIMEOUT, retry_if_locked
from .quota import Space
from .system import identity


class Epoch:
    """The time between two forks. A file records the current one before it is opened.

    A forked child inherits every open file, and keeps a deleted one's bytes on the disk. So such a file is emptied.
    """

    forked_by: int | None = None

    @property
    def shared_with_child(self) -> bool:
        """Has this process forked since? False in the child."""
        return self.forked_by == os.getpid()


_current_epoch = Epoch()


def _begin_epoch() -> None:
    global _current_epoch
    _current_epoch = Epoch()


def _end_epoch() -> None:
    global _current_epoch
    ended = _current_epoch
    _current_epoch = Epoch()
    ended.forked_by = os.getpid()


if hasattr(os, "register_at_fork"):  # on both sides, since another thread may open a file in between
    os.register_at_fork(before=_end_epoch, after_in_parent=_end_epoch, after_in_child=_begin_epoch)


# Open temp files whose writes may still be in memory, by path. An operation on the path must see those writes.
_flushers: dict[str, Callable[[bool], None]] = {}


def register(path: str, flush: Callable[[bool], None]) -> str:
    """``flush`` is told whether the file is about to be moved. Returns the key for ``unregister``."""
    key = identity(path)
    _flushers[key] = flush
    return key


def unregister(key: str) -> None:
    _flushers.pop(key, None)


def flush_temp_files(path: str, *, moving: bool) -> None:
    """Flush the open temp file at ``path``, or those beneath it."""
    if not _flushers:
        return
    top = identity(path)
    flush = _flushers.get(top)
    if flush is not None:
        flush(moving)
    elif os.path.isdir(top):
        inside = os.path.join(top, "")
        for key, flush in _flushers.copy().items():
            if key.startswith(inside):
                flush(moving)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_flushers.clear)


CHUNK = 2 << 20
"""The most that is written between two checks for cancellation."""
_WRITE_BACK_EVERY = 16 << 20
_SYNC_EVERY = 256 << 20  # where write-back cannot be started without waiting for it


class OpenFile:
    """A descriptor whose bytes count against ``space``, and once committed, against ``keeper``.

    ``what`` names the file in errors. With ``durable``, data goes to the medium as it is written, so that the last
    sync is short.
    """

    fd = -1
    folder = ""
    lock_timeout: Duration = LOCK_TIMEOUT

    def __init__(
        self, space: Space | None = None, what: str = "a file", *, durable: bool = True, keeper: Space | None = None
    ) -> None:
        self.space = space or Space()
        self.what = what
        self.durable = durable
        self.keeper = keeper
        self._epoch = _current_epoch
        self._unsynced = 0
        self._seeking = threading.Lock()

    def write_at(self, offset: int, data: bytes | memoryview) -> None:
        """Write all of ``data``, or raise ``SpaceError``. Several threads may write at once."""
        view = memoryview(data)
        try:
            while view:
                check_cancelled()
                chunk = view[:CHUNK]
                if self.space.reserve(self.folder, self.what, offset + len(chunk), len(chunk)):
                    written = self.write_some(offset, chunk)
                else:
                    write = partial(self.write_some, offset, chunk)
                    written = self.space.above_floor(self.folder, self.what, write, size=len(chunk))
                offset += written  # a filling disk gives a short write first
                view = view[written:]
        except OSError as error:
            name_step(error, self.what, "writing")
            raise

    def grow(self, size: int) -> None:
        """Count the file as at least ``size`` bytes long, without writing."""
        self.space.reserve(self.folder, self.what, size)

    def truncate(self, size: int) -> None:
        self.space.check_quota(size - self.space.used, self.what)
        with full_disk_as_space_error(self.what):
            retry_if_locked(os.ftruncate, self.fd, size)
        self.space.take(size - self.space.used, self.what)

    def write_some(self, offset: int, data: memoryview) -> int:
        """One system call, which is not counted."""
        if sys.platform == "win32":
            with self._seeking:  # Windows has no pwrite
                os.lseek(self.fd, offset, os.SEEK_SET)
                written = os.write(self.fd, data)
        else:
            written = os.pwrite(self.fd, data, offset)
        self._unsynced += written
        if self.durable and self._unsynced >= _WRITE_BACK_EVERY:
            if system.write_back(self.fd):
                self._unsynced = 0
            elif self._unsynced >= _SYNC_EVERY:
                self._unsynced = 0
                system.sync(self.fd)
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
        while chunk := retry_if_locked(os.read, fd, CHUNK, lock_timeout=self.lock_timeout):
            self.write_at(offset, chunk)
            offset += len(chunk)

    def close(self) -> None:
        fd = self.fd
        self.fd = -1  # first: after a close, even a failed one, the number may be another file's
        if fd >= 0:
            os.close(fd)
