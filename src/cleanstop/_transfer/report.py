"""What a run tells its caller."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from .._core.errors import CleanstopError, explain
from .._core.redact import printable, scrub
from .._core.units import format_size
from .source import Source

PROGRESS_EVERY = 0.1
"""The least seconds between one file's ``progress`` events."""


@dataclass(frozen=True, slots=True)
class Result:
    """The outcome of one file's transfer.

    Attributes:
        source: Where the file came from.
        path: The file or extracted folder that it was saved as, or None if there is none.
        status: ``"done"``, ``"skipped"`` if it was already there, or ``"failed"``.
        size: The size of the source's own bytes, before any decompression, if known.
        checksum: The checksum of those bytes, if known. It is SHA-256 unless the source names another algorithm.
        attempts: How many attempts were made.
        error: Why it failed, or None.
        notes: Warnings that did not fail the file, such as an archive member that was left out.
        content_type: The type of the source's own bytes, as its server stated it. None if it stated none, or if the
            file was skipped.
    """

    source: Source
    path: Path | None
    status: Literal["done", "skipped", "failed"]
    size: int | None = None
    checksum: str | None = None
    attempts: int = 0
    error: Exception | None = None
    notes: tuple[str, ...] = ()
    content_type: str | None = None

    def to_dict(self) -> dict[str, Any]:
        """The fields as JSON values, safe to log or to return from a web handler.

        ``source`` and ``error`` are text without passwords or query values. Headers, ``content_type`` and an
        error's ``body`` are left out. ``notes`` is there only if there are any.
        """
        return {
            "source": str(self.source),
            "path": None if self.path is None else printable(str(self.path)),
            "status": self.status,
            "size": self.size,
            "checksum": self.checksum,
            "attempts": self.attempts,
            "error": None if self.error is None else explain(self.error),
            **({"notes": [scrub(note) for note in self.notes]} if self.notes else {}),
        }


@dataclass(frozen=True, slots=True)
class Event:
    """A step in one file's transfer, as passed to ``on_event``.

    Attributes:
        kind: What happened. A file's ``"progress"`` events are at least 0.1 s apart.
        source: The file's source.
        bytes_done: The bytes transferred so far.
        bytes_total: The file's size, or None if it is not known.
        result: The file's ``Result``, for ``"done"``, ``"skipped"`` and ``"failed"``.
    """

    kind: Literal["started", "progress", "retry", "done", "skipped", "failed"]
    source: Source
    bytes_done: int
    bytes_total: int | None
    result: Result | None = None


@dataclass(repr=False)
class Report:
    """The results of a run, in the order in which its files ended.

    Attributes:
        done: The files that were transferred.
        skipped: The files that were already there.
        failed: The files that failed, each with its ``error``.
        bytes: The total size of the files in ``done``.
        deleted: The URLs or paths that ``delete=True`` removed.
        would_send: After ``upload(dry_run=True)``, the target of each file, whether or not it is there already.
        would_delete: After ``upload(dry_run=True)``, what ``delete=True`` would remove.
    """

    done: list[Result] = field(default_factory=list)
    skipped: list[Result] = field(default_factory=list)
    failed: list[Result] = field(default_factory=list)
    bytes: int = 0
    deleted: Sequence[str] = field(default=(), init=False)
    would_send: Sequence[str] = field(default=(), init=False)
    would_delete: Sequence[str] = field(default=(), init=False)
    _notes: list[str] = field(default_factory=list, init=False)  # warnings that are about no one file
    _cut_short: bool = field(default=False, init=False)
    _met_partials: bool = field(default=False, init=False)
    _unconfirmed: int = field(default=0, init=False)

    @property
    def ok(self) -> bool:
        """True if no file has failed and the run was not stopped early."""
        return not self.failed and not self._cut_short

    def to_dict(self) -> dict[str, Any]:
        """``ok``, ``bytes`` and the three lists as JSON values, each result as by ``Result.to_dict``."""
        return {
            "ok": self.ok,
            "bytes": self.bytes,
            "done": [result.to_dict() for result in self.done],
            "skipped": [result.to_dict() for result in self.skipped],
            "failed": [result.to_dict() for result in self.failed],
            **{name: list(urls) for name in ("deleted", "would_send", "would_delete") if (urls := getattr(self, name))},
        }

    def __repr__(self) -> str:
        counts = f"{len(self.done)} done ({format_size(self.bytes)}), {len(self.skipped)} skipped"
        return f"<Report: {counts}, {len(self.failed)} failed{', stopped early' if self._cut_short else ''}>"


class IngestError(CleanstopError):
    """A file failed, so the run was stopped. The file's own error is the ``__cause__``.

    Args:
        message: Which file failed, and why.
        report: The run's results, kept as the attribute ``report``. The files that it lists as done are complete.
            Without it, as when torch raises a worker's error again, the report is empty and not ``ok``.
    """

    __module__ = "cleanstop"  # also where it is raised before anyone has asked the package for it

    def __init__(self, message: str, report: Report | None = None) -> None:
        super().__init__(message)
        if report is None:
            report = Report()
            report._cut_short = True
        self.report = report
