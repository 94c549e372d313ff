"""The disk workers: threads that take whatever short calls have piled up, and wake the loop once for many.

A thread for each small file is slow, because the threads pass the interpreter lock around at each system call. So
there is one worker while the processor is the limit, and there are more only while they wait, as for a sync.
"""

from __future__ import annotations

import asyncio
import time
from collections import deque
from contextlib import suppress
from typing import Any

from .._core.pool import pool
from .._core.threads import Call, ThreadCall, check_cancelled

_MAX_WORKERS = 64
_REVIEW_EVERY = 0.005  # seconds
_STUCK_AFTER = 4  # reviews: a call waits for a lock, or hashes a large file
# The share of the time in which the loop or a worker computes. Below the first, more workers would find work to do.
_IDLE = 0.6
_SATURATED = 0.9


class DiskWorkers:
    """Runs the ``ThreadCall``s of one asyncio loop. All but ``_work`` runs on that loop."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._queue: deque[ThreadCall[Any]] = deque()
        self._finished: deque[ThreadCall[Any]] = deque()
        self._workers = 0
        self._limit = 1
        self._dispatch_is_due = False
        self._review_is_due = False
        # Of the calls that have ended since the last review. These are estimates, which need no lock.
        self._cpu_seconds = self._wall_seconds = 0.0
        self._idle_reviews = 0  # in a row in which no call ended

    def submit(self, call: ThreadCall[Any]) -> None:
        self._queue.append(call)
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
        cpu_before = time.thread_time()
        wall_before = time.perf_counter()
        while self._queue:
            check_cancelled()  # by the exit hook
            try:
                call = self._queue.popleft()
            except IndexError:  # another worker was quicker
                return
            pool.running.add(call)
            call.run()
            pool.running.discard(call)
            self._finished.append(call)
            cpu = time.thread_time()
            wall = time.perf_counter()
            self._cpu_seconds += cpu - cpu_before
            self._wall_seconds += wall - wall_before
            cpu_before = cpu
            wall_before = wall
            if self._queue and self._workers > 1 and len(self._finished) == 1:  # they wait, so the loop has time
                self._loop.call_soon_threadsafe(self._wake_callers)

    def _wake_callers(self) -> None:
        while self._finished:
            self._finished.popleft().wake()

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
        if self._queue and ((waiting and busy < _IDLE) or self._idle_reviews >= _STUCK_AFTER):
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
