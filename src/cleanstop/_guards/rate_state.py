"""The arithmetic of a token bucket and of a sliding window, with no I/O, lock or clock.

The Lua script in ``rate_redis.py`` does the same sums on a Redis server: change both together.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import TypeAlias

ROUNDING = 1e-6  # a wait that is shorter, in seconds, may not move a clock at all


@dataclass(slots=True)
class TokenBucket:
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

    def resumed(self, tokens: float, now: float, paused_until: float, share: float = 1.0) -> TokenBucket:
        """A ``share`` of this limit, of which ``tokens`` in all were free at ``now``."""
        return TokenBucket(self.each_second * share, self.burst * share, tokens * share, now, paused_until)

    def refill(self, now: float, wanted: float = 0.0) -> None:
        """While waiters want ``wanted`` units, it fills past ``burst``: a late timer must not lower the rate."""
        most = self.burst + wanted
        tokens = self.tokens
        passed = now - self.counted_at
        if self.counted_at < self.paused_until:
            most = min(most, max(self.burst, tokens))
        if passed >= 0:
            tokens += passed * self.each_second
        else:  # the clock was set back
            self.paused_until += passed
        self.tokens = tokens if tokens < most else most
        self.counted_at = now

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


# The calls in each slice of the window share an entry, dated by the last of them. That bounds the log, and costs at
# most one slice's worth of the rate.
SLICES = 100
SLACK = 1 + 1e-12  # 0.1 three times is just over 0.3


@dataclass(slots=True)
class SlidingWindow:
    rate: float
    per: float
    log: list[list[float]] = field(default_factory=list)  # [when, units], the oldest first
    counted_at: float = -math.inf
    paused_until: float = -math.inf
    saving_since: float = -math.inf  # since when there have been waiters, and nothing has left the log
    used: float = field(init=False)
    slice_ends: float = field(init=False)  # of the last entry, if that is known

    def __post_init__(self) -> None:
        self._add_up()

    def __str__(self) -> str:
        """Limiters that share a limit compare this, so it is part of the stored format."""
        return f"{self.rate:.12g} in {self.per:.12g} s"

    @property
    def capacity(self) -> float:
        return self.rate

    @property
    def tokens(self) -> float:
        return self.rate - self.used

    def resumed(self, tokens: float, now: float, paused_until: float, share: float = 1.0) -> SlidingWindow:
        """A ``share`` of this limit, of which ``tokens`` in all were free at ``now``."""
        log = [[now, (self.rate - tokens) * share]] if tokens < self.rate else []
        return SlidingWindow(self.rate * share, self.per, log, now, paused_until, now)

    def refill(self, now: float, wanted: float = 0.0) -> None:
        if now < self.counted_at:
            self._set_back(self.counted_at - now)
        self.counted_at = now
        log = self.log
        while log and log[0][0] + self.per - now <= ROUNDING:
            self.saving_since = log.pop(0)[0] + self.per
            self._add_up()
        if not wanted:
            self.saving_since = now

    def available(self, now: float) -> float:
        later = replace(self, log=list(self.log))
        later.refill(now)
        return 0.0 if now < later.paused_until else max(0.0, later.tokens)

    def take(self, n: float, now: float, wanted: float = 0.0, ahead: float = 0.0) -> float:
        """Take ``n`` units, leaving ``ahead`` for earlier waiters, and return 0; or return the seconds to wait."""
        if self.counted_at <= now < self.slice_ends and self.paused_until < now and self.used + n + ahead < self.rate:
            last = self.log[-1]  # a short cut for calls in quick succession
            last[0] = self.counted_at = now
            last[1] += n
            self.used += n
            return 0.0
        self.refill(now, wanted)
        if self.paused_until - now > ROUNDING:
            return self.paused_until - now
        excess = self.used + n + ahead - self.rate * SLACK
        if excess > 0:
            wait = self._time_with_room(excess) - now
            if wait > ROUNDING:
                return wait
        self._record(n, now)
        return 0.0

    def adjust(self, refund: float, pause: float, now: float, wanted: float = 0.0) -> None:
        """A negative ``refund`` counts units that were taken elsewhere."""
        self.refill(now, wanted)
        if refund < 0:
            self._record(-refund, now)
        # Nobody says which call the units were for. Taking them off a later call would free them twice.
        while refund > 0 and self.log:
            when, units = self.log.pop(0)
            if units > refund:
                self.log.insert(0, [when, units - refund])
            refund -= units
        self._add_up()
        if pause > 0:
            self.paused_until = max(self.paused_until, now + pause)

    def _time_with_room(self, excess: float) -> float:
        empty_at = self.saving_since
        for when, units in self.log:
            empty_at = when + self.per
            excess -= units
            if excess <= 0:
                return empty_at
        return empty_at + excess * self.per / self.rate  # more than any window holds: keep to the rate on average

    def _record(self, n: float, now: float) -> None:
        if not n:
            return
        self.used += n
        width = self.per / SLICES
        self.slice_ends = (now // width + 1) * width
        if self.log and self.log[-1][0] // width == now // width:
            last = self.log[-1]
            last[0] = now
            last[1] += n
        else:
            self.log.append([now, n])

    def _add_up(self) -> None:
        self.used = sum(units for _, units in self.log)
        self.slice_ends = -math.inf

    def _set_back(self, seconds: float) -> None:
        self.log = [[when - seconds, units] for when, units in self.log]
        self.paused_until -= seconds
        self.saving_since -= seconds
        self.slice_ends = -math.inf


Limit: TypeAlias = TokenBucket | SlidingWindow
