"""Keep our threads from crowding the event loop off the processor."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import TypeVar

from .stop import check_cancelled

T = TypeVar("T")


def _spare_cores() -> threading.Semaphore:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return threading.Semaphore(max(1, cores - 1))


_spare = [_spare_cores()]
if hasattr(os, "register_at_fork"):  # a thread that held one did not come along
    os.register_at_fork(after_in_child=lambda: _spare.append(_spare_cores()))


def on_spare_core(fn: Callable[..., T], *args: object) -> T:
    """In a thread, call ``fn``, which computes for a few milliseconds and never waits, when a core is free for it."""
    with _spare[-1]:
        check_cancelled()
        return fn(*args)
