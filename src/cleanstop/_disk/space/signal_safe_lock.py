"""A lock that cannot deadlock a signal handler."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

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
                lock, workers, releases = self._lock, self._workers, self._releases
                if lock.acquire(True, _PATIENCE):
                    break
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
