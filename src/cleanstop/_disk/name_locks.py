"""Locks on names in a folder that leave nothing in it, and whose holder can show that it is alive.

They only save work: whoever takes them must also be right when two processes go ahead at once.

On Linux a name is a range of bytes, locked on the folder itself. That takes no I/O, and works between users and
containers. A folder can only be locked for reading, so each process takes its lock and then looks for another's.
Elsewhere a name is a lock file in the system's temp folder.
"""

from __future__ import annotations

import os
import struct
import sys
import zlib
from contextlib import suppress
from functools import cache
from typing import Any

from .._core.locks import FileLock

_GET = 36  # F_OFD_GETLK
_SET = 37  # F_OFD_SETLK
_READ = 0  # F_RDLCK
_WRITE = 1  # F_WRLCK
_UNLOCKED = 2  # F_UNLCK
_FLOCK = struct.Struct("hhqqi0q")  # struct flock: type, whence, start, length, pid
_RANGE = 1 << 28  # for each name. Its lock grows by a byte with each heartbeat


@cache
def _libc_fcntl() -> Any:
    """Python's own gives up the GIL, which costs a switch of threads: many times what the call does."""
    import ctypes

    return ctypes.PyDLL(None).fcntl


class NameLocks:
    """One run's locks in one folder. ``open`` blocks; the rest does only if ``uses_files``."""

    uses_files = True
    others_seen = False  # another run has been at work in the folder

    def __init__(self) -> None:
        self._fd = -1
        self._folder = ""
        self._fcntl: Any = None

    def open(self, folder: str) -> None:
        self._folder = folder
        if sys.platform == "linux" and sys.maxsize > 1 << 32:
            with suppress(OSError, ImportError, AttributeError):
                self._fcntl = _libc_fcntl()
                self._fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
                self.uses_files = not self._set(_READ, 0, 1)  # byte 0 says that we are here
        if self.uses_files:
            self._folder = os.path.normcase(os.path.realpath(folder))

    def close(self) -> None:
        if self._fd >= 0:
            self._set(_UNLOCKED, 0, 0)  # a forked child may have the folder open
            fd = self._fd
            self._fd = -1
            os.close(fd)

    def lock(self, name: str) -> NameLock:
        return _LockFile(self, name) if self.uses_files else NameLock(self, name)

    def look_for_others(self) -> bool:
        self.others_seen = self.others_seen or self.uses_files or self._other(0, 0) is not None
        return self.others_seen

    def _set(self, kind: int, start: int, length: int) -> bool:
        return self._fd >= 0 and not self._fcntl(self._fd, _SET, _FLOCK.pack(kind, 0, start, length, 0))

    def _other(self, start: int, length: int) -> int | None:
        """The length of another's lock in this range."""
        request = _FLOCK.pack(_WRITE, 0, start, length, 0)  # a new object, which the system overwrites
        failed = self._fcntl(self._fd, _GET, request)
        kind, _, _, found, _ = _FLOCK.unpack(request)
        return None if failed or kind == _UNLOCKED else found


class NameLock:
    """The lock on one name. If two ask at the same moment, both may be refused."""

    _length = 0

    def __init__(self, locks: NameLocks, name: str) -> None:
        self._locks = locks
        self._start = (zlib.crc32(name.encode(errors="surrogatepass")) + 1) * _RANGE

    def try_acquire(self) -> bool:
        self._length = 1
        self._locks._set(_READ, self._start, 1)
        if self._locks.look_for_others() and self.last_beat() is not None:
            self.release()
            return False
        return True

    def last_beat(self) -> int | None:
        """A number that changes with each of the holder's heartbeats. None if it is worth trying to acquire."""
        return self._locks._other(self._start, _RANGE)

    def beat(self) -> None:
        """It takes the lock if need be, whoever else has it."""
        self._length += 1
        self._locks._set(_READ, self._start, self._length)

    def release(self) -> None:
        if self._length:
            self._length = 0
            self._locks._set(_UNLOCKED, self._start, _RANGE)


class _LockFile(NameLock):
    def __init__(self, locks: NameLocks, name: str) -> None:
        self._locks = locks
        self._name = name
        self._file: FileLock | None = None

    def try_acquire(self) -> bool:
        import hashlib
        import tempfile

        self._locks.others_seen = True  # there is no telling
        key = hashlib.sha256(f"{self._locks._folder}\0{self._name}".encode(errors="surrogatepass")).hexdigest()[:32]
        try:
            self._file = self._file or FileLock(os.path.join(tempfile.gettempdir(), f"cleanstop-1-{key}.lock"))
            return self._file.try_acquire()
        except OSError:
            return True  # the lock only saves work, so go ahead without it

    def last_beat(self) -> int | None:
        with suppress(OSError):
            if self._file is not None and not self._file.try_acquire():
                return os.stat(self._file.path).st_mtime_ns
        return None

    def beat(self) -> None:
        with suppress(OSError):
            if self._file is not None and self._file.held:
                os.utime(self._file.path)

    def release(self) -> None:
        if self._file is not None:
            self._file.release(remove=True)
