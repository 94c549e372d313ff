"""Retries without their waits."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager

from .._core.cancel import SkippedWaits, in_context, open_blocks
from .._core.contexts import contextmanager


def instant_retries() -> AbstractContextManager[list[float]]:
    """Skip the waits between attempts, and record them in the list that this gives.

    It holds for this task, the tasks that it starts, and all other threads. A skipped wait counts towards the
    policy's ``timeout`` and ``give_up_after``, and moves the clock of breakers, rate limiters and budgets until the
    block ends. Waits for file locks, and those of guards, stay real.

    Examples:
        ```python
        with instant_retries() as waits:
            await fetch_that_fails_twice()
        assert len(waits) == 2
        ```
    """
    return recording([])


@contextmanager
def recording(waits: list[float]) -> Iterator[list[float]]:
    before = in_context.get()
    in_context.set(block := SkippedWaits(waits, before))
    open_blocks.append(block)
    try:
        yield waits
    finally:
        open_blocks.remove(block)
        in_context.set(before)  # not reset: a fixture may end in another context
