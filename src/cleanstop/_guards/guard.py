"""What guards have in common: one piece of logic, as a decorator and as an ``async with`` block."""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Callable
from types import TracebackType
from typing import Any, Self, TypeAlias, TypeVar

from .._core.cancel import cancel_requests, was_cancelled
from .._core.frames import OpenBlocks
from .._retry.callables import decorate, may_return_awaitable, name_of, returns_awaitable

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
        self._blocks: OpenBlocks[Leave] = OpenBlocks()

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
        self._blocks.enter(sys._getframe(1), await self._enter())
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._blocks.leave(sys._getframe(1))(error)


class Watch:
    """Made before some work, it tells afterwards whether an error took the place of a cancellation."""

    __slots__ = ("_handling", "_requests")

    def __init__(self) -> None:
        self._requests = cancel_requests()
        self._handling = sys.exception()

    def cancelled(self, error: BaseException) -> bool:
        return not isinstance(error, Exception) or was_cancelled(self._requests, error, self._handling)
