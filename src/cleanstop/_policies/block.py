"""``async with retrying(...) as retry``: one entry into a policy, and what runs under it."""

from __future__ import annotations

import math
import sys
import time
import warnings
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from inspect import isawaitable
from types import TracebackType
from typing import Any, ParamSpec, TypeVar

import anyio

from .._core.cancel import cancel_requests, causes, now, stop_if_cancelled
from .._core.errors import UnusedRetryWarning, add_note
from .._core.tasks import reraise
from . import loop
from .callables import require_repeatable
from .schedule import GAVE_UP, RetryEvent, Schedule
from .settings import Settings

P = ParamSpec("P")
T = TypeVar("T")

_innermost: ContextVar[RetryBlock | None] = ContextVar("cleanstop.block", default=None)
_attempting: ContextVar[tuple[RetryBlock, ...]] = ContextVar("cleanstop.attempting", default=())

_HOW = (
    "cleanstop: this was not retried, because Python cannot run a `with` body twice. Inside "
    "`async with retrying(...) as retry:`, write `await retry(fn, *args)`, or "
    "`async for attempt in retry:` and `with attempt:` around the lines to repeat."
)


class RetryBlock:
    """What ``async with retrying(...)`` gives: call it to retry one call, iterate it to retry a few lines."""

    def __init__(self, policy: object, settings: Settings) -> None:
        self._policy = policy
        self._whole = Schedule(settings, "the retrying block", now(), cancel_requests())
        self._sync_deadline = time.monotonic() + settings.timeout
        # Each use has its own counters, but the time-out is the block's, once.
        self._settings = replace(settings, timeout=math.inf)
        self._scope = anyio.CancelScope(deadline=self._whole.deadline) if settings.timeout < math.inf else None
        self._outer = _innermost.get()
        self._loops: list[_Attempts] = []  # those that hold a failure
        self._open = True
        self._used = False
        if self._scope is not None:
            self._scope.__enter__()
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
        schedule.deadline = self._whole.deadline  # a plain asyncio task cannot see the block's scope
        return schedule

    def _call_sync(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Retry a plain function under a bare ``@retrying``. Nothing can interrupt one of its attempts."""
        self._used = True
        schedule = loop.begin_sync(replace(self._settings, async_only=None), fn)
        schedule.deadline = self._sync_deadline
        with self._attempt():
            result = loop.run_sync(schedule, fn, args, kwargs)
        return self._await_attempts(result) if isawaitable(result) else result

    async def _await_attempts(self, attempts: Awaitable[T]) -> T:
        with self._attempt():
            return await attempts

    @contextmanager
    def _attempt(self) -> Iterator[None]:
        before = _attempting.get()
        _attempting.set((*before, self))
        try:
            yield
        finally:
            _attempting.set(before)

    async def _exit(self, error: BaseException | None) -> None:
        self._open = False
        if _innermost.get() is self:
            _innermost.set(self._outer)
        left, self._loops = self._loops, []
        if expired(self._scope, error):
            raise self._whole.timed_out() from None
        if error is None and left:
            await left[0].abandon()
        if not isinstance(error, Exception) or self._whole.cancelled(error, None):
            return
        if not _was_attempted(error) and self._settings.retryable(error):
            add_note(error, _HOW)
            if not self._used:
                warnings.warn(_HOW, UnusedRetryWarning, stacklevel=3)


def expired(scope: anyio.CancelScope | None, error: BaseException | None) -> bool:
    """Leave ``scope``. Was ``error`` its own cancellation?"""
    if scope is None:
        return False
    kind, traceback = (None, None) if error is None else (type(error), error.__traceback__)
    scope.__exit__(kind, error, traceback)  # on trio, this returns True after a success too
    return scope.cancelled_caught


def _was_attempted(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup) and all(map(_was_attempted, error.exceptions)):
        return True
    notes = (note for link in causes(error) for note in getattr(link, "__notes__", ()))
    return any(str(note).startswith(GAVE_UP) for note in notes)


def open_block(policy: object = None) -> RetryBlock | None:
    """The innermost block that has not ended: of ``policy``, or of any."""
    block = _innermost.get()
    while block is not None and not (block._open and policy in (None, block._policy)):
        block = block._outer
    return block


def is_attempting(block: RetryBlock) -> bool:
    return block in _attempting.get()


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
        self._scope: anyio.CancelScope | None = None

    def __enter__(self) -> Attempt:
        if self._entered:
            raise RuntimeError("`with attempt:` may be used once in each turn of `async for attempt in retry`")
        self._entered = True
        self._handling = sys.exception()
        self._marked = self._attempts.block._attempt()
        self._marked.__enter__()
        if (limit := self._attempts.schedule.settings.attempt_timeout) < math.inf:
            self._scope = anyio.move_on_after(limit).__enter__()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        self._marked.__exit__(None, None, None)
        schedule = self._attempts.schedule
        if timed_out := expired(self._scope, error):
            error = schedule.attempt_timed_out()
        if not isinstance(error, Exception):
            return False
        cancelled = schedule.cancelled(error, self._handling)
        event = None if cancelled else schedule.decide(error, always=timed_out)
        if cancelled or (event is None and schedule.settings.cleanup is None):
            if timed_out:
                raise error from None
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
