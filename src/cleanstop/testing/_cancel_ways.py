"""The ways to cancel a call. Each runs one trial, and absorbs the cancellation that it caused."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import anyio

from ._cancel_steps import on_asyncio
from ._cancel_trial import REASON, Trial

Way = Callable[[Trial], Coroutine[Any, Any, None]]


def available_ways() -> dict[str, Way]:
    """The ways that the running loop offers, by name."""
    if not on_asyncio():
        return {"a cancel scope": _scope}
    return {
        "task.cancel()": _in_own_task(_once),
        "task.cancel() again and again": _in_own_task(_repeatedly),
        "asyncio.timeout": _in_own_task(_timeout),
        "a TaskGroup sibling failing": _in_own_task(_sibling),
        "a cancel scope": _in_own_task(_scope),
    }


def _in_own_task(way: Way) -> Way:
    async def run(trial: Trial) -> None:
        # A group ignores its child's cancellation, and passes on the caller's.
        async with asyncio.TaskGroup() as group:
            group.create_task(way(trial))

    return run


async def _once(trial: Trial, *, repeat: bool = False) -> None:
    task = asyncio.current_task()
    assert task is not None

    def cancel() -> None:
        task.cancel()
        trial.deliver()

    await trial.call(cancel, repeat=repeat)


async def _repeatedly(trial: Trial) -> None:
    await _once(trial, repeat=True)


async def _timeout(trial: Trial) -> None:
    loop = asyncio.get_running_loop()

    def expire() -> None:
        timeout.reschedule(loop.time() - 1)
        loop.call_soon(trial.deliver)  # queued straight behind the time-out's own callback

    with suppress(TimeoutError):
        async with asyncio.timeout(None) as timeout:
            await trial.call(expire)


class _SiblingFailed(Exception):
    pass


async def _sibling(trial: Trial) -> None:
    go = asyncio.Event()

    async def fail() -> None:
        await go.wait()
        raise _SiblingFailed

    try:
        async with asyncio.TaskGroup() as group:
            sibling = group.create_task(fail())
            sibling.add_done_callback(lambda _: trial.deliver())
            await trial.call(go.set)
            sibling.cancel()
    except* _SiblingFailed:
        pass


async def _scope(trial: Trial) -> None:
    with anyio.CancelScope() as scope:
        await trial.call(lambda: scope.cancel(REASON))
