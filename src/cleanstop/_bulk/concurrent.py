"""``concurrently``: one function over many items, a few at a time.

One child task reads the items and starts a task for each. An item takes room from when it is read until its outcome
is taken, which bounds the memory.
"""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, cast, overload

import anyio

from .._core import units
from .._core.cancellation.cancel import native_task, stop_if_cancelled
from .._core.cancellation.time_limit import TimeLimit, current_deadline
from .._core.contexts import asynccontextmanager
from .._core.tasks import IteratorScope, in_background, reraise, task_group
from .._core.threads.calls import run_in_thread
from .._transfer.hook_errors import StrayCancellation, as_failure, failing_on_stray_cancellation, raise_from_iterator

if TYPE_CHECKING:
    from anyio.abc import TaskGroup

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
    async with in_background(outcomes._drive):
        try:
            yield outcomes
        finally:
            outcomes._closed = True
            outcomes._stop()
    if outcomes._errors:
        reraise(outcomes._errors.pop())


class _Change:
    """Wakes whoever waits, each time."""

    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    async def wait(self) -> None:
        self._event = self._event or anyio.Event()
        await self._event.wait()

    def notify(self) -> None:
        if self._event is not None:
            self._event.set()
            self._event = None


class _Outcomes(AsyncIterator[Outcome[Any, Any]]):
    def __init__(
        self, fn: Callable[[Any], Awaitable[Any]], items: Any, limit: int, ordered: bool, errors: Errors
    ) -> None:
        self._fn, self._items, self._limit, self._ordered = fn, items, limit, ordered
        self._go_on = errors == "continue"
        self._room = limit * _AHEAD if ordered else limit
        self._started = self._finished = self._taken = 0
        self._ready: dict[int, Outcome[Any, Any]] = {}  # by their turn to be taken
        self._errors: list[Exception] = []  # at most one
        self._limits: set[TimeLimit] = set()
        self._scope: anyio.CancelScope | None = None
        self._for_reader, self._for_consumer = _Change(), _Change()
        self._stopped = self._ended = self._closed = False

    async def __anext__(self) -> Outcome[Any, Any]:
        await stop_if_cancelled()
        while not (self._taken in self._ready or self._ended or self._closed):
            await self._for_consumer.wait()
        if self._closed:
            raise RuntimeError("the block of concurrently has ended: take the outcomes inside it")
        if (outcome := self._ready.pop(self._taken, None)) is not None:
            self._taken += 1
            self._for_reader.notify()
            return outcome
        await stop_if_cancelled()
        if self._errors:
            raise_from_iterator(self._errors.pop())
        raise StopAsyncIteration

    def _stop(self) -> None:
        self._stopped = True
        if self._scope is not None:
            self._scope.cancel()
        for limit in self._limits:
            limit.expire()

    async def _drive(self) -> None:
        try:
            with anyio.CancelScope() as self._scope:
                async with task_group() as group:
                    try:
                        with failing_on_stray_cancellation():
                            await self._start_all(group)
                            while self._finished < self._started:
                                await self._for_reader.wait()
                    except StrayCancellation as error:
                        self._errors[:] = [error]
                    finally:
                        self._stop()
        finally:
            self._ended = True
            self._for_consumer.notify()

    async def _start_all(self, group: TaskGroup) -> None:
        deadline, iterator, closing = current_deadline(), None, IteratorScope()
        try:
            try:
                is_async = isinstance(self._items, AsyncIterable)
                iterator = cast(Any, aiter(self._items) if is_async else iter(self._items))
                while await self._wait_for_room():
                    item = await anext(iterator, _END) if is_async else next(iterator, _END)
                    if item is _END:
                        break
                    self._started += 1
                    group.start_soon(self._call, self._started - 1, item, deadline)
            finally:  # a file or a channel stays open: it is the caller's
                await closing.close(iterator if inspect.isgenerator(iterator) or inspect.isasyncgen(iterator) else None)
        except Exception as error:
            self._errors = self._errors or [error]

    async def _wait_for_room(self) -> bool:
        while self._started - self._finished >= self._limit or self._started - self._taken >= self._room:
            await self._for_reader.wait()
        await stop_if_cancelled()
        return not self._stopped

    async def _call(self, number: int, item: Any, deadline: float) -> None:
        if self._stopped:
            return
        # A call is stopped as by a time-out. On asyncio, the group's scope would cancel its clean-up too.
        with anyio.CancelScope(shield=native_task() is not None):
            self._limits.add(limit := TimeLimit(deadline, timer=False))
            try:
                value = await self._fn(item)
            except BaseException as error:
                self._limits.remove(limit)
                if limit.close(error):
                    await limit.wait_for_children()
                elif isinstance(error, asyncio.CancelledError):
                    self._finish(number, item, None, as_failure(error))
                elif isinstance(error, Exception):
                    self._finish(number, item, None, error)
                else:
                    raise
            else:
                self._limits.remove(limit)
                limit.close(None)
                self._finish(number, item, value, None)

    def _finish(self, number: int, item: Any, value: Any, error: Exception | None) -> None:
        if self._stopped:  # the call may have turned its cancellation into this
            return
        if error is not None and not self._go_on:
            self._errors[:] = [error]
            return self._stop()
        self._ready[number if self._ordered else self._finished] = Outcome(item, value, error)
        self._finished += 1
        self._for_reader.notify()
        self._for_consumer.notify()
