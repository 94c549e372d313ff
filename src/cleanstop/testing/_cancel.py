"""Cancel a call at each of its suspension points in turn."""

from __future__ import annotations

import operator
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from itertools import count

from ._cancel_trial import Trial
from ._cancel_ways import available_ways

# Threads and sockets make some runs shorter than others, so one run that ends early proves little.
_MISSES = 3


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
