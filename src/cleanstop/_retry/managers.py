"""``@retrying`` on a function that makes a context manager: the entering is retried, and never the body."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AsyncContextDecorator, ContextDecorator
from functools import partial
from typing import Any, Self

from .callables import name_of
from .loop import shorten_traceback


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
