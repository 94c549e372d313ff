"""The deadlines of plain code, which cannot be interrupted: retries inside see them, and give up in time."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextvars import ContextVar
from types import FrameType

from .frames import has_yielded

_innermost: ContextVar[PlainDeadline | None] = ContextVar("cleanstop.plain_deadline", default=None)


class PlainDeadline:
    """Publishes a moment on ``time.monotonic``, from its making until ``close``. It interrupts nothing.

    ``generator`` is the frame that holds the block, if that is a generator's: its consumer is not bound.
    """

    __slots__ = ("_generator", "_open", "_outer", "moment")

    def __init__(self, moment: float, generator: FrameType | None = None) -> None:
        self.moment = moment
        self._generator = generator
        self._open = True
        outer = _innermost.get()
        while outer is not None and not outer._open:
            outer = outer._outer
        self._outer: PlainDeadline | None = outer
        _innermost.set(self)

    def close(self) -> None:
        # It stays in the context, where tasks and threads that were started under it have it too.
        self._open, self._generator = False, None


def _enclosing() -> Iterator[PlainDeadline]:
    deadline = _innermost.get()
    while deadline is not None:
        if deadline._open and not has_yielded(deadline._generator):
            yield deadline
        deadline = deadline._outer


def plain_time_left() -> float:
    """Seconds to the nearest deadline of plain code: infinite if there is none, and negative once it has passed."""
    return min((deadline.moment for deadline in _enclosing()), default=math.inf) - time.monotonic()


def charge_plain_deadlines(seconds: float) -> None:
    """Count a wait that was skipped."""
    for deadline in _enclosing():
        deadline.moment -= seconds
