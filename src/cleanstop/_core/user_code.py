"""The one way to run users' hooks and iterators, so that they are cancelled as in a plain task.

In the caller's own task they simply run. Our child tasks are stopped by cancel scopes, which would cancel each
``await`` of a ``finally`` too. So there, users' async code gets a child of its own.
"""

from __future__ import annotations

import inspect
import math
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable
from contextlib import ExitStack
from typing import Any, Generic, TypeVar

import anyio

from .tasks import REMOTE_GRACE, Changes, Child, in_our_child

T = TypeVar("T")

_YIELD_EVERY = 0.002  # seconds; an iterator whose items are always ready would hold the loop


async def call_hook(hook: Callable[..., Any], *args: object) -> Any:
    """Call a user's function, sync or async."""
    result = hook(*args)
    return await awaited(result) if inspect.isawaitable(result) else result


async def awaited(awaitable: Awaitable[T]) -> T:
    """Await what a user's function has returned."""
    if in_our_child():
        return await Child(lambda: awaitable, users_code=True).result()
    return await awaitable


class UserIterator(Generic[T]):
    """Reads a user's async iterable in one child task, since a generator may hold scopes across its yields.

    Its owner must await ``aclose``. An item is asked for only when ``take`` wants it, or, after that, while the items
    that are held weigh less than ``ahead``. ``convert`` gets each before the next is made.
    """

    def __init__(
        self,
        items: AsyncIterable[Any],
        convert: Callable[[Any], T] = lambda item: item,
        *,
        ahead: int = 0,
        weigh: Callable[[T], int] = lambda item: 1,
    ) -> None:
        self._convert = convert
        self._iterator = aiter(items)
        self._ahead = ahead
        self._weigh = weigh
        self._ready: deque[T] = deque()
        self._weight = 0
        self._has_been_asked = False
        self._wanted = False
        self._closing = False
        self._in_users_code = False
        self._changes = Changes()
        self._child = Child(self._run, users_code=True, on_end=lambda _: self._changes.notify())

    async def take(self) -> list[T]:
        """The items that are ready, at least one. At the end, none; or the iterator's error is raised."""
        self._has_been_asked = True
        self._wanted = not self._ready
        self._changes.notify()
        while not self._ready and not self._child.done:
            await self._changes.wait()
        if not self._ready:
            self._child.raise_error()
            if self._child.cancelled:
                await self._child.result()  # raises the cancellation, which must not pass for the end
        items = list(self._ready)
        self._ready.clear()
        self._weight = 0
        return items

    async def aclose(self) -> None:
        """Stop the iterator and wait for its clean-up, even when cancelled. Raises what that clean-up raises."""
        if self._child.done:  # an error that it met while reading ahead concerns nobody
            return
        self._closing = True
        self._changes.notify()
        if self._in_users_code:
            self._child.cancel()
        await self._child.wait_out()
        self._child.raise_error()

    async def _run(self) -> None:
        scope = IteratorScope()
        try:
            await self._read_all()
        finally:
            await scope.close(self._iterator)

    async def _read_all(self) -> None:
        yielded_at = time.monotonic()
        while (step := await self._next_step()) is not None:
            self._in_users_code = True
            try:
                item = self._convert(await step)
            except StopAsyncIteration:
                return
            finally:
                self._in_users_code = False
            self._ready.append(item)
            self._weight += self._weigh(item)
            self._wanted = False
            self._changes.notify()
            if time.monotonic() - yielded_at > _YIELD_EVERY:
                await anyio.lowlevel.cancel_shielded_checkpoint()
                yielded_at = time.monotonic()

    async def _next_step(self) -> Awaitable[Any] | None:
        """Wait until an item is needed. None if no more are."""
        try:
            while not (self._wanted or self._closing or (self._has_been_asked and self._weight < self._ahead)):
                await self._changes.wait()
        except anyio.get_cancelled_exc_class() as cancellation:
            if self._child.cancelled or not inspect.isasyncgen(self._iterator):
                raise
            # A time-out or task group that the generator holds across its yield. It is the generator's to handle.
            return self._iterator.athrow(cancellation)
        if self._closing or self._child.cancelled:
            return None
        return anext(self._iterator)


async def one_by_one(items: AsyncIterable[T]) -> AsyncGenerator[T]:
    """A user's items, none of them read before it is needed. Close this with ``aclosing``."""
    iterator = UserIterator[T](items)
    try:
        while ready := await iterator.take():
            yield ready[0]
    finally:
        await iterator.aclose()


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
            self._scope.shield = True
            self._scope.deadline = anyio.current_time() + REMOTE_GRACE
            await _close(iterator)


async def close_iterator(iterator: object) -> None:
    """Close a user's iterator for which no ``IteratorScope`` could be made in advance."""
    if anyio.current_effective_deadline() == -math.inf:
        await IteratorScope().close(iterator)
    else:  # no new scope, since the iterator may have some of its own to leave
        await _close(iterator)


async def _close(iterator: object) -> None:
    close = getattr(iterator, "aclose", None) or getattr(iterator, "close", None)
    if close is not None:
        await call_hook(close)
