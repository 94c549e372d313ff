"""Which bytes of a file are still to come, and which connection is to bring them. No I/O happens here.

Invariant: each missing byte is in exactly one span, claimed or not.
"""

from __future__ import annotations

import bisect
import sys
from collections.abc import Iterable
from dataclasses import dataclass

OPEN_END = sys.maxsize
"""The end of a file whose size is not known yet."""


@dataclass(slots=True, eq=False)
class Span:
    """The bytes that one connection is to bring. ``start`` moves as they arrive."""

    start: int
    end: int
    position: int | None = None  # the offset of the reply's next byte; None until there is a reply
    received: int = 0


@dataclass(slots=True)
class Spans:
    gaps: list[Span]  # those that no connection has claimed, in order
    claimed: list[Span]

    @classmethod
    def missing(cls, size: int | None, held: Iterable[tuple[int, int]]) -> Spans:
        gaps, position = [], 0
        for start, end in [*sorted(held), (OPEN_END if size is None else size, 0)]:
            if position < start:
                gaps.append(Span(position, start))
            position = max(position, end)
        return cls(gaps, [])

    def split(self, least: int) -> Span | None:
        """A span for one more connection: the first gap, or else half of the longest span, if that is ``least``."""
        if self.gaps:
            span = self.gaps.pop(0)
        else:
            longest = max(self.claimed, key=lambda span: span.end - span.start, default=None)
            if longest is None or (longest.end - longest.start) // 2 < least:
                return None
            span = Span((longest.start + longest.end) // 2, longest.end)
            longest.end = span.start
        self.claimed.append(span)
        return span

    def extend(self, span: Span) -> bool:
        """Add what follows ``span`` to it, unless another reply is already bringing that."""
        for other in (*self.gaps, *self.claimed):
            if other.start == span.end < other.end and other.position is None:
                span.end, other.end = other.end, other.start
                if other in self.gaps:
                    self.gaps.remove(other)
                return True
        return False

    def release(self, span: Span) -> None:
        """Its connection has ended, so what is left of ``span`` is a gap again. Twice is harmless."""
        if span not in self.claimed:
            return
        self.claimed.remove(span)
        if span.start < span.end:
            gaps, gap = self.gaps, Span(span.start, span.end)
            index = bisect.bisect(gaps, gap.start, key=lambda other: other.start)
            if index < len(gaps) and gaps[index].start == gap.end:
                gap.end = gaps.pop(index).end
            if index and gaps[index - 1].end == gap.start:
                gaps[index - 1].end = gap.end
            else:
                gaps.insert(index, gap)
