"""Reads and writes at offsets of an open file, in chunks between which a cancellation is noticed."""

from __future__ import annotations

import os
import sys
import threading

from .._core.threads.stop import check_cancelled
from .._core.units import Duration
from . import system
from .locks import LOCK_TIMEOUT, retry_if_locked

CHUNK = 2 << 20
"""The most that is written between two looks for a cancellation."""
_WRITE_BACK_EVERY = 16 << 20
_SYNC_EVERY = 256 << 20  # where write-back cannot be started without waiting for it


class OpenFile:
    """With ``durable``, data goes to the medium as it is written, so that the last sync is short."""

    fd = -1
    lock_timeout: Duration = LOCK_TIMEOUT

    def __init__(self, *, durable: bool = True) -> None:
        self.durable = durable
        self._unsynced = 0
        self._seeking = threading.Lock()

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


def open_to_sync(path: str) -> int:
    writable = sys.platform == "win32" and os.access(path, os.W_OK)  # Windows syncs only what it may write
    return retry_if_locked(os.open, path, (os.O_RDWR if writable else os.O_RDONLY) | system.O_BINARY)
