"""``timeout``."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio

from .._core import units
from .guard import Guard


class Timeout(Guard):
    def __init__(self, seconds: float) -> None:
        super().__init__()
        self._seconds = seconds

    @asynccontextmanager
    async def _use(self) -> AsyncIterator[None]:
        with anyio.move_on_after(self._seconds) as scope:
            yield
        if scope.cancelled_caught:
            raise TimeoutError(f"the call did not finish within timeout({self._seconds:g})")


def timeout(seconds: units.Duration) -> Timeout:
    """Interrupt a call or block after ``seconds``, and raise ``TimeoutError``. Retries inside see the deadline."""
    return Timeout(units.seconds(seconds, "seconds"))
