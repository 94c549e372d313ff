"""``lines``: chunks of bytes, cut into lines."""

from __future__ import annotations

import io
from collections.abc import AsyncIterable, AsyncIterator
from typing import Self

import anyio

from .._core import units
from .chunks import Chunks

_AT_A_TIME = 16 << 10


def lines(chunks: AsyncIterable[bytes], *, max_length: units.Size = "16MiB") -> AsyncIterator[bytes]:
    """Each line with its ``\\n`` or ``\\r\\n``; the last may have none. One over ``max_length`` is a ``ValueError``."""
    return _Lines(Chunks(chunks, "the argument of lines"), units.size(max_length, "max_length"))


class _Lines:
    """Not a generator, so that leaving the loop early leaves nothing for the collector."""

    def __init__(self, chunks: Chunks, max_length: int) -> None:
        self._chunks = chunks
        self._max_length = max_length
        self._chunk = io.BytesIO()
        self._ready: list[bytes] = []  # last first
        self._unfinished = bytearray()
        self._count = 0

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        while not self._ready:
            await self._refill()
        self._count += 1
        self._check(len(self._ready[-1]), self._count)
        return self._ready.pop()

    async def _refill(self) -> None:
        self._check(len(self._unfinished), self._count + 1)
        await anyio.lowlevel.checkpoint()
        while not (found := self._chunk.readlines(_AT_A_TIME)):
            if not (chunk := await self._chunks.read()):
                if not self._unfinished:
                    raise StopAsyncIteration
                self._ready, self._unfinished = [bytes(self._unfinished)], bytearray()
                return
            self._chunk = io.BytesIO(chunk)
        tail = b"" if found[-1].endswith(b"\n") else found.pop()
        if found and self._unfinished:
            found[0], self._unfinished = bytes(self._unfinished) + found[0], bytearray()
        self._unfinished += tail
        self._ready = found[::-1]

    def _check(self, length: int, number: int) -> None:
        if length > self._max_length:
            raise ValueError(
                f"line {number:,} is longer than max_length ({units.format_size(self._max_length)}). Check that the "
                "data is decompressed text whose lines end in \\n, or raise max_length."
            )
