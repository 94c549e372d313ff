"""Which names of a run are one place in its destination: through a linked folder, or on a disk that folds names.

It blocks, but only once for each folder, and when two names differ in no more than a disk may ignore.
"""

from __future__ import annotations

import os
from functools import cached_property

from ..._disk import folding
from .folder import is_link


class Aliases:
    def __init__(self, root: str) -> None:
        self._given = root
        self._folders = {"": ""}  # by name, the place with a slash
        self._absent: set[str] = set()
        self._first: dict[str, str] = {}  # by a folded place, its first spelling
        self._later: dict[str, list[str]] = {}  # and those that the disk tells from it
        self._answers: dict[tuple[str, str, str], bool] = {}

    @cached_property
    def _root(self) -> str:
        return os.path.realpath(self._given)

    def must_look(self, name: str) -> bool:
        """Might ``place`` block?"""
        folder, _, last = name.rpartition("/")
        inside = self._folders.get(folder)
        return inside is None or self._first.get(inside + folding.folded(last)) not in (None, inside + last)

    def place(self, name: str) -> str:
        """The same text for all the names of one file. A link of that very name is replaced, so it is not followed."""
        folder, _, last = name.rpartition("/")
        inside = self._folders.get(folder)
        if inside is None:
            inside = self._follow(folder)
        return self._spelling(inside, last)

    def _follow(self, folder: str) -> str:
        place = self.place(folder)
        self._folders[folder] = place + "/"  # first, since links may form a loop
        path = os.path.join(self._root, place)
        if place.rpartition("/")[0] in self._absent or not os.path.lexists(path):
            self._absent.add(place)
        elif is_link(path):
            real = os.path.join(os.path.realpath(path), "")
            top = os.path.join(self._root, "")
            if real.startswith(top):  # nothing is written beneath one that leads outside
                behind = real[len(top) : -1].replace(os.sep, "/")
                self._folders[folder] = self._folders[behind] if behind in self._folders else self._follow(behind)
        return self._folders[folder]

    def _spelling(self, folder: str, last: str) -> str:
        place = folder + last
        key = folder + folding.folded(last)
        first = self._first.setdefault(place if key == place else key, place)
        if first == place:
            return place
        later = self._later.setdefault(key, [])
        if place not in later:
            for other in (first, *later):
                if self._are_one(folder, other[len(folder) :], last):
                    return other
            later.append(place)
        return place

    def _are_one(self, folder: str, first: str, second: str) -> bool:
        if first.isascii() and second.isascii() and first.lower() == second.lower():
            first, second = "a", "A"  # one answer serves for all of these
        question = (folder, first, second)
        if question not in self._answers:
            self._answers[question] = folding.are_one(os.path.join(self._root, folder), first, second)
        return self._answers[question]
