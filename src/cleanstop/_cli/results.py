"""Telling how each file ended, and the closing summary."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import TYPE_CHECKING

from .._core.units import format_size, plural
from . import flags, output
from .output import with_flags

if TYPE_CHECKING:
    from cleanstop import Report, Result

    from .._transfer.settings import Placement, Steps
    from .._transfer.transfers import Run


class Results:
    """Prints each result once: failures always, the rest as the flags ask."""

    def __init__(
        self, placement: Placement, steps: Steps | None, *, as_json: bool, verbose: bool, verb: str = "Fetched"
    ) -> None:
        self.report: Report | None = None
        self._verb = verb
        self._placement = placement
        self._steps = steps
        self._as_json = as_json
        self._verbose = verbose
        self._shown: set[int] = set()
        self._started = time.monotonic()

    async def follow(self, start: Callable[[], AbstractAsyncContextManager[Run]]) -> bool:
        """Start a run and print its results. True if all went well."""
        async with AsyncExitStack() as stack:
            stack.callback(self.show_rest)
            with flags.usage_errors():
                files = await stack.enter_async_context(start())
            self.report = files.report
            await files._follow(self.show)
        return files.report.ok

    def explain_stop(self, error: Exception, dest: str, *, several: bool, quiet: bool, more: str = "") -> None:
        """The closing lines of a run that ``error`` cut short."""
        if isinstance(error, output.OutputError) or not (self.report and self.report.failed):
            output.complain(error)
        elif several and not quiet:
            output.say("Stopped at the first failure; --keep-going goes on with the other files.")
        if not quiet:
            output.say(self.kept(dest) + more)

    def show(self, result: Result) -> None:
        if id(result) in self._shown:  # the report keeps every result alive, so no id comes twice
            return
        self._shown.add(id(result))
        if result.error is not None:
            output.complain(result.error, str(result.source))
        elif self._verbose:
            output.say(f"{result.status}: {result.path} ({format_size(result.size or 0)})")
        for note in () if self._verbose else result.notes:  # the log has them too
            output.say(with_flags(f"note: {result.path}: {note}"))
        if self._as_json:
            import json

            path = None if result.path is None else str(result.path)  # unescaped, so that a script can open it
            error = None if result.error is None else output.explained(result.error)
            output.emit(json.dumps(result.to_dict() | {"path": path, "error": error}))

    def show_rest(self) -> None:
        """Print the results that a stop kept from being handed out, and the run's own notes."""
        for result in self._all():
            self.show(result)
        for note in () if self._verbose or self.report is None else self.report._notes:  # the log has them too
            output.say(with_flags(f"note: {note}"))

    def summary(self, dest: str) -> str:
        """The line that closes a run which reached its end."""
        assert self.report is not None
        report, elapsed = self.report, time.monotonic() - self._started
        if self._placement.all_or_nothing and not report.ok:
            return f"{plural(len(report.failed), 'file')} failed. {self.kept(dest)}"
        parts = [f"{self._verb} {plural(len(report.done), 'file')} ({format_size(report.bytes)}) into {dest}"]
        parts[0] += f" in {elapsed:.1f} s"
        if report.skipped:
            parts.append(f"{len(report.skipped):,} already there")
        if report.failed:
            parts.append(f"{len(report.failed):,} failed")
        if retries := sum(max(0, result.attempts - 1) for result in self._all()):
            parts.append(plural(retries, "retry"))
        return ", ".join(parts) + "."

    def kept(self, dest: str) -> str:
        """What a run that was cut short leaves behind."""
        from .._transfer.transfers import what_was_kept

        return what_was_kept(self.report, self._placement, self._steps, dest)

    def _all(self) -> list[Result]:
        return [] if self.report is None else [*self.report.done, *self.report.skipped, *self.report.failed]
