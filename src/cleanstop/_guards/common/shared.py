"""What lets one guard serve many threads and loops."""

from __future__ import annotations

import asyncio
import os
import threading

from ..._core.cancellation.cancel import trio_clock

lock = threading.RLock()
"""Protects the state of every guard. It is never held during a wait, I/O, logging or a user's function.

There is only one so that guards can be pickled and a fork finds none of them half changed. It is re-entrant because
a signal handler or a finalizer may use a guard.
"""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def in_event_loop() -> bool:
    """Is asyncio or trio running in this thread?"""
    return asyncio._get_running_loop() is not None or trio_clock() is not None
