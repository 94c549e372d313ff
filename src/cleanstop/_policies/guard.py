"""What guards have in common: one piece of logic, as a decorator and as an ``async with`` block."""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Callable
from types import FrameType, TracebackType
from typing import Any, Self, TypeAlias, TypeVar

import anyio

from .._core.cancel import cancel_requests, native_task, was_cancelled
from .callables import decorate, may_return_awaitable, name_of, returns_awaitable

AsyncF = TypeVar("AsyncF", bound=Callable[..., Awaitable[Any]])
Leave: TypeAlias = Callable[[BaseException | None], None]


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
        # By frame, since a generator's block may end out of turn, or in another task.
        self._entered: dict[FrameType, list[tuple[int, Leave]]] = {}

    async def _enter(self) -> Leave:
        """Let one call in. The result is called once when it ends, with its error if any."""
        raise NotImplementedError

    def __call__(self, fn: AsyncF, /) -> AsyncF:
        return wrap_async(fn, type(self).__name__, self._around)

    async def _around(self, call: Callable[[], Any]) -> Any:
        leave = await self._enter()
        try:
            result = await call()
        except BaseException as error:
            leave(error)
            raise
        leave(None)
        return result

    async def __aenter__(self) -> Self:
        entry = _task_id(), await self._enter()
        self._entered.setdefault(sys._getframe(1), []).append(entry)
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._take_entry(sys._getframe(1))(error)

    def _take_entry(self, frame: FrameType) -> Leave:
        if frame not in self._entered:  # an exit stack or a wrapper enters in one frame and leaves in another
            task = _task_id()
            frame = max(reversed(self._entered), key=lambda other: self._entered[other][-1][0] == task)
        _, leave = self._entered[frame].pop()
        if not self._entered[frame]:
            del self._entered[frame]
        return leave


def _task_id() -> int:
    task = native_task()
    return anyio.get_current_task().id if task is None else id(task)


class Watch:
    """Made before some work, it tells afterwards whether an error took the place of a cancellation."""

    __slots__ = ("_handling", "_requests")

    def __init__(self) -> None:
        self._requests = cancel_requests()
        self._handling = sys.exception()

    def cancelled(self, error: BaseException) -> bool:
        return not isinstance(error, Exception) or was_cancelled(self._requests, error, self._handling)
