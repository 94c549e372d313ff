"""One run of a coroutine function, cancelled at a chosen moment, and the verdict on it."""

from __future__ import annotations

import gc
import inspect
from collections.abc import Awaitable, Callable, Generator
from dataclasses import dataclass
from typing import Any

import anyio
import anyio.lowlevel

from ._cancel_steps import watch_steps

REASON = "a cleanstop.testing trial"

# A failing sibling takes two turns of the loop to cancel us. Without a run-up of that length, the first
# suspension points would be out of its reach.
_RUN_UP = 2


@dataclass(eq=False)
class Trial:
    """Calls `fn`, cancels it at the first moment for which `due` is true, then calls `check`.

    A moment is the instant before or after a step of the call's tasks; they are numbered from 0.
    """

    fn: Callable[[], Awaitable[object]]
    check: Callable[[], object]
    due: Callable[[int], bool]
    label: str

    fired: bool = False
    delivered: bool = False  # set once `fn` has no honest way left to return normally
    started: bool = False
    ended: bool = False
    cancelled: bool = False

    _moments: int = 0
    _cancel: Callable[[], object] | None = None
    _repeat: bool = False
    _error: BaseException | None = None

    def fire(self) -> None:
        """Cancel the call now, unless it has ended."""
        if self._cancel is not None and not self.ended and (self._repeat or not self.fired):
            self.fired = True
            self._cancel()

    def deliver(self) -> None:
        """Record that the cancellation has reached the call's task."""
        if not self.ended:
            self.delivered = True

    async def call(self, cancel: Callable[[], object], *, repeat: bool = False) -> None:
        """Run `fn` in this task. Only a cancellation comes out; errors are kept for `conclude`."""
        self._cancel, self._repeat = cancel, repeat
        collecting = gc.isenabled()
        gc.disable()
        try:
            with watch_steps(self._on_moment):
                for _ in range(_RUN_UP):
                    await anyio.lowlevel.checkpoint()
                self.started = True
                await _Watched(self.fn(), self.deliver)
        except BaseException as error:
            self.ended = True
            if not _is_cancellation(error):
                self._error = error
                return
            self.cancelled = True
            if self.started:
                with anyio.CancelScope(shield=True):
                    await self._run_check()
            raise
        finally:
            self.ended = True
            if collecting:
                gc.enable()

    async def conclude(self) -> None:
        """Raise if the call or `check` failed. A call that outran its cancellation is checked here."""
        if self._error is None and self.started and not self.cancelled:
            if self.delivered:
                raise AssertionError(f"The call swallowed its cancellation and returned ({self.label}).")
            await self._run_check()
        if self._error is not None:
            outcome = "Cancelled by" if self.fired else "The call ended before"
            self._error.add_note(f"{outcome} {self.label}.")
            raise self._error
        if self.cancelled and not self.fired:
            raise AssertionError(f"The call raised a cancellation that nobody asked for ({self.label}).")

    async def _run_check(self) -> None:
        try:
            result = self.check()
            if inspect.isawaitable(result):
                await result
        except BaseException as error:  # pytest.fail() raises no Exception
            self._error = error

    def _on_moment(self) -> None:
        if self.fired or self.due(self._moments):
            self.fire()
        self._moments += 1


def _is_cancellation(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(_is_cancellation(leaf) for leaf in error.exceptions)
    return isinstance(error, anyio.get_cancelled_exc_class() | KeyboardInterrupt)


class _Watched:
    """Awaits something, and reports when our cancel scope's exception is sent into it.

    A cancelled scope does not oblige a call to raise, as it may have no checkpoint left. Having been
    handed the exception does.
    """

    def __init__(self, awaitable: Awaitable[object], on_cancel: Callable[[], None]) -> None:
        self._awaitable = awaitable
        self._on_cancel = on_cancel

    def __await__(self) -> Generator[Any, Any, None]:
        steps = self._awaitable.__await__()
        resume: Callable[[Any], Any] = steps.send
        value: Any = None
        while True:
            try:
                request = resume(value)
            except StopIteration:
                return
            try:
                value = yield request
                resume, error = steps.send, getattr(value, "error", None)  # trio sends its errors
            except BaseException as thrown:
                resume, value, error = steps.throw, thrown, thrown
            if isinstance(error, BaseException) and REASON in str(error):
                self._on_cancel()
