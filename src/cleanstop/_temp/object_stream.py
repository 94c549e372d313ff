"""Write an object as its bytes are made. A child task sends them, so a cancellation cannot cut its abort short."""

from __future__ import annotations

import errno
import math
import os
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, TypeVar

import anyio

from .._core.cancel import stop_if_cancelled
from .._core.contexts import asynccontextmanager
from .._core.errors import SourceError
from .._core.redact import redact
from .._core.tasks import in_background, reraise
from .._disk.target import exists_error
from .._stores.base import AlreadyExists, Body, RestartDownload, Watch
from .._stores.buckets.buckets import split
from .._stores.buckets.multipart.azure import BlockUpload
from .._stores.buckets.multipart.s3 import MultipartUpload
from .._stores.buckets.multipart.writer import MIN_PART, ObjectWriter
from .._stores.buckets.store import Store, with_store

T = TypeVar("T")

_WRITE_ID = "cleanstop_write"  # metadata by which a writer knows its own object, should the last reply be lost
_QUEUED = 2


@asynccontextmanager
async def object_stream(
    url: str, store_options: Mapping[str, Any] | None = None, *, overwrite: bool = True
) -> AsyncIterator[ObjectStream]:
    """What is sent becomes the object ``url`` if the block ends cleanly. Anything else leaves the old one."""
    key = split(url)[1]
    if not key or key.endswith("/"):
        raise IsADirectoryError(errno.EISDIR, "This is a bucket or a folder; add the object's name", redact(url))
    stream = ObjectStream(url, store_options, overwrite)
    async with in_background(stream._run):
        try:
            await stream._until(lambda: stream._began)
            yield stream
            stream._chunks.append(b"")
            stream._wake()
            await stream._until(lambda: stream._ended)
        finally:
            stream._scope.cancel()


class ObjectStream(Body):
    """The block's end of an upload, and the ``Body`` that the upload reads."""

    def __init__(self, url: str, store_options: Mapping[str, Any] | None, overwrite: bool) -> None:
        self.label = redact(url)
        self.committed = False
        self._url = url
        self._options = store_options
        self._overwrite = overwrite
        self._chunks: deque[bytes] = deque()
        self._room = math.inf
        self._scope = anyio.CancelScope()
        self._changed = anyio.Event()
        self._began = self._read_all = self._ended = False
        self._error: Exception | None = None

    async def send(self, chunk: bytes) -> None:
        """Add ``chunk``, which is kept until its part is stored. Waits while the store is behind."""
        await self._until(lambda: len(self._chunks) < _QUEUED)
        if self._ended:
            raise ValueError(f"{self.label} is closed: write inside its block")
        if chunk:
            self._chunks.append(chunk)
            self._wake()

    async def read(self) -> bytes:
        while not self._chunks:
            await self._changed.wait()
        self._wake()
        self._room -= len(self._chunks[0])
        if self._room < 0:
            raise SourceError(
                f"{self.label} was not written: GCS cannot be told not to overwrite a stream of more than "
                f'{MIN_PART >> 20} MiB. Allow overwriting, or write a local file and upload it with if_exists="error".'
            )
        self._read_all = not self._chunks[0]
        return self._chunks.popleft()

    def _wake(self) -> None:
        self._changed.set()
        self._changed = anyio.Event()

    async def _until(self, ready: Callable[[], bool]) -> None:
        await anyio.lowlevel.checkpoint()
        while not (self._ended or ready()):
            await self._changed.wait()
        await stop_if_cancelled()  # the child may have heard of it first
        if self._error is not None:
            reraise(self._error)

    async def _run(self) -> None:
        try:
            with self._scope:
                await with_store(self._options, self._write)
        except Exception as error:
            self._error = error
        finally:
            if self._error is None and not self.committed:
                self._error = ValueError(f"{self.label} is closed, and was not written: its block was stopped")
            self._ended = True
            self._chunks.clear()
            self._wake()

    async def _write(self, store: Store) -> None:
        requests, write_id = await store.requests(self._url), os.urandom(16).hex()
        bucket = requests.bucket
        if not self._overwrite:
            if bucket.settings.get("conditional_put") == "disabled":
                raise ValueError(f"{self.label}: with conditional_put disabled, the store cannot refuse to overwrite")
            if await self._look(store) is not None:
                raise exists_error(self.label)
            if bucket.scheme == "gs":
                self._room = MIN_PART

        async def retry(request: Callable[[Watch], Awaitable[T]], *, watched: bool = True) -> T:
            try:
                return await store.retry(self.label, request, watched=watched)
            except RestartDownload as error:  # the bytes of the earlier parts are gone
                raise SourceError(f"{error}. Write it again.") from None

        kind = BlockUpload if bucket.scheme == "az" else MultipartUpload
        name = _WRITE_ID if bucket.scheme == "az" else _WRITE_ID.replace("_", "-")  # proxies drop underscores
        writer = ObjectWriter(kind(requests, {name: write_id}, overwrite=self._overwrite), retry)
        self._began = True
        self._wake()
        try:
            await writer.write(self, None)
        except (AlreadyExists, SourceError) as error:
            if self._read_all and write_id in (await self._look(store) or {}).values():
                writer.stored = True
            elif isinstance(error, AlreadyExists):
                raise exists_error(self.label) from None
            else:
                raise
        finally:
            self.committed = writer.stored

    async def _look(self, store: Store) -> Mapping[str, str] | None:
        """None also if the store will not say: credentials may allow writing only."""
        try:
            return await store.head(self._url)
        except SourceError:
            return None
