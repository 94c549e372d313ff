"""The calls under way on a ``Session``: where they may be made, and how they are ended."""

from __future__ import annotations

import asyncio
import os
import sys
from collections.abc import Callable

from .._core.tasks import Changes


def ended() -> RuntimeError:
    return RuntimeError("the session's block has ended, and with it its calls: make them, and finish them, inside it")


def _running_loop() -> object:
    loop = asyncio._get_running_loop()
    if loop is not None or "trio" not in sys.modules:
        return loop
    try:
        return sys.modules["trio"].lowlevel.current_trio_token()
    except RuntimeError:
        return None


class Calls:
    """Make it on the loop that the calls are to run on."""

    def __init__(self) -> None:
        self.has_ended = False
        self._pid = os.getpid()
        self._loop = _running_loop()
        self._running: dict[object, Callable[[Exception], None]] = {}
        self._changes = Changes()

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._pid

    def check(self) -> None:
        """Raise ``RuntimeError`` unless a call may begin here and now."""
        if self.is_forked:
            raise RuntimeError("a session cannot be used in a forked process: open another one there")
        if self.has_ended:
            raise ended()
        if _running_loop() is not self._loop:
            raise RuntimeError(
                "a session can be used only on the event loop that opened it. Open one on each loop, "
                "or use sync.Session, which any thread may call"
            )

    def add(self, call: object, stop: Callable[[Exception], None]) -> None:
        """``stop`` ends the call with an error. Once it has cleaned up, it must ``remove`` itself."""
        if self.has_ended:  # since the call was checked, while its task was waiting to start
            stop(ended())
            raise ended()
        self._running[call] = stop

    def remove(self, call: object) -> None:
        del self._running[call]
        self._changes.notify()

    def end(self) -> None:
        self.has_ended = True
        for stop in list(self._running.values()):
            stop(ended())

    async def cleaned_up(self) -> None:
        await self._changes.until(lambda: not self._running)
