"""A lock for objects that are pickled, or inherited by a forked child."""

from __future__ import annotations

import os
import threading


class ProcessLock:
    """A re-entrant lock. A copy, or a forked child's, starts unlocked."""

    def __init__(self) -> None:
        self._by_process: dict[int, threading.RLock] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return ProcessLock, ()

    def get(self) -> threading.RLock:
        return self._by_process.setdefault(os.getpid(), threading.RLock())
