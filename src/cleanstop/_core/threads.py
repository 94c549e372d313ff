"""The one way into a thread, and how the blocking code there learns that it was cancelled.

Invariant: no wait here ends, however it is cancelled, while its thread still runs. A cancelled call loses
its result, so a function that opens something must record it on an owner that will close it.
"""

from __future__ import annotations

import asyncio
import atexit
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, ParamSpec, Protocol, TypeVar

import anyio

from .cancel import native_task, stop_if_cancelled
from .contexts import asynccontextmanager, contextmanager
from .pool import Lane, pool
from .tasks import Changes, wait_out
from .time_limit import thread_timed_out

P = ParamSpec("P")
T = TypeVar("T")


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


_depth = ContextVar("cleanstop.thread_depth", default=0)


class Call(Generic[T]):
    """``fn()`` as a job for the pool, with a flag that asks it to stop."""

    __slots__ = ("_context", "_error", "_flag", "_fn", "_value", "lane")
    _value: T

    def __init__(self, fn: Callable[[], T], *, users_code: bool = False) -> None:
        self._fn = fn
        self.lane = Lane(_depth.get(), users_code)
        self._flag = StopFlag()
        self._context = copy_context()
        self._error: BaseException | None = None

    def run(self) -> None:
        try:
            self._context.run(self._set_up)
            self._value = self._context.run(self._fn)
        except BaseException as error:
            self._error = error
        del self._fn, self._context  # the arguments may be large, and the call lives until its result is taken

    def _set_up(self) -> None:
        current_flag.set(self._flag)
        _depth.set(self.lane.depth + 1)
        sniffio = sys.modules.get("sniffio")
        if sniffio is not None:  # or the thread would seem to run a loop
            sniffio.current_async_library_cvar.set(None)

    def ask_to_stop(self) -> None:
        self._flag.set()

    def outcome(self) -> T:
        if self._error is not None:
            try:
                raise self._error
            finally:
                self._error = None  # or the traceback and this call keep each other alive
        return self._value


class BatchWorkers(Protocol):
    def submit(self, call: ThreadCall[Any]) -> None:
        """Run ``call`` in a thread, then call its ``wake`` on the loop."""


class ThreadCall(Call[T]):
    """``fn()``, started at once in a worker thread. Its owner must await ``result`` or ``stop``.

    An ``urgent`` call never queues behind others, so it runs even if it is cancelled at once. So does one for
    ``workers``, which run short calls in batches.
    """

    __slots__ = ("_ended", "_soon", "done")

    def __init__(
        self,
        fn: Callable[[], T],
        *,
        users_code: bool = False,
        urgent: bool = False,
        workers: BatchWorkers | None = None,
    ) -> None:
        super().__init__(fn, users_code=users_code)
        self._soon: Callable[[Callable[[], None]], object]
        self._ended = Changes()
        self.done = False
        if workers is not None:
            workers.submit(self)
            return
        task = native_task()
        if task is not None:
            self._soon = task.get_loop().call_soon_threadsafe
        else:
            self._soon = anyio.lowlevel.current_token().native_token.run_sync_soon  # type: ignore[attr-defined]
        pool.submit(self, urgent=urgent)

    async def result(self) -> T:
        """What ``fn`` returned or raised. If cancelled, tell it to stop and wait until it has."""
        if not self.done:
            try:
                await self._ended.wait()
            except GeneratorExit:
                self.ask_to_stop()
                raise
            except BaseException:
                with suppress(asyncio.CancelledError):  # the task counts it; the first one is raised below
                    await self.stop()
                raise
        return self.outcome()

    async def stop(self) -> None:
        """Tell ``fn`` to stop, wait until it has, and drop its outcome."""
        self.ask_to_stop()
        if not self.done and pool.withdraw(self):
            self.done = True
        try:
            await wait_out(self._ended.wait, lambda: self.done)
        finally:
            self._error = None

    def wake(self) -> None:
        """On the loop: ``fn`` has ended."""
        self.done = True
        self._ended.notify()

    def announce(self) -> None:
        self.done = True
        with suppress(RuntimeError):  # the loop has closed
            self._soon(self._ended.notify)


async def run_in_thread(fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Run a blocking function in a worker thread, and return its result.

    Unlike ``asyncio.to_thread``, it never leaves the function running. If the task is already cancelled, ``fn`` does
    not start. If it is cancelled later, the cancellation is raised once ``fn`` has ended; ``fn`` may call
    ``check_cancelled()`` to end early.

    Args:
        fn: A plain function.
        *args: Its arguments.
        **kwargs: Its keyword arguments.

    Raises:
        Exception: What ``fn`` raised.

    Examples:
        ```python
        text = await run_in_thread(Path("notes.txt").read_text)
        ```
    """
    await stop_if_cancelled()
    return await ThreadCall(partial(fn, *args, **kwargs), users_code=True).result()


async def run_io(fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """``run_in_thread`` for our own blocking work, which has threads that users' functions cannot take."""
    await stop_if_cancelled()
    return await ThreadCall(partial(fn, *args, **kwargs)).result()


async def run_to_completion(fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """``run_io`` for clean-up: ``fn`` runs even if the task is already cancelled."""
    return await ThreadCall(partial(fn, *args, **kwargs), urgent=True).result()


@asynccontextmanager
async def entered_in_thread(manager: AbstractContextManager[T]) -> AsyncIterator[T]:
    """Enter and leave a blocking context manager in a thread. Once entered it is left, however cancelled."""
    owner = ExitStack()
    try:
        yield await run_io(owner.enter_context, manager)
        await run_io(owner.close)
    except BaseException as error:
        await run_to_completion(owner.__exit__, type(error), error, error.__traceback__)
        raise


class Beside(Call[None]):
    """In a thread: ``fn()`` runs to its end in another one, while the block does. Leaving the block waits for it."""

    __slots__ = ("_ended",)

    def __enter__(self) -> None:
        self._ended = threading.Event()
        pool.submit(self, urgent=True)

    def __exit__(self, *exc_info: object) -> None:
        self._ended.wait()
        self.outcome()

    def announce(self) -> None:
        self._ended.set()


@atexit.register
def stop_threads() -> None:
    """End the calls that a repeated Ctrl-C left without a task to wait for them."""
    while calls := list(pool.running):
        for call in calls:
            if isinstance(call, Call):
                call.ask_to_stop()
        time.sleep(0.005)
