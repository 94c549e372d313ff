"""``hedge``: ask again before the first answer is in."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import anyio

from .._core import units
from .._core.cancel import native_task, stop_if_cancelled
from .._core.tasks import reraise, task_group
from .._core.time_limit import TimeLimit, current_deadline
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
        limits: list[TimeLimit] = []
        started, ended, deadline = 0, False, current_deadline()

        async def copy(number: int) -> None:
            if results or ended:  # before this copy's first turn
                return
            # A copy is stopped as by a time-out. On asyncio, the group's scope would cancel its clean-up too.
            with anyio.CancelScope(shield=native_task() is not None):
                limits.append(limit := TimeLimit(deadline, timer=False))
                try:
                    results.append(await call())
                except BaseException as error:
                    if limit.close(error):
                        await limit.wait_for_children()
                    elif isinstance(error, Exception):
                        errors[number] = error
                    else:
                        raise
                else:
                    limit.close(None)
            if results or len(errors) == started:
                group.cancel_scope.cancel()

        await stop_if_cancelled()
        try:
            async with task_group() as group:
                try:
                    while started < most:
                        if started:
                            await anyio.sleep(delay)
                            await stop_if_cancelled()
                        started += 1
                        group.start_soon(copy, started)
                    await anyio.sleep_forever()
                finally:
                    ended = True
                    for limit in limits:
                        limit.expire()
            await anyio.lowlevel.checkpoint_if_cancelled()
            if results:
                return results[0]
            # With no error either, something cancelled the copies alone.
            reraise(errors[min(errors)] if errors else anyio.get_cancelled_exc_class()())
        finally:
            errors.clear()  # their tracebacks hold this frame

    return lambda fn: wrap_async(fn, "hedge", around)
