"""``async with retrying(...) as retry``: one entry into a policy, and what runs under it."""

from __future__ import annotations

import math
import sys
import time
import warnings
from collections.abc import AsyncIterator, Awaitable, Callable
from contextvars import ContextVar
from dataclasses import replace
from inspect import isawaitable
from types import FrameType, TracebackType
from typing import Any, ParamSpec, TypeVar

import anyio

from .._core.cancel import cancel_requests, causes, now, stop_if_cancelled
from .._core.errors import UnusedRetryWarning, add_note
from .._core.frames import has_yielded, holding_generator
from .._core.tasks import reraise
from .._core.time_limit import TimeLimit
from . import loop
from .callables import require_repeatable
from .schedule import GAVE_UP, RetryEvent, Schedule
from .settings import Settings

P = ParamSpec("P")
T = TypeVar("T")

_innermost: ContextVar[RetryBlock | None] = ContextVar("cleanstop.block", default=None)
_attempting: ContextVar[tuple[_Attempting, ...]] = ContextVar("cleanstop.attempting", default=())

_HOW = (
    "cleanstop: this was not retried, because Python cannot run a `with` body twice. Inside "
    "`async with retrying(...) as retry:`, write `await retry(fn, *args)`, or "
    "`async for attempt in retry:` and `with attempt:` around the lines to repeat."
)


class RetryBlock:
    """What ``async with retrying(...)`` gives: call it to retry one call, iterate it to retry a few lines."""

    def __init__(self, settings: Settings, generator: FrameType | None) -> None:
        self._generator = generator
        self._whole = Schedule(settings, "the retrying block", now(), cancel_requests())
        self._sync_deadline = time.monotonic() + settings.timeout
        # Each use has its own counters, but the time-out is the block's, once.
        self._settings = replace(settings, timeout=math.inf)
        self._limit = TimeLimit(self._whole.deadline, generator) if settings.timeout < math.inf else None
        self._outer = _innermost.get()
        while self._outer is not None and not self._outer._open:
            self._outer = self._outer._outer
        self._loops: list[_Attempts] = []  # those that hold a failure
        self._open: bool = True
        self._used = False
        _innermost.set(self)

    async def __call__(self, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Retry ``fn(*args, **kwargs)``."""
        require_repeatable(fn)
        return await self._await_attempts(loop.run(self._begin(fn), fn, args, kwargs))  # type: ignore[no-any-return]

    def __aiter__(self) -> AsyncIterator[Attempt]:
        return _Attempts(self)

    def _begin(self, subject: object) -> Schedule:
        if not self._open:
            raise RuntimeError("this `retry` is used after its `async with retrying(...)` block has ended")
        self._used = True
        schedule = loop.begin(self._settings, subject)
        schedule.deadline = self._whole.deadline
        return schedule

    def _call_sync(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Retry a plain function under a bare ``@retrying``. Nothing can interrupt one of its attempts."""
        self._used = True
        schedule = loop.begin_sync(replace(self._settings, async_only=None), fn)
        schedule.deadline = self._sync_deadline
        with _Attempting(self):
            result = loop.run_sync(schedule, fn, args, kwargs)
        return self._await_attempts(result) if isawaitable(result) else result

    async def _await_attempts(self, attempts: Awaitable[T]) -> T:
        with _Attempting(self):
            return await attempts

    async def _exit(self, error: BaseException | None) -> None:
        self._open, self._generator = False, None
        if _innermost.get() is self:
            _innermost.set(self._outer)
        left, self._loops = self._loops, []
        if self._limit is not None and self._limit.close(error):
            await self._limit.wait_for_children()
            raise self._whole.timed_out() from error
        if error is None and left:
            await left[0].abandon()
        if not isinstance(error, Exception) or self._whole.cancelled(error, None):
            return
        if not _was_attempted(error) and self._settings.retryable(error):
            add_note(error, _HOW)
            if not self._used:
                warnings.warn(_HOW, UnusedRetryWarning, stacklevel=3)


class _Attempting:
    """Marks the code that runs in one of a block's attempts, for as long as that attempt lasts."""

    def __init__(self, block: RetryBlock, generator: FrameType | None = None) -> None:
        self.block: RetryBlock | None = block
        self.generator = generator

    def __enter__(self) -> None:
        _attempting.set((*_attempting.get(), self))

    def __exit__(self, *exc_info: object) -> None:
        self.block = self.generator = None  # a task that the attempt started still has this mark
        _attempting.set(tuple(each for each in _attempting.get() if each.block is not None))


def _was_attempted(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup) and all(map(_was_attempted, error.exceptions)):
        return True
    notes = (note for link in causes(error) for note in getattr(link, "__notes__", ()))
    return any(str(note).startswith(GAVE_UP) for note in notes)


def open_block() -> RetryBlock | None:
    """The innermost block that the caller runs in."""
    block = _innermost.get()
    while block is not None and (not block._open or has_yielded(block._generator)):
        block = block._outer
    return block


def is_attempting(block: RetryBlock) -> bool:
    return any(each.block is block and not has_yielded(each.generator) for each in _attempting.get())


def inherit(default: Settings) -> Settings:
    """``default`` with what transfers and transports take from the block that they run in."""
    if (block := open_block()) is None:
        return default
    block._used = True
    own = block._settings
    return replace(default, attempts=own.attempts, wait=own.wait, budget=own.budget, on_retry=own.on_retry)


class Attempt:
    """One turn of ``async for attempt in retry``. Enter it with ``with``; ``number`` counts from 1."""

    def __init__(self, attempts: _Attempts, number: int) -> None:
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
        self._marked = _Attempting(self._attempts.block, generator)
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
        cancelled = schedule.cancelled(error, self._handling)
        event = None if cancelled else schedule.decide(error, always=timed_out)
        if cancelled or (event is None and schedule.settings.cleanup is None):
            if timed_out:
                raise error
            return False
        self._attempts.hold(error, event)  # hooks may be async, so they run in the next turn
        return True


class _Attempts:
    def __init__(self, block: RetryBlock) -> None:
        self.block = block
        self.schedule = block._begin("the retrying block")
        self._current: Attempt | None = None
        self._failure: list[tuple[Exception, RetryEvent | None]] = []

    def hold(self, error: Exception, event: RetryEvent | None) -> None:
        self._failure.append((error, event))
        self.block._loops.append(self)

    def __aiter__(self) -> _Attempts:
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
                await anyio.sleep(await loop.before_retry(self.schedule, *self._failure.pop()))
                await stop_if_cancelled()  # on asyncio, a scope does not interrupt a sleep that has just ended
            if self.schedule.cancelled(None, None):  # and the lines after `with attempt:` swallowed it
                reraise(anyio.get_cancelled_exc_class()())
        self._current = Attempt(self, self.schedule.attempt)
        return self._current

    async def abandon(self) -> None:
        """Raise the failure that ``break`` or ``return`` left behind."""
        add_note(self._failure[0][0], f"{GAVE_UP}: the loop over the attempts was left after this failure")
        with self.schedule:
            await loop.before_retry(self.schedule, self._failure.pop()[0], None)
