"""Ordinary blocking file objects on a ``StagedFile``.

Invariant: after a write has failed or been interrupted, the file is never committed.
"""

from __future__ import annotations

import errno
import io
import threading
from pathlib import Path
from typing import Protocol, Self

from ..._core.errors import SpaceError, describe
from ..staging import StagedFile
from ..target import StrPath
from .modes import OpenMode
from .raw import RawFile, SpooledFile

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
