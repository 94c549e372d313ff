"""Async files: aiofiles' classes, on our thread call, with small writes gathered."""

from __future__ import annotations

import asyncio
import inspect
import io
from collections import deque
from collections.abc import Callable, Coroutine, Iterable
from pathlib import Path
from typing import Any, TypeVar

import anyio
from aiofiles.threadpool.binary import AsyncBufferedReader
from aiofiles.threadpool.text import AsyncTextIOWrapper

from .._core.cancel import may_be_cancelled, stop_if_cancelled
from .._core.threads import run_io
from .._disk.handles import Handle, TextFile
from .._disk.target import StrPath

T = TypeVar("T")

_GATHER_BYTES = 512 << 10
_GATHER_WRITES = 2048  # so that a loop of tiny writes lets other tasks run every few milliseconds


class _WriteBuffer:
    """A buffer for small writes. It stands in for aiofiles' event loop, so every other call flushes it first."""

    def __init__(self, handle: Handle) -> None:
        self.handle = handle
        self.file: Any = handle.file
        self.kind = str if isinstance(self.file, TextFile) else bytes
        self.pending: deque[Any] = deque()
        self.size = 0
        self.room = min(_GATHER_BYTES, handle.buffer_limit)
        self.loop = asyncio._get_running_loop()
        self._last_call: Any = None
        self._earlier_calls: deque[Any] = deque()  # those that had not ended when the next was made
        handle.pending = self

    def track(self, call: Coroutine[Any, Any, T]) -> Coroutine[Any, Any, T]:
        """Keep a write's coroutine until it has ended, to notice one that nobody awaits."""
        last = self._last_call
        self._last_call = call
        if last is not None and last.cr_frame is not None:
            while self._earlier_calls and self._earlier_calls[0].cr_frame is None:
                self._earlier_calls.popleft()
            self._earlier_calls.append(last)
        return call

    @property
    def has_unstarted_call(self) -> bool:
        """A call whose task was cancelled before it began has ended, so it does not count."""
        calls = filter(None, [*self._earlier_calls, self._last_call])
        return any(inspect.getcoroutinestate(call) == inspect.CORO_CREATED for call in calls)

    def forget_calls(self) -> None:
        self._last_call = None
        self._earlier_calls.clear()

    async def write(self, data: Any) -> int:
        if may_be_cancelled(self.loop):
            await stop_if_cancelled()
        if type(data) is not self.kind:
            data = self._convert(data)
        size = count = len(data)
        if self.kind is str and count <= _GATHER_BYTES and not data.isascii():
            size = len(data.encode(self.file.encoding, self.file.errors))
        if self.size + size > self.room or len(self.pending) >= _GATHER_WRITES or self.file.closed:
            await self.run_in_executor(None, lambda: (self.file.write(data), self.file.flush()))
        else:
            self.pending.append(data)
            self.size += size
        return count

    async def writelines(self, lines: Iterable[Any]) -> None:
        for line in lines:
            await self.write(line)

    def _convert(self, data: Any) -> Any:
        if isinstance(data, str) != (self.kind is str):
            other = "a binary mode such as 'wb'" if self.kind is str else "a text mode such as 'w'"
            raise TypeError(f"this file takes {self.kind.__name__}, not {type(data).__name__}; open it in {other}")
        if isinstance(data, str):
            return data
        view = memoryview(data)
        # The caller may reuse a buffer once write returns, so what we hold back is a copy.
        return view.cast("B") if view.nbytes > _GATHER_BYTES and view.c_contiguous else view.tobytes()

    async def run_in_executor(self, executor: None, fn: Callable[[], T]) -> T:
        self.size = 0
        return await run_io(self._after_pending, fn)

    def _after_pending(self, fn: Callable[[], T]) -> T:
        with self.handle.lock:
            self._write_batch()
            result = fn()
            self.room = min(_GATHER_BYTES, self.handle.buffer_limit)
            return result

    def _write_batch(self) -> None:
        batch = [self.pending.popleft() for _ in range(len(self.pending))]
        if batch:
            try:
                self.file.write(self.kind().join(batch))
                self.file.flush()  # bytes in the file's own buffer would count nowhere
            except BaseException as error:  # these writes had already returned as successes
                self.handle.mark_failed(error)
                raise

    def write_pending(self) -> None:
        self.size = 0
        self._write_batch()

    def check_awaited(self) -> None:
        if self.has_unstarted_call:
            raise RuntimeError(
                f"{self.handle.staged.what} is not kept, because a write() to it was never awaited. Code that is "
                "not async, such as pickle.dump(x, f), needs a path: use `async with atomic_path(path) as tmp`."
            )


