"""One call's retry state, and the decision after each failure. No I/O and no sleeping happen here.

Invariant: once the task is cancelled, the decision is to stop, whatever the policy says.
"""

from __future__ import annotations

import logging
import math
import time
from dataclasses import dataclass, field
from typing import Any, ClassVar

from .._core import units
from .._core.cancel import now, skipped_waits, was_cancelled, was_interrupted
from .._core.errors import CircuitOpen, Refusal, add_note, describe
from .._core.frames import charge_plain_deadlines
from .._core.redact import scrub
from .._core.signals import logger, notify
from .._core.time_limit import current_deadline, time_to_wait, timed_out_since
from .backoff import STAGGER, retry_after, with_jitter
from .callables import Verdict, name_of
from .settings import Settings

GAVE_UP = "cleanstop: gave up"
_BREAKER_WAIT_SHARE = 0.9  # of a call's time, by when its waits for a breaker must have ended


@dataclass(frozen=True, slots=True)
class RetryEvent:
    """The details of a failed attempt, passed to ``on_retry`` and ``on_giveup``.

    Attributes:
        name: The policy's name, or else the function's.
        attempt: The number of the attempt, counted from 1.
        error: What it raised.
        wait: Seconds until the next attempt; 0 on giving up.
        elapsed: Seconds since the call began.
        args: The call's positional arguments. Like ``kwargs``, they are left out of the repr, the log and pickles.
        kwargs: Its keyword arguments. The next attempt is called with this dict, so a hook may renew a token in it.
    """

    name: str
    attempt: int
    error: Exception
    wait: float
    elapsed: float
    args: tuple[Any, ...] = field(default=(), repr=False, compare=False)
    kwargs: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name, self.attempt, self.error, self.wait, self.elapsed)


