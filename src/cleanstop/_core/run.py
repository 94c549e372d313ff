"""Work through items in child tasks, a few at a time, and hand the results to a consumer that sets the pace.

Invariant: ``run`` returns only when every item was read and handled. Any error or cancellation is raised instead.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable
from contextlib import aclosing
from contextvars import copy_context
from functools import partial
from typing import Any, Generic, TypeAlias, TypeVar

import anyio

from .cancel import stop_if_cancelled
from .contexts import asynccontextmanager
from .task_state import current_task
from .tasks import Changes, Child, TaskGroup, in_background, raise_from_iterator

T = TypeVar("T")
R = TypeVar("R")

Batches: TypeAlias = AsyncGenerator[list[T]]
"""Items come in lists, since a step of a generator for each of a million would cost more than some of them do."""

_YIELD_EVERY = 32  # results that a consumer may take without a turn of the loop


async def one_batch(items: Iterable[T]) -> Batches[T]:
    yield list(items)


class Results(Generic[R]):
    """The results of a producer's runs, for one consumer. An item takes room from its start until it is taken."""

    def __init__(self, room: float, *, ordered: bool = False) -> None:
        self.room = room
        self.held = 0
        self.on_room: Callable[[], None] | None = None
        self._ordered = ordered
        self._ready: dict[int, R] = {}  # by their turn
        self._reserved = 0
        self._added = 0
        self._taken = 0
        self._changes = Changes()
        self._producer: Child[None] | None = None
        self._failed = False

    def reserve(self) -> int:
        """Take room for an item. Returns its number."""
        self.held += 1
        self._reserved += 1
        return self._reserved - 1

    def put(self, number: int, result: R | None) -> None:
        """With None, the item has nothing to hand out. Ordered results cannot leave such a gap."""
        if result is None:
            self.held -= 1
            return
        self._ready[number if self._ordered else self._added] = result
        self._added += 1
        self._changes.notify()

    @asynccontextmanager
    async def produced_by(self, work: Callable[[], Awaitable[None]]) -> AsyncIterator[Child[None]]:
        """Run ``work`` in the background. The block raises its error, unless ``take`` has."""
        async with in_background(work, self._changes.notify) as self._producer:
            yield self._producer

    async def take(self) -> R | None:
        """The next result, or None at the end. The producer's error comes after the results that were ready."""
        producer = self._producer
        assert producer is not None
        await (stop_if_cancelled() if (self._taken + 1) % _YIELD_EVERY else anyio.lowlevel.checkpoint())
        while self._taken not in self._ready and not producer.done:
            await self._changes.wait()
        if self._taken in self._ready:
            result = self._ready.pop(self._taken)
            self._taken += 1
            self.held -= 1
            if self.on_room is not None:
                self.on_room()
            return result
        await stop_if_cancelled()  # the producer may have heard of it first
        if producer.error is not None:
            self._failed = True
            producer.raise_error()
        if not (producer.returned or self._failed):
            raise RuntimeError("the block has ended, and its work was stopped: take the results inside it")
        return None

    async def take_in_iterator(self) -> R:
        """``take``, as an ``__anext__``."""
        try:
            result = await self.take()
        except StopAsyncIteration as error:
            raise_from_iterator(error)
        if result is None:
            raise StopAsyncIteration
        return result


async def run(
    batches: Batches[T],
    handle: Callable[[T], Awaitable[R | None]],
    *,
    concurrency: int,
    results: Results[R] | None = None,
    users_code: bool = False,
    on_error: Callable[[T, Exception], R] | None = None,
    may_run_ahead: Callable[[], bool] | None = None,
) -> None:
    """Await ``handle(item)`` for each item, ``concurrency`` at a time. The first error cancels the rest.

    Args:
        batches: The items. The next batch is asked for only when one of its items could start.
        handle: The work on one item.
        concurrency: The most items under way.
        results: Where what ``handle`` returns goes. While they fill its room, no item starts.
        users_code: ``batches`` and ``handle`` are the user's. Each item then has a task, and so a context, of its own.
        on_error: Makes a result of an item's error, so that the run goes on.
        may_run_ahead: While it is true, ``handle`` may give up its ``current_slot``, and must bound how many do.
    """
    async with TaskGroup(interrupts_body=False) as group:
        workers = _Workers(group, handle, concurrency, results, users_code, on_error, may_run_ahead)
        group.start_soon(workers.read, batches, users_code=users_code)


class _Job(Generic[T]):
    """A worker's share of ``concurrency``, and the item that it is for."""

    __slots__ = ("_workers", "is_held", "item", "number", "refilled")

    def __init__(self, workers: _Workers[T, Any], item: T, number: int) -> None:
        self._workers = workers
        self.item = item
        self.number = number
        self.is_held = True
        self.refilled = Changes()

    def give_up(self) -> bool:
        """The item only waits from now on. True if another has started in its place."""
        return self._workers.replace(self)

    async def take_back(self) -> None:
        """The item has more work after all."""
        await self._workers.readmit(self)

    async def wind_up(self) -> None:
        """The run is about to be stopped. Start no more items, and wait for those that only wait."""
        await self._workers.wind_up(self)


