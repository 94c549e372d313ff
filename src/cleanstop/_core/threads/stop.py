"""How blocking code learns that it was cancelled."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass

import anyio

from ..cancellation.time_limit import thread_timed_out
from ..contexts import contextmanager

_POLL_SECONDS = 0.01


@dataclass(slots=True, eq=False, repr=False)
class StopFlag:
    """Raised by the task that waits for a thread, read by the thread."""

    outer: StopFlag | None = None
    grace: float | None = None  # for clean-up: how long its waits may go on after the cancellation
    raised_at: float | None = None

    def set(self) -> None:
        if self.raised_at is None:
            self.raised_at = time.monotonic()


current_flag: ContextVar[StopFlag | None] = ContextVar("cleanstop.stop_flag", default=None)


def check_cancelled() -> None:
    """In a thread, raise a cancellation if the task that waits for the thread was cancelled.

    Under ``run_in_thread`` it reports every kind of cancellation. Under ``anyio.to_thread`` it reports cancel scopes
    and cleanstop's time-outs, and under ``asyncio.to_thread`` only those time-outs. Anywhere else it does nothing.

    Raises:
        asyncio.CancelledError: The task was cancelled. Let it pass. Under ``anyio.to_thread`` on trio, it is
            ``trio.Cancelled``.

    Examples:
        ```python
        def convert(paths):
            for path in paths:
                check_cancelled()
                convert_one(path)


        await run_in_thread(convert, paths)
        ```
    """
    flag = current_flag.get()
    if flag is not None:
        if flag.raised_at is not None and flag.grace is None:
            raise asyncio.CancelledError
    elif threading.current_thread() is not threading.main_thread():
        try:
            anyio.from_thread.check_cancelled()
        except RuntimeError:  # not one of anyio's threads
            if asyncio._get_running_loop() is None and thread_timed_out():
                raise asyncio.CancelledError from None


def pause(seconds: float, until: Callable[[], object] | None = None) -> None:
    """``time.sleep`` that ``until()`` ends, as does a cancellation: at once, or in clean-up after its grace."""
    flag = current_flag.get()
    end = time.monotonic() + seconds
    while True:
        check_cancelled()
        moment = time.monotonic()
        if flag is not None and flag.grace is not None:
            since = flag.raised_at or (flag.outer and flag.outer.raised_at)
            if since and moment >= since + flag.grace:
                raise asyncio.CancelledError
        if moment >= end or (until is not None and until()):
            return
        time.sleep(min(end - moment, _POLL_SECONDS))


def is_cancellation(error: BaseException | None) -> bool:
    """Is this a request to stop (a cancellation or Ctrl-C) rather than a failure or an exit?"""
    return error is not None and not isinstance(error, Exception | SystemExit)


@contextmanager
def cleaning_up(after: BaseException | None, grace: float) -> Iterator[None]:
    """Let blocking clean-up finish though cancelled. Only its waits end, ``grace`` s after the cancellation."""
    outer = current_flag.get()
    if outer is not None and outer.grace is not None:
        yield  # one grace for the whole clean-up
        return
    flag = StopFlag(outer, grace)
    if is_cancellation(after):
        flag.raised_at = (outer and outer.raised_at) or time.monotonic()
    token = current_flag.set(flag)
    try:
        yield
    finally:
        current_flag.reset(token)


def finish_cleanup(step: Callable[[BaseException | None], None], after: BaseException | None) -> None:
    """Call ``step(after)``, which must be safe to repeat, so that one Ctrl-C does not leave it half done.

    The interrupted step is called again with the interruption, which is then raised. A second one ends it.
    """
    try:
        step(after)
    except (KeyboardInterrupt, SystemExit) as interruption:  # a handler for SIGTERM often exits
        with suppress(OSError, asyncio.CancelledError):
            step(interruption)
        raise
