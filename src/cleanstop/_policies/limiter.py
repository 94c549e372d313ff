"""A token bucket."""

from __future__ import annotations

import anyio

from .._core import units
from .._core.cancel import now


class RateLimiter:
    """Let ``rate`` units through each ``per`` seconds, and ``burst`` at once. Waiters are served in order."""

    def __init__(self, rate: float, per: units.Duration = 1.0, *, burst: float | None = None) -> None:
        rate = units.positive(units.number(rate, "rate"), "rate")
        self._each_second = rate / units.positive(units.seconds(per, "per"), "per")
        self._burst = rate if burst is None else units.positive(units.number(burst, "burst"), "burst")
        self._tokens = self._burst
        self._counted_at: float | None = None
        self._turn = anyio.Lock(fast_acquire=True)

    async def acquire(self, n: float = 1) -> None:
        """Wait for ``n`` units. A cancelled wait takes none."""
        async with self._turn:
            if (missing := n - self._refill()) > 0:
                await anyio.sleep(missing / self._each_second)
                self._refill(n)
            self._tokens -= n

    def _refill(self, wanted: float = 0) -> float:
        moment = now()
        if self._counted_at is not None:
            earned = max(0.0, moment - self._counted_at) * self._each_second
            self._tokens = min(self._burst + wanted, self._tokens + earned)
        self._counted_at = moment
        return self._tokens
