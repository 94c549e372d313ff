"""Use async functions and context managers from blocking code, also under a running loop.

``run_blocking`` makes one call on a loop of its own. ``blocking_block`` keeps a loop in a worker thread for a whole
block. Each call, and each block, is a task there with a cancel scope of its own, so Ctrl-C cancels only what the
caller was waiting for, and a block that catches it can go on.

Invariant: no wait here ends while its task still runs, unless the user repeats Ctrl-C.
"""

from __future__ import annotations

import asyncio
import os
import sys
import threading
from collections.abc import AsyncIterable, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, suppress
from contextvars import Context, copy_context
from functools import partial
from typing import Any, Generic, TypeVar

import anyio

from .cancel import cancel_requests
from .contexts import contextmanager
from .errors import add_note, shorten
from .pool import pool
from .tasks import TaskGroup, reraise
from .threads import Call, check_cancelled, current_flag

W = TypeVar("W")


T = TypeVar("T")

POLL_SECONDS = 0.02  # Windows delivers Ctrl-C only between waits


class LoopCall(Call[list[T]], Generic[T]):
    """``fn()`` on a loop of its own, in a worker thread, where no signal interrupts its clean-up."""

    def __init__(self, fn: Callable[[], Awaitable[T]]) -> None:
        super().__init__(lambda: asyncio.run(self._main(fn)))
        self.ended = threading.Event()
        self._cancel: Callable[[], object] | None = None
        self.notes: list[str] = []  # what ``fn`` added to its cancellation, such as which files it kept

    async def _main(self, fn: Callable[[], Awaitable[T]]) -> list[T]:
        """The result in a list, which is empty if ``fn`` was cancelled or never began."""
        current_flag.set(None)  # the loop's tasks hear of a cancellation through the scope
        loop = asyncio.get_running_loop()
        with anyio.CancelScope() as scope:
            self._cancel = lambda: loop.call_soon_threadsafe(scope.cancel)
            if self._flag.raised_at is None:  # an earlier request to stop found no scope to cancel
                try:
                    return [await fn()]
                except asyncio.CancelledError as cancellation:
                    self.notes += getattr(cancellation, "__notes__", ())
                    raise
        return []

    def ask_to_stop(self) -> None:
        super().ask_to_stop()
        if self._cancel is not None:
            with suppress(RuntimeError):  # the loop has closed
                self._cancel()

    def announce(self) -> None:
        self.ended.set()


def run_blocking(fn: Callable[[], Awaitable[T]]) -> T:
    """Await ``fn()`` and return its result. Ctrl-C cancels it, and is raised once it has cleaned up."""
    call = LoopCall(fn)
    requests = cancel_requests()
    check_cancelled()
    pool.submit(call, urgent=True)
    try:
        while not call.ended.wait(POLL_SECONDS):
            check_cancelled()
            if cancel_requests() > requests:  # how asyncio.run passes on the first Ctrl-C
                raise asyncio.CancelledError
    except BaseException as interruption:
        call.ask_to_stop()
        wait_for_cleanup(call.ended.wait)
        for note in call.notes:
            add_note(interruption, note)
            shorten(interruption)
        raise
    values = call.outcome()
    if not values:
        raise asyncio.CancelledError  # by the exit hook
    return values.pop()


def wait_for_cleanup(ended: Callable[[float], bool]) -> None:
    """Wait until ``ended(timeout)``, through one more Ctrl-C. After two the user insists; the exit hook takes over."""
    for _ in range(2):
        with suppress(KeyboardInterrupt):
            while not ended(POLL_SECONDS):
                pass
            break


@contextmanager
def blocking_block(manager: AbstractAsyncContextManager[T], wrap: Callable[[Portal, T], W]) -> Iterator[W]:
    """``async with manager as value`` for blocking code, which gets ``wrap(portal, value)``.

    ``wrap`` is ``Portal.iterate``, or a class whose methods use ``portal.call`` and ``portal.enter``.
    """
    portal = Portal()
    try:
        portal.open()
        with portal.enter(manager) as value:
            yield wrap(portal, value)
    finally:
        portal.close()


class _Task(Generic[T]):
    """``fn()`` on the portal's loop. Only ``ended`` and ``outcome`` are for other threads to use."""

    def __init__(self, fn: Callable[[], Awaitable[T]], context: Context | None) -> None:
        self.ended = threading.Event()
        self.context = context
        self._fn = fn
        self._scope: anyio.CancelScope | None = None
        self._values: list[T] = []
        self._errors: list[BaseException] = []

    def cancel(self) -> None:
        if self._scope is None:  # it has not begun, and now will not
            self.ended.set()
        else:
            self._scope.cancel()

    async def run(self) -> None:
        if self.ended.is_set():
            return
        current_flag.set(None)  # the caller's context may have one
        try:
            with anyio.CancelScope() as self._scope:
                self._values.append(await self._fn())
        except BaseException as error:
            self._errors.append(error)
        finally:
            self.ended.set()

    def outcome(self) -> T:
        if self._errors:
            reraise(self._errors.pop())
        if not self._values:
            raise asyncio.CancelledError  # it never began
        return self._values.pop()


