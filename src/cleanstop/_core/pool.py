"""The worker threads behind ``run_in_thread``.

``concurrent.futures`` will not do: it refuses work once the interpreter is exiting, when checkpoints are
often saved; it hangs in a forked child; and it queues clean-up behind long calls.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from typing import Protocol

MAX_THREADS = 128
_IDLE_SECONDS = 10


class Job(Protocol):
    def run(self) -> None: ...

    def announce(self) -> None: ...


class _Worker:
    def __init__(self, job: Job) -> None:
        self.job: Job | None = job
        self.wake = threading.Lock()
        self.wake.acquire()


class Pool:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[_Worker] = []
        self._queue: deque[Job] = deque()
        self._threads = 0
        self.running: set[Job] = set()

    def submit(self, job: Job, *, urgent: bool) -> None:
        """Run ``job``; if every thread is busy, queue it unless it is ``urgent``."""
        try:
            self._hand_over(job, urgent)
            return
        except RuntimeError:
            # No thread can start: the system is out of them, or this is an exit hook on Python 3.12.
            # Blocking the loop is better than losing clean-up or a last checkpoint.
            if not urgent and threading.main_thread().is_alive():
                raise
        job.run()
        job.announce()

    def _hand_over(self, job: Job, urgent: bool) -> None:
        with self._lock:
            if self._idle:
                worker = self._idle.pop()
                worker.job = job
                worker.wake.release()
            elif urgent or self._threads < MAX_THREADS:
                threading.Thread(target=self._work, args=[_Worker(job)], name="cleanstop", daemon=True).start()
                self._threads += 1
            else:
                self._queue.append(job)

    def withdraw(self, job: Job) -> bool:
        """Take ``job`` out of the queue, if it is still there."""
        with self._lock:
            if job in self._queue:
                self._queue.remove(job)
                return True
            return False

    def _work(self, worker: _Worker) -> None:
        while (job := worker.job) is not None:
            self.running.add(job)
            job.run()
            self.running.discard(job)
            with self._lock:  # be idle before the caller wakes, so that its next call finds this thread
                worker.job = self._queue.popleft() if self._queue else None
                if idle := worker.job is None:
                    self._idle.append(worker)
            job.announce()
            del job
            if idle and not worker.wake.acquire(timeout=_IDLE_SECONDS):
                with self._lock:
                    if worker.job is None:
                        self._idle.remove(worker)
                        self._threads -= 1
                        return
                worker.wake.acquire()


pool = Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: Pool.__init__(pool))
