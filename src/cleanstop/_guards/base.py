"""What the guards are built from: their one lock, their reports, and one logic as a decorator and as a block."""

from __future__ import annotations

import asyncio
import inspect
import logging
import os
import sys
import threading
from asyncio import AbstractEventLoop
from collections.abc import Awaitable, Callable, Coroutine
from types import CoroutineType, TracebackType
from typing import Any, Self, TypeAlias, TypeVar

from .._core.cancel import (
    cancel_requests,
    may_be_cancelled,
    stop_if_cancelled,
    trio_clock,
    was_cancelled,
    was_interrupted,
)
from .._core.errors import Refusal
from .._core.frames import OpenBlocks
from .._core.redact import scrub
from .._core.signals import logger, notify
from .._core.task_state import scope_of
from .._core.threads import check_cancelled
from .._retry.callables import decorate, may_return_awaitable, name_of, returns_awaitable
from .._retry.classify import classifier

F = TypeVar("F", bound=Callable[..., Any])
AsyncF = TypeVar("AsyncF", bound=Callable[..., Awaitable[Any]])


lock = threading.RLock()
"""Protects the state of every guard. It is never held during a wait, I/O, logging or a user's function.

There is only one so that guards can be pickled and a fork finds none of them half changed. It is re-entrant because
a signal handler or a finalizer may use a guard.
"""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def in_event_loop() -> bool:
    """Is asyncio or trio running in this thread?"""
    return asyncio._get_running_loop() is not None or trio_clock() is not None


def report(event: str, message: str, *args: object, level: int = logging.DEBUG, **fields: object) -> None:
    """Log ``message % args`` with each field as a ``cleanstop_`` attribute of the record, and tell the observers."""
    if logger.isEnabledFor(level):
        extra = {f"cleanstop_{name}": _loggable(value) for name, value in {"event": event, **fields}.items()}
        logger.log(level, message, *args, extra=extra)
    notify(event, **fields)


def _loggable(value: object) -> object:
    if isinstance(value, BaseException):  # a handler that keeps records would keep its frames
        return type(value).__name__
    return scrub(value) if isinstance(value, str) else value


def loop_if_not_cancelled() -> asyncio.AbstractEventLoop | None:
    """The running asyncio loop, if its task is surely not cancelled. Quick for a task that is in no cancel scope."""
    loop = asyncio._get_running_loop()
    task = None if loop is None else asyncio.current_task(loop)
    if task is None or task.cancelling() or (scope_of(task) is not None and may_be_cancelled(loop)):
        return None
    return loop


class Watch:
    """Made before some work, async or plain, it tells afterwards whether the work was cancelled."""

    __slots__ = ("_handling", "_requests")

    def __init__(self, requests: int, handling: BaseException | None) -> None:
        self._requests = requests
        self._handling = handling

    def cancelled(self, error: BaseException) -> bool:
        if not isinstance(error, Exception):
            return True
        if in_event_loop():
            return was_cancelled(self._requests, error, self._handling)
        try:
            check_cancelled()
        except BaseException:  # each library has its own class
            return True
        return was_interrupted(error, self._handling)


_USUAL_WATCH = Watch(0, None)  # nearly every call starts so, and is spared a new object


def start_watch(no_requests: bool = False) -> Watch:
    """A watch for work that starts now. ``no_requests``: the task is known to have no cancellation requests."""
    requests = 0 if no_requests else cancel_requests()
    handling = sys.exception()
    return Watch(requests, handling) if requests or handling is not None else _USUAL_WATCH


Wrap: TypeAlias = Callable[[Callable[..., Any]], Callable[..., Any]]


def wrap(fn: Any, guard: str, wrap_async: Wrap, wrap_plain: Wrap | None = None) -> Any:
    """Decorate ``fn`` with the wrapper for its kind. A guard without ``wrap_plain`` has to interrupt the call."""

    def choose(fn: Callable[..., Any]) -> Callable[..., Any]:
        if returns_awaitable(fn):
            return wrap_async(fn)
        inner = inspect.unwrap(fn)
        if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
            raise TypeError(
                f"{guard} cannot decorate {name_of(fn)}, a context manager or generator function, which does its "
                "work after it has returned. Guard the calls inside it."
            )
        if not may_return_awaitable(fn):
            if wrap_plain is None:
                raise TypeError(
                    f"{guard} needs an async function, because it cannot interrupt plain code, and {name_of(fn)} is "
                    "a plain one. Make it `async def`, and run what blocks with run_in_thread or run_in_process."
                )
            return wrap_plain(fn)
        if wrap_plain is None or not name_of(fn).endswith("<lambda>"):
            return wrap_async(fn)
        # A guard must let a call in before its result shows what it is, so a lambda is judged by where it is called.
        in_loop = wrap_async(fn)
        elsewhere = wrap_plain(fn)
        return lambda *args, **kwargs: (in_loop if in_event_loop() else elsewhere)(*args, **kwargs)

    return decorate(fn, choose)


