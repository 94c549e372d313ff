"""The one way to start a child task, and the cancellation rule that it keeps.

- A child never outlives the wait for it, however often that wait is cancelled.
- Our own code in a child is stopped by a cancel scope, so that a shield protects its clean-up. ``task.cancel()``,
  which ignores shields, reaches only the caller's task, and that does nothing but wait.
- Users' code in a child is cancelled as in a plain task: on asyncio once, so that its ``finally`` can await.
- The caller's ``Task.cancelling()`` is never touched. That is why a child is no member of an anyio task group: there,
  a child's cancelled scope hands its count to the parent's scope, which then takes back the caller's own cancellation.
- Whatever a child raises, ``SystemExit`` too, is raised by whoever waits for it. So is a ``CancelledError`` that
  nobody asked for, as an error: it must not pass for a clean end.
"""

from __future__ import annotations

import asyncio
import contextvars
import math
import sys
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, Generic, NoReturn, TypeVar

import anyio

from . import task_state
from .contexts import asynccontextmanager
from .errors import CleanstopError, describe
from .time_limit import TimeLimit

T = TypeVar("T")

REMOTE_GRACE = 10.0
"""How long clean-up after a cancellation waits for a remote party."""

_LIBRARIES = ("cleanstop", "asyncio", "anyio", "contextlib")

_running: dict[object, Child[Any]] = {}  # by their task
_started_by: dict[object, set[Child[Any]]] = {}  # by the task whose cancel scopes they are in


class StrayCancellation(CleanstopError):
    """Code that we called raised ``CancelledError``, though we had not cancelled it."""

    @classmethod
    def from_error(cls, error: BaseException) -> StrayCancellation:
        failure = cls(
            f"{_origin(error)} raised {describe(error)}, though the run was not cancelled. Something else cancelled "
            "a task or future that it awaited; if that one is shared, await it through asyncio.shield."
        )
        failure.__cause__ = error
        return failure


def as_failure(error: asyncio.CancelledError) -> StrayCancellation:
    """In a child that is to go on: the failure that a stray ``error`` stands for. A real one is raised again."""
    if anyio.current_effective_deadline() == -math.inf:
        reraise(error)
    return StrayCancellation.from_error(error)


def _origin(error: BaseException) -> str:
    names = [
        frame.f_code.co_qualname
        for frame, _ in traceback.walk_tb(error.__traceback__)
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES
    ]
    if len(names) > 1:
        return f"{names[-1]}, called through {names[0]},"
    return names[0] if names else "A transfer"


class Changes:
    """Wakes the tasks that wait for some state to change. Whoever changes it calls ``notify``."""

    __slots__ = ("_event", "_futures")

    def __init__(self) -> None:
        self._futures: list[asyncio.Future[None]] = []  # half the cost of an event, and each small file waits thrice
        self._event: anyio.Event | None = None  # on trio

    def notify(self) -> None:
        if futures := self._futures:
            self._futures = []
            for future in futures:
                if not future.done():
                    future.set_result(None)
        if self._event is not None:
            self._event.set()
            self._event = None

    async def wait(self) -> None:
        loop = asyncio._get_running_loop()
        if loop is None:
            self._event = self._event or anyio.Event()
            return await self._event.wait()
        future = loop.create_future()
        futures = self._futures
        futures.append(future)
        try:
            await future
        except BaseException:
            futures.remove(future)
            raise

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.wait()


