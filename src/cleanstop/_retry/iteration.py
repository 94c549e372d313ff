"""``policy.iterate``: an iteration that is made anew after a failure, and goes on where it was."""

from __future__ import annotations

import sys
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Iterator
from dataclasses import replace
from inspect import isawaitable
from typing import Any, Generic, Self, TypeAlias, TypeVar

import anyio

from .._core.cancellation.cancel import cancel_requests, now
from .._core.cancellation.frames import holding_generator
from .._core.user_code import IteratorScope, close_iterator
from . import loop
from .settings import Settings

T = TypeVar("T")
Factory: TypeAlias = Callable[[int], AsyncIterable[T] | Iterable[T] | Awaitable[AsyncIterable[T] | Iterable[T]]]

_END: Any = object()


class Items(Generic[T]):
    def __init__(self, settings: Settings, factory: Factory[T]) -> None:
        self._schedule = loop.begin(replace(settings, until=None), factory)
        self._factory = factory
        self._delivered = 0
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
        self._delivered += 1
        return item

    async def _next(self) -> T:
        if self.iterator is None:
            made: Any = self._factory(self._delivered)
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
            broken, self.iterator = self.iterator, None
            await IteratorScope().close(broken)
            raise


class Iteration(Generic[T]):
    def __init__(self, settings: Settings, factory: Factory[T]) -> None:
        self._settings = settings
        self._factory = factory

    async def __aenter__(self) -> AsyncIterator[T]:
        if hasattr(self, "_items"):
            raise RuntimeError("the result of policy.iterate() can be entered once. Call iterate again.")
        self._items = Items(self._settings, self._factory)
        # A generator that is dropped is closed by another task, which cannot leave a scope of this one.
        self._close = close_iterator if holding_generator(sys._getframe(1)) else IteratorScope().close
        return self._items

    async def __aexit__(self, *exc_info: object) -> None:
        self._items._ended = True
        await self._close(self._items.iterator)
