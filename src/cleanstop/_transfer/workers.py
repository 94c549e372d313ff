"""Work through batches of items in a few long-lived tasks, which is far cheaper than a task for each."""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Generic, TypeVar

import anyio

from .._core.tasks import TaskGroup
from .._guards.slots import Slots

T = TypeVar("T")


class Workers(Generic[T]):
    """Awaits ``handle(item)`` with one of ``slots`` taken, which it is then for ``handle`` to have released."""

    def __init__(self, slots: Slots, most: int, handle: Callable[[T], Awaitable[None]]) -> None:
        self.listed = 0
        self.all_listed = False
        self._slots = slots
        self._handle = handle
        self._spare = most  # workers that may still start
        self._queue: deque[T] = deque()
        self._drained = anyio.Event()

    async def run(self, batches: AsyncGenerator[list[T]]) -> None:
        """The next batch is asked for only when a slot is free for it."""
        async with TaskGroup() as group:
            async with aclosing(batches):
                async for batch in batches:
                    self.listed += len(batch)
                    self._queue += batch
                    self._drained = anyio.Event()
                    for _ in range(min(len(batch), self._spare)):
                        self._spare -= 1
                        group.start_soon(self._work)
                    await (self._wait_for_room() if batch else anyio.lowlevel.checkpoint())
            self.all_listed = True

    async def _wait_for_room(self) -> None:
        if len(self._queue) >= self._slots.limit - self._slots.taken:
            await self._drained.wait()
            await self._slots.acquire()
            self._slots.release()

    async def _work(self) -> None:
        while self._queue:
            await self._slots.acquire()
            if not self._queue:
                self._slots.release()
                break
            item = self._queue.popleft()
            if not self._queue:
                self._drained.set()
            await self._handle(item)
        self._spare += 1
