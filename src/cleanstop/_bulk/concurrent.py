"""``concurrently``: one function over many items, a few at a time.

An item takes room from when it is read until its outcome is taken, which bounds the memory.
"""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar, overload

from .._core import units
from .._core.contexts import asynccontextmanager
from .._core.run import Batches, Results, run
from .._core.tasks import reraise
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
    return _running(_as_async(fn), items, units.count(limit, "limit"), ordered, errors)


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
async def _running(
    fn: Callable[[Any], Awaitable[Any]], items: Any, limit: int, ordered: bool, errors: Errors
) -> AsyncIterator[_Outcomes]:
    results = Results[Outcome[Any, Any]](limit * _AHEAD if ordered else limit, ordered=ordered)
    reading_errors: list[Exception] = []

    async def call(item: Any) -> Outcome[Any, Any]:
        return Outcome(item, await fn(item))

    async def work() -> None:
        on_error = (lambda item, error: Outcome(item, None, error)) if errors == "continue" else None
        batches = _one_at_a_time(items, reading_errors)
        await run(batches, call, concurrency=limit, results=results, users_code=True, on_error=on_error)
        if reading_errors:
            reraise(reading_errors.pop())

    outcomes = _Outcomes(results)
    async with results.produced_by(work):
        try:
            yield outcomes
        finally:
            outcomes.closed = True
    if reading_errors:
        reraise(reading_errors.pop())


async def _one_at_a_time(items: Any, errors: list[Exception]) -> Batches[Any]:
    """An error goes into ``errors`` and ends the items, so that the calls for those before it go on."""
    iterator: Any = None
    closing = IteratorScope()
    try:
        try:
            is_async = isinstance(items, AsyncIterable)
            iterator = aiter(items) if is_async else iter(items)
            while (item := await anext(iterator, _END) if is_async else next(iterator, _END)) is not _END:
                yield [item]
        finally:  # a file or a channel stays open: it is the caller's
            await closing.close(iterator if inspect.isgenerator(iterator) or inspect.isasyncgen(iterator) else None)
    except Exception as error:
        errors.append(error)


class _Outcomes(AsyncIterator[Outcome[Any, Any]]):
    def __init__(self, results: Results[Outcome[Any, Any]]) -> None:
        self.closed = False
        self._results = results

    async def __anext__(self) -> Outcome[Any, Any]:
        if self.closed:
            raise RuntimeError("the block of concurrently has ended: take the outcomes inside it")
        return await self._results.take_in_iterator()
