"""Which checkpoints to keep. No I/O: every removal of a run's finished checkpoint is decided by ``plan``."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from .layout import StepFolder, newest_first

Best: TypeAlias = tuple[str, Literal["min", "max"]]


class Plan(NamedTuple):
    expired: list[StepFolder]  # oldest first
    relied_on: list[StepFolder]  # those in whose favour they go


@dataclass(frozen=True)
class Retention:
    keep: int | None
    keep_every: int | None
    best: Best | None

    def plan(self, whole: Iterable[StepFolder]) -> Plan:
        """What may go, of the checkpoints of one run that are as we wrote them."""
        entries = newest_first(sorted(whole, key=lambda entry: len(entry.name)))  # of two copies, the usual name stays
        current = last_saves(entries)
        if not current:
            return Plan([], [])
        # After the run has gone back, the higher steps stay until training passes them.
        behind = [entry for entry in current.values() if entry.step <= entries[0].step]
        leaders = behind[: self.keep] + self.ranked(current.values())[:1]
        kept = {entry.step for entry in leaders}
        outdated = {entry.step for entry in behind if entry.step not in kept and not self._is_milestone(entry)}
        expired = [entry for entry in reversed(entries) if entry.step in outdated or entry is not current[entry.step]]
        successors = [current[entry.step] for entry in expired if entry.step not in outdated]
        return Plan(expired, leaders + successors if outdated else successors)

    def _is_milestone(self, entry: StepFolder) -> bool:
        return self.keep_every is not None and entry.step % self.keep_every == 0

    def ranked(self, entries: Iterable[StepFolder]) -> list[StepFolder]:
        """Those that compete for ``best``, the best first."""
        if self.best is None:
            return []
        name, direction = self.best
        sign = 1 if direction == "min" else -1
        scored = [entry for entry in _on_the_way(entries) if _is_number(entry.metrics.get(name))]
        return sorted(scored, key=lambda entry: sign * entry.metrics[name])

    def is_reported_by(self, entry: StepFolder) -> bool:
        """Does it name the metric of ``best``? ``None`` and NaN do: they say that there is no value yet."""
        return self.best is None or not isinstance(entry.metrics.get(self.best[0], ""), str)


def last_saves(entries: Iterable[StepFolder]) -> dict[int, StepFolder]:
    """The last save of each step, newest first."""
    by_step: dict[int, StepFolder] = {}
    for entry in newest_first(entries):
        by_step.setdefault(entry.step, entry)
    return by_step


def _on_the_way(entries: Iterable[StepFolder]) -> list[StepFolder]:
    """Without the steps that the run has since gone back behind, newest first."""
    ordered = newest_first(entries)
    turns = ordered[0].run.turns if ordered and ordered[0].run else ()
    found: list[StepFolder] = []
    for entry in ordered:
        is_left = any(entry.saved < saved and entry.step > step for saved, step in turns)
        if not is_left and (not found or entry.step < found[-1].step):
            found.append(entry)
    return found


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not math.isnan(value)
