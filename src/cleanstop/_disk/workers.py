"""The disk workers: threads that take whatever short calls have piled up, and wake the loop once for many.

A thread for each small file is slow, because the threads pass the interpreter lock around at each system call. So
there is one worker while the processor is the limit, and there are more only while they wait, as for a sync.

A call in steps goes to the back of the queue after each. So the files that have piled up are all prepared, then all
synced, then all named, and each keeps its own outcome. Between its steps a file is open, which takes a descriptor.
"""

from __future__ import annotations

import asyncio
import errno
import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from .._core import sizes
from .._core.pool import pool
from .._core.threads import Call, ThreadCall, check_cancelled
from .._core.turns import turns
from . import system

_MAX_WORKERS = 64
_REVIEW_EVERY = 0.005  # seconds
_STUCK_AFTER = 4  # reviews: a call waits for a lock, or hashes a large file
# The share of the time in which the loop or a worker computes. Below the first, more workers would find work to do.
_IDLE = 0.6
_SATURATED = 0.9
_ALONE_FOR = 0.25  # seconds after one call has synced a whole batch: more workers would only split the next

# A batch waits for more files until it has `sizes.COMMIT_FILES`, or reaches one of these.
_BATCH_BYTES = 4 << 20
_BATCH_SECONDS = 0.05
MOST_BYTES = 3 * _BATCH_BYTES  # with the batches that are being committed
_COUNT_DESCRIPTORS_EVERY = 0.25  # seconds
_DESCRIPTOR_WAIT = 0.001


class _Descriptors:
    """What the batches of all loops may keep open: a quarter of what the process has left."""

    def __init__(self) -> None:
        self.allowed = 0
        self.holders: set[Steps] = set()
        self._counted_at = -math.inf

    def count(self) -> None:
        """Blocks."""
        now = time.monotonic()
        if now - self._counted_at > _COUNT_DESCRIPTORS_EVERY:
            self._counted_at = now
            self.allowed = (system.spare_descriptors() + len(self.holders)) // 4

    def run_out(self) -> None:
        """The program has opened many since they were counted."""
        self._counted_at = time.monotonic()
        self.allowed = 0

    def take(self, call: Steps) -> bool:
        """False if ``call`` must not pause with its file open."""
        self.count()
        if len(self.holders) >= self.allowed:
            return False
        self.holders.add(call)
        return True


_descriptors = _Descriptors()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=partial(_Descriptors.__init__, _descriptors))


class Steps(ThreadCall[None]):
    """A call that opens a file with ``begin``, pauses wherever ``steps`` yields, and has ``size`` bytes to commit.

    ``begin`` returns False if it must not pause. ``steps`` yields True once it has synced other files too.

    With ``more_to_come``, it waits a moment for other files before it begins.
    """

    __slots__ = ("_begin", "_may_pause", "_steps", "_workers", "more_to_come", "size")

    def __init__(
        self, begin: Callable[[], bool], steps: Iterator[bool], workers: DiskWorkers, size: int, *, more_to_come: bool
    ) -> None:
        self._begin = begin
        self._steps = steps
        self._workers = workers
        self.size = size
        self.more_to_come = more_to_come
        super().__init__(lambda: None, workers=workers)

    def take_step(self) -> bool:
        """True if there is another."""
        try:
            if self._context.run(self._advance):
                return True
        except BaseException as error:
            self._error = error
        _descriptors.holders.discard(self)
        self._value = None
        del self._fn, self._context, self._begin, self._steps
        return False

    def _advance(self) -> bool:
        has_paused = self in _descriptors.holders
        if not has_paused and not self._try_to_begin():
            return True
        for synced_others in self._steps:
            if synced_others:
                self._workers.alone_until = time.perf_counter() + _ALONE_FOR
            if has_paused or (self._may_pause and _descriptors.take(self)):
                return True
        return False

    def _try_to_begin(self) -> bool:
        """False if it must wait for a descriptor that a paused file will give back."""
        self._set_up()
        others_hold_some = bool(_descriptors.holders)
        try:
            self._may_pause = self._begin()
        except OSError as error:
            if error.errno != errno.EMFILE or not (others_hold_some or _descriptors.holders):
                raise
            _descriptors.run_out()
            time.sleep(_DESCRIPTOR_WAIT)  # they may be another worker's
            return False
        return True


