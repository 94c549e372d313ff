"""The one check for "was I cancelled?", and the clock of the running loop, with the waits that tests skip.

asyncio counts cancellation requests on the task; anyio and trio keep them in scopes; Ctrl-C may arrive as
``KeyboardInterrupt``. Code that it interrupts can turn any of these into an ordinary error.
"""

from __future__ import annotations

import asyncio
import functools
import inspect
import math
import sys
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar
from types import FrameType
from typing import Any

import anyio


class SkippedWaits:
    """One ``instant_retries`` block. ``seconds`` is how far it has moved the guards' clock."""

    def __init__(self, waits: list[float], outer: SkippedWaits | None) -> None:
        self._waits = waits
        self._outer = outer
        self._lock = threading.RLock()
        self.thread = threading.get_ident()
        self.seconds: float = 0.0 if outer is None else outer.seconds

    def skip(self, wait: float) -> None:
        self._waits.append(wait)
        self._advance(wait)

    def _advance(self, wait: float) -> None:
        with self._lock:
            self.seconds += wait
        if self._outer is not None:
            self._outer._advance(wait)


in_context: ContextVar[SkippedWaits | None] = ContextVar("cleanstop.skipped_waits", default=None)
open_blocks: list[SkippedWaits] = []


def skipped_waits() -> SkippedWaits | None:
    """The block that the caller runs in. A thread gets no context from its starter, so it takes the latest block."""
    if not open_blocks:
        return None
    own = in_context.get()
    if own is not None:
        return own
    blocks = open_blocks.copy()
    thread = threading.get_ident()
    return blocks[-1] if blocks and all(block.thread != thread for block in blocks) else None


def native_task() -> asyncio.Task[Any] | None:
    """The running asyncio task; None on trio and outside a loop."""
    loop = asyncio._get_running_loop()
    return None if loop is None else asyncio.current_task(loop)


def cancel_requests() -> int:
    """``Task.cancelling()``; 0 on trio and outside a loop."""
    task = native_task()
    return 0 if task is None else task.cancelling()


def now() -> float:
    """The running loop's clock, which a test may have made virtual."""
    task = native_task()
    return anyio.current_time() if task is None else task.get_loop().time()


def in_loop() -> bool:
    """Is the caller a task, of asyncio or trio?"""
    return native_task() is not None or trio_clock() is not None


def trio_clock() -> Any:
    """The clock of the trio loop that runs in this thread, if one does."""
    try:
        return sys.modules["trio"].lowlevel.current_clock() if "trio" in sys.modules else None
    except (RuntimeError, AttributeError):  # no loop, or another thread is still importing trio
        return None


def clock() -> float:
    """The guards' clock: the same in every thread and loop, unless a test has made it virtual or skipped waits.

    So it can step back when a test ends, and must not be compared with a loop's deadlines.
    """
    loop = asyncio._get_running_loop()
    if loop is not None:
        moment = loop.time()
    else:
        of_trio = trio_clock()
        if of_trio is None or type(of_trio).__name__ == "SystemClock":  # which has a random offset
            moment = time.monotonic()
        else:
            moment = of_trio.current_time()
    if open_blocks:  # only in tests, so others are spared the call
        skipped = skipped_waits()
        if skipped is not None:
            return moment + skipped.seconds
    return moment


def may_be_cancelled(loop: asyncio.AbstractEventLoop | None) -> bool:
    """False if ``stop_if_cancelled`` would surely do nothing. ``loop`` is asyncio's, if that is what runs.

    For hot paths, which keep the loop: before Python 3.12 even asking for it is a system call.
    """
    task = None if loop is None else asyncio.current_task(loop)
    return task is None or task.cancelling() > 0 or _on_asyncio().current_effective_deadline() == -math.inf


@functools.cache
def _on_asyncio() -> Any:
    """anyio's backend, which its own functions look up anew on each call."""
    return anyio.lowlevel.current_token().backend_class


async def stop_if_cancelled() -> None:
    """Raise a cancellation that is waiting to be delivered. Yields to the loop only if there may be one."""
    if may_be_cancelled(asyncio._get_running_loop()):
        if cancel_requests():
            await asyncio.sleep(0)
        await anyio.lowlevel.checkpoint_if_cancelled()


def was_cancelled(requests_before: int, error: BaseException | None, handling: BaseException | None) -> bool:
    """Was the current task cancelled while it did the work that ended in ``error``?

    ``requests_before`` is ``Task.cancelling()`` and ``handling`` is ``sys.exception()``, both from before
    the work began. What they show belongs to a cancellation that the caller is already cleaning up after.
    """
    task = native_task()
    if task is not None:
        if sys.version_info < (3, 13):
            for link in causes(error, handling):
                if task.cancelling() > requests_before and _left_stale_request(link, task):
                    task.uncancel()
        if task.cancelling() > requests_before:
            return True
    return anyio.current_effective_deadline() == -math.inf or was_interrupted(error, handling)


def was_interrupted(error: BaseException | None, handling: BaseException | None) -> bool:
    """Did ``error`` take the place of a Ctrl-C or an exit?"""
    return any(isinstance(link, KeyboardInterrupt | SystemExit) for link in causes(error, handling))


def causes(error: BaseException | None, until: BaseException | None = None) -> Iterator[BaseException]:
    """``error`` and all that led to it, each once, not going past ``until``."""
    seen = {id(None), id(until)}
    pending = [error]
    while pending:
        link = pending.pop()
        if link is not None and id(link) not in seen:
            seen.add(id(link))
            yield link
            pending += (link.__context__, link.__cause__)


def _left_stale_request(error: BaseException, task: asyncio.Task[Any]) -> bool:
    """Before Python 3.13, a TaskGroup whose child fails while it waits in ``__aexit__`` cancels its own
    task and never takes that back. The count alone looks like a real cancellation that a child masked,
    so ask the group itself, which the frame that raised ``error`` still holds.
    """
    raised = error.__traceback__
    if not isinstance(error, BaseExceptionGroup) or raised is None:
        return False
    while raised.tb_next is not None:
        raised = raised.tb_next
    names = raised.tb_frame.f_locals
    group = names.get("self")
    if (
        isinstance(group, asyncio.TaskGroup)
        and getattr(group, "_parent_cancel_requested", False)
        and _belongs_to(task, group, raised.tb_frame)
        and names.get("et") is None  # the group's body had ended cleanly, so it was waiting in `__aexit__`
    ):
        vars(group)["_parent_cancel_requested"] = False  # a nested policy sees the same error
        return True
    return False


def _belongs_to(task: asyncio.Task[Any], group: asyncio.TaskGroup, frame: FrameType) -> bool:
    """Did ``group`` run in the current task, rather than in another whose error this one awaited?"""
    parent = getattr(group, "_parent_task", None)
    if parent is not None:
        return parent is task
    # Later 3.12 releases forget the parent on exit, but the finished frame still knows its callers.
    return not set(_coroutine_frames(frame)).isdisjoint(_coroutine_frames(sys._getframe()))


def _coroutine_frames(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        if frame.f_code.co_flags & inspect.CO_COROUTINE:
            yield frame
        frame = frame.f_back
