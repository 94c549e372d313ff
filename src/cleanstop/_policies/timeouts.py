"""``timeout``."""

from __future__ import annotations

import anyio

from .._core import units
from .block import expired
from .guard import Guard, Leave


class Timeout(Guard):
    def __init__(self, seconds: float) -> None:
        super().__init__()
        self._seconds = seconds

    async def _enter(self) -> Leave:
        scope = anyio.move_on_after(self._seconds).__enter__()

        def leave(error: BaseException | None) -> None:
            if expired(scope, error):
                raise TimeoutError(f"the call did not finish within timeout({self._seconds:g})") from None

        return leave


def timeout(seconds: units.Duration) -> Timeout:
    """Interrupt a call or block after ``seconds``, and raise ``TimeoutError``. Retries inside see the deadline."""
    return Timeout(units.seconds(seconds, "seconds"))
