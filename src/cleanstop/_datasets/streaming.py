"""``stream``: a copy whose sink is a channel that the user reads."""

from __future__ import annotations

from collections.abc import AsyncIterator
from dataclasses import replace

from .._core.contexts import asynccontextmanager
from .._core.errors import SourceChanged, SourceError
from .._core.tasks import in_background, reraise
from .._formats.names import Shape
from .._stores.base import CannotRestart, Version
from .._transfer.copy.job import copy
from .._transfer.planning import names
from .._transfer.report import Result
from .._transfer.session import CallSession
from .._transfer.settings import SessionSettings, Steps
from .._transfer.sinks.memory import Channel
from .._transfer.sinks.pipeline import Pipeline
from .._transfer.source import Source, is_unchecked_on_hub
from .reply import Reply


class _Output(Channel):
    """What the user reads. It has begun once no other version can take the place of ``version``."""

    version = Version()  # with the size of what comes out of the stages
    has_begun = False

    async def restart(self, version: Version) -> None:
        self.version = version

    def begin(self) -> None:
        if not self.has_begun:
            self.has_begun = True
            self._changes.notify()

    async def wait_to_begin(self) -> None:
        """Raises an error that comes before any byte. A later one is for the reader."""
        while not (self.has_begun or self.ended):
            await self._changes.wait()
        if not self.has_begun and self.error is not None:
            reraise(self.error)


class _Stages(Pipeline):
    """Begins the output at the source's first byte, which a stage may hold back for long."""

    def __init__(self, out: _Output, source: Source, shape: Shape) -> None:
        super().__init__(out, source, shape)
        self._out = out

    async def restart(self, version: Version) -> None:
        await super().restart(version)
        if self._source._stream is not None:  # it has no reply to wait for, and may itself wait for the block's body
            self._out.begin()

    def write(self, offset: int, data: bytes) -> bool:
        self._out.begin()
        return super().write(offset, data)


@asynccontextmanager
async def streaming(source: Source, steps: Steps, settings: SessionSettings) -> AsyncIterator[Reply]:
    out = _Output()
    name = names.own_name(source)
    shape = steps.shape(name)

    def stop(error: Exception) -> None:
        out.end(error)
        producer.cancel()

    session = CallSession(settings, stop)

    async def produce() -> None:
        async with session:
            await out.fill(lambda: _deliver(session, source, shape, name, out))

    async with in_background(
        produce, lambda: out.end(SourceError(f"the stream of {source} was interrupted"))
    ) as producer:
        try:
            await out.wait_to_begin()
            yield Reply(out, out.version, shape)
        finally:
            out.end(RuntimeError(f"the stream of {source} is closed: read it inside its `async with` block"))


async def _deliver(session: CallSession, source: Source, shape: Shape, name: str, out: _Output) -> None:
    session.tally.expect(1)
    session.tally.plan([source.size])
    file = session.tally.begin(source.size)
    result = await _copy(session, source, shape, name, out)
    session.tally.end(file, result)
    await session.emit_result(result)
    if result.error is not None:
        reraise(result.error)


async def _copy(session: CallSession, source: Source, shape: Shape, name: str, out: _Output) -> Result:
    if refusal := session.refusal(source):
        return Result(source, None, "failed", error=refusal)
    if is_unchecked_on_hub(source):
        from .._transfer.planning import hub

        try:
            source = await hub.one_file(source, session)
        except SourceError as error:
            return Result(source, None, "failed", error=error)
    stages = _Stages(out, source, shape)
    result = await copy(session, source, stages, name=name, keeps_slot=False, max_bytes=shape.max_bytes)
    if not isinstance(result.error, CannotRestart):
        return result
    changed = SourceChanged(
        f"{source} broke off and cannot be resumed: it has changed, or cannot be shown to be the same. Start the "
        "stream again, or use download, which does so by itself."
    )
    return replace(result, error=changed)
