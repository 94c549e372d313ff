"""The retry loop, for async and for blocking code. Every decision is the ``Schedule``'s."""

from __future__ import annotations

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from inspect import isawaitable, iscoroutinefunction
from math import inf
from types import CoroutineType, GeneratorType
from typing import Any, TypeVar, overload

import anyio

from .._core.cancel import cancel_requests, native_task, stop_if_cancelled
from .._core.errors import ResultRejected
from .._core.frames import PlainDeadline
from .._core.tasks import reraise
from .._core.threads import check_cancelled, pause
from .._core.time_limit import TimeLimit
from .._core.user_code import call_hook
from .callables import Verdict, discard, name_of, without_waiting
from .schedule import RetryEvent, Schedule
from .settings import Settings, StopEvent

S = TypeVar("S", bound=Schedule)
T = TypeVar("T")

_POLL_SECONDS = 0.05
_never_awaitable: set[type] = set()  # types of results seen so far, since `isawaitable` is slow


@overload
def begin(settings: Settings, subject: object) -> Schedule: ...
@overload
def begin(settings: Settings, subject: object, kind: type[S]) -> S: ...
def begin(settings: Settings, subject: object, kind: type[Schedule] = Schedule) -> Schedule:
    """The schedule of an async call that starts now."""
    if settings.budget is not None:
        settings.budget._earn()
    running = asyncio._get_running_loop()  # native_task() and now(), without their calls: every call passes here
    task = None if running is None else asyncio.current_task(running)
    if running is None or task is None:
        return kind(settings, subject, anyio.current_time())
    return kind(settings, subject, running.time(), task.cancelling())


def begin_sync(settings: Settings, subject: object, kind: type[Schedule] = Schedule) -> Schedule:
    if settings.budget is not None:
        settings.budget._earn()
    return kind(settings, subject, time.monotonic(), 0, True)


def run(schedule: Schedule, fn: Callable[..., Any], args: Any = (), kwargs: Any = None) -> Awaitable[Any]:
    """Await ``fn(*args, **kwargs)`` until it succeeds or ``schedule`` gives up."""
    return attempts(schedule, fn, args, kwargs or {})


async def within(
    deadline: float, work: Callable[[], Awaitable[T]], timed_out: Callable[[BaseException], Exception]
) -> T:
    """Await ``work()``. At ``deadline``, cancel it and raise what ``timed_out`` makes of the cancellation."""
    limit = TimeLimit(deadline)
    try:
        result = await work()
    except BaseException as error:
        if not limit.close(error):
            raise
        await limit.wait_for_children()
        raise timed_out(error) from error
    limit.close(None)
    return result


