"""Counts over the last so many seconds, in bounded memory. No I/O happens here."""

from __future__ import annotations

from collections import Counter, deque

_BUCKETS = 100


class Window:
    """An event is forgotten between 99% and 100% of ``seconds`` after it happened."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._buckets: deque[tuple[float, Counter[str]]] = deque()
        self._totals: Counter[str] = Counter()

    def add(self, kind: str, moment: float) -> None:
        self._forget(moment)
        if not self._buckets or moment - self._buckets[-1][0] >= self._seconds / _BUCKETS:
            self._buckets.append((moment, Counter()))
        self._buckets[-1][1][kind] += 1
        self._totals[kind] += 1

    def take_back(self, kind: str, moment: float) -> None:
        """Undo the ``add`` at ``moment``, unless it is forgotten already."""
        for start, counts in reversed(self._buckets):
            if start <= moment and counts[kind]:
                counts[kind] -= 1
                self._totals[kind] -= 1
                return

    def count(self, kind: str, moment: float) -> int:
        self._forget(moment)
        return self._totals[kind]

    def _forget(self, moment: float) -> None:
        # A guard that outlives its loop may meet a clock that is far behind the last one.
        while self._buckets and abs(moment - self._buckets[0][0]) >= self._seconds:
            self._totals.subtract(self._buckets.popleft()[1])
