"""``Bulkhead``: a limit on calls at once."""

from __future__ import annotations

from dataclasses import dataclass

from .._core import units
from .._core.cancel import stop_if_cancelled
from .._core.errors import BulkheadFull
from .guard import Guard, Leave
from .slots import Slots


@dataclass(frozen=True, slots=True)
class BulkheadStatistics:
    running: int
    waiting: int
    rejected: int


class Bulkhead(Guard):
    """Run at most ``limit`` calls at once. Others wait in order; past ``queue`` of them, ``BulkheadFull``."""

    def __init__(self, limit: int, *, queue: int | None = None) -> None:
        super().__init__()
        self._slots = Slots(units.count(limit, "limit"))
        self._queue = None if queue is None else units.count(queue, "queue", 0)
        self._rejected = 0

    def statistics(self) -> BulkheadStatistics:
        return BulkheadStatistics(self._slots.taken, self._slots.waiting, self._rejected)

    async def _enter(self) -> Leave:
        await stop_if_cancelled()
        slots = self._slots
        if slots.taken == slots.limit and self._queue is not None and slots.waiting >= self._queue:
            self._rejected += 1
            raise BulkheadFull(
                f"the bulkhead is full, with {slots.taken} running and {slots.waiting} waiting. Try again later, or "
                "raise its limit or queue."
            )
        await slots.acquire()
        return lambda error: slots.release()
