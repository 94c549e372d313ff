"""Hash -> decode -> transform -> compress, in front of a last stage: a file, or the channel that ``stream`` hands out.

Invariant: the last stage is finished only if the source's bytes, as far as anything is known about them, were right.
"""

from __future__ import annotations

import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import replace
from functools import partial

import anyio

from ..._core.contexts import asynccontextmanager
from ..._core.errors import SourceError
from ..._core.tasks import TaskGroup, reraise
from ..._core.threads import on_spare_core, run_io
from ..._formats.checksums import Digest
from ..._formats.codecs import DecodeError, decoding
from ..._formats.compressors import compressing
from ..._formats.names import Shape
from ..._stores.base import Version
from ..._stores.stream import IteratorBody
from ..copy.state import CannotRestart
from ..options import Transform
from ..source import Source
from .base import Sink, Verify
from .channel import Channel, Read

_HASH_ON_LOOP = 32 << 10  # quicker than a thread call


@asynccontextmanager
async def pipeline(
    last: Sink, source: Source, verify: Verify | None, shape: Shape, transform: Transform | None
) -> AsyncIterator[Sink]:
    """A sink that feeds ``last``, and closes it. The block is cut short if a stage fails or needs no more."""
    try:
        async with TaskGroup() as group:
            stages = _Pipeline(group, last, source, verify, shape, transform)
            try:
                with stages.feeding:
                    yield stages
                if stages.feeding.cancel_called:
                    await stages.finish()
            except Exception as error:
                await stages.drain(error)
                raise
            finally:
                group.cancel()
    finally:
        await last.aclose(sys.exception())


class _Pipeline(Sink):
    """The stages run in a task, which a restart replaces."""

    def __init__(
        self,
        group: TaskGroup,
        last: Sink,
        source: Source,
        verify: Verify | None,
        shape: Shape,
        transform: Transform | None,
    ) -> None:
        self.feeding = anyio.CancelScope()
        self._group = group
        self._last = last
        self._source = source
        self._verify = verify
        self._codec, self._memory = shape.codec, shape.memory
        self._transform, self._compress = transform, shape.compress
        self._input = Channel()
        self._running: tuple[anyio.CancelScope, anyio.Event] | None = None
        self._has_bytes = False
        self._error: Exception | None = None

    async def restart(self, version: Version) -> None:
        if self._has_bytes and not self._last.can_restart:
            raise CannotRestart
        if self._running is not None:
            scope, ended = self._running
            scope.cancel()
            await ended.wait()
        await self._last.restart(replace(version, size=None))
        self._input, self._error = Channel(), None
        self._running = anyio.CancelScope(), anyio.Event()
        self._group.start_soon(self._run, *self._running)

    def add(self, offset: int, chunk: bytes) -> bool:
        self._has_bytes = True
        return self._input.add(offset, chunk)

    async def make_room(self) -> None:
        await self._input.make_room()

    async def finish(self) -> None:
        await self.drain(None)
        if self._error is not None:
            reraise(self._error)
        await self._last.finish()

    async def drain(self, error: Exception | None) -> None:
        """End the input, and wait until the bytes that came before have passed."""
        self._input.end(error)
        if self._running is not None:
            await self._running[1].wait()

    async def _run(self, scope: anyio.CancelScope, ended: anyio.Event) -> None:
        with scope:
            try:
                await self._input.ready()
                await self._pass_on(self._input.read if self._verify is None else self._hashing(self._verify))
            except Exception as error:
                self._error = error
            if not (self._input.ended or scope.cancel_called):
                self.feeding.cancel()
        ended.set()

    def _hashing(self, verify: Verify) -> Read:
        digest = Digest(self._source.checksum, self._source.size)

        async def read() -> bytes:
            data = await self._input.read()
            if len(data) > _HASH_ON_LOOP:
                await run_io(on_spare_core, digest.update, data)
            elif data:
                digest.update(data)
            else:
                verify(digest)
            return data

        return read

    async def _pass_on(self, read: Read) -> None:
        if self._transform is None:
            return await self._decode(read, self._store)
        decoded = Channel()  # with a task behind it, so that a transform may give up on a read and lose nothing
        async with TaskGroup() as group:
            group.start_soon(decoded.fill, lambda: self._decode(read, partial(_copy, sink=decoded)))
            await self._apply(self._transform, decoded)
            group.cancel()
        return None

    async def _decode(self, read: Read, consume: Callable[[Read], Awaitable[None]]) -> None:
        try:
            await consume(read if self._codec is None else decoding(read, self._codec, self._memory))
        except DecodeError as error:
            await self._read_to_verify(read)  # damage on the way deserves another try; a bad file does not
            raise SourceError(f"{self._source} cannot be decompressed: {error}.") from error

    async def _apply(self, transform: Transform, given: Channel) -> None:
        body = IteratorBody(transform(given), "transform")
        try:
            await self._store(body.read)
        except Exception:
            if given.error is None:  # else that is the cause, whatever the transform made of it
                raise
        finally:
            await body.aclose()
        if given.error is not None:
            reraise(given.error)
        await self._read_to_verify(given.read)  # in case the transform stopped early

    async def _store(self, read: Read) -> None:
        await _copy(read if self._compress is None else compressing(read, self._compress), self._last)

    async def _read_to_verify(self, read: Read) -> None:
        checkable = self._verify is not None and (self._source.checksum, self._source.size) != (None, None)
        while checkable and await read():
            pass


async def _copy(read: Read, sink: Sink) -> None:
    offset = 0
    while chunk := await read():
        if sink.add(offset, chunk):
            await sink.make_room()
        offset += len(chunk)
