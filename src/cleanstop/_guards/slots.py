"""A semaphore for any threads and loops. It serves waiters in order, and never loses a slot to a cancellation.

Invariant: nobody waits while a slot is free. A freed slot goes straight to a waiter, so no newcomer gets in between.

A loop can be closed with tasks left on it, which never run again. So the slots that users' calls ``hold`` are counted
for each asyncio loop, and taken back once it has closed. trio cannot end with a task left.
"""

from __future__ import annotations

import asyncio
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeAlias

import anyio

from .._core.cancel import stop_if_cancelled
from .._core.threads import check_cancelled
from .base import in_event_loop, lock

_POLL_SECONDS = 0.02  # for a cancellation, and for Ctrl-C on Windows
_CLOSED_POLL_SECONDS = 0.5  # for another loop's closing, which nothing announces

Release: TypeAlias = Callable[[BaseException | None], None]
"""Gives a slot back. It ignores its argument, the call's error, so that a guard can use it as its ``Leave``."""


class QueueFull(Exception):
    """As many are waiting as the caller of ``acquire`` allowed."""


class _Holder:
    """The slots that one loop's tasks hold."""

    __slots__ = ("_slots", "loop", "taken")

    def __init__(self, slots: Slots, loop: asyncio.AbstractEventLoop) -> None:
        self._slots = slots
        self.loop = weakref.ref(loop)
        self.taken = 0

    def has_closed(self) -> bool:
        loop = self.loop()
        return loop is None or loop.is_closed()

    def release(self, error: BaseException | None = None) -> None:
        with lock:
            if self.taken:  # none, if they were taken back before this task was garbage collected
                self.taken -= 1
                self._slots.taken -= 1
                if self._slots._waiters:
                    self._slots._hand_over()


