"""Sees the steps of a task, and of every task that it spawns.

Tasks are told apart by a context variable, which children inherit. Nothing here adds a turn to the
event loop, so the code under test is scheduled as it would be without us.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator
from contextvars import Context, ContextVar
from typing import Any

import anyio

from .._core.contexts import contextmanager

_listener: ContextVar[Callable[[], None]] = ContextVar("cleanstop.testing.steps")


def on_asyncio() -> bool:
    """Whether the running loop is asyncio's or uvloop's, rather than trio's."""
    return anyio.get_cancelled_exc_class() is asyncio.CancelledError


@contextmanager
def watch_steps(listener: Callable[[], None]) -> Iterator[None]:
    """Call `listener`, from outside any task, before and after each step of this task and its children."""
    token = _listener.set(listener)
    try:
        with _tap_asyncio() if on_asyncio() else _tap_trio(listener):
            yield
    finally:
        _listener.reset(token)


class _CallSoon:
    """Stands in for `loop.call_soon`, through which every task step passes.

    A task factory would also see them, but anyio starts tasks differently when it meets one that it
    does not know.
    """

    def __init__(self, original: Callable[..., asyncio.Handle]) -> None:
        self.original = original
        self.users = 0

    def __call__(self, callback: Any, *args: Any, context: Context | None = None) -> asyncio.Handle:
        listener = context.get(_listener) if context is not None else None
        if listener is None or not isinstance(getattr(callback, "__self__", None), asyncio.Task):
            return self.original(callback, *args, context=context)

        def step() -> None:
            listener()
            callback(*args)
            listener()

        return self.original(step, context=context)


@contextmanager
def _tap_asyncio() -> Iterator[None]:
    loop: Any = asyncio.get_running_loop()
    if not isinstance(loop.call_soon, _CallSoon):
        loop.call_soon = _CallSoon(loop.call_soon)
    tap = loop.call_soon
    tap.users += 1
    try:
        yield
    finally:
        tap.users -= 1
        if not tap.users:
            del loop.call_soon


@contextmanager
def _tap_trio(listener: Callable[[], None]) -> Iterator[None]:
    import trio

    class Tap(trio.abc.Instrument):
        def before_task_step(self, task: trio.lowlevel.Task) -> None:
            if task.context.get(_listener) is listener:
                listener()

        after_task_step = before_task_step

    tap = Tap()
    trio.lowlevel.add_instrument(tap)
    try:
        yield
    finally:
        trio.lowlevel.remove_instrument(tap)
