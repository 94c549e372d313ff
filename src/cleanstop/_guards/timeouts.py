"""``timeout``."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import TracebackType
from typing import Any, Self

from .._core import units
from .._core.frames import OpenBlocks, holding_generator
from .._core.time_limit import TimeLimit
from .guard import AsyncF, wrap_async


class Timeout:
    """What ``timeout`` returns: a decorator and an ``async with`` block. Any number of tasks may share one."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._blocks: OpenBlocks[TimeLimit] = OpenBlocks()

    def __call__(self, fn: AsyncF, /) -> AsyncF:
        return wrap_async(fn, "Timeout", self._around)

    async def _around(self, call: Callable[[], Any]) -> Any:
        limit = TimeLimit.after(self._seconds)
        try:
            result = await call()
        except BaseException as error:
            await self._leave(limit, error)
            raise
        limit.close(None)
        return result

    async def __aenter__(self) -> Self:
        self._blocks.enter(sys._getframe(1), TimeLimit.after(self._seconds, holding_generator(sys._getframe(1))))
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        await self._leave(self._blocks.leave(sys._getframe(1)), error)

    async def _leave(self, limit: TimeLimit, error: BaseException | None) -> None:
        if limit.close(error):
            await limit.wait_for_children()
            raise TimeoutError(f"the call did not finish within timeout({self._seconds:g})") from error


def timeout(seconds: units.Duration) -> Timeout:
    """Interrupt a call or block after ``seconds``, and raise ``TimeoutError``. Retries inside see the deadline."""
    return Timeout(units.seconds(seconds, "seconds"))
