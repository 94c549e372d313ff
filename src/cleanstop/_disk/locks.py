"""Wait out the short locks that virus scanners and indexers take on Windows."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from .._core import units
from .._core.errors import add_note
from .._core.signals import logger
from .._retry import loop
from .._retry.backoff import Backoff
from .._retry.classify import file_locked
from .._retry.schedule import RetryEvent, Schedule
from .._retry.settings import Settings

T = TypeVar("T")

LOCK_TIMEOUT = 30
CLEANUP_GRACE = 2.0
"""How long clean-up after a cancellation waits for a lock."""

_TRIES_FOR_A_NEW_NAME = 8  # about half a second
_SETTINGS = Settings(file_locked, math.inf, Backoff(initial=0.002, cap=0.25), timeout=LOCK_TIMEOUT)


class _LockWait(Schedule):
    """The retry schedule for one operation on a locked file."""

    def retryable(self, error: Exception) -> bool:
        if not isinstance(error, PermissionError) or getattr(error, "winerror", None) not in (5, None):
            return file_locked(error)
        if self.subject is os.rmdir and getattr(error, "winerror", None):
            return True  # here a folder is no mistake, but one that is in use
        # Access denied to a path that does not exist: a delete is pending, or we may not write in its folder.
        missing = error.filename is not None and error.filename2 is None and not os.path.lexists(error.filename)
        return file_locked(error) and not (missing and self.attempt > _TRIES_FOR_A_NEW_NAME)

    def outer_deadline(self) -> float:
        return math.inf  # a time-out ends the wait by itself, and clean-up has a grace of its own

    def announce(self, event: RetryEvent) -> float:
        if self.attempt == 1:
            logger.info("waiting for a file lock: %s", str(event.error))
        self.attempt += 1
        return event.wait

    def give_up(self, error: Exception, why: str) -> None:
        if file_locked(error):
            add_note(
                error,
                f"cleanstop: waited {time.monotonic() - self.started:.1f} s for the file to be released. A virus "
                "scanner, a search indexer, a sync client or a handle that this program left open usually holds "
                "such files: close it, exclude the folder from scanning, or raise lock_timeout.",
            )


def retry_if_locked(fn: Callable[..., T], *args: Any, lock_timeout: units.Duration = LOCK_TIMEOUT, **kwargs: Any) -> T:
    """Call ``fn``, again while a file is locked. Blocks; a cancellation ends the wait."""
    settings = _SETTINGS
    if lock_timeout != LOCK_TIMEOUT:
        settings = replace(settings, timeout=units.seconds(lock_timeout, "lock_timeout"))
    started = time.monotonic()
    try:
        return fn(*args, **kwargs)
    except Exception as error:
        first_failure = [error]  # only now is a schedule worth building

    def attempt() -> T:
        if first_failure:
            raise first_failure.pop()
        return fn(*args, **kwargs)

    return loop.run_sync(_LockWait(settings, fn, started, sync=True), attempt)  # type: ignore[no-any-return]
