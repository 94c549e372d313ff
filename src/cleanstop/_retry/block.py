"""``async with retrying(...) as retry``: one entry into a policy, and what runs under it."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextvars import ContextVar
from dataclasses import replace
from inspect import isawaitable
from types import FrameType
from typing import Any, ParamSpec, TypeVar

from .._core.cancellation.cancel import cancel_requests, causes, now, was_interrupted
from .._core.cancellation.deadlines import PlainDeadline
from .._core.cancellation.frames import has_yielded
from .._core.cancellation.time_limit import TimeLimit
from .._core.errors import UnusedRetryWarning, add_note
from .._core.user_code import call_hook
from . import loop
from .attempts import Attempt, Attempting, Attempts, marks
from .callables import require_repeatable
from .schedule import GAVE_UP, Schedule
from .settings import Settings
from .verdicts import without_waiting

P = ParamSpec("P")
T = TypeVar("T")

_innermost: ContextVar[Block | None] = ContextVar("cleanstop.block", default=None)

_INHERITED = (
    "attempts",
    "wait",
    "budget",
    "on_retry",
    "give_up_after",
    "stop",
    "on_giveup",
    "max_retry_after",
    "default_pace",
)
_HOW = (
    "cleanstop: this was not retried, because Python cannot run a `with` body twice. Inside "
    "`async with retrying(...) as retry:`, write `await retry(fn, *args)`, or "
    "`async for attempt in retry:` and `with attempt:` around the lines to repeat."
)


_HOW_IN_PLAIN_CODE = _HOW.replace("async ", "").replace("await ", "")


class Block:
    """What the async block and the plain one share. Async and plain functions may run under either."""

    def __init__(self, settings: Settings, generator: FrameType | None) -> None:
        self._generator = generator
        self._sync_deadline = time.monotonic() + settings.timeout
        # Each use has its own counters, but the time-out is the block's, once.
        self._settings = replace(settings, timeout=math.inf)
        self._outer = _innermost.get()
        while self._outer is not None and not self._outer._open:
            self._outer = self._outer._outer
        self._loops: list[Attempts] = []  # those that hold a failure
        self._open: bool = True
        self._used = False
        _innermost.set(self)

    def _use(self) -> None:
        if not self._open:
            raise RuntimeError("this `retry` is used after its `with retrying(...)` block has ended")
        self._used = True

    def _begin(self, subject: object) -> Schedule:
        self._use()
        return loop.begin(self._settings, subject)

    def _begin_sync(self, subject: object) -> Schedule:
        self._use()
        schedule = loop.begin_sync(replace(self._settings, async_only=None), subject)
        schedule.deadline = self._sync_deadline
        return schedule

    async def _call_async(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return await self._await_attempts(loop.run(self._begin(fn), fn, args, kwargs))

    def _call_sync(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Retry a plain function. Nothing can interrupt one of its attempts."""
        schedule = self._begin_sync(fn)
        with Attempting(self):
            result = loop.run_sync(schedule, fn, args, kwargs)
        return self._await_attempts(result) if isawaitable(result) else result

    async def _await_attempts(self, attempts: Awaitable[T]) -> T:
        with Attempting(self):
            return await attempts

    def _close(self) -> list[Attempts]:
        """End the block. Returns the loops that were left after a failure."""
        self._open, self._generator = False, None
        if _innermost.get() is self:
            _innermost.set(self._outer)
        left, self._loops = self._loops, []
        for attempts in left:
            attempts.discard_verdict()
        return left

    def _explain_not_retried(self, error: Exception, how: str) -> None:
        add_note(error, how)
        if not self._used:
            warnings.warn(how, UnusedRetryWarning, stacklevel=4)