class Schedule:
    """One call's state. What changes only after a failure has its default on the class, where it costs nothing."""

    __slots__ = ("__dict__", "deadline", "requests", "settings", "started", "subject", "sync")
    timeout_error: ClassVar[type[TimeoutError]] = TimeoutError
    attempt = 1
    spent = 0  # failures that count against `attempts`
    skipped = 0.0  # seconds of waits that `instant_retries` has skipped
    last = ""  # the latest failure, for the message of a time-out
    paid: float | None = None  # the budget's receipt for a retry that has not started
    call: tuple[tuple[Any, ...], dict[str, Any]] | None = None
    unreported: RetryEvent | None = None  # for `on_giveup`

    def __init__(
        self, settings: Settings, subject: object, started: float, requests: int = 0, sync: bool = False
    ) -> None:
        self.settings = settings
        self.subject = subject  # the function, or a name
        self.started = started
        self.requests = requests  # Task.cancelling() at the start
        self.sync = sync
        self.deadline = started + settings.timeout

    def now(self) -> float:
        return time.monotonic() if self.sync else now()

    def outer_deadline(self) -> float:
        """The nearest deadline of the code around the call."""
        return time.monotonic() + time_to_wait() if self.sync else current_deadline()

    def record_call(self, args: Any, kwargs: Any) -> None:
        """Keep the call's arguments for the hooks."""
        if self.settings.on_retry is not None or self.settings.on_giveup is not None:
            self.call = tuple(args), kwargs

    def _event(self, error: Exception, wait: float) -> RetryEvent:
        args, kwargs = self.call or ((), {})
        return RetryEvent(self.name, self.attempt, error, wait, self.now() - self.started, args, kwargs)

    def obstacle(self, wait: float) -> str | None:
        """Why ``stop`` or ``give_up_after`` allows no attempt after ``wait`` seconds, if so."""
        settings = self.settings
        if settings.stop is not None and settings.stop.is_set():
            return "`stop` is set"
        if settings.give_up_after < math.inf and self.now() + wait - self.started > settings.give_up_after:
            return f"the next attempt would start after give_up_after={settings.give_up_after:g} s"
        return None

    @property
    def name(self) -> str:
        subject = self.subject
        return self.settings.name or (subject if isinstance(subject, str) else name_of(subject))

    @property
    def operation(self) -> str:
        """A name of which a program has few, for metrics."""
        return self.name

    def retryable(self, error: Exception) -> Verdict:
        """What ``on`` and ``match`` say. The loop awaits that if need be, and passes it to ``decide``."""
        return self.settings.retryable(error)

    def explain(self, error: Exception) -> str:
        return describe(error)

    def has_attempts_left(self, error: Exception) -> bool:
        return self.spent < self.settings.attempts

    def backoff(self, error: Exception) -> float:
        return units.seconds(self.settings.wait(self.spent, error), "the result of wait")

    def cancelled(self, error: BaseException | None, handling: BaseException | None) -> bool:
        stopped = was_interrupted(error, handling) if self.sync else was_cancelled(self.requests, error, handling)
        return stopped or timed_out_since(self.started + self.skipped)

    def decide(self, error: Exception, *, retryable: bool) -> RetryEvent | None:
        """The retry that follows this failure, or None to give up."""
        settings = self.settings
        self.spent += 1
        if not retryable:
            if self.attempt > 1:
                self.give_up(error, "this error is not retried")
            return None
        if not self.has_attempts_left(error):
            self.give_up(error, "no attempts left")
            return None
        asked = retry_after(error)
        most = settings.max_retry_after
        if asked > most:
            limit = units.plural(int(most // 60), "minute") if most and most % 60 == 0 else f"{most:g} s"
            self.give_up(
                error, f"told to wait {asked:.0f} s (Retry-After), over the limit of {limit} (max_retry_after)"
            )
            return None
        # Callers who were all told the same moment must not all come back at it.
        if isinstance(error, Refusal):
            asked += getattr(error, STAGGER, 0.0)
        else:
            asked = with_jitter(asked)
        wait = max(asked, self.backoff(error))
        why = self.obstacle(wait)
        if why is not None:
            self.give_up(error, why)
            return None
        deadline = min(self.deadline, self.outer_deadline())
        if isinstance(error, CircuitOpen):
            # The retry may be the breaker's probe. Cut short by our deadline, it would open the circuit for everybody.
            deadline = self.started + _BREAKER_WAIT_SHARE * (deadline - self.started)
        if self.now() + wait >= deadline:
            self.give_up(error, f"the next wait, of {wait:.3g} s, would pass the deadline")
            return None
        if settings.budget is not None:
            self.paid = settings.budget._spend()
            if self.paid is None:
                self.give_up(error, "the retry budget is spent")
                return None
        self.last = self.explain(error) if settings.timeout < math.inf else ""
        return self._event(error, wait)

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
        if self.settings.on_giveup is not None:
            self.unreported = self._event(error, 0.0)

    def announce(self, event: RetryEvent) -> float:
        """Log the retry and count it. Returns the time to sleep."""
        # As text: a handler that keeps records would otherwise keep every failed attempt's frames.
        if logger.isEnabledFor(logging.WARNING):
            message = "%s: attempt %d failed (%s); retrying in %.3g s"
            fields = {
                "cleanstop_event": "retry",
                "cleanstop_name": scrub(event.name),
                "cleanstop_attempt": event.attempt,
                "cleanstop_wait": event.wait,
                "cleanstop_elapsed": event.elapsed,
                "cleanstop_error": type(event.error).__name__,
            }
            logger.warning(message, event.name, event.attempt, self.explain(event.error), event.wait, extra=fields)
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
        """``wait``, or 0 under ``instant_retries``, where the deadlines come closer by as much instead."""
        skipped = skipped_waits()
        if skipped is None:
            return wait
        skipped.skip(wait)
        charge_plain_deadlines(wait)
        self.deadline -= wait
        self.started -= wait
        self.skipped += wait
        return 0.0

    def timed_out(self, cancellation: BaseException | None = None) -> TimeoutError:
        last = f" (last error: {self.last})" if self.last else ""
        error = self.timeout_error(f"{self.name} did not finish within timeout={self.settings.timeout:g} s{last}")
        error.__cause__ = cancellation
        notify("timeout", operation=self.operation, name=self.name)
        self.give_up(error, "out of time")
        return error

    def attempt_timed_out(self, cancellation: BaseException | None) -> TimeoutError:
        error = self.timeout_error(f"{self.name} took longer than attempt_timeout={self.settings.attempt_timeout:g} s")
        error.__cause__ = cancellation  # its traceback shows the await that hung
        notify("timeout", operation=self.operation, name=self.name)
        return error
