"""A lock that cannot deadlock a signal handler."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager

from ..._core.contexts import contextmanager

_PATIENCE = 1.0


class SignalSafeLock:
    """A re-entrant lock for short sections, used as ``with lock.held():``.

    A signal handler can run while the main thread holds the lock, and may wait for other threads that need it, as
    ``sync.download`` does. So a thread that has waited a second for the main thread replaces the lock and goes on.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._workers: list[None] = []  # an entry for each hold by another thread than the main one
        self._releases = 0

    def held(self) -> AbstractContextManager[object]:
        if threading.current_thread() is threading.main_thread():
            return self._lock  # no Ctrl-C can come between its own acquiring and the block
        return self._held_in_worker()

    @contextmanager
    def _held_in_worker(self) -> Iterator[None]:
        while True:
            lock, releases = self._lock, self._releases
            if lock.acquire(timeout=_PATIENCE):
                break
            if lock is self._lock and not self._workers and releases == self._releases:
                self._lock = threading.RLock()
        self._workers.append(None)
        try:
            yield
        finally:
            self._releases += 1
            self._workers.pop()
            lock.release()
