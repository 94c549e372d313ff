"""The worker threads behind ``run_in_thread``, and what keeps a fork safe while they run.

``concurrent.futures`` will not do: it refuses work once the interpreter is exiting, when checkpoints are
often saved; it hangs in a forked child; and it queues clean-up behind long calls.

There is no lock here, only single operations on lists: a signal handler may submit a job, and wait for it, while
its own thread is in the middle of ``submit``.
"""

from __future__ import annotations

import _imp
import gc
import os
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Collection, Container
from contextlib import suppress
from typing import NamedTuple, Protocol

_MAX_WAIT = 10.0  # the import may itself be waiting for the thread that forks
_POLL_SECONDS = 0.002
_IMPORTLIB = "<frozen importlib._bootstrap>"

_holders: set[int] = set()


def pause_imports(threads: Collection[int | None]) -> None:
    """Wait until none of ``threads`` is importing. No import can then begin until ``resume_imports``.

    Libraries are loaded on first use, in threads that the caller does not see. A child forked in the middle of that
    would inherit half a module, and its lock, and wait for ever at its own first use.
    """
    deadline = time.monotonic() + _MAX_WAIT
    while threads and time.monotonic() < deadline:
        _holders.add(threading.get_ident())
        _imp.acquire_lock()  # an import takes it to get its module's lock
        if not _any_is_importing(threads):
            return
        resume_imports()
        time.sleep(_POLL_SECONDS)


def resume_imports() -> None:
    if threading.get_ident() in _holders:
        _holders.remove(threading.get_ident())
        _imp.release_lock()


def _any_is_importing(threads: Container[int | None]) -> bool:
    collecting = gc.isenabled()
    gc.disable()  # on Python 3.11, a collection during the next call can deadlock
    try:
        frames = sys._current_frames()
    finally:
        if collecting:
            gc.enable()
    del frames[threading.get_ident()]
    stacks = (traceback.walk_stack(frame) for thread, frame in frames.items() if thread in threads)
    return any(frame.f_code.co_filename == _IMPORTLIB for stack in stacks for frame, _ in stack)


MAX_THREADS = 128
"""In each lane."""

_IDLE_SECONDS = 10


class Lane(NamedTuple):
    """Jobs queue only behind others of their lane."""

    depth: int  # how many jobs enclose it: one that waits for jobs of its own must not hold the threads they need
    users_code: bool  # which may block for any time, and must not stall our file I/O


class PoolJob(Protocol):
    lane: Lane

    def run(self) -> None: ...

    def announce(self) -> None: ...


class _Queue:
    """The jobs of one lane. A thread that runs one holds a permit."""

    def __init__(self) -> None:
        self.permits = [None] * MAX_THREADS
        self.jobs: deque[list[PoolJob]] = deque()  # whoever empties a job's list has taken the job

    def take_permit(self) -> bool:
        try:
            self.permits.pop()
        except IndexError:
            return False
        return True


class _Worker:
    def __init__(self) -> None:
        self.job: PoolJob | None = None
        self.lane: _Queue | None = None
        self.wake = threading.Lock()
        self.wake.acquire()  # the thread sleeps on it, and whoever has a job for it releases it


class Pool:
    def __init__(self) -> None:
        self._idle: list[_Worker] = []
        self._lanes: dict[Lane, _Queue] = {}
        self._queued: dict[PoolJob, list[PoolJob]] = {}
        self.running: set[PoolJob] = set()
        self.threads: set[int | None] = set()

    def submit(self, job: PoolJob, *, urgent: bool) -> None:
        """Run ``job``; if every thread is busy, queue it unless it is ``urgent``."""
        if urgent:
            return self._start(job, None)
        lane = self._lanes.get(job.lane) or self._lanes.setdefault(job.lane, _Queue())
        if lane.take_permit():
            return self._start(job, lane)
        self._queued[job] = ticket = [job]
        lane.jobs.append(ticket)
        if lane.take_permit():  # a thread came free before it could see the ticket
            first = self._next(lane)
            if first is not None:
                self._start(first, lane)

    def withdraw(self, job: PoolJob) -> bool:
        """Take ``job`` out of the queue, if it is still there."""
        try:
            self._queued.pop(job).pop()
        except LookupError:
            return False
        return True

    def _next(self, lane: _Queue) -> PoolJob | None:
        """For the holder of a permit: the first job in the queue, or None once the permit is given back."""
        while True:
            while lane.jobs:
                with suppress(IndexError):  # it was withdrawn, or another thread was quicker
                    job = lane.jobs.popleft().pop()
                    self._queued.pop(job, None)
                    return job
            lane.permits.append(None)
            if not (lane.jobs and lane.take_permit()):
                return None

    def _start(self, job: PoolJob, lane: _Queue | None) -> None:
        worker: _Worker | None
        try:
            worker = self._idle.pop()
        except IndexError:
            worker = self._new_worker(lane)
        if worker is None:
            job.run()
            job.announce()
        else:
            worker.job = job
            worker.lane = lane
            worker.wake.release()

    def _new_worker(self, lane: _Queue | None) -> _Worker | None:
        worker = _Worker()
        thread = threading.Thread(target=self._work, args=[worker], name="cleanstop", daemon=True)
        try:
            thread.start()
        except RuntimeError:
            # No thread can start: the system is out of them, or this is an exit hook on Python 3.12.
            # Blocking the loop is better than losing clean-up or a last checkpoint.
            if lane is not None:
                lane.permits.append(None)
                if threading.main_thread().is_alive():
                    raise
            return None
        self.threads.add(thread.ident)
        return worker

    def _work(self, worker: _Worker) -> None:
        while self._wait_for_job(worker):
            job = worker.job
            lane = worker.lane
            worker.job = None
            while job is not None:
                self.running.add(job)
                job.run()
                self.running.discard(job)
                following = None if lane is None else self._next(lane)
                if following is None:  # be idle before the caller wakes, so that its next call finds this thread
                    self._idle.append(worker)
                job.announce()
                job = following
        self.threads.discard(threading.get_ident())

    def _wait_for_job(self, worker: _Worker) -> bool:
        while not worker.wake.acquire(timeout=_IDLE_SECONDS):
            with suppress(ValueError):  # it has just been picked
                self._idle.remove(worker)
                return False
        return True


pool = Pool()


def _after_fork_in_child() -> None:
    resume_imports()
    Pool.__init__(pool)  # no thread came along. In place, since other modules hold this object


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: pause_imports(pool.threads), after_in_parent=resume_imports, after_in_child=_after_fork_in_child
    )
