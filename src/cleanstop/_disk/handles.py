"""Ordinary blocking file objects on a ``StagedFile``: their modes, their unbuffered layer, and the handle.

Invariant: after a write has failed or been interrupted, the file is never committed.
"""

from __future__ import annotations

import errno
import io
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, Self, TypeAlias

from .._core.errors import SpaceError, describe
from .open_file import CHUNK
from .staging import StagedFile
from .target import StrPath

BinaryMode: TypeAlias = Literal["wb", "w+b", "wb+"]
TextMode: TypeAlias = Literal["w", "wt", "w+", "w+t", "wt+"]
TempBinaryMode: TypeAlias = BinaryMode | Literal["r+b", "rb+"]
TempTextMode: TypeAlias = TextMode | Literal["r+", "r+t", "rt+"]

_WRITE = {"w", "bw", "tw", "+w", "+bw", "+tw"}  # with their letters sorted
_UPDATE = {"+r", "+br", "+rt"}


class OpenMode(NamedTuple):
    """The arguments of the built-in ``open``."""

    mode: str
    encoding: str | None = None
    errors: str | None = None
    newline: str | None = None

    def check(self, *, replacing: bool) -> None:
        mode = self.mode
        letters = "".join(sorted(mode)) if isinstance(mode, str) else ""
        if replacing and letters not in _WRITE:  # "r+" would promise the old content
            raise ValueError(f"mode must be 'w', 'wb', 'w+' or 'w+b', not {mode!r}: the new file starts empty")
        if letters not in _WRITE | _UPDATE:
            raise ValueError(
                f"mode must be 'w', 'w+' or 'r+', each with or without 'b', not {mode!r}: a temp file starts empty"
            )
        if "b" in mode and (self.encoding, self.errors, self.newline) != (None, None, None):
            raise ValueError(f"encoding and newline need a text mode such as 'w', not {mode!r}; so does errors")

    @property
    def binary_mode(self) -> str:
        """The ``mode`` of the file, or of a text file's ``buffer``, as ``open`` reports it."""
        return "rb+" if "+" in self.mode else "wb"


def name_ending(prefix: str, suffix: str) -> str:
    """What follows our own part of a temp name."""
    for argument, value, example in (("prefix", prefix, "upload-"), ("suffix", suffix, ".csv")):
        if not isinstance(value, str) or any(mark in value for mark in ("/", os.sep, "\0")):
            raise ValueError(f"{argument} must be part of a file name, such as {example!r}, not {value!r}")
    return f"-{prefix}{suffix}" if prefix else suffix


OnWriteFailure = Callable[[BaseException], None]


class RawFile(io.FileIO):
    """A raw file on a staged file's descriptor, which ``close`` leaves open for the commit."""

    def __init__(self, staged: StagedFile, mode: str, failed: OnWriteFailure) -> None:
        super().__init__(staged.fd, "r+", closefd=False)
        self._staged = staged
        self._mode = mode
        self._failed = failed

    @property
    def mode(self) -> str:  # type: ignore[override]
        return self._mode  # gzip and wave decide by it whether to read or write

    def discard(self) -> None:
        self.close()

    def write(self, data: Any) -> int:
        try:
            offset = self.tell()
            chunk = memoryview(data).cast("B")[:CHUNK]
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
        self, staged: StagedFile, mode: str, failed: OnWriteFailure, limit: int, create: Callable[[], RawFile]
    ) -> None:
        self.mode = mode
        self.limit = limit
        self._staged = staged
        self._failed = failed
        self._create = create
        self._file: io.BytesIO | RawFile = io.BytesIO()

    @property
    def in_memory(self) -> bool:
        return isinstance(self._file, io.BytesIO)

    def rollover(self) -> None:
        memory = self._file
        if not isinstance(memory, io.BytesIO):
            return
        position = memory.tell()
        data = memory.getvalue()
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
        memory = self._file
        if isinstance(memory, io.BytesIO):  # it never grows by itself, as a file does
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


_NO_PATH = "only a temp_file has a path and commit(); for a path to write to, use atomic_path"


class PendingWrites(Protocol):
    """Writes that an async file has accepted and not yet passed on."""

    size: int

    def write_pending(self) -> None: ...

    def check_awaited(self) -> None: ...