class Child(Generic[T]):
    """``fn()``, started in a task of its own. Its owner must await ``result``, ``join`` or ``wait_out``.

    Args:
        fn: The work.
        users_code: ``fn`` is the user's, and cleans up as code in a plain task does.
        on_end: Called with the child, as the last thing that its task does.
        parent: Whose cancel scopes it is in. By default, the current task's.
    """

    def __init__(
        self,
        fn: Callable[[], Awaitable[T]],
        *,
        users_code: bool = False,
        on_end: Callable[[Child[T]], object] | None = None,
        parent: task_state.Position | None = None,
    ) -> None:
        self.done = False
        self.cancelled = False
        self.users_code = users_code
        self.error: BaseException | None = None
        self._values: list[T] = []
        self._on_end = on_end
        self._parent = parent or task_state.Position()
        self._ended = Changes()
        self._scope = anyio.CancelScope()
        self._limit: TimeLimit | None = None
        self._task: Any = None
        self._loop = asyncio._get_running_loop()
        if self._loop is None:
            spawn = sys.modules["trio"].lowlevel.spawn_system_task
            self._task = spawn(self._run, fn, context=contextvars.copy_context())
        else:
            self._task = self._loop.create_task(self._run(fn))
            self._task.add_done_callback(self._end_if_never_begun)
        _running[self._task] = self
        _started_by.setdefault(self._parent.task, set()).add(self)
        task_state.parents[self._task] = self._parent
        if self._parent.is_cancelled():
            self.cancel()

    def cancel(self) -> None:
        """Ask it to stop. It always begins, and runs as far as its first wait."""
        if self.cancelled or self.done:
            return
        self.cancelled = True
        if not self.users_code or self._loop is None:
            self._scope.cancel()
            _pass_cancellation_on(self._task)
        elif self._limit is not None:
            self._limit.expire()

    async def join(self) -> None:
        """Wait until it has ended. If this wait is cancelled, cancel the child, and still wait."""
        try:
            while not self.done:
                await self._ended.wait()
        except GeneratorExit:  # the loop has gone, so there is no waiting
            raise
        except BaseException:
            self.cancel()
            with suppress(asyncio.CancelledError):  # the task counts it; the first one is raised below
                await self.wait_out()
            raise

    async def wait_out(self) -> None:
        """Wait until it has ended, through any cancellation, and without passing that on."""
        await wait_out(self._ended.wait, lambda: self.done)

    async def result(self) -> T:
        """``join``, and give what ``fn`` returned or raised."""
        try:
            await self.join()
        except BaseException as interruption:
            self.raise_error(unless=interruption)
            raise
        self.raise_error()
        if not self._values:
            await anyio.lowlevel.checkpoint()  # the scope that cancelled it is ours too
            raise asyncio.CancelledError
        return self._values.pop()

    @property
    def returned(self) -> bool:
        """Has ``fn`` come to its end, with no error or cancellation?"""
        return bool(self._values)

    def take_error(self) -> BaseException | None:
        """What ``fn`` has raised, which is then the taker's to handle."""
        error, self.error = self.error, None
        return error

    def raise_error(self, unless: BaseException | None = None) -> None:
        """Raise, once, what ``fn`` raised, unless the error ``unless`` matters more."""
        errors = [error for error in (self.take_error(), unless) if error is not None]
        errors.sort(key=_precedence)
        if errors and errors[0] is not unless:
            del errors[1:]
            reraise(errors.pop())

    async def _run(self, fn: Callable[[], Awaitable[T]]) -> None:
        try:
            if self._task is None:  # an eager task: wait until its owner has it
                await asyncio.sleep(0)
            if self.users_code and self._loop is not None:
                await self._run_users_code(fn, self._loop)
            else:
                with self._scope:
                    self._values.append(await fn())
        except GeneratorExit:  # its loop has gone
            raise
        except BaseException as error:
            self._record(error)
        self._end()

    async def _run_users_code(self, fn: Callable[[], Awaitable[T]], loop: asyncio.AbstractEventLoop) -> None:
        # It is stopped as by a time-out, which picks a moment that is safe for httpx too.
        self._limit = limit = TimeLimit(math.inf, timer=False, again_after=REMOTE_GRACE)
        if self.cancelled:
            loop.call_soon(limit.expire)
        try:
            self._values.append(await fn())
        except BaseException as error:
            if not limit.close(error):
                raise
            await limit.wait_for_children()
        else:
            limit.close(None)

    def _record(self, error: BaseException) -> None:
        if not isinstance(error, asyncio.CancelledError):
            self.error = error
        elif not self.cancelled:
            self.error = StrayCancellation.from_error(error)

    def _end_if_never_begun(self, task: asyncio.Task[None]) -> None:
        if not self.done:  # a loop that is shutting down has cancelled it before its first step
            self._record(asyncio.CancelledError())
            self._end()

    def _end(self) -> None:
        del _running[self._task], task_state.parents[self._task]
        siblings = _started_by[self._parent.task]
        siblings.remove(self)
        if not siblings:
            del _started_by[self._parent.task]
        self.done = True
        self._ended.notify()
        on_end, self._on_end = self._on_end, None
        if on_end is not None:
            on_end(self)


