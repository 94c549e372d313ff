"""``include`` and ``exclude`` over all the sources of a run."""

from __future__ import annotations

from ..._core.errors import SourceError
from ..._formats.patterns import NameFilter
from ..settings import Choice
from ..source import Source


class Selection:
    """Says which names are wanted, and remembers whether any was."""

    def __init__(self, choice: Choice) -> None:
        self.filter = NameFilter(choice.include, choice.exclude)
        self.active = bool(self.filter)
        self.source: Source | None = None  # one that was looked at, for the failure to be reported under
        self.found = False  # a wanted file, or a failure that may hide one
        self._example = "folder/file.txt"

    def takes(self, name: str, source: Source) -> bool:
        if self.filter.matches(name):
            self.found = True
            return True
        self.source, self._example = self.source or source, name
        return False

    def failure(self) -> tuple[Source, SourceError] | None:
        """Once every source is expanded: a source and the error, if the patterns left nothing."""
        if not self.active or self.found or self.source is None:
            return None
        return self.source, SourceError(self.filter.nothing_matched("the sources", self._example))
