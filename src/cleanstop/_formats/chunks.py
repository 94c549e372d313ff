"""Check the user's own async iterable of bytes. ``maker`` names it in errors."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterable


def checked_chunks(chunks: object, maker: str) -> AsyncIterable[object]:
    if not isinstance(chunks, AsyncIterable):
        if inspect.iscoroutine(chunks):
            chunks.close()
        raise TypeError(f"{maker} must give an async iterator of bytes, not {type(chunks).__name__}")
    return chunks


def checked_chunk(chunk: object, maker: str) -> bytes:
    if not isinstance(chunk, bytes | bytearray | memoryview):
        raise TypeError(f"{maker} must yield bytes, not {type(chunk).__name__}; encode text first")
    return bytes(chunk)  # a copy, if the user may reuse the buffer
