"""``timeout``."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from .._core import units
from .._core.frames import OpenBlocks, holding_generator
from .._core.redact import scrub
from .._core.time_limit import TimeLimit
from .._retry.callables import name_of
from .base import AsyncF, checked_name, report, wrap


class Timeout:
    """What ``timeout`` returns: a decorator and an ``async with`` block. Any tasks and loops may share one."""

    def __init__(self, seconds: float, name: str | None = None) -> None:
        self._seconds = seconds
        self._name = name
        self._blocks: OpenBlocks[TimeLimit] = OpenBlocks()

    def __call__(self, fn: AsyncF, /) -> AsyncF:
        """Decorate an async function, so that each call has this time-out.

        Raises:
            TypeError: ``fn`` is a plain function, which cannot be interrupted.
        """
        return wrap(fn, "timeout", self._wrap_async)  # type: ignore[no-any-return]

    def _wrap_async(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        name = self._name or name_of(fn)

        async def timed(*args: Any, **kwargs: Any) -> Any:
            limit = TimeLimit.after(self._seconds)
            try:
                result = await fn(*args, **kwargs)
            except BaseException as error:
                if limit.close(error):
                    raise await self._timed_out(limit, name) from error
                raise
            limit.close(None)
            return result

        return timed

    async def __aenter__(self) -> Self:
        """Give an ``async with`` block this time-out."""
        self._blocks.enter(sys._getframe(1), TimeLimit.after(self._seconds, holding_generator(sys._getframe(1))))
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        limit = self._blocks.leave(sys._getframe(1))
        if limit.close(error):
            raise await self._timed_out(limit, self._name) from error

    if not TYPE_CHECKING:  # a type checker should refuse `with` too

        def __enter__(self):
            """Raise ``TypeError``: plain code cannot be interrupted."""
            raise TypeError(
                "timeout cannot interrupt plain code. Use `async with timeout(...)`, and run what blocks with "
                "run_in_thread or run_in_process."
            )

        def __exit__(self, kind, error, traceback):
            """``with`` looks this up before it calls ``__enter__``."""

    async def _timed_out(self, limit: TimeLimit, name: str | None) -> TimeoutError:
        await limit.wait_for_children()
        message = f"the call did not finish within timeout({self._seconds:g})"
        if name is not None:
            message = scrub(f"{name}: {message}")
        report("timeout", "%s", message, guard=name, seconds=self._seconds)
        return TimeoutError(message)


def timeout(seconds: units.Duration, *, name: str | None = None) -> Timeout:
    """Interrupt an async call or an ``async with`` block after ``seconds``. Retries inside see the deadline.

    A cancellation from outside comes through as itself.

    Args:
        seconds: How long the call or block may take.
        name: Its name in errors, logs and metrics. By default, the decorated function's name.

    Raises:
        TimeoutError: From the call or block, once it has cleaned up.
        TypeError: On a plain function or in ``with``, since plain code cannot be interrupted.

    Examples:
        ```python
        async with timeout(5):
            await client.get(url)
        ```
    """
    return Timeout(units.seconds(seconds, "seconds"), checked_name(name))
