"""``stream``: a pipeline whose last channel the user reads."""

from __future__ import annotations

from collections.abc import AsyncIterator

import anyio

from ..._core.contexts import asynccontextmanager
from ..._core.errors import SourceChanged, SourceError
from ..._core.tasks import in_background
from ..context import Context
from ..options import Options
from ..planning import names
from ..progress import showing
from ..report import Event, Result
from ..retries import Rewind
from ..source import Source
from .fetch import Fetch
from .sinks.channel import Channel
from .sinks.pipeline import pipeline


@asynccontextmanager
async def streaming(source: Source, options: Options) -> AsyncIterator[Channel]:
    out, scope = Channel(), anyio.CancelScope()

    def abort(error: Exception) -> None:
        out.end(error)
        scope.cancel()

    context = Context(options, abort)

    async def produce() -> None:
        try:
            with scope:
                async with showing(context.tally):
                    await out.fill(lambda: _deliver(context, source, out))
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


async def _deliver(context: Context, source: Source, out: Channel) -> None:
    options, name = context.options, names.own_name(source)
    fetch, delivered = Fetch(context, source, name), False
    await context.emit(Event("started", source, 0, source.size))
    try:
        try:
            async with pipeline(fetch) as stages:
                read = stages.verified(stages.stage(stages.fetching).read)
                await out.copy(stages.output(read, names.shape(name, options).codec, options.transform).read)
                delivered = True
        except Rewind:
            raise SourceChanged(
                f"{source} broke off and cannot be resumed: it has changed, or cannot be shown to be the same. Start "
                "the stream again, or use download, which does so by itself."
            ) from None
        if not delivered:
            raise SourceError(f"{source} ended early: something else cancelled one of its tasks. Start it again.")
    except Exception as error:
        result = Result(source, None, "failed", attempts=fetch.schedule.attempt, error=error)
        await context.emit(Event("failed", source, 0, None, result))
        raise
    size, checksum = fetch.resumer.received, stages.digest.checksum if stages.digest else None
    await context.emit(
        Event("done", source, size, size, Result(source, None, "done", size, checksum, fetch.schedule.attempt))
    )
