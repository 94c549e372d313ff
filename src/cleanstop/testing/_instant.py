"""Retries without their waits."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager

from .._core.contexts import contextmanager
from .._retry.schedule import skipped_waits


def instant_retries() -> AbstractContextManager[list[float]]:
    """Skip the waits between attempts, and record them in the list that this gives.

    It holds for this context only: this task, and the tasks and thread calls that it starts. A skipped wait still
    counts towards the policy's ``timeout``. Waits for file locks, and those of guards, stay real.
    """
    return recording([])


@contextmanager
def recording(waits: list[float]) -> Iterator[list[float]]:
    before = skipped_waits.get()
    skipped_waits.set(waits)
    try:
        yield waits
    finally:
        skipped_waits.set(before)  # not reset: a fixture may end in another context
