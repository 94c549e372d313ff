"""``RetryBudget``, a limit on the retries of many calls together, and the window in which it counts."""

from __future__ import annotations

from collections import Counter, deque
from dataclasses import dataclass

from .._core import units
from .._core.cancel import clock
from .._core.locks import ProcessLock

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


@dataclass(frozen=True, slots=True)
class RetryBudgetStatistics:
    """A snapshot of a ``RetryBudget``.

    Attributes:
        calls: The calls in the current window.
        retries: The retries in the current window.
        refused: The retries refused since the budget was made.
    """

    calls: int
    retries: int
    refused: int


class RetryBudget:
    """A limit on the retries of many calls together, so that retries do not overload a failing service.

    Pass it as ``budget=`` to ``retrying`` or ``hedge``. When it is spent, a failed call gives up instead of retrying.
    A retry that is cancelled before it starts costs nothing. Any number of tasks, threads and loops may share one.

    Args:
        ratio: The retries allowed for each call in the window: 0.2 is one retry for five calls.
        min_retries: The retries allowed in one window, however few the calls.
        window: How long calls and retries are counted, in seconds or as a ``timedelta``.
        name: Its name in errors, logs and metrics.

    Raises:
        TypeError, ValueError: An argument is of the wrong type or out of range.
    """

    def __init__(
        self, ratio: float = 0.2, *, min_retries: int = 10, window: units.Duration = 10, name: str | None = None
    ) -> None:
        if not isinstance(name, str | None):
            raise TypeError(f"name must be text, not {name!r}")
        self.name = name
        self._ratio = units.number(ratio, "ratio")
        self._min_retries = units.count(min_retries, "min_retries", 0)
        self._window = Window(units.positive(units.seconds(window, "window"), "window"))
        self._refused = 0
        self._lock = ProcessLock()  # plain functions are retried in threads, and in signal handlers

    def statistics(self) -> RetryBudgetStatistics:
        """The calls and retries in the window, and all the retries ever refused."""
        with self._lock.get():
            moment = clock()
            counts = self._window.count("call", moment), self._window.count("retry", moment)
            return RetryBudgetStatistics(*counts, self._refused)

    def _earn(self) -> None:
        with self._lock.get():
            self._window.add("call", clock())

    def _spend(self) -> float | None:
        """A receipt for ``_refund``, or None for a refusal."""
        with self._lock.get():
            moment = clock()
            earned = self._ratio * self._window.count("call", moment) + 1e-9  # 0.29 * 100 is just under 29
            if self._window.count("retry", moment) + 1 > max(self._min_retries, earned):
                self._refused += 1
                return None
            self._window.add("retry", moment)
            return moment

    def _refund(self, receipt: float) -> None:
        with self._lock.get():
            self._window.take_back("retry", receipt)
