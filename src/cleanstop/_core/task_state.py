"""What an asyncio task waits for, and which cancel scopes a task is in.

No library makes this public. Every private name that we use for it is in this file, and tests pin each. If one
moves, the answers become "nothing" and "none", and a time-out becomes a plain ``task.cancel()``.
"""

from __future__ import annotations

import asyncio
import functools
import gc
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import AsyncGeneratorType, CoroutineType
from typing import Any, TypeAlias

Task: TypeAlias = "asyncio.Task[Any]"


def waiter_of(task: Task) -> asyncio.Future[Any] | None:
    """The future that ``task`` is suspended on; None if it is ready to run."""
    return getattr(task, "_fut_waiter", None)


def anyio_thread_of(task: Task) -> asyncio.Future[Any] | None:
    """The outcome of the thread that ``task`` waits for in ``anyio.to_thread``, which is not always its waiter."""
    link: Any = task.get_coro()
    while link is not None:
        frame = getattr(link, "cr_frame", None)
        if frame is not None and frame.f_code.co_name == "run_sync_in_worker_thread":
            outcome = frame.f_locals.get("future")
            return outcome if asyncio.isfuture(outcome) else None
        link = _awaited_by(link)
    return None


def _awaited_by(link: object) -> object:
    for name in ("cr_await", "ag_await", "gi_yieldfrom"):
        if hasattr(link, name):
            return getattr(link, name)
    # A step of an async generator, or a coroutine's `__await__`, has no attribute for what it wraps.
    return next((each for each in gc.get_referents(link) if isinstance(each, CoroutineType | AsyncGeneratorType)), None)


def awaited_tasks(task: Task) -> Iterator[Task]:
    """The unfinished tasks that ``task.cancel()`` would cancel too: those it awaits, alone or by ``gather``."""
    pending = [waiter_of(task)]
    seen = set()
    while pending:
        future = pending.pop()
        if future is None or future.done() or future in seen:
            continue
        seen.add(future)
        if isinstance(future, asyncio.Task):
            yield future
            pending.append(waiter_of(future))
        else:
            pending += getattr(future, "_children", ())


def scope_of(task: Task) -> Any:
    """The innermost cancel scope of ``task``, or None."""
    try:
        state = sys.modules["anyio._backends._asyncio"]._task_states.get(task)
        return None if state is None else state.cancel_scope
    except (KeyError, AttributeError):
        return None


def shields(task: Task, outer_scope: Any = None) -> list[Any]:
    """The shields that ``task`` is in, innermost first, not counting ``outer_scope`` and those around it."""
    return [scope for scope in _asyncio_scopes(task, outer_scope) if scope.shield]


def _asyncio_scopes(task: Task, outer_scope: Any = None) -> Iterator[Any]:
    scope = scope_of(task)
    while scope is not None and scope is not outer_scope:
        yield scope
        scope = getattr(scope, "_parent_scope", None)


def _trio_scopes(task: object) -> Iterator[Any]:
    status = getattr(task, "_cancel_status", None)
    while (scope := getattr(status, "_scope", None)) is not None:
        yield scope
        status = getattr(status, "parent", None)


def current_task() -> Any:
    """The running task, of asyncio or trio."""
    loop = asyncio._get_running_loop()
    return sys.modules["trio"].lowlevel.current_task() if loop is None else asyncio.current_task(loop)


class Position:
    """The current task, and the cancel scopes that it is in at this moment."""

    __slots__ = ("_scopes", "task")

    def __init__(self) -> None:
        self.task = current_task()
        on_trio = asyncio._get_running_loop() is None
        self._scopes = list(_trio_scopes(self.task) if on_trio else _asyncio_scopes(self.task))

    def is_cancelled(self) -> bool:
        for scope in self._scopes:
            if scope.cancel_called or scope.shield:
                return bool(scope.cancel_called)
        return False

    def deadline(self) -> float:
        """The nearest deadline of these scopes, and of those that the task was started in."""
        deadline = math.inf
        for scope in self._scopes:
            deadline = min(deadline, scope.deadline)
            if scope.shield:
                return deadline
        parent = parents.get(self.task)
        return deadline if parent is None else min(deadline, parent.deadline())


parents: dict[object, Position] = {}
"""Where each of our child tasks was started. They are outside its cancel scopes, but retries heed their deadlines."""


def stop_anyio_thread(task: Task, outer_scope: Any, timed_out: Callable[[], bool]) -> list[Task]:
    """If ``task`` waits in ``anyio.to_thread``, have ``from_thread.check_cancelled`` raise where ``timed_out()``.

    Returns the tasks that the thread waits for in ``from_thread.run``. The thread watches a cancel scope, but really
    cancelling that would cancel every later ``await`` too.
    """
    scope = scope_of(task)
    if scope is None or scope is outer_scope or len(shields(task, outer_scope)) > scope.shield:
        return []
    with suppress(AttributeError, TypeError):
        if scope.shield and scope._parent_scope is not None:
            scope = scope._parent_scope
        if not hasattr(scope, "seen_by_threads"):
            scope.__class__ = _seen_by_threads(scope.__class__, timed_out)
        return list(_started_by_thread(scope))
    return []


@functools.cache
def _seen_by_threads(kind: Any, timed_out: Callable[[], bool]) -> type:
    def cancel_called(scope: Any) -> bool:
        return kind.cancel_called.fget(scope) or (asyncio._get_running_loop() is None and timed_out())

    return type(
        kind.__name__, (kind,), {"__slots__": (), "seen_by_threads": True, "cancel_called": property(cancel_called)}
    )


def _started_by_thread(scope: Any) -> Iterator[Task]:
    for task in scope._tasks:
        if getattr(task.get_coro(), "__qualname__", "").endswith("run_async_from_thread.<locals>.task_wrapper"):
            yield task
    for child in scope._child_scopes:
        if not child.shield:
            yield from _started_by_thread(child)
