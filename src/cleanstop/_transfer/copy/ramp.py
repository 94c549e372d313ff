"""How many connections a file should have: double them for as long as throughput rises. No I/O happens here."""

from __future__ import annotations

_RISE = 1.25  # of the 2 that doubling can give at best
_BUSY = 0.75  # above this share of the time, the limit is on our side
_LEAST_INTERVAL = 0.1


class Ramp:
    def __init__(self, most: int, *, start: int) -> None:
        self.most = most
        self.connections = start
        self.interval = _LEAST_INTERVAL  # the shortest measurement, in seconds
        self._rate = 0.0  # bytes a second, as last measured
        self._rate_before = 0.0  # with fewer connections
        self._from = (0.0, 0, 0.0)

    @property
    def worth_a_request(self) -> int:
        """Fewer bytes than this would be in before a new connection got going."""
        return int(self._rate / max(1, self.connections) * self.interval)

    def saw_latency(self, seconds: float) -> None:
        self.interval = max(self.interval, min(5.0, 2 * seconds))

    def measure_from(self, moment: float, received: int, busy_seconds: float) -> None:
        self._from = moment, received, busy_seconds

    def review(self, moment: float, received: int, busy_seconds: float) -> None:
        """All the connections have been at work since ``measure_from``."""
        since, received_before, busy_before = self._from
        if (seconds := moment - since) < 0.9 * self.interval:
            return
        self._rate = (received - received_before) / seconds
        rose = self.connections == 1 or self._rate > _RISE * self._rate_before
        if rose and busy_seconds - busy_before < _BUSY * seconds and self.connections < self.most:
            self.connections, self._rate_before = min(self.most, 2 * self.connections), self._rate
            self.measure_from(moment, received, busy_seconds)

    def lose_one(self) -> None:
        self.most = self.connections = self.connections - 1
