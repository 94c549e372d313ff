"""Calls and iterations on the retry loop, taken as leniently as by the libraries that these modules replace."""

from __future__ import annotations

import functools
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterator
from inspect import isawaitable, iscoroutine
from typing import Any, Self, TypeVar

import anyio

from .._core.threads import check_cancelled
from .._core.user_code import IteratorScope
from .._retry import loop
from .._retry.callables import is_async, require_function
from .._retry.settings import Settings
from .._retry.wrappers import Items

T = TypeVar("T")


def retried(fn: Callable[..., Any], settings: Callable[[], Settings]) -> Callable[..., Any]:
    """``fn``, retried. ``settings`` is asked once for each call."""

    async def call(*args: Any, **kwargs: Any) -> Any:
        return await loop.run(loop.begin(settings(), fn), fn, args, kwargs)

    def call_sync(*args: Any, **kwargs: Any) -> Any:
        # Only a coroutine is work still to do. Ray's ObjectRef can be awaited too, but is a result.
        return loop.run_sync(loop.begin_sync(settings(), fn), fn, args, kwargs, pending=iscoroutine)

    return call if is_async(fn) else call_sync


def decorated(fn: Any, settings: Callable[[], Settings]) -> Any:
    if isinstance(fn, staticmethod | classmethod):
        return type(fn)(decorated(fn.__func__, settings))
    require_function(fn, "what is decorated")
    return functools.wraps(fn)(retried(fn, settings))


_END: Any = object()
_ASYNC: Any = object()


class Resuming(Generator[T, None, None]):
    """Both kinds of iterator, since a lambda shows which it makes only when called, and that must wait."""

    def __init__(self, settings: Settings, factory: Callable[[], Any]) -> None:
        self._settings = settings
        self._factory = factory
        self._blocking: Generator[T, None, None] = _blocking(settings, factory)
        self._items: Items[T] | None = None
        self._closed = False

    def send(self, value: None, /) -> T:
        return self._blocking.send(value)

    def throw(self, *error: Any) -> T:
        return self._blocking.throw(*error)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        if self._closed:
            raise StopAsyncIteration
        if self._items is None:
            factory = self._factory
            self._items = Items(self._settings, lambda delivered: _after_async(factory, delivered), 0, None)
        try:
            return await anext(self._items)
        except BaseException:
            await self.aclose()
            raise

    async def aclose(self) -> None:
        """End an ``async for``, and close the iterator under it, cancelled or not."""
        items = self._items
        self._items = None
        self._closed = True
        if items is not None:
            await IteratorScope().close(items.iterator)


def _blocking(settings: Settings, factory: Callable[[], Any]) -> Generator[Any, None, None]:
    schedule = loop.begin_sync(settings, factory)
    iterator: Iterator[Any] | None = None
    delivered = 0

    def step() -> Any:
        nonlocal iterator
        try:
            if iterator is None:
                made = factory()
                if iscoroutine(made) or (isinstance(made, AsyncIterable) and not hasattr(made, "__iter__")):
                    _close(made)
                    return _ASYNC
                iterator = iter(made)
                for _ in range(delivered):
                    check_cancelled()
                    if next(iterator, _END) is _END:
                        return _END
            return next(iterator, _END)
        except BaseException:
            broken = iterator
            iterator = None
            _close(broken)
            raise

    try:
        while (item := loop.run_sync(schedule, step, pending=lambda item: False)) is not _END:
            if item is _ASYNC:  # raised out here, where it is not retried
                raise TypeError("iterable_factory is async, so `for` cannot read it: use `async for`")
            delivered += 1
            yield item
    finally:
        _close(iterator)


def _close(iterator: object) -> None:
    # Only what is ours to end: a file that the factory hands out again must stay open.
    if isinstance(iterator, Generator) or iscoroutine(iterator):
        iterator.close()


async def _after_async(factory: Callable[[], Any], skip: int) -> AsyncGenerator[Any, None]:
    made = factory()
    if isawaitable(made) and not isinstance(made, AsyncIterable):
        made = await made
    is_async = isinstance(made, AsyncIterable)
    iterator = aiter(made) if is_async else iter(made)
    try:
        while (item := await anext(iterator, _END) if is_async else next(iterator, _END)) is not _END:
            if skip:
                skip -= 1
                await anyio.lowlevel.checkpoint()
            else:
                yield item
    finally:
        if isinstance(iterator, AsyncGenerator):
            await iterator.aclose()
        _close(iterator)
