"""Run async code from blocking code, also under a running loop, and never leave it running."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Generic, TypeVar

import anyio

from ..cancellation.cancel import cancel_requests
from ..errors import add_note
from ..notebooks import shorten
from .calls import Call
from .pool import pool
from .stop import check_cancelled, current_flag

T = TypeVar("T")

POLL_SECONDS = 0.02  # Windows delivers Ctrl-C only between waits


class LoopCall(Call[list[T]], Generic[T]):
    """``fn()`` on a loop of its own, in a worker thread, where no signal interrupts its clean-up."""

    def __init__(self, fn: Callable[[], Awaitable[T]]) -> None:
        super().__init__(lambda: asyncio.run(self._main(fn)))
        self.ended = threading.Event()
        self._cancel: Callable[[], object] | None = None
        self.notes: list[str] = []  # what ``fn`` added to its cancellation, such as which files it kept

    async def _main(self, fn: Callable[[], Awaitable[T]]) -> list[T]:
        current_flag.set(None)  # the loop's tasks hear of a cancellation through the scope
        loop = asyncio.get_running_loop()
        with anyio.CancelScope() as scope:
            self._cancel = lambda: loop.call_soon_threadsafe(scope.cancel)
            if self._flag.raised_at is None:
                try:
                    return [await fn()]
                except asyncio.CancelledError as cancellation:
                    self.notes += getattr(cancellation, "__notes__", ())
                    raise
        return []

    def ask_to_stop(self) -> None:
        super().ask_to_stop()
        if self._cancel is not None:
            with suppress(RuntimeError):  # the loop has closed
                self._cancel()

    def announce(self) -> None:
        self.ended.set()


def run_blocking(fn: Callable[[], Awaitable[T]]) -> T:
    """Await ``fn()`` and return its result. Ctrl-C cancels it, and is raised once it has cleaned up."""
    call, requests = LoopCall(fn), cancel_requests()
    check_cancelled()
    pool.submit(call, urgent=True)
    try:
        while not call.ended.wait(POLL_SECONDS):
            check_cancelled()
            if cancel_requests() > requests:  # how asyncio.run passes on the first Ctrl-C
                raise asyncio.CancelledError
    except BaseException as interruption:
        call.ask_to_stop()
        wait_for_cleanup(call.ended.wait)
        for note in call.notes:
            add_note(interruption, note)
            shorten(interruption)
        raise
    if not (values := call.outcome()):
        raise asyncio.CancelledError  # by the exit hook
    return values.pop()


def wait_for_cleanup(ended: Callable[[float], bool]) -> None:
    """Wait until ``ended(timeout)``, through one more Ctrl-C. After two the user insists; the exit hook takes over."""
    for _ in range(2):
        with suppress(KeyboardInterrupt):
            while not ended(POLL_SECONDS):
                pass
            break
