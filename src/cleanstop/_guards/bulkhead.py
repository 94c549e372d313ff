"""``Bulkhead``: a limit on calls at once."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass

from .._core import units
from .._core.errors import BulkheadFull
from .common.guard import Guard, Leave
from .common.reporting import report
from .common.shared import lock
from .common.slots import QueueFull, Slots


@dataclass(frozen=True, slots=True)
class BulkheadStatistics:
    """A snapshot of a ``Bulkhead``.

    Attributes:
        running: The calls that are running.
        waiting: The calls that are waiting for a slot.
        rejected: The calls refused since the guard was made.
    """

    running: int
    waiting: int
    rejected: int


class Bulkhead(Guard):
    """A limit on the calls that run at once, in all threads and loops together. The others wait, in order.

    It is a decorator for async and plain functions, and an ``async with`` or ``with`` block. A cancelled call, waiting
    or running, costs no slot.

    Args:
        limit: How many calls may run at once.
        queue: How many may wait. With None, any number.
        name: Its name in errors, logs and metrics.

    Raises:
        BulkheadFull: From a call, if ``queue`` calls are waiting already.

    Examples:
        ```python
        @Bulkhead(10, queue=100)
        async def query(sql): ...
        ```
    """

    def __init__(self, limit: int, *, queue: int | None = None, name: str | None = None) -> None:
        super().__init__(name)
        self._slots = Slots(units.count(limit, "limit"))
        self._queue = None if queue is None else units.count(queue, "queue", 0)
        self._rejected = 0

    def statistics(self) -> BulkheadStatistics:
        """The calls that are running and waiting now, and all that were ever rejected."""
        with lock:
            self._slots.forget_closed_loops()
            return BulkheadStatistics(self._slots.taken, self._slots.waiting, self._rejected)

    def _in_use(self) -> bool:
        self._slots.forget_closed_loops()
        return self._slots.taken > 0

    def _try_enter(self, loop: asyncio.AbstractEventLoop | None) -> Leave | None:
        if loop is not None:
            self._slots.used_by_tasks = True
        return self._slots.try_hold(loop or asyncio._get_running_loop())

    async def _enter(self) -> Leave:
        try:
            return await self._slots.hold(self._queue)
        except QueueFull:
            raise self._refusal() from None

    def _enter_blocking(self) -> Leave:
        try:
            return self._slots.hold_blocking(self._queue)
        except QueueFull:
            raise self._refusal() from None

    def _refusal(self) -> BulkheadFull:
        with lock:
            self._rejected += 1
        error = BulkheadFull(
            f"{self._called('bulkhead')} is full, with {self._slots.limit} running and {self._queue} waiting. Try "
            "again later, or raise its limit or queue.",
            name=self.name,
        )
        report("refusal", "%s", str(error), guard=self.name, error=error)
        return error