def accepts(fn: Callable[..., Any], count: int) -> bool:
    """Can ``fn`` be called with so many arguments? A hook that cannot would otherwise fail only in an outage."""
    try:
        inspect.signature(fn, follow_wrapped=False).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # a built-in with no signature
        pass
    return True


Leave: TypeAlias = Callable[[BaseException | None], None]

NOT_RUN = BaseException("the call did not run")
"""Given to a ``Leave`` when a plain function only made a coroutine, which will enter the guard again."""


def checked_name(name: object) -> str | None:
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a string or None, not {name!r}")
    return name


def _mark_queued(error: BaseException) -> None:
    if not isinstance(error, Exception):
        vars(error)["_cleanstop_queued"] = True


def was_queued(error: BaseException) -> bool:
    """Did this cancellation end a wait for a guard, so that the call never began?"""
    return "_cleanstop_queued" in vars(error)


def is_refusal(error: Exception) -> bool:
    """Did another guard turn the call away? That says nothing about the service."""
    return _matches_refusal(error)


_matches_refusal = classifier(Refusal)


class Guard:
    """A decorator and a block. Any number of tasks and threads may be inside one at once.

    A subclass lets a call in with one of three methods. Each returns a ``Leave``, which is called once when the call
    ends, with its error if any.
    """

    name: str | None = None

    def __init__(self, name: str | None = None) -> None:
        self.name = checked_name(name)
        self._blocks: OpenBlocks[Leave] = OpenBlocks()

    def _try_enter(self, loop: AbstractEventLoop | None) -> Leave | None:
        """A short cut: enter without waiting, or return None for one of the next two to be called.

        ``loop`` is None for plain code. Otherwise it is the running loop, and its task has no cancellation requests.
        """
        return None

    async def _enter(self) -> Leave:
        raise NotImplementedError

    def _enter_blocking(self) -> Leave:
        raise NotImplementedError

    def _in_use(self) -> bool:
        """Would a new guard in its place let too many calls through? Asked with the lock held."""
        return False

    def _called(self, kind: str) -> str:
        """For messages: "the bulkhead", with its name if it has one."""
        return f"the {kind}" if self.name is None else f"the {kind} {self.name!r}"

    def __repr__(self) -> str:
        return f"<{type(self).__name__}{'' if self.name is None else f' {self.name!r}'} at {id(self):#x}>"

    def __call__(self, fn: F, /) -> F:
        """Decorate an async or plain function, so that each call passes this guard.

        Raises:
            TypeError: ``fn`` is a generator function or a context manager function.
        """
        return wrap(fn, type(self).__name__, self._wrap_async, self._wrap_plain)  # type: ignore[no-any-return]

    def _wrap_async(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        async def guarded(*args: Any, **kwargs: Any) -> Any:
            loop = loop_if_not_cancelled()
            leave = None if loop is None else self._try_enter(loop)
            if leave is None:
                leave = await self._wait()
            try:
                result = await fn(*args, **kwargs)
            except BaseException as error:
                leave(error)
                raise
            leave(None)
            return result

        return guarded

    def _wrap_plain(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        def guarded(*args: Any, **kwargs: Any) -> Any:
            leave = self._try_enter(None) or self._wait_blocking()
            try:
                result = fn(*args, **kwargs)
            except BaseException as error:
                leave(error)
                raise
            if type(result) is CoroutineType:  # a plain wrapper of an async function: the work is still to come
                leave(NOT_RUN)
                return self._await(result)
            leave(None)
            return result

        return guarded

    async def _await(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        try:
            async with self:
                return await coroutine
        finally:
            coroutine.close()  # if it was refused, it would warn that it was never awaited

    async def _wait(self) -> Leave:
        try:
            await stop_if_cancelled()
            return await self._enter()
        except BaseException as error:
            _mark_queued(error)
            raise

    def _wait_blocking(self) -> Leave:
        try:
            return self._enter_blocking()
        except BaseException as error:
            _mark_queued(error)
            raise

    # One guard serves many blocks at once, so each block's `Leave` is filed under the frame that holds the block.

    async def __aenter__(self) -> Self:
        """Guard an ``async with`` block as one call."""
        loop = loop_if_not_cancelled()
        leave = None if loop is None else self._try_enter(loop)
        if leave is None:
            leave = await self._wait()
        with lock:
            self._blocks.enter(sys._getframe(1), leave)
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with lock:
            leave = self._blocks.leave(sys._getframe(1))
        leave(error)

    def __enter__(self) -> Self:
        """Guard a ``with`` block as one call. A wait blocks the thread."""
        leave = self._try_enter(None) or self._wait_blocking()
        with lock:
            self._blocks.enter(sys._getframe(1), leave)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with lock:
            leave = self._blocks.leave(sys._getframe(1))
        leave(error)
