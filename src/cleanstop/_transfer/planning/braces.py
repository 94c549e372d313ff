"""Ranges such as ``shard-{000..127}.tar``. Any other brace is an ordinary character."""

from __future__ import annotations

import os
from collections.abc import Iterator

from ..._core.urls import RANGE, is_local, local_path
from ..source import Source
from . import names

MAX_NAMES = 10_000_000
FEW = 10_000  # a range up to this long is checked before the run starts; a longer one, as it is reached

_MAX_DIGITS = 100


def is_range(source: Source) -> bool:
    """A path, checksum or size describes one file, and so does a local name that exists. Blocks if it is local."""
    if not RANGE.search(source.url) or (source.path, source.checksum, source.size) != (None, None, None):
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
    total = count(source)
    for url, *mirrors in zip(*(_locations(each, total) for each in (source.url, *source.mirrors)), strict=True):
        one = source._replace(url=url, mirrors=tuple(mirrors), _base=None)
        yield one if source._base is None else one._replace(path=names.name_of(one, source._base))


def _count(location: str) -> int:
    total = 1
    for first, last in RANGE.findall(location):
        if len(first) > _MAX_DIGITS or len(last) > _MAX_DIGITS:
            raise ValueError(f"a number in its range has more than {_MAX_DIGITS} digits")
        total *= abs(int(last) - int(first)) + 1
        if total > MAX_NAMES:
            raise ValueError(f"its ranges stand for more than {MAX_NAMES:,} names; split it into several runs")
    return total


def _locations(location: str, total: int) -> Iterator[str]:
    pieces, ranges = RANGE.split(location), []
    for at in range(len(pieces) - 3, 0, -3):  # text, first, last, text and so on
        ends = pieces[at : at + 2]
        first, last = map(int, ends)
        padded = any(len(end) > 1 and end[0] == "0" for end in ends)
        ranges.append((at, first, last, max(map(len, ends)) if padded else 0))
        pieces[at + 1] = ""
    for index in range(total):
        rest = index
        for at, first, last, width in ranges:
            rest, step = divmod(rest, abs(last - first) + 1)
            pieces[at] = str(first + step if first <= last else first - step).zfill(width)
        yield "".join(pieces)
