"""A bounded queue of bytes between two tasks."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Self, TypeAlias

import anyio

from ..._core.tasks import as_failure, raise_from_iterator, reraise
from .base import Sink

Read: TypeAlias = Callable[[], Awaitable[bytes]]
"""Gives the next bytes, or ``b""`` at the end."""

_CAPACITY = 1 << 20


class Channel(Sink):
    """A sink for one task, and an async iterator for another. A cancelled read loses nothing."""

    can_restart = False
    finished = False  # all of the source has been added, and was right

    def __init__(self) -> None:
        self.ended = False
        self.error: Exception | None = None  # raised after the bytes that came before it
        self._chunks: list[bytes] = []
        self._size = 0
        self._changed: anyio.Event | None = None

    def add(self, offset: int, chunk: bytes) -> bool:
        self._chunks.append(chunk)
        self._size += max(len(chunk), 256)
        self._wake()
        return self._size >= _CAPACITY

    async def make_room(self) -> None:
        while self._size >= _CAPACITY:
            await self._wait()

    async def fill(self, work: Callable[[], Awaitable[None]]) -> None:
        """Await ``work``, which adds the bytes, then end; with its error, if it has one. It is a task's whole job."""
        try:
            await work()
        except asyncio.CancelledError as cancellation:
            self.end(as_failure(cancellation))
        except Exception as error:
            self.end(error)
        else:
            self.end()

    async def finish(self) -> None:
        self.finished = True

    def end(self, error: Exception | None = None) -> None:
        if not self.ended:
            self.ended, self.error = True, error
            self._wake()

    async def ready(self) -> None:
        """Wait for data or the end of the stream."""
        while not self._chunks and not self.ended:
            await self._wait()

    async def read(self) -> bytes:
        await anyio.lowlevel.checkpoint()
        await self.ready()
        if not self._chunks and self.error is not None:
            reraise(self.error)
        data, self._chunks, self._size = b"".join(self._chunks), [], 0
        self._wake()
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

    async def _wait(self) -> None:
        self._changed = self._changed or anyio.Event()
        await self._changed.wait()

    def _wake(self) -> None:
        if self._changed is not None:
            self._changed.set()
            self._changed = None
