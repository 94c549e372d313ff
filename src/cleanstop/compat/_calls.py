"""Functions on the retry loop, taken as leniently as the libraries that these modules stand in for take them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from inspect import iscoroutine
from typing import Any

from .._retry import loop
from .._retry.callables import is_async, require_function
from .._retry.settings import Settings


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
