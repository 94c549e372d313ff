"""Read the user's own async iterable of bytes."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterable

import anyio


class Chunks:
    """Reads a user's async iterable of bytes; ``maker`` names it in errors."""

    def __init__(self, chunks: object, maker: str) -> None:
        if not isinstance(chunks, AsyncIterable):
            if inspect.iscoroutine(chunks):
                chunks.close()
            raise TypeError(f"{maker} must give an async iterator of bytes, not {type(chunks).__name__}")
        self.iterator = aiter(chunks)
        self._maker = maker

    async def read(self) -> bytes:
        async for chunk in self.iterator:
            if not isinstance(chunk, bytes | bytearray | memoryview):
                raise TypeError(f"{self._maker} must yield bytes, not {type(chunk).__name__}; encode text first")
            if chunk:
                return bytes(chunk)  # a copy, if the user may reuse the buffer
            await anyio.lowlevel.checkpoint()
        return b""
