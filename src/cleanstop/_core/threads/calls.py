"""The one way into a thread.

Invariant: no wait here ends, however it is cancelled, while its thread still runs. A cancelled call loses
its result, so a function that opens something must record it on an owner that will close it.
"""

from __future__ import annotations

import asyncio
import atexit
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, Generic, ParamSpec, Protocol, TypeVar

import anyio

from ..cancellation.cancel import native_task, stop_if_cancelled
from ..contexts import asynccontextmanager
from ..tasks import wait_out
from .pool import Lane, pool
from .stop import StopFlag, current_flag

P = ParamSpec("P")
T = TypeVar("T")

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
            self._context.run(current_flag.set, self._flag)
            self._context.run(_depth.set, self.lane.depth + 1)
            if (sniffio := sys.modules.get("sniffio")) is not None:  # or the thread would seem to run a loop
                self._context.run(sniffio.current_async_library_cvar.set, None)
            self._value = self._context.run(self._fn)
        except BaseException as error:
            self._error = error
        del self._fn, self._context

    def ask_to_stop(self) -> None:
        self._flag.set()

    def outcome(self) -> T:
        if self._error is not None:
            try:
                raise self._error
            finally:
                self._error = None  # or the traceback and this call keep each other alive
        return self._value


class Workers(Protocol):
    def submit(self, call: ThreadCall[Any]) -> None:
        """Run ``call`` in a thread, then call its ``wake`` on the loop."""


class ThreadCall(Call[T]):
    """``fn()``, started at once in a worker thread. Its owner must await ``result`` or ``stop``.

    An ``urgent`` call never queues behind others, so it runs even if it is cancelled at once. So does one for
    ``workers``, which run short calls in batches.
    """

    __slots__ = ("_ended", "_soon", "done")

    def __init__(
        self, fn: Callable[[], T], *, users_code: bool = False, urgent: bool = False, workers: Workers | None = None
    ) -> None:
        super().__init__(fn, users_code=users_code)
        self._soon: Callable[[Callable[[], None]], object]
        self._ended: Any
        self.done = False
        if workers is not None:
            self._ended = asyncio.Event()
            workers.submit(self)
            return
        if (task := native_task()) is not None:
            self._ended, self._soon = asyncio.Event(), task.get_loop().call_soon_threadsafe
        else:
            self._ended = anyio.Event()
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
        self._ended.set()

    def announce(self) -> None:
        self.done = True
        with suppress(RuntimeError):  # the loop has closed
            self._soon(self._ended.set)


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


@atexit.register
def stop_threads() -> None:
    """End the calls that a repeated Ctrl-C left without a task to wait for them."""
    while calls := list(pool.running):
        for call in calls:
            if isinstance(call, Call):
                call.ask_to_stop()
        time.sleep(0.005)