async def attempts(schedule: Schedule, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """``run``, for a decorator. It is one coroutine, since each more would cost every call."""
    settings = schedule.settings
    total_limit = None if settings.timeout == inf else TimeLimit(schedule.deadline)
    try:
        if schedule.requests:
            await asyncio.sleep(0)  # a request that is still undelivered must not pass for an old one
        while True:
            always_retry = False  # a time-out or a rejected result, retried whatever `on` says
            failure: list[Exception]
            limit = None if settings.attempt_timeout == inf else TimeLimit.after(settings.attempt_timeout)
            try:
                result = fn(*args, **kwargs)
                if type(result) is CoroutineType or isawaitable(result):
                    result = await result
            except BaseException as error:
                # A list, to hand the error on, so that this frame does not hold it during the wait.
                if limit is not None and limit.close(error):
                    await limit.wait_for_children()
                    always_retry = True
                    failure = [schedule.attempt_timed_out(error)]
                elif isinstance(error, Exception):
                    failure = [error]
                else:
                    raise
            else:
                if limit is not None:
                    limit.close(None)
                if settings.until is None:
                    break
                accepted = settings.until(result)
                if type(accepted) is not bool and isawaitable(accepted):
                    accepted = await accepted
                if accepted:
                    break
                always_retry = True
                failure = [_rejected(schedule, result)]
                del result
            schedule.record_call(args, kwargs)
            with schedule:
                wait = await after_failure(schedule, failure.pop(), always=always_retry)
                del failure, limit
                await (asyncio if native_task() else anyio).sleep(wait)  # anyio's holds two more frames for each task
                await stop_if_cancelled()  # on asyncio, a scope does not interrupt a sleep that has just ended
    except BaseException as error:
        if total_limit is not None and total_limit.close(error):
            await total_limit.wait_for_children()
            schedule.record_call(args, kwargs)
            raise await time_out(schedule) from error
        shorten_traceback(error)
        raise
    if total_limit is not None:
        total_limit.close(None)
    return result


def shorten_traceback(error: BaseException) -> None:
    """Drop the retry loop's frames between the one that has caught ``error`` and the user's code."""
    first = error.__traceback__
    if first is not None:
        rest = first.tb_next
        while rest is not None and (
            rest.tb_frame.f_globals.get("__package__") == __package__ or rest.tb_frame.f_code is reraise.__code__
        ):
            rest = rest.tb_next
        first.tb_next = rest


async def time_out(schedule: Schedule) -> TimeoutError:
    """Give up because ``timeout`` has passed. Returns the error to raise."""
    error = schedule.timed_out(sys.exception())
    await report_give_up(schedule)
    return error


async def report_give_up(schedule: Schedule) -> None:
    """Call ``on_giveup`` if the schedule has given up, once."""
    event = schedule.unreported
    schedule.unreported = None
    settings = schedule.settings
    if event is not None and settings.on_giveup is not None:
        schedule.settings = replace(settings, on_giveup=None)
        await _hook(event.error, settings.on_giveup, event)
        schedule.settings = settings  # only now: if `timeout` interrupts the hook, that is no second give-up


async def after_failure(schedule: Schedule, error: Exception, *, always: bool) -> float:
    """Run the hooks and return the time to sleep, or raise ``error`` to give up."""
    try:
        if schedule.cancelled(error, sys.exception()):
            reraise(error)
        event = await decide(schedule, error, always or schedule.retryable(error))
        return await before_retry(schedule, error, event)
    finally:
        del error  # its traceback holds this frame: a cycle, which would keep the attempt's memory


async def decide(schedule: Schedule, error: Exception, retryable: Verdict) -> RetryEvent | None:
    """``schedule.decide``, once an async ``on`` has answered."""
    try:
        if not isinstance(retryable, bool):
            pending = retryable
            retryable = bool(await _hook(error, lambda: pending))
            await stop_if_cancelled()
            if schedule.cancelled(None, None):  # and the predicate swallowed it
                reraise(error)
        return schedule.decide(error, retryable=retryable)
    finally:
        discard(retryable)  # if a cancellation came before it was awaited
        del error


async def before_retry(schedule: Schedule, error: Exception, event: RetryEvent | None) -> float:
    """Run the hooks and return the time to sleep. With no ``event``, or if the hooks end the call, raise ``error``."""
    settings = schedule.settings
    try:
        if settings.cleanup is not None:
            await _hook(error, settings.cleanup)
        if event is not None and settings.on_retry is not None:
            await _hook(error, settings.on_retry, event)
        if event is not None and (settings.cleanup or settings.on_retry):
            await stop_if_cancelled()
            if schedule.cancelled(None, None):  # and a hook swallowed it
                event = None
        wait = None if event is None else _unless_stopped(schedule, event)
        if wait is not None:
            if settings.stop is None:
                return wait
            await _wait_for(settings.stop, wait)
            await stop_if_cancelled()
            if schedule.cancelled(None, None):  # at the very moment that the wait ended
                reraise(anyio.get_cancelled_exc_class()())
            if not _stopped_in_wait(schedule, error):
                return 0.0
        await report_give_up(schedule)
        reraise(error)
    finally:
        del error, event


def _unless_stopped(schedule: Schedule, event: RetryEvent) -> float | None:
    """Announce the retry and return its wait, unless it has become too late while the hooks ran."""
    why = schedule.obstacle(event.wait)
    if why is None:
        return schedule.announce(event)
    schedule.give_up(event.error, why)
    return None


def _stopped_in_wait(schedule: Schedule, error: Exception) -> bool:
    stop = schedule.settings.stop
    if stop is None or not stop.is_set():
        return False
    schedule.attempt -= 1  # the one that was announced does not start
    schedule.give_up(error, "`stop` is set")
    return True


async def _wait_for(stop: StopEvent, seconds: float) -> None:
    with anyio.move_on_after(seconds):
        wait = getattr(stop, "wait", None)
        if iscoroutinefunction(wait):
            with suppress(RuntimeError):  # it belongs to another loop
                await wait()
        while not stop.is_set():  # a thread's event cannot wake a loop
            await anyio.sleep(_POLL_SECONDS)


async def _hook(error: Exception, hook: Callable[..., object], *args: object) -> object:
    try:
        return await call_hook(hook, *args)
    except Exception as failure:
        if failure is not error and failure.__context__ is None:
            BaseException.__setattr__(failure, "__context__", error)
        raise


def run_sync(
    schedule: Schedule,
    fn: Callable[..., Any],
    args: Any = (),
    kwargs: Any = None,
    pending: Callable[[Any], bool] = isawaitable,
) -> Any:
    """Call ``fn`` until it succeeds or ``schedule`` gives up. If its result is ``pending``, go on async."""
    settings = schedule.settings
    handling = sys.exception()
    kwargs = kwargs or {}
    deadline = None if settings.timeout == inf else PlainDeadline(schedule.deadline)
    try:
        while True:
            try:
                result = fn(*args, **kwargs)
            except Exception as error:
                schedule.record_call(args, kwargs)
                if schedule.cancelled(error, handling):
                    raise
                wait = _after_sync_failure(schedule, error)
                if wait is None:
                    raise
            else:
                if type(result) not in _never_awaitable and _is_awaitable(result) and pending(result):
                    return _go_on_async(schedule, [result], fn, args, kwargs)
                if settings.async_only is not None:
                    refuse_async_only(settings, schedule.subject)
                if settings.until is None or without_waiting(settings.until(result), "until"):
                    return result
                rejected = [_rejected(schedule, result)]
                schedule.record_call(args, kwargs)
                wait = _after_sync_failure(schedule, rejected[0], always=True)
                if wait is None:
                    raise rejected.pop()
                del result, rejected
            with schedule:
                pause(wait)
    finally:
        if deadline is not None:
            deadline.close()


def _is_awaitable(result: object) -> bool:
    if isawaitable(result):
        return True
    kind = type(result)
    # Among generators and proxies, some instances are awaitable and others not.
    if kind is not GeneratorType and result.__class__ is kind and len(_never_awaitable) < 256:
        _never_awaitable.add(kind)
    return False


def _after_sync_failure(schedule: Schedule, error: Exception, *, always: bool = False) -> float | None:
    refuse_async_only(schedule.settings, schedule.subject)
    retryable = always or without_waiting(schedule.retryable(error), "on")
    return before_sync_retry(schedule, error, schedule.decide(error, retryable=retryable))


def before_sync_retry(schedule: Schedule, error: Exception, event: RetryEvent | None) -> float | None:
    """Run the hooks and return the time to sleep, or None to give up."""
    settings = schedule.settings
    try:
        if settings.cleanup is not None:
            _sync_hook(settings.cleanup)
        if event is not None:
            check_cancelled()
            if settings.on_retry is not None:
                _sync_hook(settings.on_retry, event)
        wait = None if event is None else _unless_stopped(schedule, event)
        if wait is not None:
            if settings.stop is None:
                return wait
            pause(wait, until=settings.stop.is_set)
            if not _stopped_in_wait(schedule, error):
                return 0.0
    except BaseException:
        schedule.refund()
        raise
    schedule.refund()
    event = schedule.unreported
    schedule.unreported = None
    if event is not None and settings.on_giveup is not None:
        _sync_hook(settings.on_giveup, event)
    return None


def _sync_hook(hook: Callable[..., object], *args: object) -> None:
    result = hook(*args)
    if isinstance(result, CoroutineType):
        result.close()
        raise TypeError("a plain function cannot be retried with an async hook: make it `async def`")


def refuse_async_only(settings: Settings, fn: object) -> None:
    argument = settings.async_only
    if argument is not None:
        raise TypeError(
            f"{name_of(fn)} is a plain function, so it cannot be retried with {argument}. Make it `async def`, or "
            "if it returns an awaitable, annotate it so."
        )


async def _go_on_async(
    so_far: Schedule, first: list[Awaitable[Any]], fn: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """A plain function has returned an awaitable, ``first``: await it, and retry from here on as for an async one."""
    schedule = Schedule(so_far.settings, so_far.subject, anyio.current_time(), cancel_requests())
    schedule.attempt = so_far.attempt
    schedule.spent = so_far.spent
    try:
        return await run(schedule, lambda *args, **kwargs: first.pop() if first else fn(*args, **kwargs), args, kwargs)
    finally:
        if first and isinstance(first[0], CoroutineType):
            first[0].close()


def _rejected(schedule: Schedule, result: object) -> Exception:
    return ResultRejected(f"`until` did not accept the result of {schedule.name}", result)