class DiskWorkers:
    """Runs the ``ThreadCall``s of one asyncio loop. All but ``_work`` and what it calls runs on that loop."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._queue: deque[ThreadCall[Any]] = deque()
        self._finished: deque[ThreadCall[Any]] = deque()
        self._workers = 0
        self._limit = 1
        self.alone_until = 0.0
        self._dispatch_is_due = False
        self._review_is_due = False
        # Of the calls that have ended since the last review. These are estimates, which need no lock.
        self._cpu_seconds = self._wall_seconds = 0.0
        self._idle_reviews = 0  # in a row in which no call ended
        self._batch: list[Steps] = []  # it waits for more
        self._batch_bytes = 0
        self._batch_timer: asyncio.TimerHandle | None = None
        self._files = self._bytes = 0  # of all the calls in steps that have not ended

    @property
    def has_room(self) -> bool:
        """May more files be on their way than would be without batches? Each may hold a lock file."""
        return self._files < min(3 * sizes.COMMIT_FILES, _descriptors.allowed) and self._bytes < MOST_BYTES

    def submit(self, call: ThreadCall[Any]) -> None:
        if not isinstance(call, Steps):
            self._queue.append(call)
            return self._dispatch_soon()
        self._files += 1
        self._bytes += call.size
        self._batch.append(call)
        self._batch_bytes += call.size
        if not call.more_to_come or len(self._batch) >= sizes.COMMIT_FILES or self._batch_bytes >= _BATCH_BYTES:
            self._close_batch()
        elif self._batch_timer is None:
            self._batch_timer = self._loop.call_later(_BATCH_SECONDS, self._close_batch)

    def _close_batch(self) -> None:
        if self._batch_timer is not None:
            self._batch_timer.cancel()
            self._batch_timer = None
        self._queue += self._batch
        self._batch = []
        self._batch_bytes = 0
        self._dispatch_soon()

    def _dispatch_soon(self) -> None:
        if not self._dispatch_is_due and self._workers < self._limit:
            self._dispatch_is_due = True
            self._loop.call_soon(self._dispatch)  # after the other tasks that are ready have added theirs

    def _dispatch(self) -> None:
        self._dispatch_is_due = False
        for _ in range(min(len(self._queue), self._limit - self._workers)):
            self._workers += 1
            pool.submit(_DiskWorker(self), urgent=True)
        if self._workers and not self._review_is_due:
            self._review_is_due = True
            self._cpu_seconds = 0.0
            self._wall_seconds = 0.0
            self._loop.call_later(_REVIEW_EVERY, self._review, time.perf_counter(), time.thread_time())

    def _work(self) -> None:
        try:
            self._empty_queue()
        finally:
            turns.end()

    def _empty_queue(self) -> None:
        if self._files > 1:
            _descriptors.count()
        cpu_before = time.thread_time()
        wall_before = time.perf_counter()
        while self._queue:
            check_cancelled()  # by the exit hook
            try:
                call = self._queue.popleft()
            except IndexError:  # another worker was quicker
                return
            pool.running.add(call)
            if type(call) is not Steps:
                turns.end()  # the call may be long
                call.run()
                goes_on = False
            else:
                if self._limit == 1:
                    turns.take()
                else:  # the disk is slow
                    turns.end()
                goes_on = call.take_step()
            pool.running.discard(call)
            (self._queue if goes_on else self._finished).append(call)
            wall = time.perf_counter()
            if wall - wall_before > _REVIEW_EVERY / 5 or not self._queue:  # the other clock takes a system call
                cpu = time.thread_time()
                self._cpu_seconds += cpu - cpu_before
                self._wall_seconds += wall - wall_before
                cpu_before = cpu
                wall_before = wall
            # Several workers wait for the disk, so the loop has time.
            if not goes_on and self._queue and self._workers > 1 and len(self._finished) == 1:
                self._loop.call_soon_threadsafe(self._wake_callers)

    def _wake_callers(self) -> None:
        while self._finished:
            call = self._finished.popleft()
            if isinstance(call, Steps):
                self._files -= 1
                self._bytes -= call.size
            call.wake()

    def _worker_ended(self) -> None:
        self._workers -= 1
        self._wake_callers()
        self._dispatch()

    def _review(self, since: float, loop_cpu_before: float) -> None:
        """Double the workers if calls queue while the processor is idle. Drop one if it is saturated."""
        self._review_is_due = False
        cpu = self._cpu_seconds + time.thread_time() - loop_cpu_before
        busy = cpu / max(time.perf_counter() - since, _REVIEW_EVERY)
        self._idle_reviews = 0 if self._wall_seconds else self._idle_reviews + 1
        waiting = self._wall_seconds > 2 * cpu  # and not for the interpreter lock, whose holder would be computing
        if since < self.alone_until:
            self._limit = 1
        elif self._queue and ((waiting and busy < _IDLE) or self._idle_reviews >= _STUCK_AFTER):
            self._limit = min(_MAX_WORKERS, 2 * max(1, self._workers))
        elif busy > _SATURATED:
            self._limit = max(1, min(self._limit, self._workers) - 1)
        self._wake_callers()
        self._dispatch()


class _DiskWorker(Call[None]):
    __slots__ = ("_owner",)

    def __init__(self, owner: DiskWorkers) -> None:
        super().__init__(owner._work)
        self._owner = owner

    def announce(self) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._owner._loop.call_soon_threadsafe(self._owner._worker_ended)
