"""``include`` and ``exclude`` over all the sources of a run."""

from __future__ import annotations

from ..._core.errors import SourceError
from ..._formats.patterns import NameFilter
from ..options import Options
from ..source import Source


class Selection:
    """Says which names are wanted, and remembers whether any was."""

    def __init__(self, options: Options) -> None:
        self.filter = NameFilter(options.include, options.exclude)
        self.active = bool(self.filter)
        self.first: Source | None = None  # of the sources that were given
        self.found = False  # a wanted file, or a failure that may hide one
        self._example = "folder/file.txt"

    def takes(self, name: str) -> bool:
        if self.filter.matches(name):
            self.found = True
            return True
        self._example = name
        return False

    def error(self) -> SourceError | None:
        """Once every source is expanded: the error, if the patterns left nothing."""
        if not self.active or self.found:
            return None
        return SourceError(self.filter.nothing_matched("the sources", self._example))
