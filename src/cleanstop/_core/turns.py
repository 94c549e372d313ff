"""Turns for the threads that give up the interpreter lock many times a millisecond: libcurl's and a disk worker.

Two of them at once hand that lock back and forth at each system call, which costs more than running side by side gains.
A turn only saves time, so nobody waits long for one: a thread whose turn is overdue holds up no other.
"""

from __future__ import annotations

import os
import threading
import time

_LONGEST = 0.025  # seconds


class Turns:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holder: int | None = None
        self._due = 0.0

    def take(self) -> None:
        """Wait for this thread's turn, unless it has it."""
        thread = threading.get_ident()
        if self._holder != thread and self._lock.acquire(timeout=max(0.0, self._due - time.monotonic())):
            self._holder = thread
            self._due = time.monotonic() + _LONGEST

    def end(self) -> None:
        """End this thread's turn, if it has one. Call it before any wait."""
        if self._holder == threading.get_ident():
            self._holder = None
            self._lock.release()


turns = Turns()
if hasattr(os, "register_at_fork"):  # a thread that has its turn does not come along
    os.register_at_fork(after_in_child=lambda: Turns.__init__(turns))