class RetryBlock(Block):
    """The value of ``async with retrying(...)``. Call it to retry one call, or iterate it to retry a few lines.

    Each use has its own count of attempts, and the policy's ``timeout`` covers the whole block. A cancelled task is
    never retried.

    Examples:
        ```python
        async with retrying(attempts=3) as retry:
            page = await retry(client.get, url)

            async for attempt in retry:
                with attempt:
                    (await client.get(url)).raise_for_status()
        ```
    """

    def __init__(self, settings: Settings, generator: FrameType | None) -> None:
        self._whole = Schedule(settings, "the retrying block", now(), cancel_requests())
        self._limit = TimeLimit(self._whole.deadline, generator) if settings.timeout < math.inf else None
        super().__init__(settings, generator)

    async def __call__(self, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Retry ``fn(*args, **kwargs)``, and return its result or raise its last error. A cancellation ends it."""
        require_repeatable(fn)
        try:
            return await self._call_async(fn, args, kwargs)  # type: ignore[no-any-return]
        except Exception as error:
            loop.shorten_traceback(error)
            raise

    def __aiter__(self) -> AsyncIterator[Attempt]:
        return Attempts(self, self._begin("the retrying block"))

    def _begin(self, subject: object) -> Schedule:
        schedule = super()._begin(subject)
        schedule.deadline = self._whole.deadline
        return schedule

    async def _exit(self, error: BaseException | None) -> None:
        left = self._close()
        if self._limit is not None and self._limit.close(error):
            await self._limit.wait_for_children()
            raise await loop.time_out(self._whole) from error
        if error is None and left:
            await left[0].abandon()
        if not isinstance(error, Exception) or self._whole.cancelled(error, None) or _was_attempted(error):
            return
        if await call_hook(self._settings.retryable, error):
            self._explain_not_retried(error, _HOW)


class SyncRetryBlock(Block):
    """The value of ``with retrying(...)``. Call it to retry one call, or iterate it to retry a few lines.

    Its waits block the thread. ``timeout`` interrupts nothing, but no wait starts that would end after it.

    Examples:
        ```python
        with retrying(attempts=3) as retry:
            page = retry(httpx.get, url)
        ```
    """

    def __init__(self, settings: Settings, generator: FrameType | None) -> None:
        if settings.async_only is not None:
            raise TypeError(f"`with retrying(...)` cannot be used with {settings.async_only}: write `async with`")
        super().__init__(settings, generator)
        self._deadline = PlainDeadline(self._sync_deadline, generator)

    def __call__(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Retry ``fn(*args, **kwargs)``, and return its result or raise its last error."""
        require_repeatable(fn)
        try:
            return self._call_sync(fn, args, kwargs)  # type: ignore[no-any-return]
        except Exception as error:
            loop.shorten_traceback(error)
            raise

    def __iter__(self) -> Iterator[Attempt]:
        return Attempts(self, self._begin_sync("the retrying block"))

    def _exit(self, error: BaseException | None) -> None:
        left = self._close()
        self._deadline.close()
        if error is None and left:
            left[0].abandon_sync()
        if not isinstance(error, Exception) or was_interrupted(error, None) or _was_attempted(error):
            return
        if without_waiting(self._settings.retryable(error), "on"):
            self._explain_not_retried(error, _HOW_IN_PLAIN_CODE)


def _was_attempted(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup) and all(map(_was_attempted, error.exceptions)):
        return True
    notes = (note for link in causes(error) for note in getattr(link, "__notes__", ()))
    return any(str(note).startswith(GAVE_UP) for note in notes)


def open_block() -> Block | None:
    """The innermost block that the caller runs in."""
    block = _innermost.get()
    while block is not None and (not block._open or has_yielded(block._generator)):
        block = block._outer
    return block


def is_attempting(block: Block) -> bool:
    return any(each.block is block and not has_yielded(each.generator) for each in marks())


def inherit(default: Settings) -> Settings:
    """``default`` with what transfers and transports take from the block that they run in."""
    if (block := open_block()) is None:
        return default
    block._used = True
    return replace(default, **{name: getattr(block._settings, name) for name in _INHERITED})
