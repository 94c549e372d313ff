"""Child tasks that never outlive their block.

``task.cancel()`` reaches only the task it names and ignores shields; a task group passes it on to its children
as a cancel scope, which does not. So work that must shield its own clean-up runs in a child.
"""

from __future__ import annotations

import asyncio
import inspect
import math
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import anyio

from .cancellation.cancel import native_task
from .cancellation.frames import holding_generator
from .contexts import asynccontextmanager

if TYPE_CHECKING:
    from anyio.abc import TaskGroup

T = TypeVar("T")


@asynccontextmanager
async def task_group() -> AsyncIterator[TaskGroup]:
    """An anyio task group that raises its first error as itself. Ctrl-C comes before errors."""
    errors: list[BaseException] = []
    try:
        async with anyio.create_task_group() as group:
            yield group
    except BaseExceptionGroup as raised:
        errors += sorted(raised.exceptions, key=_precedence)[:1]
    if errors:
        reraise(errors.pop())


@asynccontextmanager
async def in_background(fn: Callable[[], Coroutine[Any, Any, None]]) -> AsyncIterator[None]:
    """Run ``fn()`` in a child task. Leaving the block waits for it, so the body must tell it to end.

    A generator that is dropped is closed by another task, and a task group that it held would then cancel the
    consumer. So in a generator on asyncio, the child is a plain task.
    """
    if native_task() is None or holding_generator(sys._getframe()) is None:
        async with task_group() as group:
            group.start_soon(fn)
            yield
        return
    child = asyncio.create_task(fn())
    try:
        yield
    finally:
        interruption = None
        with anyio.CancelScope(shield=True):
            while not child.done():
                try:
                    await asyncio.wait([child])
                except asyncio.CancelledError as error:
                    interruption = error
        child.result()
        if interruption is not None:
            reraise(interruption)


def _precedence(error: BaseException) -> tuple[bool, bool]:
    return isinstance(error, anyio.get_cancelled_exc_class()), isinstance(error, Exception)


async def despite_cancellation(fn: Callable[[], Awaitable[object]], grace: float) -> None:
    """Await ``fn()``. Once that has begun, a cancellation lets it go on for ``grace`` seconds before it is raised."""
    shield, ended, errors = anyio.CancelScope(shield=True), anyio.Event(), list[Exception]()

    async def child() -> None:
        try:
            with shield:
                await fn()
        except Exception as error:
            errors.append(error)
        finally:
            ended.set()

    await anyio.lowlevel.checkpoint_if_cancelled()
    async with task_group() as group:
        group.start_soon(child)
        try:
            await ended.wait()
        finally:
            shield.deadline = anyio.current_time() + grace
    if errors:
        reraise(errors.pop())


def reraise(error: BaseException) -> NoReturn:
    """Raise an error that was caught earlier, with the context it had and no reference cycle."""
    context = error.__context__
    try:
        raise error
    finally:
        BaseException.__setattr__(error, "__context__", context)
        del error, context


async def call_hook(hook: Callable[..., Any], *args: object) -> Any:
    """Call a user's function, sync or async."""
    result = hook(*args)
    return await result if inspect.isawaitable(result) else result


class IteratorScope:
    """Lets a user's iterator be closed now, cancelled or not, rather than by the collector.

    Make it before the first item is asked for: a generator may hold cancel scopes across its yields, and those
    must lie inside the shield.
    """

    def __init__(self) -> None:
        self._scope = anyio.CancelScope().__enter__()

    async def close(self, iterator: object) -> None:
        with ExitStack() as stack:
            stack.push(self._scope)
            self._scope.shield, self._scope.deadline = True, anyio.current_time() + REMOTE_GRACE
            await _close(iterator)


async def close_iterator(iterator: object) -> None:
    """Close a user's iterator for which no ``IteratorScope`` could be made in advance."""
    if anyio.current_effective_deadline() == -math.inf:
        await IteratorScope().close(iterator)
    else:  # no new scope, since the iterator may have some of its own to leave
        await _close(iterator)


async def _close(iterator: object) -> None:
    if (close := getattr(iterator, "aclose", None) or getattr(iterator, "close", None)) is not None:
        await call_hook(close)


REMOTE_GRACE = 10.0
"""How long clean-up after a cancellation waits for a remote party."""
