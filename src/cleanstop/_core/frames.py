"""Which frame holds a ``with`` block, whether it is a suspended generator's, and the deadlines of plain code.

A generator runs in its consumer's task and context. What its block sets there would reach the consumer between
items, and its block may end out of turn, or in another task.
"""

from __future__ import annotations

import math
import opcode
import sys
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar
from inspect import CO_ASYNC_GENERATOR, CO_GENERATOR
from types import FrameType
from typing import Generic, TypeVar

import anyio

from .cancel import native_task

K = TypeVar("K")
T = TypeVar("T")

# Exit stacks and other context managers enter and leave a block on behalf of their caller.
_WRAPPERS = frozenset(
    ["__aenter__", "__aexit__", "__enter__", "__exit__", "enter_async_context", "enter_context", "aclose", "close"]
)
_RESUME = opcode.opmap["RESUME"]
_AFTER_YIELD = 1  # in the low bits of RESUME's argument; after an await it is 3


def _holder(frame: FrameType) -> FrameType:
    while frame.f_code.co_name in _WRAPPERS and frame.f_back is not None:
        frame = frame.f_back
    return frame


def holding_generator(frame: FrameType) -> FrameType | None:
    """The generator that holds the block that ``frame`` is entering, if any.

    One under ``@contextmanager`` does not count: it yields so that its caller runs inside the block.
    """
    while (frame := _holder(frame)).f_code.co_flags & (CO_ASYNC_GENERATOR | CO_GENERATOR):
        if frame.f_back is None or frame.f_back.f_code.co_name not in ("__aenter__", "__enter__"):
            return frame
        frame = frame.f_back
    return None


def has_yielded(generator: FrameType | None) -> bool:
    """Is the generator suspended at a ``yield``, rather than running or awaiting?"""
    if generator is None:
        return False
    code = generator.f_code.co_code
    at = generator.f_lasti
    if code[at] != _RESUME:  # before Python 3.13, a suspended frame points at the instruction before
        at += 2
    return at < len(code) and code[at] == _RESUME and code[at + 1] & 3 == _AFTER_YIELD


class OpenBlocks(Generic[T]):
    """The state of each open block of one context manager, which many tasks, threads and generators may share."""

    __slots__ = ("_by_frame", "_by_task")

    def __init__(self) -> None:
        self._by_frame: dict[FrameType, list[tuple[T, FrameType, object]]] = {}
        self._by_task: dict[object, list[tuple[T, FrameType, object]]] = {}

    def enter(self, frame: FrameType, state: T) -> None:
        frame = _holder(frame)
        task = _task_key()
        entry = state, frame, task
        self._by_frame.setdefault(frame, []).append(entry)
        self._by_task.setdefault(task, []).append(entry)

    def leave(self, frame: FrameType) -> T:
        """The state of the block that ``frame`` is leaving."""
        # An object may enter a block in one method and leave it in another, even in another task.
        entries = self._by_frame.get(_holder(frame)) or self._by_task.get(_task_key())
        if not (entries or self._by_task):
            raise RuntimeError("this block is left without having been entered")
        entry = (entries or list(self._by_task.values())[-1])[-1]
        _remove(self._by_frame, entry[1], entry)
        _remove(self._by_task, entry[2], entry)
        return entry[0]


def _remove(index: dict[K, list[T]], key: K, entry: T) -> None:
    index[key].remove(entry)
    if not index[key]:
        del index[key]


def _task_key() -> object:
    task = native_task()
    if task is not None:
        return id(task)
    try:
        return anyio.get_current_task().id if "trio" in sys.modules else threading.get_ident()
    except RuntimeError:
        return threading.get_ident()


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
        self._open = False
        self._generator = None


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