class _TempFile:
    _write_buffer: _WriteBuffer

    @property
    def path(self) -> Path:
        """Where a ``temp_file`` is, until it is committed. Await ``flush()`` before others read it."""
        return self._write_buffer.handle.path

    @property
    def committed(self) -> bool:
        """Whether the file has its final name. A cancellation can arrive just after the rename."""
        return self._write_buffer.handle.staged.committed

    async def commit(self, dest: StrPath, overwrite: bool = True, durable: bool = True) -> None:
        """Close a ``temp_file`` and move it to ``dest`` atomically, also from another filesystem.

        After a cancellation, ``dest`` has its old content or the whole new content. ``committed`` says which.

        Args:
            dest: The final name, a local path.
            overwrite: Whether to replace an existing file.
            durable: Sync the file before the rename, and its folder after it.

        Raises:
            FileExistsError: ``dest`` exists, and ``overwrite`` is false.
            SpaceError: There is no room at ``dest``. The temp file stays until its block ends.
            AttributeError: The file is from ``atomic_write``, which commits by itself.
        """
        await run_io(self._write_buffer.handle.commit_to, dest, overwrite, durable)

    async def rollover(self) -> None:
        """Move a spooled file from memory to the disk, so that it has a ``path``. For any other this only flushes."""
        await self._write_buffer.run_in_executor(None, self._write_buffer.handle.rollover)

    def fileno(self) -> int:
        """The file's descriptor. A spooled file has none until ``rollover``."""
        if self._write_buffer.handle.in_memory:
            raise io.UnsupportedOperation(
                "a spooled file has no descriptor while it is in memory; first `await f.rollover()`"
            )
        return int(self._write_buffer.file.fileno())

    # These two are not `async def`, so that a call that nobody awaits is noticed.
    def write(self, data: Any, /) -> Coroutine[Any, Any, int]:
        """Write to the file, and return the number of bytes or characters. Await it; it is a cancellation point.

        Small writes are buffered, so their error may be raised by a later call or by the commit.

        Args:
            data: Bytes for a binary file, a string for a text file.

        Raises:
            SpaceError: A limit was passed, or the disk is full. The file is deleted.
            TypeError: ``data`` does not suit the file's mode.
        """
        return self._write_buffer.track(self._write_buffer.write(data))

    def writelines(self, lines: Iterable[Any], /) -> Coroutine[Any, Any, None]:
        """Call ``write`` for each item. Await it; a cancellation stops it between items.

        Args:
            lines: Bytes or strings. No newlines are added.
        """
        return self._write_buffer.track(self._write_buffer.writelines(lines))


class AsyncBinaryFile(_TempFile, AsyncBufferedReader):
    """The file that ``atomic_write`` and ``temp_file`` give in a binary mode.

    It has aiofiles' interface: await ``read``, ``write``, ``seek``, ``flush`` and the rest. A cancelled call returns
    only once its thread has stopped.
    """

    async def readinto1(self, buffer: Any, /) -> int:
        """Read with at most one system call, and return the number of bytes.

        Args:
            buffer: A writable buffer to fill, such as a ``bytearray``.
        """
        return await self._write_buffer.run_in_executor(None, lambda: int(self._write_buffer.file.readinto1(buffer)))


class AsyncTextFile(_TempFile, AsyncTextIOWrapper):
    """The file that ``atomic_write`` and ``temp_file`` give in a text mode.

    It has aiofiles' interface: await ``read``, ``write``, ``seek``, ``flush`` and the rest. A cancelled call returns
    only once its thread has stopped.
    """


def wrap(handle: Handle) -> Any:
    with anyio.CancelScope():  # each write asks anyio about this task, which is far quicker for one that it knows
        write_buffer: Any = _WriteBuffer(handle)
    file = (AsyncTextFile if write_buffer.kind is str else AsyncBinaryFile)(
        write_buffer.file, loop=write_buffer, executor=None
    )
    file._write_buffer = write_buffer
    return file
