"""``Bulkhead``, a limit on calls at once, and ``AdaptiveLimit``, which finds its own limit."""

from __future__ import annotations

import asyncio
import builtins
from dataclasses import dataclass
from functools import partial

from .._core import units
from .._core.errors import BulkheadFull
from .._retry.classify import On, classifier, throttled
from .base import Guard, Leave, Watch, is_refusal, lock, report, start_watch
from .slots import QueueFull, Release, Slots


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


_USUAL_INITIAL = 4
_RUN_AFTER_THROTTLING = 30
_RUN_SHRINKS_TO = 0.75  # any faster, and slots would be added before the server's answer to the last one is in
_SHORTEST_RUN = 5.0  # once throttled, it grows by at most a fifth each round


@dataclass(frozen=True, slots=True)
class AdaptiveLimitStatistics(BulkheadStatistics):
    """A snapshot of an ``AdaptiveLimit``. It also has the attributes of ``BulkheadStatistics``.

    Attributes:
        limit: How many calls may run at once now.
        throttled: The calls throttled since the guard was made.
    """

    limit: int
    throttled: int


# Each throttled call takes one slot away, so a server that serves only so many at once is matched within one round of
# calls. A slot is added after a run of successes. That run is long just after a throttled call, which keeps the price
# of probing at about one call in 30, and shrinks with each slot that the server accepts.
class AdaptiveLimit(Bulkhead):
    """A bulkhead that finds its own limit: it grows while calls succeed, and shrinks when they are throttled.

    It is a decorator for async and plain functions, and an ``async with`` or ``with`` block. Threads and loops may
    share one. A throttled call's error comes through, so put ``retrying`` around it. Other errors and cancellations
    leave the limit as it is, and cost no slot.

    Args:
        initial: The limit to start with. By default 4, or the nearest that ``min`` and ``max`` allow.
        min: The lowest limit.
        max: The highest limit.
        on: The errors that mean "too many at once", as for ``retrying``.
        queue: How many calls may wait. With None, any number.
        name: Its name in errors, logs and metrics.

    Raises:
        BulkheadFull: From a call, if ``queue`` calls are waiting already.
    """

    def __init__(
        self,
        initial: int | None = None,
        *,
        min: int = 1,
        max: int = 256,
        on: On = throttled,
        queue: int | None = None,
        name: str | None = None,
    ) -> None:
        self._min = units.count(min, "min")
        self._max = units.count(max, "max", self._min)
        if initial is None:
            initial = builtins.min(builtins.max(_USUAL_INITIAL, self._min), self._max)
        if not self._min <= units.count(initial, "initial") <= self._max:
            raise ValueError(f"initial must be from min={min} to max={max}, not {initial!r}")
        super().__init__(initial, queue=queue, name=name)
        self._is_throttled = classifier(on)
        self._successes = 0
        self._run = self._shortest_run = 1.0  # the successes that the next slot takes
        self._has_grown = False
        self._throttled = 0

    @property
    def limit(self) -> int:
        """How many calls may run at once now."""
        return self._slots.limit

    def statistics(self) -> AdaptiveLimitStatistics:
        """The calls running and waiting, the limit, and all the calls that were ever rejected or throttled."""
        with lock:
            slots = self._slots
            slots.forget_closed_loops()
            return AdaptiveLimitStatistics(slots.taken, slots.waiting, self._rejected, slots.limit, self._throttled)

    async def _acquire(self) -> None:
        """Take a slot, for code of ours that judges its own errors. Does not yield if one is free."""
        await self._slots.acquire()

    def _release(self, was_throttled: bool | None) -> None:
        """Give a slot back. ``was_throttled`` is False after a success, and None if the call showed nothing."""
        try:
            if was_throttled is not None:
                self._record(was_throttled)
        finally:
            self._slots.release()

    def _record(self, was_throttled: bool) -> None:
        """Learn from one reply to a call that still holds its slot."""
        slots = self._slots
        if not was_throttled and 2 * slots.taken < slots.limit:  # a limit that is hardly used has not been tested
            return
        with lock:
            old = new = slots.limit
            if was_throttled:
                self._throttled += 1
                if self._has_grown:  # until then, it was not probing that went too far
                    self._run = max(old, _RUN_AFTER_THROTTLING)
                    self._shortest_run = _SHORTEST_RUN
                new = max(old - 1, self._min)
            elif old < self._max:
                self._successes += 1
                if self._successes >= self._run:
                    self._successes = 0
                    self._has_grown = True
                    new = old + 1
                    self._run = max(min(self._run * _RUN_SHRINKS_TO, 2 * new), self._shortest_run)
            if new == old:
                return
            slots.resize(new)
        report("limit", "%s is now %d", self._called("adaptive limit"), new, guard=self.name, limit=new)

    def _try_enter(self, loop: asyncio.AbstractEventLoop | None) -> Leave | None:
        release = Bulkhead._try_enter(self, loop)
        return None if release is None else partial(self._judge, release, start_watch(loop is not None))

    async def _enter(self) -> Leave:
        return partial(self._judge, await super()._enter(), start_watch())

    def _enter_blocking(self) -> Leave:
        return partial(self._judge, super()._enter_blocking(), start_watch())

    def _judge(self, release: Release, watch: Watch, error: BaseException | None) -> None:
        try:
            if error is None:
                self._record(False)
            elif isinstance(error, Exception) and self._shows_throttling(watch, error):
                self._record(True)
        finally:  # `on` may raise
            release(error)

    def _shows_throttling(self, watch: Watch, error: Exception) -> bool:
        return not watch.cancelled(error) and not is_refusal(error) and bool(self._is_throttled(error))
