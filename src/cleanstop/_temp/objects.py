"""An object that is being written, as a blocking or an async file."""

from __future__ import annotations

import io
import math
from collections import deque
from collections.abc import AsyncIterator, Coroutine, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import anyio

from .._core import units
from .._core.cancel import stop_if_cancelled
from .._core.contexts import asynccontextmanager, contextmanager
from .._core.errors import SpaceError
from .._core.portal import Portal, blocking_block
from .._core.tasks import reraise
from .._core.threads import check_cancelled
from .._disk.handles import OpenMode
from .object_stream import ObjectStream, object_stream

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
    manager = object_stream(url, store_options, overwrite=overwrite)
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
    async with object_stream(url, store_options, overwrite=overwrite) as stream:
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
                raise SpaceError(f"{self.name} would be larger than max_bytes, {self._limit:,} bytes. Raise the limit.")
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