class Portal:
    """A loop in a worker thread, on which blocking code in any other thread can run async code."""

    _loop: asyncio.AbstractEventLoop

    def __init__(self) -> None:
        self._host = LoopCall(self._serve)
        self._ready = threading.Event()
        self._tasks: asyncio.Queue[_Task[Any]] = asyncio.Queue()
        self._submitted = False
        self._closed = False
        self._pid = os.getpid()
        self._opener = threading.get_ident()
        self._requests = cancel_requests()

    def open(self) -> None:
        check_cancelled()
        self._submitted = True
        pool.submit(self._host, urgent=True)
        self._wait(self._ready)

    def close(self) -> None:
        self._closed = True
        if self._submitted and os.getpid() == self._pid:
            self._host.ask_to_stop()
            self._wait_for_cleanup(self._host.ended)

    def call(self, fn: Callable[[], Awaitable[T]], context: Context | None = None) -> T:
        """Await ``fn()`` and return its result. Ctrl-C cancels it, and is raised once it has cleaned up.

        It runs in ``context``, or else in that of whoever opened the portal.
        """
        task = _Task(fn, context)
        try:
            self._start(task)
            self._wait(task.ended)
        except BaseException:
            self._stop(task)
            raise
        return self._outcome(task)

    def iterate(self, items: AsyncIterable[T]) -> Iterator[T]:
        """A blocking iterator over ``items``, which takes each only when it is asked for."""
        return _Iterator(partial(self.call, aiter(items).__anext__))

    @contextmanager
    def enter(self, manager: AbstractAsyncContextManager[T], context: Context | None = None) -> Iterator[T]:
        """Hold ``manager`` open in one task. It sees the body's error as itself, and Ctrl-C as a cancellation."""
        entered = threading.Event()
        leave = asyncio.Event()
        values: list[T] = []
        errors: list[BaseException] = []

        async def hold() -> None:
            try:
                async with manager as value:
                    values.append(value)
                    entered.set()
                    await leave.wait()
                    if errors:
                        reraise(errors.pop())
            finally:
                entered.set()  # also if entering failed, which leaves `values` empty

        task = _Task(hold, context)
        try:
            self._start(task)
            self._wait(entered)
            if values:
                try:
                    yield values.pop()
                except (Exception, SystemExit) as error:
                    if not self._reachable():
                        raise
                    errors.append(error)
                else:
                    if os.getpid() != self._pid:  # the block is the parent's to finish
                        return
                    self._check_cancelled()
                self.soon(leave.set)
            self._wait(task.ended)
        except BaseException:
            self._stop(task)
            raise
        if errors and self._closed:  # the block was stopped before it could be told
            reraise(errors.pop())
        self._outcome(task)

    def _outcome(self, task: _Task[T]) -> T:
        try:
            return task.outcome()
        except asyncio.CancelledError:
            self._check_open()  # another thread has left the block, which is no cancellation of this one
            raise

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("the `with` block has ended: use what it gave you inside it") from None

    async def _serve(self) -> None:
        if threading.get_ident() == self._opener:
            raise RuntimeError("this block needs a thread, and none can start while Python exits: use it earlier")
        async with TaskGroup() as group:
            self._loop = asyncio.get_running_loop()
            self._ready.set()
            while True:
                task = await self._tasks.get()
                (task.context or copy_context()).run(group.start_soon, task.run)
                del task  # and its arguments

    def _reachable(self) -> bool:
        """Can this thread wait for the loop? Its own cannot, where the collector may close a dropped block."""
        if os.getpid() != self._pid or sys.is_finalizing():
            return False
        return not self._ready.is_set() or asyncio._get_running_loop() is not self._loop

    def _start(self, task: _Task[T]) -> None:
        self._check_open()
        if not self._reachable():
            raise RuntimeError("a blocking block cannot be used from its own hooks or a forked process: open another")
        self._check_cancelled()
        self.soon(partial(self._tasks.put_nowait, task))

    def _stop(self, task: _Task[T]) -> None:
        if os.getpid() == self._pid:  # a forked child shares the socket that wakes the parent's loop
            self.soon(task.cancel)
            self._wait_for_cleanup(task.ended)

    def soon(self, fn: Callable[[], None]) -> None:
        """Have the loop call ``fn``, without waiting for that."""
        with suppress(RuntimeError):  # the loop has closed, which each wait notices
            self._loop.call_soon_threadsafe(fn)

    def _check_cancelled(self) -> None:
        check_cancelled()
        if threading.get_ident() == self._opener and cancel_requests() > self._requests:
            self._requests = cancel_requests()  # how asyncio.run passes on the first Ctrl-C
            raise asyncio.CancelledError

    def _wait(self, event: threading.Event) -> None:
        while not event.wait(POLL_SECONDS):
            self._check_cancelled()
            if self._host.ended.is_set() and not event.is_set():
                self._host.outcome()
                self._check_open()
                raise asyncio.CancelledError  # by the exit hook

    def _wait_for_cleanup(self, event: threading.Event) -> None:
        if self._reachable():
            wait_for_cleanup(lambda timeout: event.wait(timeout) or not self._host_runs())

    def _host_runs(self) -> bool:
        """False also if Ctrl-C came in the middle of starting it. Started late, it sees the request to stop."""
        return self._host in pool.running


class _Iterator(Iterator[T]):
    """Not a generator, which Ctrl-C would end for good."""

    def __init__(self, take: Callable[[], T]) -> None:
        self._take = take

    def __next__(self) -> T:
        try:
            return self._take()
        except StopAsyncIteration:
            raise StopIteration from None
