"""``RateLimiter``: a token bucket."""

from __future__ import annotations

import math
from dataclasses import dataclass

import anyio

from .._core import units
from .._core.cancel import clock, stop_if_cancelled
from .guard import Guard, Leave
from .slots import Slots


@dataclass(frozen=True, slots=True)
class RateLimiterStatistics:
    available: float
    waiting: int
    acquired: float


class RateLimiter(Guard):
    """Let ``rate`` units through each ``per`` seconds, and ``burst`` (by default one period's worth) at once.

    As a decorator or block it takes one unit. Waiters are served in order.
    """

    def __init__(self, rate: float, per: units.Duration = 1.0, *, burst: float | None = None) -> None:
        super().__init__()
        rate = units.positive(units.number(rate, "rate"), "rate")
        self._each_second = rate / units.positive(units.seconds(per, "per"), "per")
        self._burst = rate if burst is None else units.positive(units.number(burst, "burst"), "burst")
        self._tokens = self._burst
        self._counted_at = -math.inf
        self._acquired = 0.0
        self._turn = Slots(1)

    async def acquire(self, n: float = 1) -> None:
        """Wait for ``n`` units; more than ``burst`` only takes longer. A cancelled wait takes none."""
        if units.number(n, "n") == math.inf:
            raise ValueError("n must be finite")
        await stop_if_cancelled()
        await self._turn.acquire()
        try:
            self._refill(self._burst)
            if self._tokens < n:
                await anyio.sleep((n - self._tokens) / self._each_second)
                await stop_if_cancelled()
                self._refill(self._burst + n)  # a timer that is late must not lower the rate
            self._tokens -= n
            self._acquired += n
        finally:
            self._turn.release()

    def statistics(self) -> RateLimiterStatistics:
        available = max(0.0, self._tokens_at(clock(), self._burst))
        return RateLimiterStatistics(available, self._turn.taken + self._turn.waiting, self._acquired)

    def _tokens_at(self, moment: float, most: float) -> float:
        return min(most, self._tokens + max(0.0, moment - self._counted_at) * self._each_second)

    def _refill(self, most: float) -> None:
        moment = clock()
        self._tokens, self._counted_at = self._tokens_at(moment, most), moment

    async def _enter(self) -> Leave:
        await self.acquire()
        return lambda error: None
