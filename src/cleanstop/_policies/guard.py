"""What guards have in common: one piece of logic, as a decorator and as an ``async with`` block."""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import Any, Self, TypeVar

import anyio

from .._core.cancel import native_task, was_cancelled
from .callables import decorate, may_return_awaitable, name_of, returns_awaitable

AsyncF = TypeVar("AsyncF", bound=Callable[..., Awaitable[Any]])


def wrap_async(fn: AsyncF, guard: str, around: Callable[[Callable[[], Any]], Awaitable[Any]]) -> AsyncF:
    """Decorate ``fn`` so that each call is ``await around(call)``."""

    def wrap(fn: Callable[..., Any]) -> Callable[..., Any]:
        if not (returns_awaitable(fn) or may_return_awaitable(fn)):
            raise TypeError(
                f"{guard} needs an async function, and {name_of(fn)} is a plain one. Make it `async def`, and run "
                "what blocks with run_in_thread."
            )

        async def guarded(*args: Any, **kwargs: Any) -> Any:
            return await around(lambda: fn(*args, **kwargs))

        return guarded

    return decorate(fn, wrap)  # type: ignore[no-any-return]


class Guard:
    """Any number of tasks may be inside one at once."""

    def __init__(self) -> None:
        self._entered: dict[int, list[AbstractAsyncContextManager[None]]] = {}

    def _use(self) -> AbstractAsyncContextManager[None]:
        """One call's way through the guard."""
        raise NotImplementedError

    def __call__(self, fn: AsyncF, /) -> AsyncF:
        return wrap_async(fn, type(self).__name__, self._around)

    async def _around(self, call: Callable[[], Any]) -> Any:
        async with self._use():
            return await call()

    async def __aenter__(self) -> Self:
        use = self._use()
        await use.__aenter__()
        self._entered.setdefault(_task_id(), []).append(use)
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        # An abandoned async generator is closed by another task than the one that entered.
        task = task if (task := _task_id()) in self._entered else next(iter(self._entered))
        use = self._entered[task].pop()
        if not self._entered[task]:
            del self._entered[task]
        await use.__aexit__(kind, error, traceback)


def _task_id() -> int:
    task = native_task()
    return anyio.get_current_task().id if task is None else id(task)


class Watch:
    """Made before some work, it tells afterwards whether an error took the place of a cancellation."""

    __slots__ = ("_handling", "_requests")

    def __init__(self) -> None:
        task = native_task()
        self._requests = 0 if task is None else task.cancelling()
        self._handling = sys.exception()

    def cancelled(self, error: BaseException) -> bool:
        return not isinstance(error, Exception) or was_cancelled(self._requests, error, self._handling)
