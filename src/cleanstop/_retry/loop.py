"""The retry loop, for async and for blocking code. Every decision is the ``Schedule``'s."""

from __future__ import annotations

import asyncio
import math
import sys
import time
from collections.abc import Awaitable, Callable
from functools import partial
from inspect import isawaitable
from types import CoroutineType
from typing import Any, TypeVar, overload

import anyio

from .._core.cancel import cancel_requests, native_task, stop_if_cancelled
from .._core.errors import ResultRejected
from .._core.tasks import call_hook, reraise
from .._core.threads.stop import check_cancelled, pause
from .._core.time_limit import TimeLimit
from .callables import name_of
from .schedule import RetryEvent, Schedule
from .settings import Settings

S = TypeVar("S", bound=Schedule)
T = TypeVar("T")


@overload
def begin(settings: Settings, subject: object) -> Schedule: ...
@overload
def begin(settings: Settings, subject: object, kind: type[S]) -> S: ...
def begin(settings: Settings, subject: object, kind: type[Schedule] = Schedule) -> Schedule:
    """The schedule of an async call that starts now."""
    if settings.budget is not None:
        settings.budget._earn()
    running = asyncio._get_running_loop()  # native_task() and now(), without their calls: every call passes here
    if running is None or (task := asyncio.current_task(running)) is None:
        return kind(settings, subject, anyio.current_time())
    return kind(settings, subject, running.time(), task.cancelling())


def begin_sync(settings: Settings, subject: object) -> Schedule:
    if settings.budget is not None:
        settings.budget._earn()
    return Schedule(settings, subject, time.monotonic(), sync=True)


def run(schedule: Schedule, fn: Callable[..., Any], args: Any = (), kwargs: Any = None) -> Awaitable[Any]:
    """Await ``fn(*args, **kwargs)`` until it succeeds or ``schedule`` gives up."""
    return runner(schedule.settings)(schedule, fn, args, kwargs or {})


def runner(settings: Settings) -> Callable[[Schedule, Callable[..., Any], Any, Any], Awaitable[Any]]:
    """What ``run`` would call, for a decorator to look up once."""
    return _attempts if settings.timeout == math.inf else _in_time


def _in_time(schedule: Schedule, fn: Callable[..., Any], args: Any, kwargs: Any) -> Awaitable[Any]:
    return within(schedule.deadline, partial(_attempts, schedule, fn, args, kwargs), schedule.timed_out)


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


async def _attempts(schedule: Schedule, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    settings = schedule.settings
    if schedule.requests:
        await asyncio.sleep(0)  # a request that is still undelivered must not pass for an old one
    while True:
        ours = False  # a time-out or a rejected result, retried whatever `on` says
        failure: list[Exception]
        limit = None if settings.attempt_timeout == math.inf else TimeLimit.after(settings.attempt_timeout)
        try:
            result = fn(*args, **kwargs)
            if type(result) is CoroutineType or isawaitable(result):
                result = await result
        except BaseException as error:
            # A list, to hand the error on, so that this frame does not hold it during the wait.
            if limit is not None and limit.close(error):
                await limit.wait_for_children()
                ours, failure = True, [schedule.attempt_timed_out(error)]
            elif isinstance(error, Exception):
                failure = [error]
            else:
                raise
        else:
            if limit is not None:
                limit.close(None)
            if settings.until is None or settings.until(result):
                return result
            ours, failure = True, [_rejected(schedule, result)]
            del result
        with schedule:
            wait = await after_failure(schedule, failure.pop(), always=ours)
            del failure, limit
            await (asyncio if native_task() else anyio).sleep(wait)  # anyio's holds two more frames for each task
            await stop_if_cancelled()  # on asyncio, a scope does not interrupt a sleep that has just ended


async def after_failure(schedule: Schedule, error: Exception, *, always: bool) -> float:
    """Run the hooks and return the time to sleep, or raise ``error`` to give up."""
    try:
        if schedule.cancelled(error, sys.exception()):
            reraise(error)
        return await before_retry(schedule, error, schedule.decide(error, always=always))
    finally:
        del error


async def before_retry(schedule: Schedule, error: Exception, event: RetryEvent | None) -> float:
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
        if event is None:
            reraise(error)
        return schedule.announce(event)
    finally:
        del error, event


async def _hook(error: Exception, hook: Callable[..., object], *args: object) -> None:
    try:
        await call_hook(hook, *args)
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
    while True:
        try:
            result = fn(*args, **(kwargs or {}))
        except Exception as error:
            if schedule.cancelled(error, handling) or (wait := _after_sync_failure(schedule, error)) is None:
                raise
        else:
            if pending(result):
                return _go_on_async(schedule, [result], lambda: fn(*args, **(kwargs or {})))
            refuse_async_only(settings, schedule.subject)
            if settings.until is None or settings.until(result):
                return result
            rejected = [_rejected(schedule, result)]
            if (wait := _after_sync_failure(schedule, rejected[0], always=True)) is None:
                raise rejected.pop()
            del result, rejected
        with schedule:
            pause(wait)


def _after_sync_failure(schedule: Schedule, error: Exception, *, always: bool = False) -> float | None:
    settings = schedule.settings
    refuse_async_only(settings, schedule.subject)
    event = schedule.decide(error, always=always)
    try:
        if settings.cleanup is not None:
            _sync_hook(settings.cleanup)
        if event is None:
            return None
        check_cancelled()
        if settings.on_retry is not None:
            _sync_hook(settings.on_retry, event)
    except BaseException:
        schedule.refund()
        raise
    return schedule.announce(event)


def _sync_hook(hook: Callable[..., object], *args: object) -> None:
    if isinstance(result := hook(*args), CoroutineType):
        result.close()
        raise TypeError("a plain function cannot be retried with an async hook: make it `async def`")


def refuse_async_only(settings: Settings, fn: object) -> None:
    if (argument := settings.async_only) is not None:
        raise TypeError(
            f"{name_of(fn)} is a plain function, so it cannot be retried with {argument}. Make it `async def`, or "
            "if it returns an awaitable, annotate it so."
        )


async def _go_on_async(so_far: Schedule, first: list[Awaitable[Any]], again: Callable[[], Any]) -> Any:
    schedule = Schedule(so_far.settings, so_far.subject, anyio.current_time(), cancel_requests())
    schedule.attempt, schedule.spent = so_far.attempt, so_far.spent
    try:
        return await run(schedule, lambda: first.pop() if first else again())
    finally:
        if first and isinstance(first[0], CoroutineType):
            first[0].close()


def _rejected(schedule: Schedule, result: object) -> Exception:
    return ResultRejected(f"`until` did not accept the result of {schedule.name}", result)
