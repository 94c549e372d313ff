"""The blocking transfers."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

import cleanstop

from .._core.threads.bridge import run_blocking

_P = ParamSpec("_P")
_T = TypeVar("_T")
_BLOCKING = "This is the blocking form: call it without ``await``. Ctrl-C cancels it."


def _blocking(fn: Callable[_P, Coroutine[Any, Any, _T]]) -> Callable[_P, _T]:
    @functools.wraps(fn, assigned=("__name__", "__qualname__", "__annotations__"))
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        return run_blocking(functools.partial(fn, *args, **kwargs))

    summary, _, rest = (inspect.getdoc(fn) or "").partition("\n\n")
    call.__doc__ = "\n\n".join([summary, _BLOCKING, rest])
    return call


download = _blocking(cleanstop.download)
ingest = _blocking(cleanstop.ingest)
upload = _blocking(cleanstop.upload)
