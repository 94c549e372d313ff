"""Ordinary blocking file objects on a ``Draft``.

Invariant: after a write has failed or been interrupted, the file is never committed.
"""

from __future__ import annotations

import errno
import io
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from .._core.errors import SpaceError, describe
from .._core.stop import check_cancelled
from ..fs import _system
from ..fs._floor import full_disk_as_space_error
from ..fs._locks import patiently
from ..fs._open_file import CHUNK
from ..fs._target import StrPath, Target, file_target
from .draft import Draft
from .space import Space, space_at


class _Raw(io.FileIO):
    def __init__(self, draft: Draft, mode: str) -> None:
        super().__init__(draft.fd, mode, closefd=False)  # users may close the file before it is committed
        self.draft = draft
        self.failure: str | None = None

    def write(self, data: Any) -> int:
        try:
            check_cancelled()
            offset = self.tell()
            written = self.draft.write_some(offset, memoryview(data).cast("B")[:CHUNK])
            self.seek(offset + written)
        except BaseException as error:
            self._fail(error)
            raise
        return written

    def truncate(self, size: int | None = None) -> int:
        size = self.tell() if size is None else size
        try:
            self.draft.truncate(size)
        except SpaceError as error:
            self._fail(error)
            raise
        return size

    def _fail(self, error: BaseException) -> None:
        self.failure = describe(error)
        if isinstance(error, SpaceError):  # give the space back before anyone hears of it
            self.close()
            self.draft.discard()


class Handle:
    """A draft and the file object through which it is written."""

    file: BinaryFile | TextFile

    def __init__(self, draft: Draft, mode: str, encoding: str | None, newline: str | None) -> None:
        if not isinstance(mode, str) or "".join(sorted(mode)).lstrip("+") not in ("w", "bw", "tw"):
            raise ValueError(f"mode must be 'w', 'wb', 'w+' or 'w+b', not {mode!r}: a temp file starts empty")
        if "b" in mode and (encoding is not None or newline is not None):
            raise ValueError(f"encoding and newline need a text mode such as 'w', not {mode!r}")
        self.draft = draft
        self.lock = threading.RLock()  # for calls that several tasks make at once
        self.before_flush: Callable[[], None] | None = None
        self.named: Path | None = None
        self.kept: Space | None = None  # where its bytes count while a manager keeps it
        self._options = mode, encoding, newline
        self._raw: _Raw | None = None

    def __enter__(self) -> Handle:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self.lock:
            if self._raw is not None:
                self._raw.close()  # from below, so that nothing buffered is written
            vars(self).pop("file", None)  # there is none if the encoding was refused
            self._raw = self.before_flush = None
            self.draft.discard(error)

    def open(self) -> BinaryFile | TextFile:
        mode, encoding, newline = self._options
        self._raw = _Raw(self.draft, "r+")
        if "b" in mode:
            self.file = BinaryFile(self._raw)
        else:
            self.file = TextFile(io.BufferedRandom(self._raw), encoding or "utf-8", newline=newline)
            self.file.mode = mode  # type: ignore[misc]
        self._raw.name = self.draft.path or self.draft.what
        self.file._handle = self
        return self.file

    @property
    def path(self) -> Path:
        if self.named is None:
            raise AttributeError("only a temp_file has a path and commit(); for a path to write to, use atomic_path")
        return self.named

    def spoil(self, why: str) -> None:
        if self._raw is not None and self._raw.failure is None:
            self._raw.failure = why

    def finish(self) -> None:
        """Write what is buffered and close the file object."""
        with self.lock:
            if self._raw is None or self.draft.committed:
                raise ValueError(f"{self.draft.what} is already committed or gone")
            if self._raw.failure is None and self.before_flush is not None:
                self.before_flush()
            if self._raw.failure is not None:
                raise OSError(errno.EIO, f"{self.draft.what} is incomplete, so it is not kept: {self._raw.failure}")
            self.file.close()
            if self.named is not None:  # another program may replace the file at its path, so a commit opens it anew
                with full_disk_as_space_error(self.draft.what):
                    self.draft.close()

    def commit_to(self, dest: StrPath, overwrite: bool, durable: bool) -> None:
        """Commit a named temp file, which may lie on another filesystem."""
        draft, path = self.draft, self.path
        with self.lock:
            target = file_target(dest, overwrite=overwrite)
            self.finish()
            draft.durable, draft.keeper = durable, space_at(target.path)
            if self.kept is not None:
                draft.space.reclaim(self.kept)
            draft.space.check_move(draft.keeper, target.path)
            if not self._rename_to(path, target, overwrite):
                self._copy_to(path, target, overwrite)

    def _rename_to(self, path: Path, target: Target, overwrite: bool) -> bool:
        """False if ``target`` is on another filesystem."""
        if not os.path.isdir(target.folder) or patiently(os.stat, path).st_dev != os.stat(target.folder).st_dev:
            return False  # the copy explains a missing folder
        try:
            self.draft.commit(target, overwrite=overwrite, mode=None if target.old else 0o666 & ~_system.umask())
        except BaseException as error:
            with suppress(OSError):
                os.chmod(path, 0o600)  # it is a private file again
            if isinstance(error, OSError) and error.errno == errno.EXDEV:  # two mounts of one device
                return False
            raise
        return True

    def _copy_to(self, path: Path, target: Target, overwrite: bool) -> None:
        draft = self.draft
        copy = Draft(draft.space.floor_only(), target.path, durable=draft.durable, keeper=draft.keeper)
        try:
            with copy, patiently(open, path, "rb", buffering=0) as source:
                copy.create_for(target)
                copy.fill_from(source.fileno())
                copy.commit(target, overwrite=overwrite)
        finally:
            draft.committed = copy.committed
        draft.discard()


class _Committable:
    _handle: Handle

    @property
    def path(self) -> Path:
        """Where a ``temp_file`` is, until it is committed."""
        return self._handle.path

    @property
    def committed(self) -> bool:
        """Has the file taken its final name?"""
        return self._handle.draft.committed

    def commit(self, dest: StrPath, overwrite: bool = True, durable: bool = True) -> None:
        """Close a ``temp_file`` and move it to ``dest`` atomically."""
        self._handle.commit_to(dest, overwrite, durable)


class BinaryFile(_Committable, io.BufferedRandom):
    pass


class TextFile(_Committable, io.TextIOWrapper):
    pass
