"""``hedge``: ask again before the first answer is in."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import anyio

from .._core import units
from .._core.cancel import stop_if_cancelled
from .._core.tasks import Child, StrayCancellation, TaskGroup
from .._retry.budget import RetryBudget
from .._retry.callables import name_of
from .base import AsyncF, checked_name, report, wrap


def hedge(
    after: units.Duration, *, copies: int = 2, budget: RetryBudget | None = None, name: str | None = None
) -> Callable[[AsyncF], AsyncF]:
    """Start another copy of an async call each ``after`` seconds while none has succeeded.

    The first success is returned once the other copies have been cancelled and have ended. A hedge is not a
    retry: when every copy that was started has failed, the earliest one's error is raised. A cancellation ends all
    the copies, and one that had not started costs the budget nothing.

    Args:
        after: How long to wait before each further copy.
        copies: The most copies, the first included.
        budget: Each call adds to it, and each further copy is charged to it as a retry. While it is spent, no copy
            starts, and the call goes on with those that it has.
        name: Its name in logs and metrics. By default, the function's name.

    Raises:
        TypeError: On a plain function, since a copy that lost could not be interrupted.

    Examples:
        Use it only on calls that are safe to make twice.

        ```python
        @hedge(0.5)
        async def fetch(client, url):
            return (await client.get(url)).raise_for_status().json()
        ```
    """
    delay = units.seconds(after, "after")
    copies = units.count(copies, "copies")
    name = checked_name(name)
    if budget is not None and not isinstance(budget, RetryBudget):
        raise TypeError(f"budget must be a RetryBudget or None, not {budget!r}")
    return partial(_decorate, delay, copies, budget, name)  # unlike a closure, it pickles


def _decorate(delay: float, copies: int, budget: RetryBudget | None, name: str | None, function: Any, /) -> Any:
    def wrap_async(fn: Callable[..., Any]) -> Callable[..., Any]:
        called = name or name_of(fn)

        async def hedged(*args: Any, **kwargs: Any) -> Any:
            await stop_if_cancelled()
            race = _Race(partial(fn, *args, **kwargs), budget, called)
            try:
                await race.run(delay, copies)
                if race.results:
                    return race.results[0]
                if not race.errors:  # something cancelled the copies alone
                    raise anyio.get_cancelled_exc_class()()
                context = race.first_error().__context__
                try:
                    raise race.first_error()  # reraise() would add a third frame of ours
                finally:
                    BaseException.__setattr__(race.first_error(), "__context__", context)
            finally:
                race.errors.clear()  # their tracebacks hold the race

        return hedged

    return wrap(function, "hedge", wrap_async)


class _Race:
    """The copies of one call."""

    def __init__(self, call: Callable[[], Any], budget: RetryBudget | None, name: str) -> None:
        self.results: list[Any] = []
        self.errors: dict[int, Exception] = {}
        self._call = call
        self._budget = budget
        self._name = name
        self._started = 0
        self._group = TaskGroup(interrupts_body=False)
        self._decided = anyio.Event()

    def first_error(self) -> Exception:
        return self.errors[min(self.errors)]

    async def run(self, delay: float, copies: int) -> None:
        """Return when a copy has succeeded or all have failed, and none is running."""
        if self._budget is not None:
            self._budget._earn()
        async with self._group:
            self._group.start_soon(self._start_copies, delay, copies)
            await self._decided.wait()
            self._group.cancel()
        await anyio.lowlevel.checkpoint_if_cancelled()

    async def _start_copies(self, delay: float, copies: int) -> None:
        for number in range(copies):
            if number:
                await anyio.sleep(delay)
                await stop_if_cancelled()
            self._group.start_soon(self._copy, users_code=True, on_end=self._copy_ended)

    def _may_start(self) -> bool:
        if self._group.cancelled or self.results or (self._started and len(self.errors) == self._started):
            return False
        if self._started:
            if self._budget is not None and self._budget._spend() is None:
                return False
            report("hedge", "%s: starting copy %d", self._name, self._started + 1, guard=self._name)
        return True

    async def _copy(self) -> None:
        if not self._may_start():
            return
        number = self._started
        self._started += 1
        try:
            self.results.append(await self._call())
        except Exception as error:
            self.errors[number] = error

    def _copy_ended(self, copy: Child[None]) -> None:
        if isinstance(copy.error, StrayCancellation):  # the call is then cancelled, as it would be without a hedge
            copy.take_error()
        elif copy.error is None and not self.results and len(self.errors) < self._started:
            return
        self._decided.set()
