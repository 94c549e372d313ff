"""The unbuffered layer of a temp file: every byte is counted, and a failed write is remembered."""

from __future__ import annotations

import io
import os
from collections.abc import Callable
from typing import Any

from ..._core.errors import SpaceError
from ..open_file import CHUNK
from ..staging import StagedFile

OnFailure = Callable[[BaseException], None]


class RawFile(io.FileIO):
    """A raw file on a staged file's descriptor, which ``close`` leaves open for the commit."""

    def __init__(self, staged: StagedFile, mode: str, failed: OnFailure) -> None:
        super().__init__(staged.fd, "r+", closefd=False)
        self._staged, self._mode, self._failed = staged, mode, failed

    @property
    def mode(self) -> str:  # type: ignore[override]
        return self._mode  # gzip and wave decide by it whether to read or write

    def discard(self) -> None:
        self.close()

    def write(self, data: Any) -> int:
        try:
            offset, chunk = self.tell(), memoryview(data).cast("B")[:CHUNK]
            self._staged.write_at(offset, chunk)
            self.seek(offset + len(chunk))
        except BaseException as error:
            self._failed(error)
            raise
        return len(chunk)

    def truncate(self, size: int | None = None) -> int:
        size = self.tell() if size is None else size
        try:
            self._staged.truncate(size)
        except SpaceError as error:
            self._failed(error)
            raise
        return size


class SpooledFile(io.RawIOBase):
    """A raw file that stays in memory up to ``limit`` bytes, then rolls over to the file that ``create`` opens."""

    name: str | None = None

    def __init__(
        self, staged: StagedFile, mode: str, failed: OnFailure, limit: int, create: Callable[[], RawFile]
    ) -> None:
        self.mode, self.limit = mode, limit
        self._staged, self._failed, self._create = staged, failed, create
        self._file: io.BytesIO | RawFile = io.BytesIO()

    @property
    def in_memory(self) -> bool:
        return isinstance(self._file, io.BytesIO)

    def rollover(self) -> None:
        memory = self._file
        if not isinstance(memory, io.BytesIO):
            return
        position, data = memory.tell(), memory.getvalue()
        try:
            self._file = self._create()
            self._staged.write_at(0, data)
            self._file.seek(position)
        except BaseException as error:
            self._failed(error)
            self.discard()  # or a read would see only part of it
            raise
        if self.closed:
            self._file.close()

    def _make_room(self, size: int) -> None:
        if size > self.limit:
            self.rollover()
        elif self.in_memory:
            try:
                self._staged.grow(size)
            except SpaceError as error:
                self._failed(error)
                raise

    def write(self, data: Any) -> int:
        self._make_room(self.tell() + memoryview(data).nbytes)
        return self._file.write(data)

    def truncate(self, size: int | None = None) -> int:
        size = self.tell() if size is None else size
        self._make_room(size)
        self._file.truncate(size)
        if isinstance(memory := self._file, io.BytesIO):  # it never grows by itself, as a file does
            position = memory.tell()
            memory.write(bytes(size - memory.seek(0, os.SEEK_END)))
            memory.seek(position)
            self._staged.space.take(size - self._staged.space.used, self._staged.what)
        return size

    def readinto(self, buffer: Any) -> int | None:
        return self._file.readinto(buffer)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def tell(self) -> int:
        return self._file.tell()

    def fileno(self) -> int:
        self.rollover()
        return self._file.fileno()

    def readable(self) -> bool:
        return True

    writable = seekable = readable

    def close(self) -> None:
        """What is in memory stays, since a closed file can still be committed."""
        if not self.in_memory:
            self._file.close()
        super().close()

    def discard(self) -> None:
        self._file.close()
        self.close()
