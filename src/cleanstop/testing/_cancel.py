"""Cancel a call at each of its suspension points in turn.

A `Trial` is one run of the call. It counts the steps that `watch_steps` reports, and at the chosen one cancels the call
in one of the `available_ways`.
"""

from __future__ import annotations

import asyncio
import gc
import inspect
import operator
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterator
from contextlib import suppress
from contextvars import Context, ContextVar
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import anyio
import anyio.lowlevel

from .._core.contexts import contextmanager

# Threads and sockets make some runs shorter than others, so one run that ends early proves little.
_MISSES = 3
# A failing sibling takes two turns of the loop to cancel us. Without a run-up of that length, the first
# suspension points would be out of its reach.
_RUN_UP = 2
_REASON = "a cleanstop.testing trial"

_listener: ContextVar[Callable[[], None]] = ContextVar("cleanstop.testing.steps")


async def cancel_everywhere(fn: Callable[[], Awaitable[object]], check: Callable[[], object]) -> int:
    """Test that code cleans up when cancelled: run `fn()` many times, cancelling it at each suspension point in turn.

    Each point is tried as the task suspends and again as it is about to wake, and the points of tasks
    that `fn` spawns count too. On asyncio the ways are `task.cancel()` once, `task.cancel()` at every
    step until the call ends (which reaches into its clean-up), `asyncio.timeout`, an
    `asyncio.TaskGroup` sibling failing, and an anyio cancel scope. On trio it is a cancel scope.

    Args:
        fn: The async function to test, without arguments. It must be able to finish when left alone.
        check: A function, async or plain, that raises if something was left behind. It is called at the moment a
            cancelled call ends, with the garbage collector off, and also after each run that finished first.

    Returns:
        The number of runs that were cancelled.

    Raises:
        AssertionError: `fn` swallowed a cancellation.
        Exception: What `fn` or `check` raised, with a note of how and where the run was cancelled.

    Examples:
        ```python
        def no_files_left():
            assert not list(folder.iterdir())


        await cancel_everywhere(lambda: process(folder), no_files_left)
        ```
    """
    cancelled = 0
    for name, way in available_ways().items():
        for trial in each_point(fn, check, name):
            await way(trial)
            await trial.conclude()
            cancelled += trial.started and trial.cancelled
    return cancelled


def each_point(fn: Callable[[], Awaitable[object]], check: Callable[[], object], way: str) -> Iterator[Trial]:
    """Yield a trial for point 0, 1, 2, ... until runs end first. Run each before taking the next."""
    misses = 0
    for point in count():
        trial = Trial(fn, check, partial(operator.le, point), f"{way} at point {point}")
        yield trial
        misses = 0 if trial.fired else misses + 1
        if misses == _MISSES:
            return


@dataclass(eq=False)
class Trial:
    """Calls `fn`, cancels it at the first moment for which `due` is true, then calls `check`.

    A moment is the instant before or after a step of the call's tasks; they are numbered from 0.
    """

    fn: Callable[[], Awaitable[object]]
    check: Callable[[], object]
    due: Callable[[int], bool]
    label: str

    fired: bool = False
    delivered: bool = False  # set once `fn` has no honest way left to return normally
    started: bool = False
    ended: bool = False
    cancelled: bool = False

    _moments: int = 0
    _cancel: Callable[[], object] | None = None
    _repeat: bool = False
    _error: BaseException | None = None

    def fire(self) -> None:
        """Cancel the call now, unless it has ended."""
        if self._cancel is not None and not self.ended and (self._repeat or not self.fired):
            self.fired = True
            self._cancel()

    def deliver(self) -> None:
        """Record that the cancellation has reached the call's task."""
        if not self.ended:
            self.delivered = True

    async def call(self, cancel: Callable[[], object], *, repeat: bool = False) -> None:
        """Run `fn` in this task. Only a cancellation comes out; errors are kept for `conclude`."""
        self._cancel = cancel
        self._repeat = repeat
        collecting = gc.isenabled()
        gc.disable()
        try:
            with watch_steps(self._on_moment):
                for _ in range(_RUN_UP):
                    await anyio.lowlevel.checkpoint()
                self.started = True
                await _Watched(self.fn(), self.deliver)
        except BaseException as error:
            self.ended = True
            if not _is_cancellation(error):
                self._error = error
                return
            self.cancelled = True
            if self.started:
                with anyio.CancelScope(shield=True):
                    await self._run_check()
            raise
        finally:
            self.ended = True
            if collecting:
                gc.enable()

    async def conclude(self) -> None:
        """Raise if the call or `check` failed. A call that outran its cancellation is checked here."""
        if self._error is None and self.started and not self.cancelled:
            if self.delivered:
                raise AssertionError(f"The call swallowed its cancellation and returned ({self.label}).")
            await self._run_check()
        if self._error is not None:
            outcome = "Cancelled by" if self.fired else "The call ended before"
            self._error.add_note(f"{outcome} {self.label}.")
            raise self._error
        if self.cancelled and not self.fired:
            raise AssertionError(f"The call raised a cancellation that nobody asked for ({self.label}).")

    async def _run_check(self) -> None:
        try:
            result = self.check()
            if inspect.isawaitable(result):
                await result
        except BaseException as error:  # pytest.fail() raises no Exception
            self._error = error

    def _on_moment(self) -> None:
        if self.fired or self.due(self._moments):
            self.fire()
        self._moments += 1


