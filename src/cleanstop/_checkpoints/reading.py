"""List and verify the checkpoints in a folder or under a URL. Nothing here changes anything."""

from __future__ import annotations

import errno
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cleanstop

from .. import fs
from .._core.errors import ChecksumError, ManifestError, SourceError
from .._core.threads import run_io
from .._core.urls import is_local, local_path
from .._disk.locks import retry_if_locked
from .._formats import checksums
from .._formats.manifests.stored import Record
from .._retry.policy import RetryPolicy
from .layout import MARKER, NAME, Entry, Marker

NO_MARKER = f"it has no {MARKER}"
_MISSING = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


class Reader:
    """Lists and verifies the checkpoints in a folder or under a cloud prefix."""

    def __init__(
        self, location: str, store_options: Mapping[str, Any] | None = None, retry: RetryPolicy | None = None
    ) -> None:
        self.local = is_local(location)
        self.location = local_path(location) if self.local else location.rstrip("/")
        self.fs_options: dict[str, Any] = {} if self.local else {"store_options": store_options}
        self.transfer_options: dict[str, Any] = {"store_options": store_options, "retry": retry}

    def join(self, name: str) -> str:
        return os.path.join(self.location, name) if self.local else f"{self.location}/{name}"

    async def names(self) -> list[str]:
        try:
            return sorted(await fs.listdir(self.location, **self.fs_options))
        except FileNotFoundError:
            return []

    async def entries(self) -> list[Entry]:
        """By step. A folder that does not exist has none; one that cannot be read raises."""
        if self.local:
            return await run_io(local_entries, self.location)
        return [await self.entry(name) for name in await self.names() if NAME.fullmatch(name)]

    async def entry(self, name: str) -> Entry:
        location = self.join(name)
        if self.local:
            return await run_io(local_entry, location, _step(name))
        try:
            async with self._stream(f"{location}/{MARKER}") as chunks:
                content = b"".join([chunk async for chunk in chunks])
        except SourceError as error:
            if error.status != 404:
                raise
            return Entry(location, _step(name), None, NO_MARKER)
        except ChecksumError:
            content = b""
        return _decoded(location, _step(name), content)

    async def verify(self, entry: Entry) -> str | None:
        """Read every file. Returns what is wrong, or None. Raises if that cannot be told, as when a file is locked."""
        if entry.marker is None:
            return entry.problem
        for file in entry.marker.files:
            if self.local:
                problem = await run_io(_check_file, entry.location, file)
            else:
                problem = await self._check_object(entry.location, file)
            if problem:
                return problem
        return None

    def _stream(self, url: str) -> Any:
        return cleanstop.stream(url, allow_placeholders=True, **self.transfer_options)

    async def _check_object(self, prefix: str, file: Record) -> str | None:
        digest = checksums.Digest(None)
        try:
            async with self._stream(f"{prefix}/{file.path}") as chunks:
                async for chunk in chunks:
                    await run_io(digest.update, chunk)
        except SourceError as error:
            if error.status != 404:
                raise
            return f"{file.path} is missing"
        except ChecksumError:
            return mismatch(file, file.size, None)
        return mismatch(file, digest.size, digest.checksum)


def local_entries(folder: str) -> list[Entry]:
    """Blocks."""
    try:
        names = sorted(filter(NAME.fullmatch, retry_if_locked(os.listdir, folder)))
    except FileNotFoundError:
        return []
    return [local_entry(os.path.join(folder, name), _step(name)) for name in names]


def local_entry(path: str, step: int) -> Entry:
    """Blocks."""
    try:
        return _decoded(path, step, retry_if_locked(Path(path, MARKER).read_bytes))
    except _MISSING:
        return Entry(path, step, None, NO_MARKER)
    except OSError as error:
        if error.errno != errno.EIO:
            raise
        return Entry(path, step, None, f"its {MARKER} cannot be read ({error.strerror})")


def mismatch(file: Record, size: int | None, checksum: str | None) -> str | None:
    if size != file.size:
        return f"{file.path} is missing" if size is None else f"{file.path} has {size:,} bytes, not {file.size:,}"
    return None if checksum == f"sha256:{file.sha256}" else f"{file.path} does not have the checksum it was saved with"


def _step(name: str) -> int:
    return int(name.removeprefix("step-").partition(".")[0])


def _decoded(location: str, step: int, content: bytes) -> Entry:
    try:
        return Entry(location, step, Marker.decode(content, step))
    except ManifestError as error:
        return Entry(location, step, None, str(error))


def _check_file(folder: str, file: Record) -> str | None:
    path = os.path.join(folder, file.path)
    try:
        size = retry_if_locked(os.stat, path).st_size
        readable = size == file.size and os.path.isfile(path)
        return mismatch(file, size, checksums.of_file(path).checksum if readable else None)
    except _MISSING:
        return f"{file.path} is missing"
    except OSError as error:
        if error.errno != errno.EIO:
            raise
        return f"{file.path} cannot be read ({error.strerror})"
