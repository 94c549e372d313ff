"""Notice a connection that has stalled or only trickles."""

from __future__ import annotations

import math
from collections.abc import Awaitable
from types import TracebackType
from typing import Self

import anyio

from .._backends.base import TransientError
from .._core import sizes
from .._core.cancel import now
from .._core.units import format_size


class StallTimer:
    """A block that raises ``TransientError`` unless each window brings ``min_rate`` bytes a second. 0 is no limit."""

    def __init__(self, label: str, min_rate: int) -> None:
        self._label = label
        self._min_rate = min_rate
        self._bytes = 0
        # With no limit, no scope at all: a user's generator may hold its own across this block's end.
        self._scope = anyio.CancelScope(deadline=now() + sizes.STALL_WINDOW) if min_rate else None
        self.watching = bool(min_rate)

    def __enter__(self) -> Self:
        if self._scope is not None:
            self._scope.__enter__()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._scope is None:
            return
        self._scope.__exit__(kind, error, traceback)
        if self._scope.cancelled_caught:
            got = f"only {format_size(self._bytes)}" if self._bytes else "nothing"
            raise TransientError(
                f"{self._label}: {got} moved in {sizes.STALL_WINDOW:g} s, less than min_rate"
            ) from None

    def count(self, size: int, moment: float) -> None:
        self._bytes += size
        # Moving a deadline costs as much as a chunk does, so only when it has come noticeably closer.
        if self._scope is not None and self._bytes >= self._min_rate * sizes.STALL_WINDOW:
            self._bytes = 0
            if self._scope.deadline < moment + sizes.STALL_WINDOW * 0.98:
                self._scope.deadline = moment + sizes.STALL_WINDOW

    async def paused(self, wait: Awaitable[object]) -> None:
        """Await something of our own making, off the clock."""
        if self._scope is None:
            await wait
            return
        left, self._scope.deadline = self._scope.deadline - now(), math.inf
        try:
            await wait
        finally:
            self._scope.deadline = now() + left
