"""Which bytes of a file are still to come. No I/O happens here."""

from __future__ import annotations

import bisect
import sys
from collections.abc import Iterable
from dataclasses import dataclass

OPEN_END = sys.maxsize
"""The end of a file whose size is not known yet."""


@dataclass(order=True, slots=True)
class Span:
    """The bytes that one connection is to bring. ``start`` moves as they arrive."""

    start: int
    end: int


class Gaps:
    """The spans that no connection has claimed, in order."""

    def __init__(self, size: int | None = None, held: Iterable[tuple[int, int]] = ()) -> None:
        self._spans: list[Span] = []
        position = 0
        for start, end in sorted(held):
            self.give_back(Span(position, start))
            position = max(position, end)
        self.give_back(Span(position, OPEN_END if size is None else size))

    def __bool__(self) -> bool:
        return bool(self._spans)

    def claim(self, most: int = OPEN_END, *, at: int | None = None) -> Span | None:
        """Up to ``most`` bytes of the first gap, or of the one that begins ``at`` an offset."""
        for index, gap in enumerate(self._spans):
            if at in (None, gap.start):
                span = self._spans.pop(index)
                self.shorten(span, most)
                return span
        return None

    def shorten(self, span: Span, most: int) -> None:
        if span.end - span.start > most:
            self.give_back(Span(span.start + most, span.end))
            span.end = span.start + most

    def give_back(self, span: Span) -> None:
        """Take over what is left of ``span``, which is then empty."""
        if span.start < span.end:
            spans, gap = self._spans, Span(span.start, span.end)
            span.end = span.start
            index = bisect.bisect(spans, gap)
            if index < len(spans) and spans[index].start == gap.end:
                gap.end = spans.pop(index).end
            if index and spans[index - 1].end == gap.start:
                spans[index - 1].end = gap.end
            else:
                spans.insert(index, gap)


def piece_size(size: int, connections: int, least: int) -> int:
    """Small enough that hashing, which goes in order, keeps close behind; large enough that requests are few."""
    return max(least, min(8 << 20, -(-size // (2 * connections))))