Slot: TypeAlias = _Job[Any]

_slots: dict[object, Slot] = {}  # by their task


def current_slot() -> Slot | None:
    """That of the item which this task handles, in a run that may run ahead."""
    return _slots.get(current_task())


class _Workers(Generic[T, R]):
    """A worker goes from item to item for as long as it can, which is far cheaper than a task for each."""

    def __init__(
        self,
        group: TaskGroup,
        handle: Callable[[T], Awaitable[R | None]],
        concurrency: int,
        results: Results[R] | None,
        users_code: bool,
        on_error: Callable[[T, Exception], R] | None,
        may_run_ahead: Callable[[], bool] | None,
    ) -> None:
        self._group = group
        self._handle = handle
        self._concurrency = concurrency
        self._results = results or Results[R](math.inf)
        self._keeps_results = results is not None
        self._users_code = users_code
        self._on_error = on_error
        self._queue: deque[T] = deque()
        self._context = copy_context()  # a worker must not get that of whichever task made room for it
        self._may_run_ahead = may_run_ahead
        self._busy = 0
        self._ahead = 0  # items that have given up their slots, and with them their room
        self._returning = 0  # those that wait to get one back
        self._winds_up = False
        self._idle: list[_Job[T]] = []  # workers whose slots have gone to others
        self._changes = Changes()

    async def read(self, batches: Batches[T]) -> None:
        self._results.on_room = self._start_workers
        try:
            async with aclosing(batches):
                async for batch in batches:
                    self._queue += batch
                    self._start_workers()
                    await (stop_if_cancelled() if batch else anyio.lowlevel.checkpoint())
                    await self._changes.until(self._wants_more)
                    if self._group.cancelled:  # the user's iterator has swallowed the cancellation
                        return
        finally:
            self._results.on_room = None

    def _has_room(self) -> bool:
        return self._results.held - self._ahead < self._results.room and not (self._returning or self._winds_up)

    def _wants_more(self) -> bool:
        return self._group.cancelled or (not self._queue and self._busy < self._concurrency and self._has_room())

    def _start_workers(self) -> None:
        while self._queue and self._busy < self._concurrency and self._has_room() and not self._group.cancelled:
            self._busy += 1
            if self._idle:
                job = self._idle.pop()
                self._refill(job)
                job.refilled.notify()
                continue
            job = _Job(self, self._queue.popleft(), self._results.reserve())
            start = partial(self._group.start_soon, users_code=self._users_code, on_end=partial(self._ended, job))
            self._context.run(start, self._work, job)
        while self._idle and not self._queue:
            self._idle.pop().refilled.notify()
        if self._returning or self._wants_more():
            self._changes.notify()

    def _refill(self, job: _Job[T]) -> None:
        job.item = self._queue.popleft()
        job.number = self._results.reserve()
        job.is_held = True

    async def _work(self, job: _Job[T]) -> None:
        task = current_task()
        if self._may_run_ahead is not None:
            _slots[task] = job
        try:
            while not self._group.cancelled:
                try:
                    result = await self._handle(job.item)
                finally:
                    self._ahead -= not job.is_held
                    if self._winds_up:
                        self._changes.notify()
                self._finish(job, result)
                if self._users_code or not self._queue:
                    return
                if not job.is_held:
                    self._idle.append(job)
                    await job.refilled.wait()
                    if not job.is_held:
                        return
                elif self._has_room():
                    self._refill(job)
                    if not self._queue:
                        self._start_workers()  # the idle ones end
                else:
                    return
        finally:
            _slots.pop(task, None)

    def replace(self, job: _Job[T]) -> bool:
        assert self._may_run_ahead is not None
        if self._winds_up or not (job.is_held and self._queue and self._may_run_ahead()):
            return False
        job.is_held = False
        self._busy -= 1
        self._ahead += 1
        self._start_workers()
        return True

    async def readmit(self, job: _Job[T]) -> None:
        if job.is_held:
            return
        self._returning += 1
        self._changes.notify()
        try:
            await self._changes.until(lambda: self._busy < self._concurrency)
        finally:
            self._returning -= 1
        self._hold(job)
        self._start_workers()

    async def wind_up(self, job: _Job[T]) -> None:
        self._winds_up = True
        if not job.is_held:
            self._hold(job)
        await self._changes.until(lambda: self._ahead == self._returning)

    def _hold(self, job: _Job[T]) -> None:
        job.is_held = True
        self._busy += 1
        self._ahead -= 1
        self._changes.notify()

    def _finish(self, job: _Job[T], result: R | None) -> None:
        if not (self._users_code and self._group.cancelled):  # it may have made this of its cancellation
            self._results.put(job.number, result if self._keeps_results else None)

    def _ended(self, job: _Job[T], worker: Child[None]) -> None:
        self._busy -= job.is_held
        if isinstance(error := worker.error, Exception):
            if worker.cancelled and self._users_code:  # it has turned its cancellation into this
                worker.take_error()
            elif self._on_error is not None:
                worker.take_error()
                self._finish(job, self._on_error(job.item, error))
        if not worker.cancelled and worker.error is None:
            self._start_workers()
