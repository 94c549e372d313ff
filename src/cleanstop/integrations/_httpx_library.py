"""httpx and httpx2 have the same API, but each takes only its own classes. A request tells which one is in use."""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import closing, suppress
from types import ModuleType
from typing import Any, TypeVar

import anyio
import httpx

from .._core.tasks import REMOTE_GRACE, TaskGroup

T = TypeVar("T")

_PARK_BYTES, _PARK_SECONDS = 2**20, 1.0


def library_of(request: object) -> ModuleType:
    return httpx if isinstance(request, httpx.Request) else sys.modules["httpx2"]


def adapted(cls: type[T], *bases: type) -> type[T]:
    """``cls`` as a subclass of one library's ``bases``."""
    subclass: type[T] = _subclass((cls, *bases))
    return subclass


@functools.cache
def _subclass(bases: tuple[type, ...]) -> Any:
    return type(bases[0].__name__, bases, {"__module__": __name__})


class BadStatus(Exception):
    """A reply with a retryable status. It is raised as an ``HTTPStatusError`` of the request's library."""

    response: Any


class Body:
    """A request's body that notes whether it has been read from."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.touched = False

    def __iter__(self) -> Iterator[bytes]:
        self.touched = True
        chunks: Iterator[bytes] = iter(self._stream)
        return chunks

    def __aiter__(self) -> AsyncIterator[bytes]:
        self.touched = True
        return aiter(self._stream)  # type: ignore[no-any-return]


class Parked:
    """A rejected reply's body, moved to memory if it is small and prompt."""

    _filled: anyio.Event

    def __init__(self, library: ModuleType, stream: Any) -> None:
        self._library = library
        self._stream = stream
        self._content: bytes | None = None

    async def fill(self) -> None:
        content, self._filled = bytearray(), anyio.Event()
        try:
            with anyio.move_on_after(_PARK_SECONDS) as scope, suppress(self._library.HTTPError, TimeoutError):
                async for chunk in self._stream:
                    content += chunk
                    if len(content) > _PARK_BYTES:
                        scope.cancel()  # unlike a break, this unwinds httpcore's nested generators
                self._content = bytes(content)
        finally:
            self._filled.set()
            await close_all([self._stream])

    def fill_sync(self) -> None:
        content, deadline = bytearray(), time.monotonic() + _PARK_SECONDS
        with closing(self._stream), suppress(self._library.HTTPError):
            for chunk in self._stream:
                content += chunk
                if len(content) > _PARK_BYTES or time.monotonic() > deadline:
                    return
            self._content = bytes(content)

    def _kept(self) -> bytes:
        if self._content is None:
            raise self._library.ReadError("the body of this rejected reply was too long, slow or broken to keep")
        return self._content

    def __iter__(self) -> Iterator[bytes]:
        yield self._kept()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        await self._filled.wait()
        yield self._kept()


async def close_all(things: list[Any]) -> None:
    async def close(thing: Any) -> None:
        with anyio.move_on_after(REMOTE_GRACE, shield=True):
            await thing.aclose()

    if things:
        async with TaskGroup() as group:  # children, because task.cancel() ignores a shield
            for thing in things:
                group.start_soon(close, thing)
