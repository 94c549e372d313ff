"""The one time-out for users' code.

Libraries on plain asyncio, such as database drivers, clean up after one cancellation, and a cancel scope would
cancel that clean-up too. Libraries on anyio, such as httpx, clean up in a shield, which ``task.cancel()`` goes
through. So on asyncio a time-out is one ``task.cancel()``, held back for a while if it would do harm.
On trio it is a scope.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import math
import sys
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from types import FrameType
from typing import Any

import anyio

from .cancel import causes, in_loop, native_task, now, trio_clock
from .frames import has_yielded, plain_time_left
from .task_state import Position, Task, anyio_thread_of, awaited_tasks, scope_of, shields, stop_anyio_thread, waiter_of

CANCEL_AGAIN_AFTER = 5.0
_POLL_SECONDS = 0.05  # for changes that do not wake the task, such as a shield that another task lifts
_WAIT_FOR_CHILDREN = 0.25  # among many busy tasks, one may always be in a shield

# A safe moment may never come: a task that always has work is just woken, or in some shield, at every look.
_MOST_STEPS = 64  # that the task may take past its deadline
_PATIENCE = 1.0  # seconds, for a task whose steps are slow; a busy loop alone takes a few of them that long
_FEW_STEPS = 4
_MESSAGE = "cancelled by a cleanstop time-out"

_innermost: ContextVar[TimeLimit | None] = ContextVar("cleanstop.time_limit", default=None)
_unwinding: dict[Task, TimeLimit] = {}  # the limit that last cancelled each task, until its block ends
_this_thread = threading.local()


class TimeLimit:
    """Interrupts the current task at ``deadline``, from its making until ``close``.

    ``generator`` is the frame that holds the block, if that is a generator's: its consumer is not interrupted.
    Without ``timer``, the deadline is only published, and ``expire`` interrupts. A task that is still in the block
    ``again_after`` seconds later may have swallowed the cancellation, and gets another.
    """

    __slots__ = (
        "_again_after",
        "_cancels",
        "_children",
        "_expired_at",
        "_generator",
        "_open",
        "_outcome",
        "_outer",
        "_outer_scope",
        "_requests",
        "_shield",
        "_stale",
        "_steps",
        "_task",
        "_timed",
        "_timer",
        "_trio_clock",
        "_trio_scope",
        "_watched",
        "deadline",
    )
    _cancels: int
    _children: set[Task]
    _outcome: asyncio.Future[Any] | None  # of what `_watched` is for
    _shield: object
    _stale: int
    _steps: int
    _watched: asyncio.Future[Any] | None

    def __init__(
        self,
        deadline: float,
        generator: FrameType | None = None,
        timer: bool = True,
        again_after: float = CANCEL_AGAIN_AFTER,
    ) -> None:
        self.deadline = deadline
        self._again_after = again_after
        self._expired_at: float | None = None
        self._timer: asyncio.Handle | None = None
        self._open = True
        loop = asyncio._get_running_loop()
        self._task = task = None if loop is None else asyncio.current_task(loop)
        self._generator = generator
        self._timed = timer
        outer = _innermost.get()
        while outer is not None and not outer._open:
            outer = outer._outer
        self._outer: TimeLimit | None = outer
        if loop is None or task is None:
            self._trio_clock = trio_clock()
            self._trio_scope = anyio.CancelScope(deadline=deadline if timer else math.inf).__enter__()
        else:
            self._requests = task.cancelling()
            self._outer_scope = scope_of(task)
            if timer:
                late = deadline <= loop.time()  # then it must come before the task's next step
                self._timer = loop.call_soon(self.expire) if late else loop.call_at(deadline, self.expire)
        _innermost.set(self)

    @classmethod
    def after(cls, seconds: float, generator: FrameType | None = None) -> TimeLimit:
        loop = asyncio._get_running_loop()
        return cls((anyio.current_time() if loop is None else loop.time()) + seconds, generator)

    def move(self, deadline: float) -> None:
        """Set another deadline, unless the old one has passed."""
        self.deadline = deadline
        if self._task is None:
            self._trio_scope.deadline = deadline
        elif self._expired_at is None:
            if self._timer is not None:
                self._timer.cancel()
            self._timer = None if deadline == math.inf else self._task.get_loop().call_at(deadline, self.expire)

    def close(self, error: BaseException | None) -> bool:
        """End the block. Was ``error`` this limit's own cancellation, and nobody else's?"""
        self._open = False
        self._generator = None
        if _innermost.get() is self:
            _innermost.set(self._outer)
        task = self._task
        if task is None:
            kind, traceback = (None, None) if error is None else (type(error), error.__traceback__)
            self._trio_scope.__exit__(kind, error, traceback)  # this returns True after a success too
            return self._trio_scope.cancelled_caught
        if self._timer is not None:
            self._timer.cancel()
        self._timer = None
        if self._expired_at is None:
            return False
        self._watched = self._outcome = self._shield = None
        if _unwinding.get(task) is self:
            del _unwinding[task]
        for _ in range(self._cancels):
            task.uncancel()
        if not _is_cancellation(error):
            return False
        others = task.cancelling() - self._requests
        return others <= 0 or (others <= self._stale and _is_only_ours(error))

    async def wait_for_children(self) -> None:
        """After a time-out: ``gather`` raises when the first of its tasks has ended, so wait for the others."""
        if self._task is None or self._expired_at is None:
            return
        running = self._children
        self._children = set()
        while running := {child for child in running if not child.done()}:
            _, running = await asyncio.wait(running, timeout=self._again_after)
            for child in running:
                child.cancel()

    def expire(self) -> None:
        """Interrupt the task as soon as that is safe."""
        if self._task is None:
            self._trio_scope.cancel()
        elif self._open and self._expired_at is None:
            self._cancels = self._stale = self._steps = 0
            self._children = set()
            self._watched = self._outcome = self._shield = None
            self._expired_at = self._task.get_loop().time()
            self._try_to_cancel()

    def _try_to_cancel(self) -> None:
        task = self._task
        if not self._open or task is None or task.done():
            return
        if self._stopped_by_thread():
            return self._mark_cancelled(task)
        obstacle = self._obstacle(task)
        if obstacle is None:
            self._children.update(awaited_tasks(task))
            if not self._cancels and not any(child.cancelling() for child in self._children):
                self._stale = _maybe_stale_requests(task) - self._requests
            self._cancels += 1
            task.cancel(_MESSAGE)
            return self._mark_cancelled(task)
        # Look again right after that task's next step.
        waiter = waiter_of(obstacle)
        if waiter is None or waiter.done():
            self._try_again(task, 0)
        else:
            self._try_again(task, _POLL_SECONDS)
            if waiter is not self._watched:
                waiter.add_done_callback(self._after_step)
        self._watched = waiter
        self._outcome = anyio_thread_of(obstacle) or waiter

    def _stopped_by_thread(self) -> bool:
        """Has the task been handed a cancellation that its thread raised? Another would hit its clean-up."""
        outcome = self._outcome
        if outcome is None or not outcome.done() or outcome.cancelled():
            return False
        return _is_cancellation(outcome.exception())

    def _obstacle(self, task: Task) -> Task | None:
        """The task that must take a step before ``task`` can be cancelled safely, if any."""
        assert self._expired_at is not None
        if has_yielded(self._generator):
            return task
        if _unwinding.get(task, self) is not self and task.cancelling() > self._requests + self._cancels:
            return task  # it is cleaning up after another limit's cancellation
        for started in set(stop_anyio_thread(task, self._outer_scope, _has_expired)) - self._children:
            self._children.add(started)
            started.cancel()
        if self._waits_for_safe_moment(task):
            return task
        if task.get_loop().time() < self._expired_at + _WAIT_FOR_CHILDREN:
            return next((child for child in awaited_tasks(task) if _is_woken(child) or shields(child)), None)
        return None

    def _waits_for_safe_moment(self, task: Task) -> bool:
        """Is this a bad moment to cancel, with hope of a better one?"""
        assert self._expired_at is not None
        around = shields(task, self._outer_scope)
        if not around and not _is_woken(task):
            return False
        outermost = around[-1] if around else None
        if outermost is None or outermost is not self._shield:  # one shield is waited out, as on trio
            self._steps += 1
        self._shield = outermost
        late = task.get_loop().time() - self._expired_at
        if late >= _PATIENCE and self._steps > _FEW_STEPS:
            return False
        return self._steps <= _MOST_STEPS

    def _after_step(self, waiter: asyncio.Future[Any]) -> None:
        if self._open and waiter is self._watched:
            self._try_to_cancel()

    def _mark_cancelled(self, task: Task) -> None:
        self._watched = self._outcome = None
        _unwinding[task] = self
        self._try_again(task, self._again_after)

    def _try_again(self, task: Task, delay: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        loop = task.get_loop()
        self._timer = loop.call_later(delay, self._try_to_cancel) if delay else loop.call_soon(self._try_to_cancel)


def _is_woken(task: Task) -> bool:
    """Has what it waits for arrived? A cancellation would then drop that: a connection, perhaps, or a lock."""
    waiter = waiter_of(task)
    return waiter is not None and waiter.done()


def _is_cancellation(error: BaseException | None) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_cancellation, error.exceptions))
    return isinstance(error, asyncio.CancelledError | concurrent.futures.CancelledError)


def _maybe_stale_requests(task: Task) -> int:
    """Before Python 3.13, a TaskGroup whose child fails may cancel its own task and never take that back."""
    if sys.version_info >= (3, 13) or getattr(task, "_must_cancel", False):
        return 0
    return task.cancelling()


def _is_only_ours(error: BaseException | None) -> bool:
    """False if ours has struck the clean-up after another cancellation, which is then among its causes."""
    cancellations = [link for link in causes(error) if isinstance(link, asyncio.CancelledError)]
    return bool(cancellations) and all(link.args == (_MESSAGE,) for link in cancellations)


def _enclosing() -> Iterator[TimeLimit]:
    limit = _innermost.get()
    while limit is not None:
        if not has_yielded(limit._generator):
            yield limit
        limit = limit._outer


def _has_expired() -> bool:
    return any(limit._expired_at is not None for limit in _enclosing())


def timed_out_since(moment: float) -> bool:
    """Has a time-out around the caller struck since ``moment``? In a thread, that leaves no mark on any task."""
    task = native_task()
    for limit in _enclosing():
        if limit._expired_at is None or limit._expired_at <= moment:
            continue
        if task is None or (limit._task is task and limit._open and not shields(task, limit._outer_scope)):
            return True
    return False


def ended_by_time_limit(error: BaseException | None) -> bool:
    """Is ``error`` the cancellation of an enclosing time-out of ours, rather than one from outside?"""
    limits = [limit for limit in _enclosing() if limit._open]
    if _is_cancellation(error) or (trio_clock() is not None and isinstance(error, anyio.get_cancelled_exc_class())):
        for limit in (limit for limit in limits if limit._timed):
            task = limit._task
            if task is None:
                if limit._trio_clock.current_time() >= limit.deadline:
                    return True
            elif limit._expired_at is not None:
                ours = sum(each._cancels for each in limits if each._task is task and each._expired_at is not None)
                if task.cancelling() <= limit._requests + ours:
                    return True
    return False


def _scope_deadline() -> float:
    return min(anyio.current_effective_deadline(), Position().deadline())


def _limits_left() -> Iterator[float]:
    """Seconds to each time-out and cancel scope around the caller; minus infinity for one that has interrupted."""
    if in_loop():
        yield _scope_deadline() - now()
    current = native_task()
    on_trio = trio_clock()
    for limit in _enclosing():
        if not limit._open:
            continue
        task = limit._task
        if task is None:
            if limit._trio_clock is not on_trio:  # on its own loop it is one of the scopes
                left = limit.deadline - limit._trio_clock.current_time()
                yield left if left > 0 else -math.inf
        elif not shields(current or task, limit._outer_scope):
            yield limit.deadline - task.get_loop().time() if limit._expired_at is None else -math.inf


def time_left() -> float | None:
    """Return the seconds until the nearest deadline, 0 once it has passed, or None if there is none.

    It sees ``retrying``'s ``timeout`` and ``attempt_timeout``, the ``timeout`` guard, and anyio's and trio's cancel
    scopes, but not ``asyncio.timeout``. It works in plain code too. A thread sees the cleanstop deadlines of the code
    whose context it has, as under ``run_in_thread``.

    Examples:
        Plain code cannot be interrupted, so hand the deadline to the call that blocks:

        ```python
        @retrying(timeout=30)
        def fetch(url):
            return httpx.get(url, timeout=time_left()).raise_for_status()
        ```
    """
    left = min([plain_time_left(), *_limits_left()])
    return None if left == math.inf else max(0.0, left)


def time_to_wait() -> float:
    """Seconds that the caller can wait and still be in time. A time-out that has struck does not bind its clean-up."""
    return min([plain_time_left(), *(left for left in _limits_left() if left > -math.inf)])


def current_deadline() -> float:
    """The nearest deadline on the running loop's clock. A time-out that has struck does not bind its clean-up."""
    deadline = min(_scope_deadline(), now() + plain_time_left())
    task = native_task()
    if task is not None:
        for limit in _enclosing():
            binds = limit._task is not None and limit._open and limit._expired_at is None
            if binds and not shields(task, limit._outer_scope):
                deadline = min(deadline, limit.deadline)
    return deadline


def thread_timed_out() -> bool:
    """In a thread that has its caller's context but no other link to it, as under ``asyncio.to_thread``.

    A background task keeps that context after the block has ended. So a limit that has ended counts once, and only
    for a thread that asked while it was open.
    """
    asked_under = getattr(_this_thread, "limits", ())
    _this_thread.limits = limits = [limit for limit in _enclosing() if limit._open or limit in asked_under]
    timed_out = any(limit._expired_at is not None for limit in limits)
    if timed_out:
        _this_thread.limits = ()
    return timed_out