class Handle:
    """A staged file and the file object through which it is written."""

    file: BinaryFile | TextFile

    def __init__(self, staged: StagedFile, open_mode: OpenMode) -> None:
        self.staged = staged
        self.lock = threading.RLock()  # for calls that several tasks make at once
        self.pending: PendingWrites | None = None
        self._open_mode = open_mode
        self._raw: RawFile | SpooledFile | None = None
        self._failure: str | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.discard(error)

    def discard(self, error: BaseException | None = None) -> None:
        """Close the file, and remove it unless it was committed. Twice is harmless."""
        with self.lock:
            try:
                if self._raw is not None:
                    self._raw.discard()  # from below, so that nothing buffered is written
                vars(self).pop("file", None)  # there is none if the encoding was refused
                self._raw = self.pending = None
            finally:
                self.staged.discard(error)

    def open(self) -> None:
        """Make the file object, once the staged file has been created."""
        raw = RawFile(self.staged, self._open_mode.binary_mode, self._fail)
        raw.name = self.staged.what  # not the temp name, which gzip would store in the file
        self._wrap(raw)

    def _wrap(self, raw: RawFile | SpooledFile) -> None:
        mode, encoding, errors, newline = self._open_mode
        self._raw = raw
        if "b" in mode:
            self.file = BinaryFile(raw)
        else:
            self.file = TextFile(io.BufferedRandom(raw), encoding or "utf-8", errors, newline)
            self.file.mode = mode  # type: ignore[misc]
        self.file._handle = self

    @property
    def buffer_limit(self) -> float:
        """How many bytes of writes an async file may buffer."""
        return self.staged.space.headroom

    @property
    def in_memory(self) -> bool:
        return False

    @property
    def path(self) -> Path:
        raise AttributeError(_NO_PATH)

    def commit_to(self, dest: StrPath, overwrite: bool, durable: bool) -> None:
        raise AttributeError(_NO_PATH)

    def rollover(self) -> None:
        """Move a spooled file to the disk."""

    def closed(self) -> None:
        """The file object has been closed."""

    def mark_failed(self, error: BaseException) -> None:
        self._failure = self._failure or describe(error)

    def _fail(self, error: BaseException) -> None:
        self.mark_failed(error)
        if isinstance(error, SpaceError):  # give the space back before anyone hears of it
            if self._raw is not None:
                self._raw.discard()
            self.staged.discard(error)

    def _write_pending(self) -> None:
        if self._failure is None and self.pending is not None:
            self.pending.write_pending()
        if self._failure is not None:
            raise OSError(errno.EIO, f"{self.staged.what} is incomplete, so it is not kept: {self._failure}")

    def finish(self) -> None:
        """Write what is buffered and close the file object."""
        with self.lock:
            if self._raw is None or self.staged.committed:
                raise ValueError(f"{self.staged.what} is already committed or gone")
            if self._failure is None and self.pending is not None:
                self.pending.check_awaited()
            self._write_pending()
            self.file.close()


class _Committable:
    _handle: Handle

    @property
    def path(self) -> Path:
        """Where a ``temp_file`` is, until it is committed. Asking moves a spooled file to the disk."""
        if self._handle.in_memory:
            self._handle.rollover()
        return self._handle.path

    @property
    def committed(self) -> bool:
        """Whether the file has its final name."""
        return self._handle.staged.committed

    def commit(self, dest: StrPath, overwrite: bool = True, durable: bool = True) -> None:
        """Close a ``temp_file`` and move it to ``dest`` atomically, also from another filesystem.

        After Ctrl-C, ``dest`` has its old content or the whole new content. ``committed`` says which.

        Args:
            dest: The final name, a local path.
            overwrite: Whether to replace an existing file.
            durable: Sync the file before the rename, and its folder after it.

        Raises:
            FileExistsError: ``dest`` exists, and ``overwrite`` is false.
            SpaceError: There is no room at ``dest``. The temp file stays until its block ends.
            AttributeError: The file is from ``atomic_write``, which commits by itself.
        """
        self._handle.commit_to(dest, overwrite, durable)

    def rollover(self) -> None:
        """Move a spooled file from memory to the disk. For any other file this does nothing."""
        self._handle.rollover()

    def close(self) -> None:
        """Flush and close the file. A ``temp_file`` stays on the disk until its block ends."""
        super().close()  # type: ignore[misc]
        if "_handle" in vars(self):  # there is none if the encoding was refused
            self._handle.closed()


class BinaryFile(_Committable, io.BufferedRandom):
    """The ordinary file object that ``sync.atomic_write`` and ``sync.temp_file`` give in a binary mode."""


class TextFile(_Committable, io.TextIOWrapper):
    """The ordinary file object that ``sync.atomic_write`` and ``sync.temp_file`` give in a text mode."""
