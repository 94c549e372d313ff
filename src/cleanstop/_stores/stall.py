"""Notice a connection that has stalled or only trickles."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from types import TracebackType
from typing import Self

from .._core import sizes
from .._core.cancel import now
from .._core.time_limit import TimeLimit
from .._core.units import format_size
from .base import TransientError


@dataclass(slots=True, eq=False, repr=False)
class StallTimer:
    """A block that raises ``TransientError`` unless each window brings ``min_rate`` bytes a second. 0 is no limit.

    Each entry starts a new window. ``dripping`` looks across entries, at a server that sends a little each time.
    """

    _label: str
    min_rate: int
    _now: Callable[[], float] = now
    paused_seconds: float = 0.0
    sent: int = 0  # all that `moved` was told of
    _bytes: int = 0
    _since: float = 0.0
    _slow_seconds: float = 0.0  # on the clock, since a window's worth of bytes last came together
    _limit: TimeLimit | None = None

    def __enter__(self) -> Self:
        if self.min_rate:  # else no limit at all: a user's generator may hold a scope across this block's end
            self._since = self._now()
            self._limit = TimeLimit(self._since + sizes.STALL_WINDOW)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        limit, self._limit = self._limit, None
        if limit is not None:
            self._slow_seconds += self._now() - self._since
            if limit.close(error):
                self._slow_seconds = math.inf
                raise self.error() from None

    @property
    def expired(self) -> bool:
        return self._limit is not None and self._now() >= self._limit.deadline

    @property
    def dripping(self) -> bool:
        return self._slow_seconds >= sizes.STALL_WINDOW

    def error(self) -> TransientError:
        got = f"only {format_size(self._bytes)}" if self._bytes else "nothing"
        return TransientError(f"{self._label}: {got} moved in {sizes.STALL_WINDOW:g} s, less than min_rate")

    def count(self, size: int, moment: float) -> None:
        self._bytes += size
        if self._bytes >= self.min_rate * sizes.STALL_WINDOW:
            self._bytes, self._slow_seconds, self._since = 0, 0.0, moment
            # Moving a deadline costs as much as a chunk does, so only when it has come noticeably closer.
            if self._limit is not None and self._limit.deadline < moment + sizes.STALL_WINDOW * 0.98:
                self._limit.move(moment + sizes.STALL_WINDOW)

    def moved(self, size: int) -> None:
        self.sent += size
        self.count(size, self._now())

    async def paused(self, wait: Awaitable[object]) -> None:
        """Await something of our own making, off the clock."""
        limit, start = self._limit, self._now()
        if limit is not None:
            deadline = limit.deadline
            limit.move(math.inf)
        try:
            await wait
        finally:
            seconds = self._now() - start
            self.paused_seconds += seconds
            if limit is not None:
                self._since += seconds
                limit.move(deadline + seconds)
