"""A semaphore for any threads and loops. It serves waiters in order, and never loses a slot to a cancellation.

Invariant: nobody waits while a slot is free. A freed slot goes straight to a waiter, so no newcomer gets in between.
"""

from __future__ import annotations

import asyncio
import os
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import anyio

from ..._core.threads.stop import check_cancelled
from .shared import in_event_loop, lock

_POLL_SECONDS = 0.02  # for a cancellation, and for Ctrl-C on Windows


class QueueFull(Exception):
    """As many are waiting as the caller of ``acquire`` allowed."""


class _Waiter:
    __slots__ = ("granted", "wake")

    def __init__(self, wake: Callable[[], object]) -> None:
        self.wake = wake  # from any thread; raises RuntimeError if the waiter's loop has closed
        self.granted = False


def _waker(event: asyncio.Event | anyio.Event, loop: asyncio.AbstractEventLoop | None) -> Callable[[], object]:
    """A function that sets ``event``, which belongs to the running loop, from any thread."""
    if loop is not None:
        return lambda: event.set() if asyncio._get_running_loop() is loop else loop.call_soon_threadsafe(event.set)
    token: Any = anyio.lowlevel.current_token().native_token
    return lambda: token.run_sync_soon(event.set)


class Slots:
    """``limit`` slots, of which ``taken`` are in use. A copy, or a forked child's, starts with all of them free."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used_by_tasks = False
        self._clear()
        _all.add(self)

    def _clear(self) -> None:
        self.taken = 0
        self._waiters: OrderedDict[_Waiter, None] = OrderedDict()

    def __reduce__(self) -> tuple[Any, ...]:
        return Slots, (self.limit,)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Only pickles of version 0.1 have a state."""
        Slots.__init__(self, state["limit"])

    @property
    def waiting(self) -> int:
        return len(self._waiters)

    def try_acquire(self) -> bool:
        """Take a slot if one is free."""
        with lock:
            if self.taken < self.limit:
                self.taken += 1
                return True
            return False

    async def acquire(self, queue: int | None = None) -> None:
        """Wait for a slot, or raise ``QueueFull`` if ``queue`` are waiting. Does not yield if one is free."""
        self.used_by_tasks = True
        if self.try_acquire():
            return
        loop = asyncio._get_running_loop()
        turn = anyio.Event() if loop is None else asyncio.Event()
        waiter = _Waiter(_waker(turn, loop))
        try:
            if self._join(waiter, queue):
                await turn.wait()
                await anyio.lowlevel.checkpoint_if_cancelled()
        except BaseException:
            self._abandon(waiter)
            raise

    def acquire_blocking(self, queue: int | None = None) -> None:
        """``acquire`` for plain code. Ctrl-C, or cancelling the task that waits for this thread, ends the wait."""
        if self.try_acquire():
            return
        turn = threading.Lock()
        turn.acquire()
        waiter = _Waiter(turn.release)
        try:
            if self._join(waiter, queue):
                if self.used_by_tasks and in_event_loop():
                    raise RuntimeError(
                        "plain code cannot wait for this guard in an event loop's thread, since it would block the "
                        "tasks that it waits for. Use `async with` or an async function, or call it with run_in_thread."
                    )
                while not turn.acquire(timeout=_POLL_SECONDS):
                    check_cancelled()
                check_cancelled()
        except BaseException:
            self._abandon(waiter)
            raise

    def release(self) -> None:
        with lock:
            if self.taken:  # none, if this one was taken before a fork
                self.taken -= 1
            if self._waiters:
                self._hand_over()

    def resize(self, limit: int) -> None:
        """Change ``limit``. Slots beyond a lower one stay in use until they are released."""
        with lock:
            self.limit = limit
            self._hand_over()

    def _join(self, waiter: _Waiter, queue: int | None) -> bool:
        """Join the queue, and return True, unless a slot has just become free."""
        with lock:
            if self.try_acquire():
                waiter.granted = True
                return False
            if queue is not None and len(self._waiters) >= queue:
                raise QueueFull
            self._waiters[waiter] = None
            return True

    def _abandon(self, waiter: _Waiter) -> None:
        with lock:
            if waiter.granted:  # the slot came with the cancellation
                self.release()
            else:
                self._waiters.pop(waiter, None)

    def _hand_over(self) -> None:
        while self._waiters and self.taken < self.limit:
            waiter, _ = self._waiters.popitem(last=False)
            self.taken += 1
            waiter.granted = True
            try:
                waiter.wake()
            except RuntimeError:
                self.taken -= 1
                waiter.granted = False


_all: weakref.WeakSet[Slots] = weakref.WeakSet()


def _clear_all() -> None:
    """The threads and loops that hold slots, or wait for them, do not come along into a forked child."""
    for slots in _all:
        slots._clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_clear_all)


sys.modules["cleanstop._guards.slots"] = sys.modules[__name__]  # the path in pickled guards of version 0.1
