"""An object that is being written, as a blocking or an async file."""

from __future__ import annotations

import errno
import io
import math
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator, Mapping
from contextlib import aclosing
from functools import partial
from typing import Any

import anyio

from .._core import units
from .._core.cancel import stop_if_cancelled
from .._core.contexts import asynccontextmanager, contextmanager
from .._core.errors import SourceError, SpaceError
from .._core.portal import Portal, blocking_block
from .._core.redact import redact
from .._core.tasks import Changes, Child, in_background, reraise
from .._core.threads import check_cancelled
from .._disk.handles import OpenMode
from .._disk.target import exists_error
from .._stores.base import AlreadyExists, RestartDownload, writing
from .._stores.buckets.buckets import split
from .._stores.buckets.sink import ObjectSink
from .._stores.buckets.store import problem_with
from .._stores.registry import Access, Stores

_CHUNK = 1 << 20
_WRITES_IN_A_ROW = 2048  # so that a loop of tiny writes lets other tasks run


def _limit(how: OpenMode, permissions: int | None, max_bytes: units.Size | None) -> float:
    how.check(replacing=True)
    if "+" in how.mode:
        raise ValueError(f"an object cannot be read while it is written: use mode 'w' or 'wb', not {how.mode!r}")
    if permissions is not None:
        raise ValueError("permissions is for local files; an object has the access rules of its bucket")
    return math.inf if max_bytes is None else units.size(max_bytes, "max_bytes")


@contextmanager
def blocking_file(
    url: str,
    how: OpenMode,
    overwrite: bool,
    permissions: int | None,
    max_bytes: units.Size | None,
    store_options: Mapping[str, Any] | None,
) -> Iterator[Any]:
    limit = _limit(how, permissions, max_bytes)
    manager = object_stream(url, store_options, overwrite=overwrite, most_bytes=limit)
    with (
        blocking_block(manager, lambda portal, stream: _File(stream, limit, portal)) as binary,
        binary.block(how) as file,
    ):
        yield file
        binary.finish()


@asynccontextmanager
async def async_file(
    url: str,
    how: OpenMode,
    overwrite: bool,
    permissions: int | None,
    max_bytes: units.Size | None,
    store_options: Mapping[str, Any] | None,
) -> AsyncIterator[Any]:
    limit = _limit(how, permissions, max_bytes)
    async with object_stream(url, store_options, overwrite=overwrite, most_bytes=limit) as stream:
        binary = _File(stream, limit, None)
        with binary.block(how) as file:
            yield (wrapper := _AsyncFile(file, binary))
            if wrapper._unfinished:
                raise RuntimeError(
                    f"{stream.label} is not kept, because a write() to it was cancelled or never awaited. Code that "
                    "is not async, such as torch.save(x, f), needs sync.atomic_write."
                )
            binary.finish()
            await wrapper.flush()


class _File(io.BufferedIOBase):
    """Cuts writes into chunks. With a portal it sends them too; without, they wait in ``ready``."""

    mode = "wb"

    def __init__(self, stream: ObjectStream, limit: float, portal: Portal | None) -> None:
        self.name = stream.label
        self.stream = stream
        self.ready: deque[bytes] = deque()
        self._limit = limit
        self._portal = portal
        self._held = bytearray()
        self._size = 0
        self._failure: BaseException | None = None

    @property
    def committed(self) -> bool:
        return self.stream.committed

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def seek(self, offset: int, whence: int = 0, /) -> int:
        raise io.UnsupportedOperation(f"{self.name} is written from start to end; to seek, upload a local file instead")

    def write(self, data: Any, /) -> int:
        if self.closed:
            raise ValueError("write to closed file")
        view = memoryview(data)
        view = view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())
        if self._failure is not None:
            reraise(self._failure)
        try:
            if self._portal is not None:
                check_cancelled()
            if self._size + len(view) > self._limit:
                problem = f"{self.name} would be larger than max_bytes, {self._limit:,} bytes."
                raise SpaceError(f"{problem} Raise the limit.", "max_bytes")
            for start in range(0, len(view), _CHUNK):
                piece = view[start : start + _CHUNK]
                if len(piece) == _CHUNK:
                    self._pass_on_held()
                    self._pass_on(bytes(piece))  # a copy, since the caller may reuse its buffer
                else:
                    self._held += piece
            if len(self._held) >= _CHUNK:
                self._pass_on_held()
        except BaseException as error:
            self._failure = error
            raise
        self._size += len(view)
        return len(view)

    def _pass_on_held(self) -> None:
        if self._held:
            chunk, self._held = bytes(self._held), bytearray()
            self._pass_on(chunk)

    def _pass_on(self, chunk: bytes) -> None:
        if self._portal is None:
            self.ready.append(chunk)
        else:
            self._portal.call(partial(self.stream.send, chunk))

    def finish(self) -> None:
        if self._failure is not None:  # the block swallowed it
            reraise(self._failure)
        self._pass_on_held()

    @contextmanager
    def block(self, how: OpenMode) -> Iterator[Any]:
        """The file for ``how``. A failed write is raised in place of what a library made of it."""
        try:
            if "b" in how.mode:
                yield self
            else:
                yield _TextFile(self, how.encoding or "utf-8", how.errors, how.newline, write_through=True)
        except RuntimeError:  # such as torch's "unexpected pos"
            if self._failure is None:
                raise
            reraise(self._failure)
        finally:
            self.close()


class _TextFile(io.TextIOWrapper):
    mode = "w"

    def __init__(
        self, binary: Any, encoding: str, errors: str | None, newline: str | None, write_through: bool
    ) -> None:
        binary.seekable = lambda: True  # only then does UTF-16 get its byte order mark
        super().__init__(binary, encoding, errors, newline, write_through=write_through)
        del binary.seekable
        self._binary: _File = binary

    def seekable(self) -> bool:
        return False

    @property
    def committed(self) -> bool:
        return self._binary.committed


