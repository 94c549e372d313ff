"""Child tasks that never outlive their block.

``task.cancel()`` reaches only the task it names and ignores shields; a task group passes it on to its children
as a cancel scope, which does not. So work that must shield its own clean-up runs in a child.
"""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import anyio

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


def _precedence(error: BaseException) -> tuple[bool, bool]:
    return isinstance(error, anyio.get_cancelled_exc_class()), isinstance(error, Exception)


async def in_child_task(fn: Callable[[], Awaitable[T]]) -> T:
    """Await ``fn()`` where cancellation comes only as a cancel scope. A cancellation outranks its error."""
    values: list[T] = []
    errors: list[Exception] = []

    async def child() -> None:
        try:
            values.append(await fn())
        except Exception as error:
            errors.append(error)

    async with task_group() as group:
        group.start_soon(child)
    if values:
        return values.pop()
    await anyio.lowlevel.checkpoint()
    # With no error either, something cancelled the child alone, as asyncio.run does when it shuts down.
    reraise(errors.pop() if errors else anyio.get_cancelled_exc_class()())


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


async def close_iterator(iterator: object) -> None:
    """Close a user's async iterator now, cancelled or not, rather than leave it to the collector."""
    if (aclose := getattr(iterator, "aclose", None)) is not None:
        with anyio.move_on_after(REMOTE_GRACE, shield=True):
            await aclose()


REMOTE_GRACE = 10.0
"""How long clean-up after a cancellation waits for a remote party."""
