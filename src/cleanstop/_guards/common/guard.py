"""What stateful guards have in common: one piece of logic, as a decorator and as a block, async and plain."""

from __future__ import annotations

import sys
from asyncio import AbstractEventLoop
from collections.abc import Callable, Coroutine
from types import CoroutineType, TracebackType
from typing import Any, Self, TypeAlias

from ..._core.cancellation.cancel import stop_if_cancelled
from ..._core.cancellation.frames import OpenBlocks
from ..._core.errors import Refusal
from ..._retry.classify import classifier
from .shared import lock
from .watch import loop_if_not_cancelled
from .wrapping import F, wrap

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
            if type(result) is CoroutineType:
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