def _pass_cancellation_on(task: object) -> None:
    """Cancel the children that ``task`` started in scopes that are now cancelled, without waiting for it to wake."""
    for child in list(_started_by.get(task, ())):
        if child._parent.is_cancelled():
            child.cancel()


def in_our_child() -> bool:
    """Is the caller our own code in a child task, which a cancel scope stops?"""
    child = _running.get(task_state.current_task())
    return child is not None and not child.users_code


async def wait_out(wait: Callable[[], Awaitable[object]], done: Callable[[], bool]) -> None:
    """Await ``wait()`` until ``done()``, through any cancellation, which is raised afterwards."""
    _pass_cancellation_on(task_state.current_task())  # our other children must not work on while we linger here
    interruptions: list[BaseException] = []
    # The shield holds off cancel scopes. task.cancel() and Ctrl-C go through it, so wait again.
    with anyio.CancelScope(shield=True):
        while not done():
            try:
                await wait()
            except (asyncio.CancelledError, KeyboardInterrupt) as error:
                if interruptions and isinstance(interruptions[0], KeyboardInterrupt):
                    raise  # the user insists; the exit hook takes over
                interruptions[:] = [error]
    if interruptions:
        reraise(interruptions.pop())


class TaskGroup:
    """Children that end before their ``async with`` block does. An error in one, or in the body, cancels the rest.

    The first error is raised as itself. With ``interrupts_body=False`` the body runs on; it may then be the user's.
    """

    def __init__(self, *, interrupts_body: bool = True) -> None:
        self.cancelled = False
        self._children: set[Child[Any]] = set()
        self._errors: list[BaseException] = []
        self._changes = Changes()
        self._body = anyio.CancelScope() if interrupts_body else None

    def start_soon(
        self,
        fn: Callable[..., Awaitable[T]],
        *args: object,
        users_code: bool = False,
        on_end: Callable[[Child[T]], object] | None = None,
    ) -> Child[T]:
        """Run ``fn(*args)`` in a child. Any task may call this while the block lasts. ``on_end`` may take its error."""
        ended = partial(self._child_ended, on_end)
        child = Child(partial(fn, *args), users_code=users_code, on_end=ended, parent=self._position)
        self._children.add(child)
        if self.cancelled:
            child.cancel()
        return child

    def cancel(self) -> None:
        """Cancel the children and the body. The block then ends without an error."""
        if self.cancelled:
            return
        self.cancelled = True
        if self._body is not None:
            self._body.cancel()
        for child in list(self._children):
            child.cancel()

    def _child_ended(self, on_end: Callable[[Child[Any]], object] | None, child: Child[Any]) -> None:
        self._children.remove(child)
        if on_end is not None:
            on_end(child)
        if (error := child.take_error()) is not None:
            self._errors.append(error)
            self.cancel()
        if not self._children:
            self._changes.notify()

    async def __aenter__(self) -> TaskGroup:
        self._position = task_state.Position()
        if self._body is not None:
            self._body.__enter__()
        return self

    async def __aexit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        # The body's scope is left first: cancelled during the wait, it would add to this task's count.
        body, self._body = self._body, None
        if body is not None and body.__exit__(kind, error, traceback):
            error = None
        if error is not None:
            self._errors.append(error)
            self.cancel()
        try:
            await self._join()
        except GeneratorExit:
            raise
        except BaseException as interruption:
            self._errors.append(interruption)
        self._errors[:] = sorted(self._errors, key=_precedence)[:1]
        if not self._errors:
            return True
        if self._errors[0] is error:
            self._errors.clear()
            return False
        reraise(self._errors.pop())

    async def _join(self) -> None:
        try:
            if not self.cancelled:
                await self._changes.until(lambda: not self._children)
                await anyio.lowlevel.checkpoint_if_cancelled()  # our scope may have ended the children early
        except GeneratorExit:
            raise
        except BaseException:
            self.cancel()
            with suppress(asyncio.CancelledError):
                await wait_out(self._changes.wait, lambda: not self._children)
            raise
        await wait_out(self._changes.wait, lambda: not self._children)


