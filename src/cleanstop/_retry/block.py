"""``with retrying(...) as retry`` and ``for attempt in retry``, async or plain: the loop around the caller's lines."""

from __future__ import annotations

import math
import sys
import time
import warnings
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextvars import ContextVar
from dataclasses import replace
from inspect import isawaitable
from types import FrameType, TracebackType
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import anyio

from .._core.cancel import cancel_requests, causes, in_loop, now, stop_if_cancelled, was_cancelled, was_interrupted
from .._core.errors import UnusedRetryWarning, add_note
from .._core.frames import PlainDeadline, has_yielded, holding_generator
from .._core.tasks import reraise
from .._core.threads import pause
from .._core.time_limit import TimeLimit
from .._core.user_code import call_hook
from . import loop
from .callables import discard, require_repeatable, without_waiting
from .schedule import GAVE_UP, RetryEvent, Schedule
from .settings import Settings

P = ParamSpec("P")
T = TypeVar("T")


if TYPE_CHECKING:
    pass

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
        seconds = self._attempts.schedule.settings.attempt_timeout
        if seconds < math.inf:
            self._limit = TimeLimit.after(seconds, generator)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        self._marked.__exit__()
        schedule = self._attempts.schedule
        timed_out = self._limit is not None and self._limit.close(error)
        if timed_out:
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
            if self.cancelled(error, error):
                raise
            wait = loop.before_sync_retry(self.schedule, error, event)
            if wait is None:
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
        self._open = False
        self._generator = None
        if _innermost.get() is self:
            _innermost.set(self._outer)
        left = self._loops
        self._loops = []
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
    block = open_block()
    if block is None:
        return default
    block._used = True
    return replace(default, **{name: getattr(block._settings, name) for name in _INHERITED})
