"""Which checkpoints to keep. No I/O: every removal of a finished checkpoint is decided by ``expired``."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from typing import Literal, TypeAlias

from .layout import StepFolder, newest_first

Best: TypeAlias = tuple[str, Literal["min", "max"]]


class Retention:
    """The rules ``keep`` and ``best``. ``damaged`` has the keys of those that failed to verify, which do not count."""

    def __init__(self, keep: int | None, best: Best | None) -> None:
        self._keep = keep
        self._best = best
        self.keeps_all = keep is None  # so a save need not look at other steps
        self.damaged: set[tuple[str, int]] = set()

    def whole(self, entries: Iterable[StepFolder]) -> list[StepFolder]:
        """The last save of each step that is not known to be damaged, newest first."""
        by_step: dict[int, StepFolder] = {}
        for entry in newest_first(entries):
            if entry.key not in self.damaged:
                by_step.setdefault(entry.step, entry)
        return list(by_step.values())

    def best(self, entries: Iterable[StepFolder]) -> StepFolder | None:
        if self._best is None:
            return None
        name, direction = self._best
        scores = []
        for entry in self.whole(entries):
            value = entry.inventory and entry.inventory.metrics.get(name)
            if isinstance(value, int | float) and not math.isnan(value):
                scores.append((value if direction == "min" else -value, entry))
        return min(scores, key=lambda score: score[0])[1] if scores else None

    def expired(self, entries: Collection[StepFolder]) -> list[StepFolder]:
        """Those that may go, oldest first. After a rollback, the higher steps stay until training passes them."""
        whole = self.whole(entries)
        if not whole:
            return []
        newest = whole[0]
        behind = [entry for entry in whole if entry.step <= newest.step]
        ahead = [entry for entry in whole if entry.step > newest.step]
        kept = [*behind[: self._keep], *ahead[: self._keep], self.best(entries)]
        # What is newer than the newest whole one is damaged, and stays until a later save succeeds.
        older = [entry for entry in newest_first(entries) if entry.saved <= newest.saved]
        return [entry for entry in reversed(older) if entry not in kept]
