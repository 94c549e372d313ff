"""``stream``: a download whose last stage is a channel that the user reads."""

from __future__ import annotations

from collections.abc import AsyncIterator

import anyio

from ..._core.contexts import asynccontextmanager
from ..._core.errors import SourceChanged, SourceError
from ..._core.tasks import in_background
from ..._formats.names import Shape
from ..context import Context
from ..copy.job import Job
from ..copy.state import CannotRestart, DownloadState
from ..monitoring.progress import showing
from ..options import Options
from ..planning import names
from ..report import Event, Result
from ..sinks.channel import Channel
from ..sinks.pipeline import pipeline
from ..source import Source, is_unchecked_on_hub


@asynccontextmanager
async def streaming(source: Source, options: Options) -> AsyncIterator[Channel]:
    out, scope, name = Channel(), anyio.CancelScope(), names.own_name(source)

    def abort(error: Exception) -> None:
        out.end(error)
        scope.cancel()

    context = Context(options, abort)

    async def produce() -> None:
        try:
            with scope:
                async with showing(context.tally):
                    await out.fill(lambda: _deliver(context, source, name, names.shape(name, options), out))
        finally:
            out.end(SourceError(f"the stream of {source} was interrupted"))
            with anyio.CancelScope(shield=True):
                await context.backends.aclose()

    context.expect(1)
    async with in_background(produce):
        try:
            yield out
        finally:
            abort(RuntimeError(f"the stream of {source} is closed: read it inside its `async with` block"))


async def _deliver(context: Context, source: Source, name: str, shape: Shape, out: Channel) -> None:
    if is_unchecked_on_hub(source):
        from ..planning import hub

        try:
            source = await hub.one_file(source, context)
        except SourceError as error:
            await context.emit(Event("failed", source, 0, None, Result(source, None, "failed", error=error)))
            raise
    state = DownloadState(source, refetch=False)
    job = Job(context, state, name)
    await context.emit(Event("started", source, 0, source.size))
    try:
        try:
            async with pipeline(out, source, state.verify, shape, context.transform) as stages:
                await job.run(stages)
        except CannotRestart:
            raise SourceChanged(
                f"{source} broke off and cannot be resumed: it has changed, or cannot be shown to be the same. Start "
                "the stream again, or use download, which does so by itself."
            ) from None
        if not out.finished:
            raise SourceError(f"{source} ended early: something else cancelled one of its tasks. Start it again.")
    except Exception as error:
        result = Result(source, None, "failed", attempts=job.schedule.attempt, error=error)
        await context.emit(Event("failed", source, 0, None, result))
        raise
    result = Result(source, None, "done", state.received, state.checksum, job.schedule.attempt)
    await context.emit(Event("done", source, state.received, state.received, result))
