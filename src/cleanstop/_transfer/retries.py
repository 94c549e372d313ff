"""One file's retries: the user's policy, told about progress and about the errors of transfers."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from .._backends.base import RestartDownload, TransientError
from .._core.errors import SourceChanged, SourceError, SpaceError
from .._core.units import plural
from .._retry import loop
from .._retry.schedule import Schedule
from .._retry.settings import Settings

T = TypeVar("T")


class Rewind(Exception):
    """The source must start again, but its bytes have gone on to a later stage."""


class _TimedOut(TransientError, TimeoutError):
    pass


class FileSchedule(Schedule):
    __slots__ = ("why",)
    why: str
    timeout_error = _TimedOut

    @property
    def operation(self) -> str:
        return self.settings.name or "transfer"

    def retryable(self, error: Exception) -> bool:
        return isinstance(error, RestartDownload) or (
            not isinstance(error, SpaceError | Rewind) and super().retryable(error)
        )

    def explain(self, error: Exception) -> str:
        ours = isinstance(error, TransientError | RestartDownload)
        return str(error).removeprefix(self.name).lstrip(": ") if ours else super().explain(error)

    def give_up(self, error: Exception, why: str) -> None:
        self.why = why
        if not isinstance(error, Rewind):
            super().give_up(error, why)


def file_schedule(settings: Settings, label: str) -> FileSchedule:
    schedule: Any = loop.begin(settings, label, FileSchedule)
    schedule.why = "cancelled"
    return schedule  # type: ignore[no-any-return]


async def retried(schedule: FileSchedule, attempt: Callable[[], Awaitable[T]]) -> T:
    """Run attempts. What is raised at the end is not ``transient``, unless it is the user's own error."""
    try:
        return await loop.run(schedule, attempt)  # type: ignore[no-any-return]
    except (TransientError, RestartDownload) as error:
        text = f"{error}. Gave up after {plural(schedule.attempt, 'attempt')}: {schedule.why}."
        changed = isinstance(error, RestartDownload) and error.changed
        final = SourceChanged(text) if changed else SourceError(text, getattr(error, "status", None))
        error.__traceback__ = None  # reports keep errors, and these frames hold buffers
        raise final from error
