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

    def run(self, fn: Callable[..., T], *args: object, may_wait: bool = False) -> T:
        """In a thread, call ``fn``, which computes for a few milliseconds, when a core is free for it.

        With ``may_wait`` it can also wait for a disk, as the others may. Then it goes ahead once no turn ends in time.
        """
        permits = self._permits
        while not permits.acquire(timeout=_OVERDUE if may_wait else None):
            check_cancelled()
            if time.monotonic() - self._last_taken > _OVERDUE:
                return fn(*args)
        try:
            self._last_taken = time.monotonic()
            check_cancelled()
            return fn(*args)
        finally:
            permits.release()


spare_cores = SpareCores()
if hasattr(os, "register_at_fork"):  # a thread that had its turn does not come along
    os.register_at_fork(after_in_child=lambda: SpareCores.__init__(spare_cores))
