"""Whether a function gets a guard's async wrapper or its plain one."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias, TypeVar

from ..._retry.callables import decorate, may_return_awaitable, name_of, returns_awaitable
from .shared import in_event_loop

F = TypeVar("F", bound=Callable[..., Any])
AsyncF = TypeVar("AsyncF", bound=Callable[..., Awaitable[Any]])
Wrap: TypeAlias = Callable[[Callable[..., Any]], Callable[..., Any]]


def wrap(fn: Any, guard: str, wrap_async: Wrap, wrap_plain: Wrap | None = None) -> Any:
    """Decorate ``fn`` with the wrapper for its kind. A guard without ``wrap_plain`` has to interrupt the call."""

    def choose(fn: Callable[..., Any]) -> Callable[..., Any]:
        if returns_awaitable(fn):
            return wrap_async(fn)
        inner = inspect.unwrap(fn)
        if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
            raise TypeError(
                f"{guard} cannot decorate {name_of(fn)}, a context manager or generator function, which does its "
                "work after it has returned. Guard the calls inside it."
            )
        if not may_return_awaitable(fn):
            if wrap_plain is None:
                raise TypeError(
                    f"{guard} needs an async function, because it cannot interrupt plain code, and {name_of(fn)} is "
                    "a plain one. Make it `async def`, and run what blocks with run_in_thread or run_in_process."
                )
            return wrap_plain(fn)
        if wrap_plain is None or not name_of(fn).endswith("<lambda>"):
            return wrap_async(fn)
        # A guard must let a call in before its result shows what it is, so a lambda is judged by where it is called.
        in_loop, elsewhere = wrap_async(fn), wrap_plain(fn)
        return lambda *args, **kwargs: (in_loop if in_event_loop() else elsewhere)(*args, **kwargs)

    return decorate(fn, choose)


def accepts(fn: Callable[..., Any], count: int) -> bool:
    """Can ``fn`` be called with so many arguments? A hook that cannot would otherwise fail only in an outage."""
    try:
        inspect.signature(fn, follow_wrapped=False).bind(*[None] * count)
    except TypeError:
        return False
    except ValueError:  # a built-in with no signature
        pass
    return True
