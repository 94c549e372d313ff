"""Locks: on a file between processes, and between threads where a fork, a pickle or a signal handler is in play.

A file is locked with ``flock``, or on Windows with ``LockFileEx`` on byte 0. The system drops a dead process's lock.
Two opens of one file exclude each other within a process too.
"""

from __future__ import annotations

import errno
import functools
import math
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import ParamSpec, TypeVar

import anyio

from .threads import run_io

P = ParamSpec("P")
T = TypeVar("T")

_UNSUPPORTED = {errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL}
_FIRST_WAIT = 0.002
_LONGEST_WAIT = 0.1

if sys.platform == "win32":
    import ctypes
    import msvcrt
    from ctypes import wintypes

    _FLAGS = os.O_BINARY
    _FAIL_IMMEDIATELY = 1
    _EXCLUSIVE = 2
    _LOCK_VIOLATION = 33
    _Overlapped = ctypes.c_uint64 * 4  # all zero, for offset 0
    _kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel32.LockFileEx.argtypes = [wintypes.HANDLE, *[wintypes.DWORD] * 4, wintypes.LPVOID]
    _kernel32.UnlockFileEx.argtypes = [wintypes.HANDLE, *[wintypes.DWORD] * 3, wintypes.LPVOID]

    def try_lock(fd: int, *, shared: bool = False) -> bool:
        flags = _FAIL_IMMEDIATELY if shared else _FAIL_IMMEDIATELY | _EXCLUSIVE
        if _kernel32.LockFileEx(msvcrt.get_osfhandle(fd), flags, 0, 1, 0, _Overlapped()):
            return True
        code = ctypes.get_last_error()
        if code != _LOCK_VIOLATION:
            raise ctypes.WinError(code)
        return False

    def unlock(fd: int) -> None:
        _kernel32.UnlockFileEx(msvcrt.get_osfhandle(fd), 0, 1, 0, _Overlapped())
else:
    import fcntl

    _FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK  # another user may have put a link or a pipe there

    def try_lock(fd: int, *, shared: bool = False) -> bool:
        try:
            fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def unlock(fd: int) -> None:
        fcntl.flock(fd, fcntl.LOCK_UN)


class FileLock:
    """A lock on the file ``path``, which is created with ``mode`` in a folder that must exist.

    Make it, then acquire it inside a ``try`` whose ``finally`` releases it: a cancelled ``acquire`` may have taken it.
    On a filesystem that has no locks, acquiring succeeds and ``enforced`` is false.
    """

    def __init__(self, path: str, *, shared: bool = False, mode: int = 0o666) -> None:
        self.path = path
        self.shared = shared
        self.enforced = True
        self.fd = -1
        self._mode = mode

    @property
    def held(self) -> bool:
        return self.fd >= 0

    def try_acquire(self) -> bool:
        """Take the lock if it is free. Blocks for the disk only."""
        while not self.held:
            fd = self._open()
            try:
                if not self._lock(fd):
                    return False
                with suppress(FileNotFoundError):  # its last holder may have removed it since we opened it
                    if not self.enforced or os.path.samestat(os.fstat(fd), os.stat(self.path)):
                        self.fd = fd
                        _held.add(self)
            finally:
                if not self.held:
                    os.close(fd)
        return True

    async def acquire(self, timeout: float = math.inf) -> bool:
        """Wait for the lock, without holding a thread. False if ``timeout`` seconds pass first."""
        deadline = anyio.current_time() + timeout
        wait = _FIRST_WAIT
        while not await run_io(self.try_acquire):
            if anyio.current_time() >= deadline:
                return False
            await anyio.sleep(wait)
            wait = min(2 * wait, _LONGEST_WAIT)
        return True

    def release(self, *, remove: bool = False) -> None:
        """Twice is harmless. Only ``remove`` blocks: it deletes the file, and is for a lock that is not shared."""
        fd = self.fd
        self.fd = -1
        if fd < 0:
            return
        _held.discard(self)
        try:
            if remove and sys.platform != "win32":  # while we hold it, or we might delete the next holder's
                with suppress(OSError):
                    os.unlink(self.path)
            with suppress(OSError):
                unlock(fd)  # closing is not enough while a child that is being started has the file open
        finally:
            os.close(fd)
        if remove and sys.platform == "win32":
            with suppress(OSError):  # it fails if the next holder has it open
                os.unlink(self.path)

    def _open(self) -> int:
        try:
            return os.open(self.path, os.O_RDWR | os.O_CREAT | _FLAGS, self._mode)
        except OSError as error:
            with suppress(OSError):  # another user's file, or a read-only disk: reading is enough to lock it
                return os.open(self.path, os.O_RDONLY | _FLAGS)
            raise error

    def _lock(self, fd: int) -> bool:
        try:
            return try_lock(fd, shared=self.shared)
        except OSError as error:
            if error.errno not in _UNSUPPORTED and error.errno != errno.EBADF:  # NFS, for a file opened to read
                raise
        self.enforced = False
        return True


_held: set[FileLock] = set()


def _close_in_child() -> None:
    """A forked child would keep its parent's locks past the parent's death, or release them early."""
    while _held:
        lock = _held.pop()
        fd = lock.fd
        lock.fd = -1
        with suppress(OSError):
            os.close(fd)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)


class ProcessLock:
    """A re-entrant lock. A copy, or a forked child's, starts unlocked."""

    def __init__(self) -> None:
        self._by_process: dict[int, threading.RLock] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return ProcessLock, ()

    def get(self) -> threading.RLock:
        return self._by_process.setdefault(os.getpid(), threading.RLock())


_PATIENCE = 1.0


class SignalSafeLock:
    """A process-wide re-entrant lock for short functions, which are decorated with ``@lock.synchronized``.

    A signal handler can run while the main thread holds the lock, and may wait for other threads that need it, as
    ``sync.download`` does. So a thread that has waited a second for the main thread replaces the lock and goes on.
    """

    def __init__(self) -> None:
        self._reset()
        if hasattr(os, "register_at_fork"):  # a thread that holds it does not come along
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._workers: list[None] = []  # an entry for each hold by another thread than the main one
        self._releases = 0
        self._main_thread = threading.main_thread().ident

    def synchronized(self, fn: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(fn)
        def locked(*args: P.args, **kwargs: P.kwargs) -> T:
            if threading.get_ident() == self._main_thread:
                with self._lock:  # no Ctrl-C can come between acquiring and the block
                    return fn(*args, **kwargs)
            while True:
                lock = self._lock
                workers = self._workers
                releases = self._releases
                if lock.acquire(True, _PATIENCE):
                    break
                # No worker holds it, and none let go while we waited. So the main thread is stuck with it.
                if lock is self._lock and not workers and releases == self._releases:
                    self._lock = threading.RLock()
            workers.append(None)
            try:
                return fn(*args, **kwargs)
            finally:
                self._releases += 1
                workers.pop()
                lock.release()

        return locked
