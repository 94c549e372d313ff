"""What the sources of a run hold now, by which a mirror tells what they no longer have."""

from __future__ import annotations

from typing import NamedTuple

from ..source import Source
from .names import home_of
from .remote import Glob


class Reach(NamedTuple):
    """The names that one source could give its files. That of a line of a list is all."""

    folder: str = ""
    glob: Glob | None = None

    def covers(self, name: str) -> bool:
        return name.startswith(self.folder) and (self.glob is None or self.glob.matches(name[len(self.folder) :]))


ANY_NAME = Reach()


class Listing:
    """It learns of a home only from a file that is there, so a source that is empty or unreadable has lost nothing."""

    def __init__(self) -> None:
        self.is_one_source = False  # and no list, so a file stands for itself alone
        self._names: set[str] = set()
        self._homes: dict[str, set[Reach]] = {}

    def __bool__(self) -> bool:
        return bool(self._homes)

    def add(self, source: Source, name: str, reach: Reach = ANY_NAME) -> None:
        self._names.add(name)
        if (home := home_of(source, name)) and not (self.is_one_source and reach is ANY_NAME):
            self._homes.setdefault(home, set()).add(reach)

    def has_lost(self, home: str, name: str) -> bool:
        """Would these sources have listed a file of that home and name, if it were still there?"""
        reaches = tuple(self._homes.get(home, ()))  # another thread may still be adding
        return name not in self._names and any(reach.covers(name) for reach in reaches)
