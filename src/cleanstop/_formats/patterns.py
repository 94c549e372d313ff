"""``include`` and ``exclude``: which relative names are wanted. The rules are the Hugging Face Hub's."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable
from typing import TypeAlias

Patterns: TypeAlias = str | Iterable[str] | None


class NameFilter:
    """Case-sensitive ``fnmatch`` on the whole name, so ``*`` crosses ``/``. ``dir/`` means ``dir/*``.

    ``exclude`` wins. An ``include`` of None takes everything, and an empty list takes nothing. ``keywords`` are what
    messages call the two. False if it has no patterns.
    """

    def __init__(
        self, include: Patterns = None, exclude: Patterns = None, keywords: tuple[str, str] = ("include", "exclude")
    ) -> None:
        self.include = _checked(include, keywords[0])
        self.exclude = _checked(exclude, keywords[1]) or None
        self._keywords = keywords
        self._included = None if self.include is None else _compiled(self.include)
        self._excluded = None if self.exclude is None else _compiled(self.exclude)

    def __bool__(self) -> bool:
        return self.include is not None or self.exclude is not None

    def __str__(self) -> str:
        given = zip(self._keywords, (self.include, self.exclude), strict=True)
        return " and ".join(f"{keyword}={list(patterns)!r}" for keyword, patterns in given if patterns is not None)

    def matches(self, name: str) -> bool:
        if self._excluded and self._excluded.match(name):
            return False
        return not self._included or bool(self._included.match(name))

    def excludes_all_in(self, folder: str) -> bool:
        """Is every name that begins with ``folder``, which ends in a slash, sure to be left out?"""
        endless = (_spelled_out(pattern) for pattern in self.exclude or () if pattern.endswith(("*", "/")))
        return any(fnmatch.fnmatchcase(folder, pattern) for pattern in endless)

    def nothing_matched(self, where: object, example: str) -> str:
        """The message for when it left out every file of ``where``, one of which is called ``example``."""
        return (
            f"No file of {where} is selected by {self}. "
            f"A pattern must match the whole relative name, such as {example!r}, in the same case."
        )


def _checked(patterns: Patterns, keyword: str) -> tuple[str, ...] | None:
    if patterns is None:
        return None
    each = tuple(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str | bytes) else (patterns,)
    for pattern in each:
        if not isinstance(pattern, str):
            raise TypeError(f"{keyword} must be a pattern such as '*.json', or a list of them, not {pattern!r}")
    return each


def _compiled(patterns: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(fnmatch.translate(_spelled_out(pattern)) for pattern in patterns) or "(?!)")


def _spelled_out(pattern: str) -> str:
    return f"{pattern}*" if pattern.endswith("/") else pattern
