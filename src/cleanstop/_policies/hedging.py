"""``hedge``: ask again before the first answer is in."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import anyio

from .._core import units
from .._core.cancel import stop_if_cancelled
from .._core.tasks import reraise, task_group
from .guard import AsyncF, wrap_async


def hedge(after: units.Duration, *, copies: int = 2) -> Callable[[AsyncF], AsyncF]:
    """Start another copy of a call each ``after`` seconds while none has succeeded, up to ``copies`` in all.

    The first success is returned once the other copies have been cancelled and have ended. A hedge is not a
    retry: when every copy that was started has failed, the earliest one's error is raised.
    """
    delay, most = units.seconds(after, "after"), units.count(copies, "copies")

    async def around(call: Callable[[], Any]) -> Any:
        results: list[Any] = []
        errors: dict[int, Exception] = {}
        started = 0

        async def copy(number: int) -> None:
            if results:  # another copy won before this one's first turn
                return
            try:
                results.append(await call())
            except Exception as error:
                errors[number] = error
            if results or len(errors) == started:
                group.cancel_scope.cancel()

        await stop_if_cancelled()
        try:
            async with task_group() as group:
                while started < most:
                    if started:
                        await anyio.sleep(delay)
                        await stop_if_cancelled()
                    started += 1
                    group.start_soon(copy, started)
            await anyio.lowlevel.checkpoint_if_cancelled()
            if results:
                return results[0]
            # With no error either, something cancelled the copies alone.
            reraise(errors[min(errors)] if errors else anyio.get_cancelled_exc_class()())
        finally:
            errors.clear()  # their tracebacks hold this frame

    return lambda fn: wrap_async(fn, "hedge", around)
