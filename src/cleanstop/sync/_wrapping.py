"""Make the blocking form of an async function or context manager, with its signature and docstring."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, ParamSpec, TypeVar

from .._core.threads.bridge import run_blocking
from .._core.threads.portal import Portal, blocking_block

P = ParamSpec("P")
T = TypeVar("T")
W = TypeVar("W")

_FUNCTION = "This is the blocking form: call it without ``await``. Ctrl-C cancels it."
_MANAGER = """This is the blocking form: write ``with`` and ``for``, and no ``await``. Ctrl-C cancels it.
The work runs in another thread, so it goes on while the caller computes.
A forked process, such as a DataLoader's worker, must open a block of its own."""


def blocking_function(fn: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    @functools.wraps(fn, assigned=("__name__", "__qualname__", "__annotations__"))
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return run_blocking(functools.partial(fn, *args, **kwargs))

    call.__doc__ = _docstring(fn, _FUNCTION)
    return call


def blocking_manager(
    fn: Callable[P, AbstractAsyncContextManager[T]], wrap: Callable[[Portal, T], W], returns: object
) -> Callable[P, AbstractContextManager[W]]:
    """``wrap`` is as for ``blocking_block``. ``returns`` is the return type that ``help`` shows."""

    @functools.wraps(fn, assigned=("__name__", "__qualname__"))
    def call(*args: P.args, **kwargs: P.kwargs) -> AbstractContextManager[W]:
        return blocking_block(fn(*args, **kwargs), wrap)

    call.__doc__ = _docstring(fn, _MANAGER)
    call.__annotations__ = fn.__annotations__ | {"return": returns}
    vars(call)["__signature__"] = inspect.signature(fn).replace(return_annotation=returns)
    return call


def _docstring(fn: object, note: str) -> str:
    summary, _, rest = (inspect.getdoc(fn) or "").partition("\n\n")
    return "\n\n".join([summary, note, rest])
