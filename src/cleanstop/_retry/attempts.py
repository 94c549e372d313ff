"""``for attempt in retry``, async or plain: the retry loop with the caller's lines as its body."""

from __future__ import annotations

import math
import sys
from collections.abc import Awaitable
from contextvars import ContextVar
from types import FrameType, TracebackType
from typing import TYPE_CHECKING

import anyio

from .._core.cancellation.cancel import cancel_requests, in_loop, stop_if_cancelled, was_cancelled
from .._core.cancellation.frames import holding_generator
from .._core.cancellation.time_limit import TimeLimit
from .._core.errors import add_note
from .._core.tasks import reraise
from .._core.threads.stop import pause
from . import loop
from .schedule import GAVE_UP, RetryEvent, Schedule
from .verdicts import discard, without_waiting

if TYPE_CHECKING:
    from .block import Block

_attempting: ContextVar[tuple[Attempting, ...]] = ContextVar("cleanstop.attempting", default=())


class Attempting:
    """Marks the code that runs in one of a block's attempts, for as long as that attempt lasts."""

    def __init__(self, block: Block, generator: FrameType | None = None) -> None:
        self.block: Block | None = block
        self.generator = generator

    def __enter__(self) -> None:
        _attempting.set((*_attempting.get(), self))

    def __exit__(self, *exc_info: object) -> None:
        self.block = self.generator = None  # a task that the attempt started still has this mark
        _attempting.set(tuple(each for each in _attempting.get() if each.block is not None))


def marks() -> tuple[Attempting, ...]:
    return _attempting.get()


class Attempt:
    """One attempt of ``for attempt in retry`` or ``async for attempt in retry``.

    Put the code to retry under ``with attempt:``. A retryable error there is caught, and the loop goes round again.

    Attributes:
        number: The number of this attempt, counted from 1.
    """

    def __init__(self, attempts: Attempts, number: int) -> None:
        self.number = number
        self._attempts = attempts
        self._entered = False
        self._limit: TimeLimit | None = None

    def __enter__(self) -> Attempt:
        if self._entered:
            raise RuntimeError("`with attempt:` may be used once in each turn of `async for attempt in retry`")
        self._entered = True
        self._handling = sys.exception()
        generator = holding_generator(sys._getframe(1))
        self._marked = Attempting(self._attempts.block, generator)
        self._marked.__enter__()
        if (seconds := self._attempts.schedule.settings.attempt_timeout) < math.inf:
            self._limit = TimeLimit.after(seconds, generator)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        self._marked.__exit__()
        schedule = self._attempts.schedule
        if timed_out := self._limit is not None and self._limit.close(error):
            error = schedule.attempt_timed_out(error)
        if not isinstance(error, Exception):
            return False
        cancelled = self._attempts.cancelled(error, self._handling)
        event = None
        if not cancelled:
            retryable = timed_out or schedule.retryable(error)
            if not isinstance(retryable, bool) and not schedule.sync:
                self._attempts.hold(error, None, verdict=retryable)  # only the next turn can await it
                return True
            event = schedule.decide(error, retryable=without_waiting(retryable, "on"))
        if schedule.sync and not cancelled and event is None:
            loop.before_sync_retry(schedule, error, None)
            return False
        if cancelled or (event is None and schedule.settings.cleanup is None and schedule.unreported is None):
            if timed_out:
                raise error
            return False
        self._attempts.hold(error, event)  # hooks may be async, so they run in the next turn
        return True


class Attempts:
    def __init__(self, block: Block, schedule: Schedule) -> None:
        self.block = block
        self.schedule = schedule
        self._requests = cancel_requests()
        self._current: Attempt | None = None
        self._failure: list[tuple[Exception, RetryEvent | None]] = []
        self._verdict: Awaitable[bool] | None = None  # of an async `on`, about that failure

    def cancelled(self, error: Exception, handling: BaseException | None) -> bool:
        if self.schedule.sync and in_loop():  # a plain block may have an `await` in it
            return was_cancelled(self._requests, error, handling)
        return self.schedule.cancelled(error, handling)

    def __iter__(self) -> Attempts:
        return self

    def __next__(self) -> Attempt:
        if self._current is not None:
            if not self._current._entered:
                raise RuntimeError("put the lines to retry under `with attempt:`, inside `for attempt in retry:`")
            if not self._failure:
                raise StopIteration
            self.block._loops.remove(self)
            with self.schedule:
                pause(self._before_sync_retry(*self._failure.pop()))
        self._current = Attempt(self, self.schedule.attempt)
        return self._current

    def _before_sync_retry(self, error: Exception, event: RetryEvent | None) -> float:
        try:
            raise error  # so that it is the context of a hook's own error
        except Exception:
            if self.cancelled(error, error) or (wait := loop.before_sync_retry(self.schedule, error, event)) is None:
                raise
            return wait
        finally:
            del error, event

    def hold(self, error: Exception, event: RetryEvent | None, verdict: Awaitable[bool] | None = None) -> None:
        self._failure.append((error, event))
        self._verdict = verdict
        self.block._loops.append(self)

    def discard_verdict(self) -> None:
        discard(self._verdict)
        self._verdict = None

    async def _before_retry(self, error: Exception, event: RetryEvent | None) -> float:
        try:
            if self._verdict is not None:
                event = await loop.decide(self.schedule, error, self._verdict)
            return await loop.before_retry(self.schedule, error, event)
        finally:
            self.discard_verdict()
            del error, event

    def __aiter__(self) -> Attempts:
        return self

    async def __anext__(self) -> Attempt:
        if self._current is None:
            await stop_if_cancelled()
        elif not self._current._entered:
            raise RuntimeError("put the lines to retry under `with attempt:`, inside `async for attempt in retry:`")
        elif not self._failure:
            raise StopAsyncIteration
        else:
            self.block._loops.remove(self)
            with self.schedule:
                if self._current._limit is not None:
                    await self._current._limit.wait_for_children()
                await anyio.sleep(await self._before_retry(*self._failure.pop()))
                await stop_if_cancelled()  # on asyncio, a scope does not interrupt a sleep that has just ended
            if self.schedule.cancelled(None, None):  # and the lines after `with attempt:` swallowed it
                reraise(anyio.get_cancelled_exc_class()())
        self._current = Attempt(self, self.schedule.attempt)
        return self._current

    def _left(self) -> Exception:
        """The failure that ``break`` or ``return`` left behind."""
        error = self._failure.pop()[0]
        add_note(error, f"{GAVE_UP}: the loop over the attempts was left after this failure")
        return error

    async def abandon(self) -> None:
        with self.schedule:
            await loop.before_retry(self.schedule, self._left(), None)

    def abandon_sync(self) -> None:
        with self.schedule:
            self._before_sync_retry(self._left(), None)
