"""The user's own stream of bytes as a source."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from .._core import sizes
from .._core.errors import SourceError
from .._core.user_code import UserIterator, call_hook
from .._formats.chunks import checked_chunk, checked_chunks
from .base import Body, Reader, Version


class StreamReader(Reader):
    host: str | None = None

    def __init__(self, label: str, factory: Callable[[int], Any], *, resumable: bool) -> None:
        self.label = label
        self._factory = factory
        self._last: object = None
        # The user's word is the only proof there is.
        self._version = Version(tag="stream", proof="stream") if resumable else Version(resumable=False)

    async def open(self, start: int, end: int | None, held: Version | None) -> Body:
        made = await call_hook(self._factory, start)
        if made is self._last and inspect.isasyncgen(made):  # it has been closed, and would pass for an empty file
            raise SourceError(f"{self.label} broke off and cannot be read again: its factory gave the same generator.")
        self._last = made
        body = IteratorBody(made, f"the factory of {self.label}")
        body.version, body.start = self._version, start
        return body


class IteratorBody(Body):
    """A user's async iterable of bytes; ``maker`` names it in errors."""

    def __init__(self, chunks: object, maker: str) -> None:
        convert = partial(checked_chunk, maker=maker)
        self._chunks = UserIterator(checked_chunks(chunks, maker), convert, ahead=sizes.BATCH, weigh=_weight)

    async def read(self) -> bytes:
        while chunks := await self._chunks.take():
            if data := b"".join(chunks):
                return data
        return b""

    async def aclose(self) -> None:
        await self._chunks.aclose()


def _weight(chunk: bytes) -> int:
    return max(len(chunk), 256)  # tiny chunks cost memory and time too