class _AsyncFile:
    """The writing half of aiofiles' interface."""

    def __init__(self, file: Any, binary: _File) -> None:
        self.name, self.mode = binary.name, file.mode
        self._file = file
        self._binary = binary
        self._lock = anyio.Lock(fast_acquire=True)
        self._unfinished = 0
        self._writes = 0

    @property
    def committed(self) -> bool:
        return self._binary.committed

    @property
    def closed(self) -> bool:
        return self._binary.closed

    # These two are not `async def`, so that a call that nobody awaits is noticed.
    def write(self, data: Any, /) -> Coroutine[Any, Any, int]:
        self._unfinished += 1
        return self._write([data])

    def writelines(self, lines: Iterable[Any], /) -> Coroutine[Any, Any, int]:
        self._unfinished += 1
        return self._write(lines)

    async def _write(self, items: Iterable[Any]) -> int:
        count = 0
        try:
            async with self._lock:
                for data in items:
                    await stop_if_cancelled()
                    for piece in self._pieces(data):
                        count += self._file.write(piece)
                        await self._send_ready()
                    self._writes += 1
                    if not self._writes % _WRITES_IN_A_ROW:
                        await anyio.lowlevel.checkpoint()
        except Exception:
            self._unfinished -= 1
            raise
        self._unfinished -= 1
        return count

    def _pieces(self, data: Any) -> Iterable[Any]:
        """So that a large write is never copied whole."""
        if not isinstance(data, str):
            data = memoryview(data)
            data = data.cast("B") if data.c_contiguous and data.nbytes else data.tobytes()
        return (data[start : start + _CHUNK] for start in range(0, len(data) or 1, _CHUNK))

    async def _send_ready(self) -> None:
        while self._binary.ready:
            await self._binary.stream.send(self._binary.ready[0])
            self._binary.ready.popleft()

    async def flush(self) -> None:
        """Nothing can be seen in the bucket before the block ends."""
        async with self._lock:
            await self._send_ready()

    async def tell(self) -> int:
        return self._binary.tell()

    async def seek(self, offset: int, whence: int = 0, /) -> int:
        return self._binary.seek(offset, whence)

    async def close(self) -> None:
        self._binary.close()


_QUEUED = 2  # chunks


@asynccontextmanager
async def object_stream(
    url: str, store_options: Mapping[str, Any] | None, *, overwrite: bool, most_bytes: float
) -> AsyncIterator[ObjectStream]:
    """What is sent becomes the object ``url`` if the block ends cleanly. Anything else leaves the old one."""
    key = split(url)[1]
    if not key or key.endswith("/"):
        raise IsADirectoryError(errno.EISDIR, "This is a bucket or a folder; add the object's name", redact(url))
    if problem := problem_with(url):
        raise ValueError(f"{redact(url)!r} cannot be an object's name: {problem}")
    stores = Stores(Access(store_options=store_options, min_rate=1))
    sink = stores.bucket_store.create(url, overwrite=overwrite)
    sink.most_bytes = None if most_bytes == math.inf else int(most_bytes)
    stream = ObjectStream(sink)

    async def write() -> None:
        async with aclosing(stores):
            try:
                if not overwrite and await stores.bucket_store.find(url) is not None:
                    raise AlreadyExists
                await stream.write_all()
            except AlreadyExists:
                raise exists_error(stream.label) from None
            except RestartDownload as error:  # the bytes of the earlier parts are gone
                raise SourceError(f"{error}. Write it again.") from None

    async with in_background(write, stream.changes.notify) as stream.writer:
        await stream.until(lambda: stream.began)
        yield stream
        stream.end()
        await stream.until(lambda: False)


class ObjectStream:
    """The block's end of an upload. A child task does the sending, so a cancellation cannot cut its abort short."""

    writer: Child[None]

    def __init__(self, sink: ObjectSink) -> None:
        self.label = sink.label
        self.began = False
        self.changes = Changes()
        self._sink = sink
        self._chunks: deque[bytes] = deque()  # an empty one is the end

    @property
    def committed(self) -> bool:
        return self._sink.delivery.status == "done"

    async def send(self, chunk: bytes) -> None:
        """Add ``chunk``, which is kept until its part is stored. Waits while the store is behind."""
        await self.until(lambda: len(self._chunks) < _QUEUED)
        if self.writer.done:
            raise ValueError(f"{self.label} is closed: write inside its block")
        if chunk:
            self._chunks.append(chunk)
            self.changes.notify()

    def end(self) -> None:
        self._chunks.append(b"")
        self.changes.notify()

    async def until(self, condition: Callable[[], bool]) -> None:
        """Wait for ``condition``, or the writer's end. Its error is raised each time, so it cannot be swallowed."""
        await anyio.lowlevel.checkpoint()
        await self.changes.until(lambda: self.writer.done or condition())
        await stop_if_cancelled()  # the writer may have heard of it first
        if self.writer.error is not None:
            reraise(self.writer.error)
        if self.writer.done and not self.committed:
            raise ValueError(f"{self.label} is closed, and was not written: its block was stopped")

    async def write_all(self) -> None:
        async with writing(self._sink) as sink:
            self.began = True
            self.changes.notify()
            with sink.feeding():  # if a part fails, the commit says so
                while chunk := await self._next_chunk():
                    if sink.write(0, chunk):
                        await sink.drain()

    async def _next_chunk(self) -> bytes:
        await self.changes.until(lambda: self._chunks)
        self.changes.notify()
        return self._chunks.popleft()
