"""What downloads and uploads do with each chunk besides moving it: report progress, and keep to ``max_rate``."""

from __future__ import annotations

import math

from ..._core.cancel import now
from ..._stores.stall import StallTimer
from ..context import Context
from ..report import PROGRESS_EVERY, Event
from ..source import Source


class Meter:
    def __init__(self, context: Context, source: Source) -> None:
        self._context = context
        self._source = source
        self._reported = -math.inf

    async def moved(self, size: int, done: int, total: int | None, timer: StallTimer) -> None:
        """``size`` more bytes have moved, which makes ``done`` of ``total``."""
        context = self._context
        if context.listening and now() - self._reported >= PROGRESS_EVERY:
            self._reported = now()
            await timer.paused(context.emit(Event("progress", self._source, done, total)))
        if context.limiter is not None:
            await timer.paused(context.limiter.acquire(size))
