"""One file's retries: the user's policy, told about progress and about the errors of transfers."""

from __future__ import annotations

import math
import sys
from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio

from .._backends.base import RestartDownload, TransientError
from .._core.cancel import stop_if_cancelled
from .._core.errors import SourceChanged, SourceError, SpaceError
from .._core.tasks import reraise
from .._core.units import plural
from .._retry import loop
from .._retry.schedule import Schedule
from .._retry.settings import Settings

T = TypeVar("T")


class _TimedOut(TransientError, TimeoutError):
    pass


class TransferSchedule(Schedule):
    """Its subject is a source or a label. What it raises at the end is not ``transient``, unless it is the user's."""

    timeout_error = _TimedOut
    _why = "cancelled"
    _attempt_deadline: float | None = None
    _out_of_time = False

    @property
    def name(self) -> str:
        return self.settings.name or str(self.subject)

    @property
    def operation(self) -> str:
        return self.settings.name or "transfer"

    def retryable(self, error: Exception) -> bool:
        return isinstance(error, RestartDownload) or (not isinstance(error, SpaceError) and super().retryable(error))

    def explain(self, error: Exception) -> str:
        ours = isinstance(error, TransientError | RestartDownload)
        return str(error).removeprefix(self.name).lstrip(": ") if ours else super().explain(error)

    def give_up(self, error: Exception, why: str) -> None:
        self._why = why
        super().give_up(error, why)

    def start_afresh(self) -> None:
        """Another mirror, or a second try for wrong bytes, has a full count of attempts."""
        self.attempt += 1
        self.spent, self._attempt_deadline = 0, None

    async def in_time(self, work: Callable[[], Awaitable[T]]) -> T:
        """Await a part of the current attempt, within the policy's time-outs."""
        if self._attempt_deadline is None:
            self._attempt_deadline = anyio.current_time() + self.settings.attempt_timeout
        if self._attempt_deadline < self.deadline:
            return await loop.within(self._attempt_deadline, work, self.attempt_timed_out)
        return await loop.within(self.deadline, work, self._call_timed_out)

    def _call_timed_out(self, cancellation: BaseException) -> Exception:
        self._out_of_time = True
        return self.timed_out(cancellation)

    async def wait_to_retry(self, error: Exception) -> None:
        """Run the hooks and wait, as the policy says. Raises if it gives up."""
        self._attempt_deadline = None

        async def wait() -> None:
            with self:
                await anyio.sleep(await loop.after_failure(self, error, always=isinstance(error, _TimedOut)))
                await stop_if_cancelled()

        try:
            if self._out_of_time:
                reraise(error)
            await (wait() if self.deadline == math.inf else loop.within(self.deadline, wait, self._call_timed_out))
        except (TransientError, RestartDownload):
            await loop.report_give_up(self)
            raise self._final(sys.exception()) from sys.exception()

    def _final(self, error: BaseException | None) -> Exception:
        assert error is not None
        error.__traceback__ = None  # reports keep errors, and these frames hold buffers
        text = f"{error}. Gave up after {plural(self.attempt, 'attempt')}: {self._why}."
        if isinstance(error, RestartDownload) and error.changed:
            return SourceChanged(text)
        return SourceError(text, getattr(error, "status", None))


def begin(settings: Settings, label: str) -> TransferSchedule:
    return loop.begin(settings, label, TransferSchedule)


async def retried(schedule: TransferSchedule, attempt: Callable[[], Awaitable[T]]) -> T:
    """Retry work that starts from the beginning each time."""
    try:
        return await loop.run(schedule, attempt)  # type: ignore[no-any-return]
    except (TransientError, RestartDownload) as error:
        raise schedule._final(error) from error