class _Waiter:
    __slots__ = ("granted", "holder", "wake")

    def __init__(self, wake: Callable[[], object], holder: _Holder | None) -> None:
        self.wake = wake  # from any thread; raises RuntimeError if the waiter's loop has closed
        self.holder = holder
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
        self._holders: list[_Holder] = []
        self._clear()
        _all.add(self)

    def _clear(self) -> None:
        self.taken = 0
        self._waiters: OrderedDict[_Waiter, None] = OrderedDict()
        for holder in self._holders:
            holder.taken = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Slots, (self.limit,)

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

    async def acquire(self) -> None:
        """Wait for a slot, which any task may ``release``. Does not yield if one is free."""
        self.used_by_tasks = True
        if not self.try_acquire():
            await self._wait(None, None)

    def release(self, error: BaseException | None = None) -> None:
        with lock:
            if self.taken:  # none, if this one was taken before a fork
                self.taken -= 1
            if self._waiters:
                self._hand_over()

    def try_hold(self, loop: asyncio.AbstractEventLoop | None) -> Release | None:
        """Take a slot if one is free, until it is released or ``loop``, the running one, has closed."""
        with lock:
            if self.taken >= self.limit:
                return None
            self.taken += 1
            if loop is None:
                return self.release
            for holder in self._holders:  # spares nearly every call the cost of _holder_for
                if holder.loop() is loop:
                    break
            else:
                holder = self._holder_for(loop)
            holder.taken += 1
            return holder.release

    async def hold(self, queue: int | None = None) -> Release:
        """Wait to hold a slot, or raise ``QueueFull`` if ``queue`` are waiting. Does not yield if one is free."""
        self.used_by_tasks = True
        loop = asyncio._get_running_loop()
        release = self.try_hold(loop)
        if release is not None:
            return release
        holder = None if loop is None else self._holder_for(loop)
        await self._wait(holder, queue)
        return (holder or self).release

    def hold_blocking(self, queue: int | None = None) -> Release:
        """``hold`` for plain code. Ctrl-C, or cancelling the task that waits for this thread, ends the wait."""
        loop = asyncio._get_running_loop()
        release = self.try_hold(loop)
        if release is not None:
            return release
        turn = threading.Lock()  # used as an event: whoever grants the slot releases it
        turn.acquire()
        waiter = _Waiter(turn.release, None if loop is None else self._holder_for(loop))
        try:
            if self._join(waiter, queue):
                if self.used_by_tasks and in_event_loop():
                    raise RuntimeError(
                        "plain code cannot wait for this guard in an event loop's thread, since it would block the "
                        "tasks that it waits for. Use `async with` or an async function, or call it with run_in_thread."
                    )
                while not turn.acquire(timeout=_POLL_SECONDS):
                    check_cancelled()
                    self.forget_closed_loops()
                check_cancelled()
        except BaseException:
            self._abandon(waiter)
            raise
        return (waiter.holder or self).release

    def forget_closed_loops(self) -> None:
        """Take back the slots, and the places in the queue, of tasks that will never run again."""
        with lock:
            closed = [holder for holder in self._holders if holder.has_closed()]
            if not closed:
                return
            self._holders = [holder for holder in self._holders if holder not in closed]
            for waiter in list(self._waiters):
                if waiter.holder in closed:
                    self._waiters.pop(waiter, None)
            for holder in closed:
                self.taken -= holder.taken
                holder.taken = 0
            self._hand_over()

    def resize(self, limit: int) -> None:
        """Change ``limit``. Slots beyond a lower one stay in use until they are released."""
        with lock:
            self.limit = limit
            self._hand_over()

    def _holder_for(self, loop: asyncio.AbstractEventLoop) -> _Holder:
        with lock:
            for holder in self._holders:
                if holder.loop() is loop:
                    return holder
            self.forget_closed_loops()  # or the list would grow with each asyncio.run
            holder = _Holder(self, loop)
            self._holders.append(holder)
            return holder

    async def _wait(self, holder: _Holder | None, queue: int | None) -> None:
        loop = asyncio._get_running_loop()
        turn = anyio.Event() if loop is None else asyncio.Event()
        waiter = _Waiter(_waker(turn, loop), holder)
        try:
            if self._join(waiter, queue):
                # A loop that comes later is behind this waiter, so one that is alone now need never look again.
                while not waiter.granted and self._serves_other_loops(holder):
                    with anyio.move_on_after(_CLOSED_POLL_SECONDS):
                        await turn.wait()
                    await stop_if_cancelled()
                    self.forget_closed_loops()
                await turn.wait()
                await anyio.lowlevel.checkpoint_if_cancelled()
        except BaseException:
            self._abandon(waiter)
            raise

    def _serves_other_loops(self, own: _Holder | None) -> bool:
        return any(holder is not own for holder in self._holders)

    def _join(self, waiter: _Waiter, queue: int | None) -> bool:
        """Join the queue, and return True, unless a slot has just become free."""
        with lock:
            self.forget_closed_loops()
            if self.taken < self.limit:
                self._grant(waiter)
                return False
            if queue is not None and len(self._waiters) >= queue:
                raise QueueFull
            self._waiters[waiter] = None
            return True

    def _abandon(self, waiter: _Waiter) -> None:
        with lock:
            if waiter.granted:  # the slot came with the cancellation
                (waiter.holder or self).release()
            else:
                self._waiters.pop(waiter, None)

    def _grant(self, waiter: _Waiter, granted: bool = True) -> None:
        change = 1 if granted else -1
        self.taken += change
        if waiter.holder is not None:
            waiter.holder.taken += change
        waiter.granted = granted

    def _hand_over(self) -> None:
        while self._waiters and self.taken < self.limit:
            waiter, _ = self._waiters.popitem(last=False)
            self._grant(waiter)
            try:
                waiter.wake()
            except RuntimeError:  # its loop has closed, so the slot goes to the next
                self._grant(waiter, False)


_all: weakref.WeakSet[Slots] = weakref.WeakSet()


def _clear_all() -> None:
    """The threads and loops that hold slots, or wait for them, do not come along into a forked child."""
    for slots in _all:
        slots._clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_clear_all)
