"""A token bucket's arithmetic, with no I/O, lock or clock. The Lua script in ``redis_store.py`` does the same.

Invariant: tokens are taken only at the moment that a call is let through, so a waiter that leaves owes nothing.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

ROUNDING = 1e-6  # a wait that is shorter, in seconds, may not move a clock at all


@dataclass(slots=True)
class Bucket:
    each_second: float
    burst: float
    tokens: float
    counted_at: float = -math.inf
    paused_until: float = -math.inf

    def __str__(self) -> str:
        """Limiters that share a limit compare this, so it is part of the stored format."""
        return f"{self.each_second:.12g} a second with burst={self.burst:.12g}"

    @property
    def capacity(self) -> float:
        return self.burst

    def resumed(self, tokens: float, now: float, paused_until: float, share: float = 1.0) -> Bucket:
        """A ``share`` of this limit, of which ``tokens`` in all were free at ``now``."""
        return Bucket(self.each_second * share, self.burst * share, tokens * share, now, paused_until)

    def refill(self, now: float, wanted: float = 0.0) -> None:
        """While waiters want ``wanted`` units, it fills past ``burst``: a late timer must not lower the rate."""
        most, tokens, passed = self.burst + wanted, self.tokens, now - self.counted_at
        if self.counted_at < self.paused_until:
            most = min(most, max(self.burst, tokens))
        if passed >= 0:
            tokens += passed * self.each_second
        else:  # the clock was set back
            self.paused_until += passed
        self.tokens, self.counted_at = tokens if tokens < most else most, now

    def available(self, now: float) -> float:
        later = replace(self)
        later.refill(now)
        return 0.0 if now < later.paused_until else max(0.0, later.tokens)

    def take(self, n: float, now: float, wanted: float = 0.0, ahead: float = 0.0) -> float:
        """Take ``n`` units, leaving ``ahead`` for earlier waiters, and return 0; or return the seconds to wait."""
        self.refill(now, wanted)
        if self.paused_until - now > ROUNDING:
            return self.paused_until - now
        wait = (n + ahead - self.tokens) / self.each_second
        if wait > ROUNDING:
            return wait
        self.tokens -= n
        return 0.0

    def adjust(self, refund: float, pause: float, now: float, wanted: float = 0.0) -> None:
        """A negative ``refund`` counts units that were taken elsewhere."""
        self.refill(now, wanted)
        self.tokens = min(self.burst + wanted, self.tokens + refund)
        if pause > 0:
            self.paused_until = max(self.paused_until, now + pause)
