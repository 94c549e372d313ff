"""Users' functions: what kind a decorator was given, and what a predicate answers.

Plain predicates are answered on the spot, so only a policy that has an async one needs an event loop.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
import sys
from collections.abc import Awaitable, Callable, Generator, Iterable, Iterator, Mapping
from inspect import isawaitable
from types import CoroutineType
from typing import Any, TypeAlias

from .._core import contexts

_MANAGER_CODE = {
    decorator(print).__code__: kind
    for module in (contextlib, contexts)
    for decorator, kind in ((module.contextmanager, "sync"), (module.asynccontextmanager, "async"))
}


def _layers(fn: Any) -> Iterator[Any]:
    """``fn``, and what it calls if it is a partial or a callable object."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    yield fn
    if not inspect.isroutine(fn) and not isinstance(fn, type):
        yield type(fn).__call__


def is_async(fn: object) -> bool:
    return callable(fn) and any(map(inspect.iscoroutinefunction, _layers(fn)))


def returns_awaitable(fn: Callable[..., Any]) -> bool:
    """Is ``fn`` async, or annotated so that it can be treated as if it were?"""
    return is_async(fn) or _annotated_to_return(fn, "Awaitable|Coroutine")


def _annotated_to_return(fn: Callable[..., Any], names: str) -> bool:
    returns = str(_annotations(next(_layers(fn))).get("return"))
    return re.match(rf"(<class ')?[\w.]*\b({names})\b", returns) is not None


def _annotations(fn: object) -> Mapping[str, object]:
    try:
        return getattr(fn, "__annotations__", {})
    except Exception:  # from Python 3.14 they are evaluated only now, and may name what is not defined yet
        if sys.version_info < (3, 14):
            raise
        else:
            import annotationlib

            return annotationlib.get_annotations(inspect.unwrap(fn), format=annotationlib.Format.STRING)


def may_return_awaitable(fn: Callable[..., Any]) -> bool:
    """For a plain function: is it a lambda, a wrapper of an async one, or annotated to return an awaitable?"""
    inner = next(_layers(fn))
    return (
        getattr(inner, "__name__", None) == "<lambda>"
        or is_async(inspect.unwrap(inner))
        or _annotated_to_return(fn, "Awaitable|Coroutine|Future|Task")
    )


def manager_kind(fn: Callable[..., Any]) -> str | None:
    """``"sync"`` or ``"async"`` if ``fn`` is under ``@contextmanager`` or its twin, or is annotated to return one."""
    if returns_awaitable(fn):
        return None
    for layer in _layers(fn):
        layer = inspect.unwrap(layer, stop=lambda each: getattr(each, "__code__", None) in _MANAGER_CODE)
        code = getattr(layer, "__code__", None)
        if code in _MANAGER_CODE:
            return _MANAGER_CODE[code]
    if _annotated_to_return(fn, "(Abstract)?AsyncContextManager"):
        return "async"
    return "sync" if _annotated_to_return(fn, "(Abstract)?ContextManager") else None


def name_of(fn: object) -> str:
    inner = next(_layers(fn))
    return str(getattr(inner, "__qualname__", type(inner).__qualname__))


def require_function(fn: object, argument: str) -> None:
    """Refuse what cannot be called afresh for each attempt."""
    if inspect.iscoroutine(fn):
        fn.close()  # spares the user a second message, that it was never awaited
        raise TypeError(
            f"{argument} must be a function, not the coroutine from calling {fn.__qualname__}(), which can run "
            f"only once. Pass {fn.__name__} itself, and its arguments after it."
        )
    if not callable(fn):
        raise TypeError(f"{argument} must be a function, not {fn!r}")


def require_repeatable(fn: object) -> None:
    require_function(fn, "fn")
    if any(inspect.isgeneratorfunction(f) or inspect.isasyncgenfunction(f) for f in _layers(fn)):
        raise TypeError(
            f"{name_of(fn)} is a generator function, which fails only after it has returned. Use "
            "`async with policy.iterate(factory) as items`, which carries on after the items already delivered. "
            "On a context manager, put this decorator above `@contextmanager`."
        )


def decorate(fn: Any, wrap: Callable[[Any], Callable[..., Any]]) -> Any:
    """``wrap(fn)`` with ``fn``'s name and signature, also above ``@staticmethod`` or ``@classmethod``."""
    if isinstance(fn, staticmethod | classmethod):
        return type(fn)(decorate(fn.__func__, wrap))
    require_repeatable(fn)
    # A callable object's attributes are its state, not metadata to copy.
    return functools.update_wrapper(wrap(fn), fn, updated=("__dict__",) if inspect.isroutine(fn) else ())


Verdict: TypeAlias = bool | Awaitable[bool]


class _Pending:
    """An ``any`` or ``all`` that has met an awaitable. Unlike a coroutine, it can close that without being started."""

    def __init__(self, first: Awaitable[object], rest: Iterator[object], decisive: bool) -> None:
        self.first = first
        self._rest = rest
        self._decisive = decisive

    def __await__(self) -> Generator[Any, None, bool]:
        return self._finish().__await__()

    async def _finish(self) -> bool:
        if bool(await self.first) is self._decisive:
            return self._decisive
        verdict = _until_decisive(self._rest, self._decisive)
        return verdict if isinstance(verdict, bool) else await verdict


def any_of(answers: Iterable[object]) -> Verdict:
    return _until_decisive(iter(answers), decisive=True)


def all_of(answers: Iterable[object]) -> Verdict:
    return _until_decisive(iter(answers), decisive=False)


def _until_decisive(answers: Iterator[object], decisive: bool) -> Verdict:
    for answer in answers:
        if type(answer) is not bool and isawaitable(answer):
            return _Pending(answer, answers, decisive)
        if bool(answer) is decisive:
            return decisive
    return not decisive


def without_waiting(answer: object, argument: str) -> bool:
    """The answer of the predicate ``argument``, for code that cannot await. An awaitable must not pass for true."""
    if type(answer) is not bool and isawaitable(answer):
        discard(answer)
        raise TypeError(
            f"`{argument}` is async, so it works only in a retry policy that is used from async code. Make the "
            "retried function `async def`, or the predicate a plain function."
        )
    return bool(answer)


def discard(answer: object) -> None:
    """Give up an answer that will not be awaited, which would otherwise warn of that."""
    while isinstance(answer, _Pending):
        answer = answer.first
    if isinstance(answer, CoroutineType):
        answer.close()