def _precedence(error: BaseException) -> int:
    """Ctrl-C and exits come before errors, and errors before the cancellation that they may have caused."""
    if isinstance(error, StrayCancellation):
        return 3  # a loop that shuts down cancels every task
    if isinstance(error, asyncio.CancelledError | getattr(sys.modules.get("trio"), "Cancelled", None)):
        return 2
    return 1 if isinstance(error, Exception) else 0


@asynccontextmanager
async def in_background(
    fn: Callable[[], Awaitable[None]], on_end: Callable[[], object] = lambda: None
) -> AsyncIterator[Child[None]]:
    """Run ``fn()`` in a child task until the block ends. Its error is then raised, unless the body has one."""
    child = Child(fn, on_end=lambda _: on_end())
    try:
        yield child
    except BaseException:
        child.cancel()
        await child.wait_out()
        if isinstance(child.error, Exception):
            child.take_error()
        child.raise_error()
        raise
    child.cancel()
    await child.wait_out()
    child.raise_error()


@asynccontextmanager
async def in_background_after(seconds: float, fn: Callable[[], Awaitable[None]]) -> AsyncIterator[None]:
    """``in_background`` once that long has passed. On asyncio, a block that ends sooner costs no task."""
    loop = asyncio._get_running_loop()
    if loop is None:

        async def later() -> None:
            await anyio.sleep(seconds)
            await fn()

        async with in_background(later):
            yield
        return
    children: list[Child[None]] = []
    position = task_state.Position()

    async def start() -> None:  # only a task can make a cancel scope
        children.append(Child(fn, parent=position))

    pending: list[asyncio.TimerHandle | asyncio.Task[None]] = []
    pending.append(loop.call_later(seconds, lambda: pending.append(loop.create_task(start()))))
    try:
        yield
    finally:
        pending.pop().cancel()
        pending.clear()
        for child in children:
            child.cancel()
            await child.wait_out()
            child.raise_error(unless=sys.exception())


async def in_child(fn: Callable[[], Awaitable[T]]) -> T:
    """Await our own ``fn()`` where ``task.cancel()`` cannot cut its clean-up short."""
    return await (fn() if in_our_child() else Child(fn).result())


async def despite_cancellation(fn: Callable[[], Awaitable[object]], grace: Callable[[], float]) -> None:
    """Await ``fn()``. Once that has begun, a cancellation lets it go on for ``grace()`` seconds before it is raised."""
    shield = anyio.CancelScope(shield=True)
    ended = anyio.Event()

    async def shielded() -> None:
        with shield:
            await fn()

    await anyio.lowlevel.checkpoint_if_cancelled()
    child = Child(shielded, on_end=lambda _: ended.set())
    try:
        await ended.wait()
    finally:
        if not child.done:
            shield.deadline = anyio.current_time() + grace()
            await child.wait_out()
    child.raise_error()


def reraise(error: BaseException) -> NoReturn:
    """Raise an error that was caught earlier, with the context it had and no reference cycle."""
    context = error.__context__
    try:
        raise error
    finally:
        BaseException.__setattr__(error, "__context__", context)
        del error, context


def raise_from_iterator(error: BaseException) -> NoReturn:
    """Raise ``error`` in ``__anext__``, wrapped as an async generator would wrap it if it means "the end"."""
    if isinstance(error, StopAsyncIteration):
        raise RuntimeError("a hook raised StopAsyncIteration") from error
    reraise(error)