def _is_cancellation(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(_is_cancellation(leaf) for leaf in error.exceptions)
    return isinstance(error, anyio.get_cancelled_exc_class() | KeyboardInterrupt)


class _Watched:
    """Awaits something, and reports when our cancel scope's exception is sent into it.

    A cancelled scope does not oblige a call to raise, as it may have no checkpoint left. Having been
    handed the exception does.
    """

    def __init__(self, awaitable: Awaitable[object], on_cancel: Callable[[], None]) -> None:
        self._awaitable = awaitable
        self._on_cancel = on_cancel

    def __await__(self) -> Generator[Any, Any, None]:
        steps = self._awaitable.__await__()
        resume: Callable[[Any], Any] = steps.send
        value: Any = None
        while True:
            try:
                request = resume(value)
            except StopIteration:
                return
            try:
                value = yield request
                resume = steps.send
                error = getattr(value, "error", None)  # trio sends its errors
            except BaseException as thrown:
                resume = steps.throw
                value = thrown
                error = thrown
            if isinstance(error, BaseException) and _REASON in str(error):
                self._on_cancel()


# A way runs one trial, and absorbs the cancellation that it caused.
Way = Callable[[Trial], Coroutine[Any, Any, None]]


def available_ways() -> dict[str, Way]:
    """The ways that the running loop offers, by name."""
    if not on_asyncio():
        return {"a cancel scope": _scope}
    return {
        "task.cancel()": _in_own_task(_once),
        "task.cancel() again and again": _in_own_task(_repeatedly),
        "asyncio.timeout": _in_own_task(_timeout),
        "a TaskGroup sibling failing": _in_own_task(_sibling),
        "a cancel scope": _in_own_task(_scope),
    }


def _in_own_task(way: Way) -> Way:
    async def run(trial: Trial) -> None:
        # A group ignores its child's cancellation, and passes on the caller's.
        async with asyncio.TaskGroup() as group:
            group.create_task(way(trial))

    return run


async def _once(trial: Trial, *, repeat: bool = False) -> None:
    task = asyncio.current_task()
    assert task is not None

    def cancel() -> None:
        task.cancel()
        trial.deliver()

    await trial.call(cancel, repeat=repeat)


async def _repeatedly(trial: Trial) -> None:
    await _once(trial, repeat=True)


async def _timeout(trial: Trial) -> None:
    loop = asyncio.get_running_loop()

    def expire() -> None:
        timeout.reschedule(loop.time() - 1)
        loop.call_soon(trial.deliver)  # queued straight behind the time-out's own callback

    with suppress(TimeoutError):
        async with asyncio.timeout(None) as timeout:
            await trial.call(expire)


class _SiblingFailed(Exception):
    pass


async def _sibling(trial: Trial) -> None:
    go = asyncio.Event()

    async def fail() -> None:
        await go.wait()
        raise _SiblingFailed

    try:
        async with asyncio.TaskGroup() as group:
            sibling = group.create_task(fail())
            sibling.add_done_callback(lambda _: trial.deliver())
            await trial.call(go.set)
            sibling.cancel()
    except* _SiblingFailed:
        pass


async def _scope(trial: Trial) -> None:
    with anyio.CancelScope() as scope:
        await trial.call(lambda: scope.cancel(_REASON))


def on_asyncio() -> bool:
    """Whether the running loop is asyncio's or uvloop's, rather than trio's."""
    return anyio.get_cancelled_exc_class() is asyncio.CancelledError


@contextmanager
def watch_steps(listener: Callable[[], None]) -> Iterator[None]:
    """Call `listener`, from outside any task, before and after each step of this task and its children.

    Tasks are told apart by a context variable, which children inherit. Nothing here adds a turn to the
    event loop, so the code under test is scheduled as it would be without us.
    """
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
