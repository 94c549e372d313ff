"""Turns on all cores but one, so that our threads do not crowd the event loop off the processor."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from .threads import check_cancelled

T = TypeVar("T")

_OVERDUE = 0.01  # seconds


class SpareCores:
    def __init__(self) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._permits = threading.Semaphore(max(1, cores - 1))
        self._last_taken = 0.0
        self._may_be_waiting: list[None] = []  # an entry for each turn that was taken with `may_wait`

    def run(self, fn: Callable[..., T], *args: object, may_wait: bool = False) -> T:
        """In a thread, call ``fn``, which computes for a few milliseconds, when a core is free for it.

        With ``may_wait`` it can also wait for a disk. Once its turn is overdue, the others go ahead without one.
        """
        permits = self._permits
        waiting = self._may_be_waiting if may_wait else []
        while not permits.acquire(timeout=_OVERDUE):
            check_cancelled()
            if self._may_be_waiting and time.monotonic() - self._last_taken > _OVERDUE:
                return fn(*args)
        self._last_taken = time.monotonic()
        waiting.append(None)
        try:
            check_cancelled()
            return fn(*args)
        finally:
            waiting.pop()
            permits.release()


spare_cores = SpareCores()
if hasattr(os, "register_at_fork"):  # a thread that had its turn does not come along
    os.register_at_fork(after_in_child=lambda: SpareCores.__init__(spare_cores))
