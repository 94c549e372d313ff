"""Running a command's async work so that a signal cancels it."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio

from . import signals

T = TypeVar("T")

_HEARTBEAT = 0.2


def run(work: Callable[[], Awaitable[T]]) -> T:
    """Await ``work()`` on a new loop. A signal cancels it, and raises ``Stopped`` once it has cleaned up."""
    bytes(16 << 20)  # once glibc has freed a block this large, it reuses buffers instead of mapping new ones
    signals.on_stop()
    try:
        values = asyncio.run(_until_stopped(work))
    finally:
        signals.check()  # a signal outranks an error that came with it
    return values.pop()


async def _until_stopped(work: Callable[[], Awaitable[T]]) -> list[T]:
    loop = asyncio.get_running_loop()

    def beat() -> None:
        # The system may give a signal to a worker thread, and Python handles it only when this one wakes.
        loop.call_later(_HEARTBEAT, beat)

    beat()
    with anyio.CancelScope() as scope:
        signals.on_stop(lambda: loop.call_soon_threadsafe(scope.cancel))
        try:
            signals.check()
            return [await work()]
        except signals.Stopped:
            pass
        finally:
            signals.on_stop()
    return []
