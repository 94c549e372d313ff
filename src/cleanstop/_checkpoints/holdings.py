"""What one place is known to hold of a run, so that a save need not read every marker."""

from __future__ import annotations

from collections.abc import Iterable

from .._core.redact import redact
from .._disk.leftovers import warn
from .catalog import GONE, Catalog
from .layout import StepFolder
from .retention import Retention


class Holdings:
    """The checkpoints that we wrote and do not know to have changed. Only these count, and only these can go."""

    def __init__(self, retention: Retention) -> None:
        self.distrusted: set[str] = set()  # folders to read whole once, whatever their files' times say
        self._retention = retention
        self._by_step: dict[int, dict[str, StepFolder]] = {}
        self._changed: set[tuple[str, int]] = set()

    def reset(self, entries: Iterable[StepFolder]) -> None:
        self._by_step.clear()
        for entry in entries:
            self.add(entry)

    def add(self, entry: StepFolder) -> None:
        if entry.has_our_name and entry.key not in self._changed:
            self._by_step.setdefault(entry.step, {})[entry.name] = entry

    def add_afresh(self, entry: StepFolder) -> None:
        """It was just written, perhaps in place of a changed copy."""
        self._changed.discard(entry.key)
        self.add(entry)

    def drop(self, entry: StepFolder) -> None:
        saves = self._by_step.get(entry.step, {})
        if saves.get(entry.name) == entry:
            del saves[entry.name]
        if not saves:
            self._by_step.pop(entry.step, None)

    def mark_changed(self, entry: StepFolder) -> None:
        self._changed.add(entry.key)
        self.drop(entry)

    def all(self) -> list[StepFolder]:
        return [entry for saves in self._by_step.values() for entry in saves.values()]

    def copies_of(self, entry: StepFolder) -> list[StepFolder]:
        return [held for held in self._by_step.get(entry.step, {}).values() if held.inventory == entry.inventory]

    def would_keep(self, entry: StepFolder) -> bool:
        return entry not in self._retention.plan([*self._rivals(entry.step), entry]).expired

    async def expired(self, catalog: Catalog, step: int, just_written: StepFolder | None = None) -> list[StepFolder]:
        """What may go now that ``step`` is here. Each, and each in whose favour it goes, was just seen unchanged."""
        checked = {just_written.key} if just_written else set()
        while True:
            plan = self._retention.plan(self._rivals(step))
            unchecked = {entry.key: entry for entry in [*plan.relied_on, *plan.expired] if entry.key not in checked}
            if not unchecked:
                return plan.expired
            await self.check(catalog, list(unchecked.values()))
            checked.update(unchecked)

    async def check(self, catalog: Catalog, entries: list[StepFolder]) -> None:
        """Stop counting those that have changed or gone."""
        for entry, change in zip(entries, await catalog.changes_in(entries), strict=True):
            if change is None and entry.name in self.distrusted:
                change = await catalog.verify(entry)
            self.distrusted.discard(entry.name)
            if change == GONE:
                self.drop(entry)
            elif change:
                self.mark_changed(entry)
                warn(f"keeps {redact(entry.location)} for good, since it has changed: {change}")

    def _rivals(self, step: int) -> list[StepFolder]:
        keeps_all = self._retention.keep is None  # so only another save of the step can go
        return list(self._by_step.get(step, {}).values()) if keeps_all else self.all()
