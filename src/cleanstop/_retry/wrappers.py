"""Retries of what is more than one call: an iteration, and the entering of a context manager."""

from __future__ import annotations

import sys
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import AsyncContextDecorator, ContextDecorator
from dataclasses import replace
from functools import partial
from inspect import isawaitable
from typing import Any, Generic, Self, TypeAlias, TypeVar

import anyio

from .._core.cancel import cancel_requests, now
from .._core.frames import holding_generator
from .._core.user_code import IteratorScope, close_iterator
from . import loop
from .callables import name_of
from .loop import shorten_traceback
from .settings import Settings

T = TypeVar("T")
Factory: TypeAlias = Callable[[Any], AsyncIterable[T] | Iterable[T] | Awaitable[AsyncIterable[T] | Iterable[T]]]

_END: Any = object()


class Items(Generic[T]):
    def __init__(self, settings: Settings, factory: Factory[T], start: Any, cursor: Callable[[T], Any] | None) -> None:
        self._schedule = loop.begin(replace(settings, until=None), factory)
        self._factory = factory
        self._cursor = cursor
        self._position = start  # without a cursor, a count of items
        self._ended = False
        self.iterator: AsyncIterator[T] | Iterator[T] | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        await anyio.lowlevel.checkpoint()
        if self._ended:
            raise StopAsyncIteration
        if now() >= self._schedule.deadline:  # items that are always ready give a scope nothing to interrupt
            raise await loop.time_out(self._schedule)
        self._schedule.requests = cancel_requests()
        item: T = await loop.run(self._schedule, self._next)
        if item is _END:
            self._ended = True
            raise StopAsyncIteration
        if self._cursor is None:
            self._position += 1
            return item
        self._position = self._cursor(item)
        self._ended = self._position is None
        self._start_afresh()
        return item

    def _start_afresh(self) -> None:
        """An export may have any number of pages, so only ``timeout`` is for them all."""
        deadline = self._schedule.deadline
        self._schedule = loop.begin(self._schedule.settings, self._factory)
        self._schedule.deadline = deadline

    async def _next(self) -> T:
        if self.iterator is None:
            made: Any = self._factory(self._position)
            if isawaitable(made) and not isinstance(made, AsyncIterable):  # a database cursor may be both
                made = await made
            self.iterator = aiter(made) if isinstance(made, AsyncIterable) else iter(made)
        try:
            return (
                await anext(self.iterator, _END)
                if isinstance(self.iterator, AsyncIterator)
                else next(self.iterator, _END)
            )
        except BaseException:
            broken = self.iterator
            self.iterator = None
            await IteratorScope().close(broken)
            raise


class Iteration(Generic[T]):
    def __init__(self, settings: Settings, factory: Factory[T], start: Any, cursor: Callable[[T], Any] | None) -> None:
        self._begin = partial(Items, settings, factory, start, cursor)

    async def __aenter__(self) -> AsyncIterator[T]:
        if hasattr(self, "_items"):
            raise RuntimeError("the result of policy.iterate() can be entered once. Call iterate again.")
        self._items = self._begin()
        # A generator that is dropped is closed by another task, which cannot leave a scope of this one.
        self._close = close_iterator if holding_generator(sys._getframe(1)) else IteratorScope().close
        return self._items

    async def __aexit__(self, *exc_info: object) -> None:
        self._items._ended = True
        await self._close(self._items.iterator)


def wrap_manager(fn: Callable[..., Any], kind: str, wrap: Callable[[Any], Callable[..., Any]]) -> Callable[..., Any]:
    """``fn``, whose managers are entered under the decorator ``wrap``. Each attempt has a new one."""

    def enter(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        manager = fn(*args, **kwargs)
        return manager, manager.__enter__()

    async def enter_async(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        manager = fn(*args, **kwargs)
        return manager, await manager.__aenter__()

    attempt, make = (enter_async, _AsyncManager) if kind == "async" else (enter, _Manager)
    attempt.__qualname__ = name_of(fn)
    retried = wrap(attempt)
    return lambda *args, **kwargs: make(partial(retried, *args, **kwargs))


class _Entering:
    def __init__(self, enter: Callable[[], Any]) -> None:
        self._enter = enter
        self._entered: list[Any] = []

    def _recreate_cm(self) -> Self:
        """As a decorator, contextlib asks for one of these for each call."""
        return type(self)(self._enter)


class _Manager(_Entering, ContextDecorator):
    def __enter__(self) -> Any:
        try:
            manager, value = self._enter()
        except Exception as error:
            shorten_traceback(error)
            raise
        self._entered.append(manager)
        return value

    def __exit__(self, *exc_info: object) -> Any:
        return self._entered.pop().__exit__(*exc_info)


class _AsyncManager(_Entering, AsyncContextDecorator):
    async def __aenter__(self) -> Any:
        try:
            manager, value = await self._enter()
        except Exception as error:
            shorten_traceback(error)
            raise
        self._entered.append(manager)
        return value

    async def __aexit__(self, *exc_info: object) -> Any:
        return await self._entered.pop().__aexit__(*exc_info)
