"""``fallback``: a spare result in place of an error."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from types import CoroutineType
from typing import Any, ParamSpec, Protocol, TypeVar, overload

from .._core.cancel import stop_if_cancelled
from .._core.errors import describe
from .._retry.callables import is_async, name_of, require_function
from .._retry.classify import On, Predicate, classifier, transient
from .base import Watch, accepts, checked_name, loop_if_not_cancelled, report, start_watch, wrap

P = ParamSpec("P")
T = TypeVar("T")
S = TypeVar("S")
S_co = TypeVar("S_co", covariant=True)


class Fallback(Protocol[S_co]):
    """What ``fallback`` returns: a decorator that adds the handler's result type to the function's."""

    @overload
    def __call__(self, fn: Callable[P, Awaitable[T]], /) -> Callable[P, Coroutine[Any, Any, T | S_co]]: ...
    @overload
    def __call__(self, fn: Callable[P, T], /) -> Callable[P, T | S_co]: ...
    def __call__(self, fn: Callable[..., Any], /) -> Callable[..., Any]:
        """Decorate an async or plain function."""


@overload
def fallback(
    handler: Callable[..., Awaitable[S]], *, on: On = ..., with_args: bool = ..., name: str | None = ...
) -> Fallback[S]: ...
@overload
def fallback(
    handler: Callable[..., S], *, on: On = ..., with_args: bool = ..., name: str | None = ...
) -> Fallback[S]: ...
def fallback(
    handler: Callable[..., Any], *, on: On = transient, with_args: bool = False, name: str | None = None
) -> Fallback[Any]:
    """Decorate an async or plain function to return ``handler(error)`` in place of an error.

    The handler is never called after a cancellation, even one that the function turned into an error.

    Args:
        handler: Makes the result. It may be async if the function is. What it raises comes through.
        on: The errors to replace, as for ``retrying``.
        with_args: Call ``handler(error, *args, **kwargs)``, with the arguments of the call.
        name: Its name in logs and metrics. By default, the function's name.

    Raises:
        TypeError: ``handler`` is async and the function is plain.

    Examples:
        ```python
        @fallback(lambda error, key: cache.get(key), with_args=True)
        async def look_up(key): ...
        ```
    """
    require_function(handler, "handler")
    if not isinstance(with_args, bool):
        raise TypeError(f"with_args must be True or False, not {with_args!r}")
    if not with_args and not accepts(handler, 1):
        raise TypeError(
            f"handler must take the error as its one argument, and {name_of(handler)} does not. To give it the "
            "call's arguments too, pass with_args=True."
        )
    return partial(_decorate, handler, classifier(on), with_args, checked_name(name))  # unlike a closure, it pickles


def _decorate(
    handler: Callable[..., Any], matches: Predicate, with_args: bool, name: str | None, function: Any, /
) -> Any:
    def replaces(error: Exception, watch: Watch, called: str) -> bool:
        if watch.cancelled(error) or not matches(error):
            return False
        message = "%s failed (%s); using its fallback"
        report("fallback", message, called, describe(error), level=logging.INFO, guard=called, error=error)
        return True

    def wrap_async(fn: Callable[..., Any], first: Awaitable[Any] | None = None) -> Callable[..., Any]:
        called = name or name_of(fn)

        async def guarded(*args: Any, **kwargs: Any) -> Any:
            uncancelled = loop_if_not_cancelled() is not None
            if not uncancelled and first is None:
                await stop_if_cancelled()
            watch = start_watch(uncancelled)
            try:
                return await (fn(*args, **kwargs) if first is None else first)
            except Exception as error:
                if not replaces(error, watch, called):
                    raise
                spare = handler(error, *args, **kwargs) if with_args else handler(error)
                return await spare if inspect.isawaitable(spare) else spare

        return guarded

    def wrap_plain(fn: Callable[..., Any]) -> Callable[..., Any]:
        called = name or name_of(fn)
        if is_async(handler) and not name_of(fn).endswith("<lambda>"):
            raise _needs_plain_handler(fn)

        def guarded(*args: Any, **kwargs: Any) -> Any:
            watch = start_watch()
            try:
                result = fn(*args, **kwargs)
            except Exception as error:
                if not replaces(error, watch, called):
                    raise
                spare = handler(error, *args, **kwargs) if with_args else handler(error)
                if type(spare) is CoroutineType:
                    spare.close()
                    raise _needs_plain_handler(fn) from error
                return spare
            return wrap_async(fn, result)(*args, **kwargs) if type(result) is CoroutineType else result

        return guarded

    return wrap(function, "fallback", wrap_async, wrap_plain)


def _needs_plain_handler(fn: object) -> TypeError:
    return TypeError(f"handler must be a plain function, since {name_of(fn)} is one and cannot await it")
