"""``concurrently``: one function over many items, a few at a time.

One child task reads the items and starts a task for each. An item takes room from when it is read until its outcome
is taken, which bounds the memory.
"""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Literal, TypeVar, overload

from .._core import units
from .._core.cancel import stop_if_cancelled
from .._core.contexts import asynccontextmanager
from .._core.tasks import Changes, Child, TaskGroup, raise_from_iterator, reraise
from .._core.threads import run_in_thread
from .._core.user_code import IteratorScope

Item = TypeVar("Item")
Value = TypeVar("Value")
Errors = Literal["raise", "continue"]

_AHEAD = 4  # in order, this many times ``limit`` items may be held, so that a slow one does not stop the others
_END = object()


@dataclass(frozen=True, slots=True)
class Outcome(Generic[Item, Value]):
    """The result or error for one item of ``concurrently``.

    Attributes:
        item: The item.
        value: What the function returned, or None if it raised.
        error: What it raised, or None. Only ``errors="continue"`` gives outcomes with an error.
    """

    item: Item
    value: Value
    error: Exception | None = None


@overload
def concurrently(
    fn: Callable[[Item], Awaitable[Value]],
    items: Iterable[Item] | AsyncIterable[Item],
    *,
    limit: int = 16,
    ordered: bool = True,
    errors: Errors = "raise",
) -> AbstractAsyncContextManager[AsyncIterator[Outcome[Item, Value]]]: ...
@overload
def concurrently(
    fn: Callable[[Item], Value],
    items: Iterable[Item] | AsyncIterable[Item],
    *,
    limit: int = 16,
    ordered: bool = True,
    errors: Errors = "raise",
) -> AbstractAsyncContextManager[AsyncIterator[Outcome[Item, Value]]]: ...
def concurrently(
    fn: Callable[[Item], Any],
    items: Iterable[Item] | AsyncIterable[Item],
    *,
    limit: int = 16,
    ordered: bool = True,
    errors: Errors = "raise",
) -> AbstractAsyncContextManager[AsyncIterator[Outcome[Item, Any]]]:
    """Call ``fn(item)`` for each item, ``limit`` at a time, and iterate over an ``Outcome`` for each.

    Leaving the block, by ``break``, an error or a cancellation, cancels the calls under way and waits for them.
    Outcomes that were not taken are dropped.

    Args:
        fn: An async function, or a plain one, which runs as in ``run_in_thread``. An awaitable result is awaited.
        items: Any iterable, plain or async, even an endless one. It is read on the loop, at most ``limit`` items
            ahead of the outcomes taken, or four times that if ``ordered``. A generator is closed when the block ends.
        limit: The most calls at once.
        ordered: Give outcomes in the order of the items. If false, give each as soon as its call ends.
        errors: With ``"raise"``, the first error cancels the other calls. It is raised as itself after the outcomes
            that were ready, or else by leaving the block. With ``"continue"`` it becomes its outcome's ``error``.

    Raises:
        Exception: What ``fn`` raised, or, after the outcomes of the items before, what reading ``items`` raised.
        TypeError, ValueError: An argument is wrong.

    Examples:
        ```python
        async with concurrently(fetch, urls, limit=8) as outcomes:
            async for outcome in outcomes:
                print(outcome.item, outcome.value)
        ```
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function that takes one item, not {type(fn).__name__}")
    if not isinstance(items, Iterable | AsyncIterable) and not hasattr(items, "__getitem__"):
        raise TypeError(f"items must be an iterable or an async iterable, not {type(items).__name__}")
    units.choice(errors, "errors", "raise", "continue")
    return _running(_Outcomes(_as_async(fn), items, units.count(limit, "limit"), ordered, errors))


def _as_async(fn: Callable[[Any], Any]) -> Callable[[Any], Awaitable[Any]]:
    if inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__):
        return fn

    async def in_thread(item: Any) -> Any:
        results: list[Any] = []
        try:
            await run_in_thread(lambda: results.append(fn(item)))
        except BaseException:
            if results and inspect.iscoroutine(results[0]):  # or it would warn that it was never awaited
                results[0].close()
            raise
        return await results[0] if inspect.isawaitable(results[0]) else results[0]

    return in_thread


@asynccontextmanager
async def _running(outcomes: _Outcomes) -> AsyncIterator[_Outcomes]:
    async with outcomes._group:
        outcomes._start(outcomes._read_items, outcomes._reading_ended)
        try:
            yield outcomes
        finally:
            outcomes._close()
    if outcomes._errors:
        reraise(outcomes._errors.pop())


class _Outcomes(AsyncIterator[Outcome[Any, Any]]):
    def __init__(
        self, fn: Callable[[Any], Awaitable[Any]], items: Any, limit: int, ordered: bool, errors: Errors
    ) -> None:
        self._fn = fn
        self._items = items
        self._limit = limit
        self._ordered = ordered
        self._go_on = errors == "continue"
        self._room = limit * _AHEAD if ordered else limit
        self._started = self._finished = self._taken = 0
        self._tasks = 0
        self._ready: dict[int, Outcome[Any, Any]] = {}  # by their turn to be taken
        self._errors: list[BaseException] = []  # at most one
        self._group = TaskGroup(interrupts_body=False)
        self._for_reader = Changes()
        self._for_consumer = Changes()
        self._closed = False

    async def __anext__(self) -> Outcome[Any, Any]:
        await stop_if_cancelled()
        while self._taken not in self._ready and self._tasks and not self._closed:
            await self._for_consumer.wait()
        if self._closed:
            raise RuntimeError("the block of concurrently has ended: take the outcomes inside it")
        if self._taken in self._ready:
            self._taken += 1
            self._for_reader.notify()
            return self._ready.pop(self._taken - 1)
        await stop_if_cancelled()
        if self._errors:
            raise_from_iterator(self._errors.pop())
        raise StopAsyncIteration

    def _close(self) -> None:
        self._closed = True
        self._group.cancel()

    def _start(self, work: Callable[[], Awaitable[Any]], then: Callable[[Child[Any]], None]) -> None:
        def ended(child: Child[Any]) -> None:
            self._tasks -= 1
            then(child)
            self._for_consumer.notify()

        self._tasks += 1
        self._group.start_soon(work, users_code=True, on_end=ended)

    async def _read_items(self) -> None:
        iterator: Any = None
        closing = IteratorScope()
        try:
            is_async = isinstance(self._items, AsyncIterable)
            iterator = aiter(self._items) if is_async else iter(self._items)
            while await self._wait_for_room():
                item = await anext(iterator, _END) if is_async else next(iterator, _END)
                if item is _END:
                    break
                self._start(partial(self._call, item), partial(self._call_ended, self._started, item))
                self._started += 1
        finally:  # a file or a channel stays open: it is the caller's
            await closing.close(iterator if inspect.isgenerator(iterator) or inspect.isasyncgen(iterator) else None)

    def _reading_ended(self, reader: Child[None]) -> None:
        """The calls for the items before an error go on."""
        error = reader.take_error()
        if error is not None and not self._errors:
            self._errors.append(error)

    async def _wait_for_room(self) -> bool:
        while self._started - self._finished >= self._limit or self._started - self._taken >= self._room:
            await self._for_reader.wait()
        await stop_if_cancelled()
        return not self._group.cancelled

    async def _call(self, item: Any) -> Any:
        return None if self._group.cancelled else await self._fn(item)

    def _call_ended(self, number: int, item: Any, call: Child[Any]) -> None:
        error = call.take_error()
        if error is not None and not isinstance(error, Exception):  # Ctrl-C, or an exit
            return self._fail(error)
        if call.cancelled:  # it may have turned its cancellation into this error
            return self._group.cancel()
        if error is not None and not self._go_on:
            return self._fail(error)
        value = None if error is not None else call.value
        self._ready[number if self._ordered else self._finished] = Outcome(item, value, error)
        self._finished += 1
        self._for_reader.notify()

    def _fail(self, error: BaseException) -> None:
        self._errors[:] = [error]
        self._group.cancel()
