"""Sinks in memory: a bounded queue of bytes between two tasks, and a small file as a whole."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Self, TypeAlias

import anyio

from ..._core.errors import ManifestError
from ..._core.tasks import Changes, as_failure, raise_from_iterator, reraise
from ..._core.threads import run_io
from ..._core.units import format_size
from ..._formats import checksums
from ..._stores.base import Arrival, Sink, Version
from ..source import Source

Read: TypeAlias = Callable[[], Awaitable[bytes]]
"""Gives the next bytes, or ``b""`` at the end."""

_CAPACITY = 1 << 20


class Channel(Sink):
    """A sink for one task, and an async iterator for another. A cancelled read loses nothing."""

    can_restart = False

    def __init__(self) -> None:
        super().__init__()
        self.ended = False
        self.error: Exception | None = None  # raised after the bytes that came before it
        self._chunks: list[bytes] = []
        self._size = 0
        self._changes = Changes()

    def write(self, offset: int, data: bytes) -> bool:
        self._chunks.append(data)
        self._size += max(len(data), 256)  # tiny chunks cost memory and time too
        self._changes.notify()
        return self._size >= _CAPACITY

    async def drain(self) -> None:
        while self._size >= _CAPACITY and not self.ended:
            await self._changes.wait()

    async def fill(self, work: Callable[[], Awaitable[None]]) -> None:
        """Await ``work``, which writes the bytes, then end; with its error, if it has one. It is a task's whole job."""
        try:
            await work()
        except asyncio.CancelledError as cancellation:
            self.end(as_failure(cancellation))
        except Exception as error:
            self.end(error)
        else:
            self.end()

    async def commit(self) -> None:
        self.delivery.status = "done"

    def end(self, error: Exception | None = None) -> None:
        if not self.ended:
            self.ended, self.error = True, error
            self._changes.notify()

    async def ready(self) -> None:
        """Wait for data or the end of the stream."""
        while not self._chunks and not self.ended:
            await self._changes.wait()

    async def read(self) -> bytes:
        await anyio.lowlevel.checkpoint()
        await self.ready()
        if not self._chunks and self.error is not None:
            reraise(self.error)
        data, self._chunks, self._size = b"".join(self._chunks), [], 0
        self._changes.notify()
        return data

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        try:
            data = await self.read()
        except StopAsyncIteration as error:
            raise_from_iterator(error)
        if not data:
            raise StopAsyncIteration
        return data


class WholeFile(Sink):
    """Holds a source's bytes in ``content``. Beyond ``limit``, its commit raises ``ManifestError``."""

    may_end_early = True

    def __init__(self, source: Source, limit: int) -> None:
        super().__init__()
        self.content = bytearray()
        self._source = source
        self._limit = limit

    async def open(self, arrival: Arrival) -> None:
        self._arrival = arrival

    async def restart(self, version: Version) -> None:
        self.content.clear()

    def write(self, offset: int, data: bytes) -> bool:
        if len(self.content) + len(data) > self._limit:
            self._end_early()
        elif not self.ended_early:
            self.content += data
        return False

    async def commit(self) -> None:
        if self.ended_early:
            raise ManifestError(f"{self._source} is larger than {format_size(self._limit)}; is it really a manifest?")
        digest = self._arrival.new_digest()
        await run_io(digest.update, bytes(self.content))
        self._arrival.verify(digest)
        self.delivery.status = "done"


class HashingSink(Sink):
    """Keeps nothing of the bytes but their size and checksum."""

    def __init__(self) -> None:
        super().__init__()
        self.digest = checksums.Digest(None)
        self._chunks: list[bytes] = []

    async def restart(self, version: Version) -> None:
        self.digest = checksums.Digest(None)
        self._chunks.clear()

    def write(self, offset: int, data: bytes) -> bool:
        self._chunks.append(data)
        return True

    async def drain(self) -> None:
        await run_io(self._hash)

    def _hash(self) -> None:
        while self._chunks:
            self.digest.update(self._chunks.pop(0))

    async def commit(self) -> None:
        await self.drain()
        self.delivery.status = "done"
