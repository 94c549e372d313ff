"""The folder of a distributed checkpoint, and the files that one rank writes there. Nothing here needs torch.

Each save has a data folder of its own, so it never touches the files of the checkpoint that it replaces. A save
commits by renaming the file ``pending`` in its data folder to ``.metadata``. Only the start of a save creates that
file, so whoever removes it knows that the save can no longer commit.
"""

from __future__ import annotations

import os
import queue
import re
import threading
import uuid
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from shutil import rmtree
from typing import IO, Any

from .. import sync
from .._core.contexts import contextmanager
from .._core.errors import ChecksumError
from .._core.threads import check_cancelled
from .._disk import system
from .._disk.floor import MinFree, full_disk_as_space_error
from .._disk.locks import retry_if_locked

METADATA = ".metadata"
_PENDING = "pending"
_DATA_FOLDER = re.compile(r"distcp-1-[0-9a-f]{32}")
_TORCH_FILE = re.compile(r"__\d+_\d+\.distcp")
_CHUNK = 1 << 20


def begin(root: Path) -> Path:
    """Remove what unfinished saves left, and make the data folder for a new one."""
    for folder in _data_folders(root):
        abort(folder)
    folder = root / f"distcp-1-{uuid.uuid4().hex}"
    try:
        with full_disk_as_space_error(str(root)):
            folder.mkdir()
            (folder / _PENDING).touch()
    except BaseException:
        abort(folder)
        raise
    return folder


def is_pending(folder: Path) -> bool:
    return (folder / _PENDING).exists()


def find_pending(root: Path) -> Path | None:
    return next(filter(is_pending, _data_folders(root)), None)


def abort(folder: Path) -> None:
    """Remove a data folder, unless it is the checkpoint's. What cannot go now is left to the next save."""
    with suppress(OSError):
        (folder / _PENDING).unlink(missing_ok=True)
        if folder.name.encode() not in _current(folder.parent):
            rmtree(folder, ignore_errors=True)


def commit(folder: Path, metadata: bytes, *, durable: bool) -> None:
    """Make ``folder`` the checkpoint, then remove the data of the one that it replaces."""
    root = folder.parent
    old = _current(folder.parent)
    with full_disk_as_space_error(str(root)), (folder / _PENDING).open("r+b") as file:
        file.write(metadata + _trailer(metadata))
        file.flush()
        if durable:
            system.sync(file.fileno())
            system.sync_folder(str(root))  # the data folder's name must be stored before the file that refers to it
    check_cancelled()
    retry_if_locked(os.replace, folder / _PENDING, root / METADATA)
    if durable:
        system.sync_folder(str(root))
        system.sync_folder(str(root.parent))
    for path in root.iterdir():
        if _DATA_FOLDER.fullmatch(path.name) and not is_pending(path):
            abort(path)
        elif _TORCH_FILE.fullmatch(path.name) and path.name.encode() in old:
            with suppress(OSError):
                path.unlink()


def check_metadata(path: Path) -> None:
    """Raise ``ChecksumError`` if we wrote this file and it has changed since."""
    content = path.read_bytes()
    size = len(_trailer(b""))
    ours = b"\ncleanstop-1 " in content[-size:] or re.search(_DATA_FOLDER.pattern.encode(), content)
    if ours and content[-size:] != _trailer(content[:-size]):
        raise ChecksumError(f"{path} is damaged: its checksum does not match. Load an earlier checkpoint.")


def crc32(path: Path, offset: int, length: int) -> int:
    """The checksum of a part of a file. Raises ``ChecksumError`` if the file is too short."""
    value = 0
    with path.open("rb") as file:
        file.seek(offset)
        while length:
            check_cancelled()
            chunk = file.read(min(length, _CHUNK))
            if not chunk:
                raise ChecksumError(f"{path} is damaged: it is cut short. Load an earlier checkpoint.")
            value = zlib.crc32(chunk, value)
            length -= len(chunk)
    return value


def _trailer(metadata: bytes) -> bytes:
    """It follows the pickle, where torch's own reader does not look."""
    return b"\ncleanstop-1 %08x" % zlib.crc32(metadata)


def _data_folders(root: Path) -> list[Path]:
    return [path for path in root.iterdir() if _DATA_FOLDER.fullmatch(path.name)]


def _current(root: Path) -> bytes:
    """The metadata, to search for names. Unpickling it would let a file that is only being replaced run code."""
    try:
        return retry_if_locked((root / METADATA).read_bytes)
    except FileNotFoundError:
        return b""


class Streams:
    """Stands in for a writer's ``fs``. Keeps the first error, which torch would lose or replace with its own."""

    def __init__(self, *, durable: bool, min_free: MinFree) -> None:
        self.errors: list[BaseException] = []
        self._durable = durable
        self._min_free = min_free
        self._threads: set[threading.Thread] = set()

    def concat_path(self, path: Path, suffix: str) -> Path:
        return path / suffix

    @contextmanager
    def create_stream(self, path: Path, mode: str) -> Iterator[_Stream]:
        self._threads.add(threading.current_thread())
        try:
            with sync.atomic_write(path, mode, durable=self._durable, min_free=self._min_free) as file:
                yield _Stream(file, self.errors)
        except BaseException as error:
            self.errors.append(error)
            raise queue.Empty from None  # ends torch's loop over the files quietly, and it joins its threads

    def stop(self, error: BaseException) -> None:
        """End every thread at its next write, and wait for that."""
        self.errors.append(error)
        for thread in self._threads - {threading.current_thread()}:
            thread.join()


class _Stream:
    def __init__(self, file: IO[bytes], errors: list[BaseException]) -> None:
        self._file = file
        self._errors = errors

    def write(self, data: Any) -> int:
        if self._errors:
            raise OSError("the save has already failed")
        try:
            return self._file.write(data)
        except BaseException as error:
            self._errors.append(error)
            raise

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)
