"""Errors from the user's code that would pass for a clean end.

A hook that awaits a task which something else has cancelled raises ``CancelledError``, and a task group ends
without an error when its child does that. ``StopAsyncIteration`` ends an ``async for`` in the same quiet way.
"""

from __future__ import annotations

import asyncio
import math
import traceback
from collections.abc import Iterator
from typing import NoReturn

import anyio

from .._core.cancellation.cancel import cancel_requests
from .._core.contexts import contextmanager
from .._core.errors import CleanstopError, describe
from .._core.tasks import reraise

_NOT_THE_USERS = ("cleanstop", "asyncio", "anyio", "contextlib")


class StrayCancellation(CleanstopError):
    """Code that a transfer called raised ``CancelledError``, though the transfer was not cancelled."""


@contextmanager
def failing_on_stray_cancellation(*, whole_task: bool = True) -> Iterator[None]:
    """Raise ``StrayCancellation`` from a ``CancelledError`` that no enclosing scope asked for.

    Only cancel scopes stop the tasks of a run. So around a ``whole_task``, even ``task.cancel()`` is stray; around
    a part of one it may be a time-out's, and is let through.
    """
    try:
        yield
    except asyncio.CancelledError as error:
        if not whole_task and cancel_requests():
            raise
        raise as_failure(error) from error


def as_failure(error: asyncio.CancelledError) -> StrayCancellation:
    """The failure that a stray ``error`` stands for. One that a scope asked for is raised again."""
    if anyio.current_effective_deadline() == -math.inf:
        reraise(error)
    failure = StrayCancellation(
        f"{_origin(error)} raised {describe(error)}, though the run was not cancelled. Something else cancelled "
        "a task or future that it awaited; if that one is shared, await it through asyncio.shield."
    )
    failure.__cause__ = error
    return failure


def _origin(error: BaseException) -> str:
    names = [
        frame.f_code.co_qualname
        for frame, _ in traceback.walk_tb(error.__traceback__)
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _NOT_THE_USERS
    ]
    if len(names) > 1:
        return f"{names[-1]}, called through {names[0]},"
    return names[0] if names else "A transfer"


def raise_from_iterator(error: Exception) -> NoReturn:
    """Raise ``error`` in ``__anext__``, wrapped as an async generator would wrap it if it means "the end"."""
    if isinstance(error, StopAsyncIteration):
        raise RuntimeError("a hook raised StopAsyncIteration") from error
    reraise(error)
