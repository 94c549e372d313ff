"""Blocking work in bulk."""

from __future__ import annotations

from collections.abc import AsyncIterable, Awaitable, Callable, Coroutine, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, ParamSpec, TypeVar, overload

from .._bulk import concurrent
from .._bulk.concurrent import Errors, Outcome
from .._core.portal import Portal, blocking_block, run_blocking

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Item = TypeVar("_Item")


@overload
def concurrently(
    fn: Callable[[_Item], Awaitable[_T]],
    items: Iterable[_Item] | AsyncIterable[_Item],
    *,
    limit: int = 16,
    ordered: bool = True,
    errors: Errors = "raise",
) -> AbstractContextManager[Iterator[Outcome[_Item, _T]]]: ...
@overload
def concurrently(
    fn: Callable[[_Item], _T],
    items: Iterable[_Item] | AsyncIterable[_Item],
    *,
    limit: int = 16,
    ordered: bool = True,
    errors: Errors = "raise",
) -> AbstractContextManager[Iterator[Outcome[_Item, _T]]]: ...
def concurrently(
    fn: Callable[[_Item], Any],
    items: Iterable[_Item] | AsyncIterable[_Item],
    *,
    limit: int = 16,
    ordered: bool = True,
    errors: Errors = "raise",
) -> AbstractContextManager[Iterator[Outcome[_Item, Any]]]:
    """Call ``fn(item)`` for each item, ``limit`` at a time, and iterate over an ``Outcome`` for each.

    Leaving the block, by ``break``, an error or Ctrl-C, cancels the calls under way and waits for them.

    Args:
        fn: A plain function, which runs in threads and may call ``check_cancelled()``, or an async one.
        items: Any iterable. It is read lazily, in another thread. A generator is closed when the block ends.
        limit: The most calls at once.
        ordered: Give outcomes in the order of the items. If false, give each as soon as its call ends.
        errors: With ``"raise"``, the first error cancels the other calls and is raised as itself. With
            ``"continue"`` it becomes its outcome's ``error``.

    Raises:
        Exception: What ``fn`` raised, or what reading ``items`` raised.
        TypeError, ValueError: An argument is wrong.
    """
    block = concurrent.concurrently(fn, items, limit=limit, ordered=ordered, errors=errors)
    return blocking_block(block, Portal.iterate)


@overload
def run_in_process(fn: Callable[_P, Coroutine[Any, Any, _T]], /, *args: _P.args, **kwargs: _P.kwargs) -> _T: ...
@overload
def run_in_process(fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> _T: ...
def run_in_process(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function in a new Python process and return its result.

    Ctrl-C kills the process and those that it started, removes their temp files, and is then raised.

    Args:
        fn: Any function that cloudpickle can send. An async one runs on asyncio.
        *args: Its arguments, which are copied.
        **kwargs: Its keyword arguments, which are copied.

    Raises:
        Exception: What ``fn`` raised, with the other process's traceback at the end of its causes.
        ProcessError: The process died, or could not load the call or send its outcome.
        TypeError: ``fn`` or an argument cannot be pickled.
    """
    from .._bulk import process  # it loads cloudpickle

    return run_blocking(lambda: process.run_in_process(fn, *args, **kwargs))
