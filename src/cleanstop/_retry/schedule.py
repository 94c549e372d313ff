"""One call's retry state, and the decision after each failure. No I/O and no sleeping happen here.

Invariant: once the task is cancelled, the decision is to stop, whatever the policy says.
"""

from __future__ import annotations

import logging
import math
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from .._core import units
from .._core.cancel import now, was_cancelled, was_interrupted
from .._core.errors import add_note, describe
from .._core.signals import logger, notify
from .._core.skipped import skipped_waits
from .._core.time_limit import current_deadline
from .backoff import RETRY_AFTER_LIMIT, retry_after
from .callables import name_of

if TYPE_CHECKING:
    from .settings import Settings

GAVE_UP = "cleanstop: gave up"


@dataclass(frozen=True, slots=True)
class RetryEvent:
    """Attempt number ``attempt`` failed with ``error``, ``elapsed`` seconds in. The next follows in ``wait``."""

    name: str
    attempt: int
    error: Exception
    wait: float
    elapsed: float


class Schedule:
    __slots__ = ("attempt", "deadline", "last", "paid", "requests", "settings", "spent", "started", "subject", "sync")
    timeout_error: ClassVar[type[TimeoutError]] = TimeoutError

    def __init__(
        self, settings: Settings, subject: object, started: float, requests: int = 0, sync: bool = False
    ) -> None:
        self.settings = settings
        self.subject = subject  # the function, or a name
        self.started = started
        self.requests = requests  # Task.cancelling() at the start
        self.sync = sync
        self.attempt = 1
        self.spent = 0  # failures that count against `attempts`
        self.deadline = started + settings.timeout
        self.last = ""
        self.paid: float | None = None  # the budget's receipt for a retry that has not started

    @property
    def name(self) -> str:
        subject = self.subject
        return self.settings.name or (subject if isinstance(subject, str) else name_of(subject))

    @property
    def operation(self) -> str:
        """A name of which a program has few, for metrics."""
        return self.name

    def retryable(self, error: Exception) -> bool:
        return self.settings.retryable(error)

    def explain(self, error: Exception) -> str:
        return describe(error)

    def cancelled(self, error: BaseException | None, handling: BaseException | None) -> bool:
        if self.sync:
            return was_interrupted(error, handling)
        return was_cancelled(self.requests, error, handling)

    def decide(self, error: Exception, *, always: bool = False) -> RetryEvent | None:
        """The retry that follows this failure, or None to give up. ``always`` skips ``on`` and ``match``."""
        settings = self.settings
        self.spent += 1
        if not (always or self.retryable(error)):
            if self.attempt > 1:
                self.give_up(error, "this error is not retried")
            return None
        if self.spent >= settings.attempts:
            self.give_up(error, "no attempts left")
            return None
        asked = retry_after(error)
        if asked > RETRY_AFTER_LIMIT:
            self.give_up(error, f"told to wait {asked:.0f} s (Retry-After), over the limit of 5 minutes")
            return None
        wait = max(asked, units.seconds(settings.wait(self.spent, error), "the result of wait"))
        moment = time.monotonic() if self.sync else now()
        if moment + wait >= min(self.deadline, math.inf if self.sync else current_deadline()):
            self.give_up(error, f"the next wait, of {wait:.3g} s, would pass the deadline")
            return None
        if settings.budget is not None:
            self.paid = settings.budget._spend()
            if self.paid is None:
                self.give_up(error, "the retry budget is spent")
                return None
        self.last = self.explain(error) if settings.timeout < math.inf else ""
        return RetryEvent(self.name, self.attempt, error, wait, moment - self.started)

    def __enter__(self) -> None:
        """Around the hooks and the wait after a failure. A retry that they do not lead to costs the budget nothing."""

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if error is not None:
            self.refund()
        self.paid = None

    def refund(self) -> None:
        if self.paid is not None and self.settings.budget is not None:
            self.settings.budget._refund(self.paid)
        self.paid = None

    def give_up(self, error: Exception, why: str) -> None:
        add_note(error, f"{GAVE_UP} after {units.plural(self.attempt, 'attempt')}: {why}")
        notify("give_up", operation=self.operation, name=self.name, attempt=self.attempt, error=error)

    def announce(self, event: RetryEvent) -> float:
        """Log the retry and count it. Returns the time to sleep."""
        # As text: a handler that keeps records would otherwise keep every failed attempt's frames.
        if logger.isEnabledFor(logging.WARNING):
            message = "%s: attempt %d failed (%s); retrying in %.3g s"
            logger.warning(message, event.name, event.attempt, self.explain(event.error), event.wait)
        notify(
            "retry",
            operation=self.operation,
            name=event.name,
            attempt=event.attempt,
            error=event.error,
            wait=event.wait,
        )
        self.attempt += 1
        return self.real_wait(event.wait)

    def real_wait(self, wait: float) -> float:
        if (skipped := skipped_waits()) is None:
            return wait
        skipped.skip(wait)
        self.deadline -= wait
        self.started -= wait
        return 0.0

    def timed_out(self, cancellation: BaseException | None = None) -> TimeoutError:
        last = f" (last error: {self.last})" if self.last else ""
        error = self.timeout_error(f"{self.name} did not finish within timeout={self.settings.timeout:g} s{last}")
        error.__cause__ = cancellation
        self.give_up(error, "out of time")
        return error

    def attempt_timed_out(self, cancellation: BaseException | None) -> TimeoutError:
        error = self.timeout_error(f"{self.name} took longer than attempt_timeout={self.settings.attempt_timeout:g} s")
        error.__cause__ = cancellation  # its traceback shows the await that hung
        return error
