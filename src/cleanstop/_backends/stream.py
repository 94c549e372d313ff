"""The user's own stream of bytes as a source."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from .._core.errors import SourceError
from .._core.tasks import IteratorScope
from .._formats.chunks import Chunks
from .base import Body, Version


class StreamBackend:
    host: str | None = None

    def __init__(self, label: str, factory: Callable[[int], Any], *, resumable: bool) -> None:
        self.label = label
        self._factory = factory
        self._last: object = None
        # The user's word is the only proof there is.
        self._version = Version(tag="stream", proof="stream") if resumable else Version(resumable=False)

    async def open(self, start: int, end: int | None, held: Version | None) -> Body:
        made = self._factory(start)
        made = await made if inspect.isawaitable(made) else made
        if made is self._last and inspect.isasyncgen(made):  # it has been closed, and would pass for an empty file
            raise SourceError(f"{self.label} broke off and cannot be read again: its factory gave the same generator.")
        self._last = made
        body = IteratorBody(made, f"the factory of {self.label}")
        body.version, body.start = self._version, start
        return body


class IteratorBody(Body):
    """``Chunks`` that are closed. The task that reads it must close it, inside any cancel scope that it read in."""

    def __init__(self, chunks: object, maker: str) -> None:
        self._chunks: Chunks | None = Chunks(chunks, maker)
        self._scope: IteratorScope | None = None

    async def read(self) -> bytes:
        assert self._chunks is not None
        self._scope = self._scope or IteratorScope()
        return await self._chunks.read()

    async def aclose(self) -> None:
        chunks, self._chunks = self._chunks, None
        if chunks is not None:
            await (self._scope or IteratorScope()).close(chunks.iterator)
