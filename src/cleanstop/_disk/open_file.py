"""Counted reads and writes at offsets of an open file, in chunks between which a cancellation is noticed."""

from __future__ import annotations

import os
import sys
import threading
from functools import partial

from .._core.threads.stop import check_cancelled
from .._core.units import Duration
from . import system
from .cleanup import forks
from .locks import LOCK_TIMEOUT, retry_if_locked
from .space.floor import full_disk_as_space_error, raise_if_disk_full
from .space.quota import Space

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
        self._epoch = forks.current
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
                offset, view = offset + written, view[written:]  # a filling disk gives a short write first
        except OSError as error:
            raise_if_disk_full(error, self.what)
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
            with self._seeking:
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
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)
