"""Hash -> decode -> transform -> compress, in front of a last sink: a file, an object, or the channel of ``stream``.

Invariant: the last sink is committed only if the source's bytes, as far as anything is known about them, were right.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any

from ..._core.cores import spare_cores
from ..._core.errors import SourceError
from ..._core.task_state import Position
from ..._core.tasks import Child, TaskGroup, reraise
from ..._core.threads import run_io
from ..._formats.codecs import DecodeError, decoding
from ..._formats.compressors import compressing
from ..._formats.names import Shape
from ..._stores.base import Arrival, CannotRestart, Sink, Version
from ..._stores.stream import IteratorBody
from ..source import Source
from .memory import Channel, Read

_HASH_ON_LOOP = 32 << 10  # quicker than a thread call


class Pipeline(Sink):
    """A sink that feeds ``last``, and aborts it. The stages run in a task, which a restart replaces.

    It ends early if a stage fails or needs no more. Without ``verifies``, the source's bytes were verified before.
    """

    may_end_early = True
    _arrival: Arrival

    def __init__(self, last: Sink, source: Source, shape: Shape, *, verifies: bool = True) -> None:
        super().__init__(last.delivery)
        self.can_restart = last.can_restart
        self._last = last
        self._source = source
        self._shape = shape
        self._verifies = verifies
        self._input = Channel()
        self._stages: Child[None] | None = None
        self._has_bytes = False

    async def open(self, arrival: Arrival) -> None:
        self._arrival = arrival
        self._position = Position()  # the stages outlive the attempt that starts them
        await self._last.open(arrival)

    async def restart(self, version: Version) -> None:
        if self._has_bytes and not self.can_restart:
            raise CannotRestart
        await self._stop_stages()
        size = self._source._required_size if version.size is None else version.size
        await self._last.restart(replace(version, size=None if self._shape.changes_bytes else size))
        self._input = Channel()
        self._stages = Child(self._run, on_end=self._stages_ended, parent=self._position)

    def write(self, offset: int, data: bytes) -> bool:
        self._has_bytes = True
        return self._input.write(offset, data)

    async def drain(self) -> None:
        await self._input.drain()

    async def commit(self) -> None:
        assert self._stages is not None
        self._input.end()
        self.ended_early = False
        await self._stages.result()
        await self._last.commit()

    async def abort(self, after: BaseException | None) -> None:
        try:
            if isinstance(after, Exception) and self._stages is not None:
                self._input.end(after)  # a stream's consumer gets the bytes that came before it
                await self._stages.join()
        finally:
            try:
                await self._stop_stages()
            finally:
                await self._last.abort(after)

    async def _stop_stages(self) -> None:
        stages, self._stages = self._stages, None
        if stages is not None:
            stages.cancel()
            await stages.wait_out()
            if not isinstance(stages.error, Exception):  # only an exit must not be lost
                stages.raise_error()

    def _stages_ended(self, stages: Child[None]) -> None:
        if not (self._input.ended or stages.cancelled):
            self._input.end()
            self._end_early()

    async def _run(self) -> None:
        with self._last.feeding():  # if it fails, its commit says why
            await self._input.ready()
            await self._pass_on(self._hashing() if self._verifies else self._input.read)

    def _hashing(self) -> Read:
        digest = self._arrival.new_digest()

        async def read() -> bytes:
            data = await self._input.read()
            if len(data) > _HASH_ON_LOOP:
                await run_io(spare_cores.run, digest.update, data)
            elif data:
                digest.update(data)
            else:
                self._arrival.verify(digest)
            return data

        return read

    async def _pass_on(self, read: Read) -> None:
        if self._shape.transform is None:
            return await self._decode(read, self._store)
        decoded = Channel()  # with a task behind it, so that a transform may give up on a read and lose nothing
        async with TaskGroup() as group:
            group.start_soon(decoded.fill, lambda: self._decode(read, partial(_copy, sink=decoded)))
            await self._apply(self._shape.transform, decoded)
            group.cancel()
        return None

    async def _decode(self, read: Read, consume: Callable[[Read], Awaitable[None]]) -> None:
        shape = self._shape
        try:
            if shape.codec is None:
                await consume(read)
            else:
                await consume(self._limited(decoding(read, shape.codec, shape.memory), "decompressed"))
        except DecodeError as error:
            await self._read_to_verify(read)  # damage on the way deserves another try; a bad file does not
            raise SourceError(f"{self._source} cannot be decompressed: {error}.") from error

    async def _apply(self, transform: Callable[[Any], object], given: Channel) -> None:
        body = IteratorBody(transform(given), "transform")
        try:
            await self._store(self._limited(body.read, "transformed"))
        except Exception:
            if given.error is None:  # else that is the cause, whatever the transform made of it
                raise
        finally:
            await body.aclose()
        if given.error is not None:
            reraise(given.error)
        await self._read_to_verify(given.read)  # in case the transform stopped early

    async def _store(self, read: Read) -> None:
        if self._shape.compress is not None:
            read = self._limited(compressing(read, self._shape.compress), "compressed")
        await _copy(read, self._last)

    def _limited(self, read: Read, stage: str) -> Read:
        """A stage's output, which fails before it passes ``max_bytes``. The copy limits the source's own bytes."""
        max_bytes = self._shape.max_bytes
        if max_bytes is None:
            return read
        what = f"{self._source}, once {stage},"
        size = 0

        async def limited() -> bytes:
            nonlocal size
            data = await read()
            size += len(data)
            max_bytes.check(size, what)
            return data

        return limited

    async def _read_to_verify(self, read: Read) -> None:
        checkable = self._verifies and self._arrival.is_checked
        while checkable and await read():
            pass


async def _copy(read: Read, sink: Sink) -> None:
    offset = 0
    while chunk := await read():
        if sink.write(offset, chunk):
            await sink.drain()
        offset += len(chunk)
