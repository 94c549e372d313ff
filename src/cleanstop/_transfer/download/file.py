"""One source as a file or folder in the destination: look at what is there, choose the sink, run the job."""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from ..._core.signals import logger
from ..._core.threads import ThreadCall
from ..._disk.target import Target
from ..._formats.names import Shape
from ..._stores.base import Backend, Version
from ..context import Context
from ..copy.job import Job
from ..copy.state import DownloadState
from ..destination import existing
from ..destination.folder import Destination
from ..destination.provenance import Provenance, fingerprint
from ..report import Event, Result
from ..sinks.commit import Commit
from ..sinks.file import FileSink
from ..sinks.partials import PartialSink
from ..source import Source


@dataclass(slots=True, eq=False, repr=False)
class FileDownload:
    """One source's way into the destination."""

    _context: Context
    _destination: Destination
    source: Source
    _name: str  # what the source calls itself
    _shape: Shape
    _before_change: Callable[[], Awaitable[None]] | None = None  # awaited unless the file is found to be there
    result: Result | None = None
    state: DownloadState | None = None  # for run.progress, as is the next
    resumed: int = 0  # the bytes that an earlier run had kept
    raw: bool = False  # keep the source's own bytes, whatever the run's transform
    cached: Backend | None = None  # where to read the bytes instead, unannounced and at full speed
    may_keep_partial: bool = True

    async def run(self) -> None:
        """Sets ``result``, also if a cancellation comes just after the commit. Raises nothing but a cancellation."""
        context, destination, source, shape = self._context, self._destination, self.source, self._shape
        path, job, commit = destination.shown / shape.name, None, None
        try:
            target, old = Target(destination.path(shape.name), None), None
            if destination.may_hold(target.path):
                look = partial(existing.look, destination, source, shape, context.transform is not None, path)
                target, old, self.result = await ThreadCall(look, workers=context.disk_workers).result()
                if self.result is not None:
                    return
            if context.listening and self.cached is None:
                await context.emit(Event("started", source, 0, source.size))
            if self._before_change is not None:
                await self._before_change()
            one_try = self.cached is not None or (source._stream is not None and context.settings.attempts == 1)
            self.state = state = DownloadState(source, old, refetch=not one_try)
            job = Job(context, state, self._name, self.cached)
            what, describe = destination.label + shape.name, partial(self._provenance, state)
            commit = Commit(destination, target, what, shape, source, describe, old)
            await self._fill(job, state, commit)
            if old is not None and state.skipped:
                self.result = old.result(source, path, state.size)
        except Exception as error:
            self.result = Result(source, path, "failed", attempts=job.schedule.attempt if job else 1, error=error)
        finally:
            if job is not None and commit is not None and commit.status is not None and self.result is None:
                self.result = Result(source, path, "skipped")
                if commit.status == "done":
                    size = state.received if state.checksum else state.size
                    attempts = job.schedule.attempt
                    self.result = Result(source, path, "done", size, state.checksum, attempts, None, commit.notes)
                    for note in commit.notes:
                        logger.warning("%s: %s", path, note)

    def progress(self) -> int | None:
        """The bytes received, or None when no more are awaited."""
        state = self.state
        return None if state is None or state.received == state.size else state.received

    def _provenance(self, state: DownloadState, extracted: bool) -> Provenance:
        """Once the source's bytes are verified."""
        version, source = state.version or Version(), fingerprint(state.location)
        steps = existing.steps_of(self._shape, self._context.transform is not None and not self.raw, extracted)
        return Provenance(source, steps, state.checksum, state.received, version.mtime_ns, version.tag, version.proof)

    async def _fill(self, job: Job, state: DownloadState, commit: Commit) -> None:
        context, shape = self._context, self._shape
        keep_partial = context.keep_partial and self.may_keep_partial and self.cached is None
        transformed = context.transform is not None and not self.raw
        piped = shape.codec is not None or shape.compress is not None or transformed
        if piped:
            from ..sinks.pipeline import pipeline
        if piped and not keep_partial:
            async with pipeline(FileSink(commit, None), self.source, state.verify, shape, context.transform) as stages:
                return await job.run(stages)
            return None
        # Only the source's own bytes can be resumed, so with keep_partial the stages run once they are all in.
        kind = PartialSink if keep_partial else FileSink
        sink = kind(commit, state.verify, commits=not piped, workers=context.disk_workers)
        try:
            if isinstance(sink, PartialSink) and (held := await sink.adopt()):
                state.adopt(sink.version, held)
                self.resumed = state.received
            await job.run(sink)
            if piped and not state.skipped:
                async with pipeline(FileSink(commit, None), self.source, None, shape, context.transform) as stages:
                    await sink.copy_to(stages)
        finally:
            await sink.aclose(sys.exception())
