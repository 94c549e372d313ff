"""Ranges such as ``shard-{000..127}.tar``. Any other brace is an ordinary character."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from ..._core.urls import is_local, local_path
from ..source import Source
from . import names

MAX_NAMES = 10_000_000
FEW = 10_000  # a range up to this long is checked before the run starts; a longer one, as it is reached

_RANGE = re.compile(r"\{([0-9]+)\.\.([0-9]+)\}")
_MAX_DIGITS = 100


def is_range(source: Source) -> bool:
    """A path, checksum or size describes one file, and so does a local name that exists. Blocks if it is local."""
    if not _RANGE.search(source.url) or (source.path, source.checksum, source.size) != (None, None, None):
        return False
    return not (is_local(source.url) and os.path.lexists(local_path(source.url)))


def count(source: Source) -> int:
    """How many names a range stands for. Raises ``ValueError`` if it cannot be expanded."""
    total = _count(source.url)
    if any(_count(mirror) != total for mirror in source.mirrors):
        raise ValueError("each of its mirrors needs a range of the same length")
    return total


def expand(source: Source) -> Iterator[Source]:
    """In order, the last range counting fastest. Nothing is built ahead."""
    for index in range(count(source)):
        mirrors = tuple(_nth(mirror, index) for mirror in source.mirrors)
        one = source._replace(url=_nth(source.url, index), mirrors=mirrors, _base=None)
        yield one if source._base is None else one._replace(path=names.name_of(one, source._base))


def _count(location: str) -> int:
    total = 1
    for first, last in _RANGE.findall(location):
        if len(first) > _MAX_DIGITS or len(last) > _MAX_DIGITS:
            raise ValueError(f"a number in its range has more than {_MAX_DIGITS} digits")
        total *= abs(int(last) - int(first)) + 1
        if total > MAX_NAMES:
            raise ValueError(f"its ranges stand for more than {MAX_NAMES:,} names; split it into several runs")
    return total


def _nth(location: str, index: int) -> str:
    for match in reversed(list(_RANGE.finditer(location))):
        first, last = int(match[1]), int(match[2])
        index, step = divmod(index, abs(last - first) + 1)
        padded = any(len(end) > 1 and end[0] == "0" for end in match.groups())
        number = str(first + step if first <= last else first - step)
        width = max(map(len, match.groups())) if padded else 0
        location = location[: match.start()] + number.zfill(width) + location[match.end() :]
    return location
