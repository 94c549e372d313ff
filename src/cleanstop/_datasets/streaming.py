"""``stream``: a copy whose sink is a channel that the user reads."""

from __future__ import annotations

from collections.abc import AsyncIterator
from dataclasses import replace

from .._core.contexts import asynccontextmanager
from .._core.errors import SourceChanged, SourceError
from .._core.tasks import in_background, reraise
from .._stores.base import CannotRestart
from .._transfer.copy.job import copy
from .._transfer.planning import names
from .._transfer.report import Result
from .._transfer.session import Session
from .._transfer.settings import SessionSettings, Steps
from .._transfer.sinks.memory import Channel
from .._transfer.sinks.pipeline import Pipeline
from .._transfer.source import Source, is_unchecked_on_hub


@asynccontextmanager
async def streaming(source: Source, steps: Steps, settings: SessionSettings) -> AsyncIterator[Channel]:
    out = Channel()

    def stop(error: Exception) -> None:
        out.end(error)
        producer.cancel()

    session = Session(settings, stop)

    async def produce() -> None:
        async with session:
            await out.fill(lambda: _deliver(session, source, steps, out))

    async with in_background(
        produce, lambda: out.end(SourceError(f"the stream of {source} was interrupted"))
    ) as producer:
        try:
            yield out
        finally:
            out.end(RuntimeError(f"the stream of {source} is closed: read it inside its `async with` block"))


async def _deliver(session: Session, source: Source, steps: Steps, out: Channel) -> None:
    session.tally.expect(1)
    session.tally.plan([source.size])
    file = session.tally.begin(source.size)
    result = await _copy(session, source, steps, out)
    session.tally.end(file, result)
    await session.emit_result(result)
    if result.error is not None:
        reraise(result.error)


async def _copy(session: Session, source: Source, steps: Steps, out: Channel) -> Result:
    name = names.own_name(source)
    if is_unchecked_on_hub(source):
        from .._transfer.planning import hub

        try:
            source = await hub.one_file(source, session)
        except SourceError as error:
            return Result(source, None, "failed", error=error)
    result = await copy(session, source, Pipeline(out, source, steps.shape(name)), name=name, keeps_slot=False)
    if not isinstance(result.error, CannotRestart):
        return result
    changed = SourceChanged(
        f"{source} broke off and cannot be resumed: it has changed, or cannot be shown to be the same. Start the "
        "stream again, or use download, which does so by itself."
    )
    return replace(result, error=changed)
