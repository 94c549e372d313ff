"""List and verify the checkpoints in a folder or under a URL. Nothing here changes anything."""

from __future__ import annotations

import errno
import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

from .._core.errors import ChecksumError, ManifestError, SourceError
from .._core.run import one_batch, run
from .._core.tasks import reraise
from .._core.threads import run_io
from .._core.urls import is_local, local_path
from .._disk.locks import retry_if_locked
from .._formats import checksums
from .._formats.manifests.stored import Record
from .._stores.base import Sink, Version
from .._transfer.copy.job import copy
from .._transfer.marker import Marker
from .._transfer.session import Session, with_session
from .._transfer.settings import SessionSettings
from .._transfer.source import Source
from ..fs._cloud import BucketFolders
from .layout import MARKER, NAME, Inventory, StepFolder, step_of

T = TypeVar("T")

NO_MARKER = f"it has no {MARKER}"
_MISSING = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


class Catalog:
    """The checkpoints in one place."""

    def join(self, name: str) -> str:
        raise NotImplementedError

    async def entries(self) -> list[StepFolder]:
        """By step. A place that does not exist has none; one that cannot be read raises."""
        raise NotImplementedError

    async def entry(self, name: str) -> StepFolder:
        raise NotImplementedError

    async def names(self) -> list[str]:
        try:
            return sorted(await self._list(self.join("")))
        except FileNotFoundError:
            return []

    async def is_free(self, name: str) -> bool:
        try:
            return not await self._list(self.join(name))
        except FileNotFoundError:
            return True
        except NotADirectoryError:
            return False

    async def verify(self, entry: StepFolder) -> str | None:
        """Read every file. Returns what is wrong, or None. Raises if that cannot be told, as when a file is locked."""
        if entry.inventory is None:
            return entry.problem
        for file in entry.inventory.files:
            if problem := await self._check(entry.location, file):
                return problem
        return None

    async def _list(self, folder: str) -> list[str]:
        raise NotImplementedError

    async def _check(self, folder: str, file: Record) -> str | None:
        raise NotImplementedError


class FolderCatalog(Catalog):
    def __init__(self, location: str) -> None:
        self._path = local_path(location)

    def join(self, name: str) -> str:
        return os.path.join(self._path, name)

    async def entries(self) -> list[StepFolder]:
        return await run_io(local_entries, self._path)

    async def entry(self, name: str) -> StepFolder:
        return await run_io(local_entry, self.join(name), step_of(name))

    async def _list(self, folder: str) -> list[str]:
        return await run_io(lambda: retry_if_locked(os.listdir, folder))

    async def _check(self, folder: str, file: Record) -> str | None:
        return await run_io(_check_file, folder, file)


class BucketCatalog(Catalog):
    """Every request goes through ``session``, and so follows its retry policy."""

    def __init__(self, url: str, session: Session) -> None:
        self.folders = BucketFolders(session.stores.bucket_store)
        self._url = url.rstrip("/")
        self._session = session

    def join(self, name: str) -> str:
        return f"{self._url}/{name}"

    async def entries(self) -> list[StepFolder]:
        names = list(filter(NAME.fullmatch, await self.names()))
        found: dict[str, StepFolder] = {}

        async def read(name: str) -> None:
            found[name] = await self.entry(name)

        await run(one_batch(names), read, concurrency=self._session.concurrency)
        return [found[name] for name in names]

    async def entry(self, name: str) -> StepFolder:
        location = self.join(name)
        try:
            content = await Marker(self._session, f"{location}/{MARKER}").read()
        except (ChecksumError, ManifestError):
            content = b""  # damaged
        if content is None:
            return StepFolder(location, step_of(name), None, NO_MARKER)
        return _decoded(location, step_of(name), content)

    async def _list(self, folder: str) -> list[str]:
        return await self.folders.listdir(folder)

    async def _check(self, folder: str, file: Record) -> str | None:
        sink = _HashingSink()
        error = (await copy(self._session, Source(f"{folder}/{file.path}"), sink, name=file.path)).error
        if error is None:
            return mismatch(file, sink.digest.size, sink.digest.checksum)
        if isinstance(error, ChecksumError):
            return mismatch(file, file.size, None)
        if isinstance(error, SourceError) and error.status == 404:
            return mismatch(file, None, None)
        reraise(error)


class _HashingSink(Sink):
    """Keeps nothing of the bytes but their size and checksum."""

    def __init__(self) -> None:
        super().__init__()
        self.digest = checksums.Digest(None)
        self._chunks: list[bytes] = []

    async def restart(self, version: Version) -> None:
        self.digest = checksums.Digest(None)
        self._chunks.clear()

    def write(self, offset: int, data: bytes) -> bool:
        self._chunks.append(data)
        return True

    async def drain(self) -> None:
        await run_io(self._hash)

    def _hash(self) -> None:
        while self._chunks:
            self.digest.update(self._chunks.pop(0))

    async def commit(self) -> None:
        await self.drain()
        self.delivery.status = "done"


def catalog_at(location: str, session: Session) -> Catalog:
    return FolderCatalog(location) if is_local(location) else BucketCatalog(location, session)


async def with_catalog(location: str, settings: SessionSettings, work: Callable[[Catalog], Awaitable[T]]) -> T:
    """Await ``work``, in a session that is closed afterwards."""
    return await with_session(settings, lambda session: work(catalog_at(location, session)))


def local_entries(folder: str) -> list[StepFolder]:
    """Blocks."""
    try:
        names = sorted(filter(NAME.fullmatch, retry_if_locked(os.listdir, folder)))
    except FileNotFoundError:
        return []
    return [local_entry(os.path.join(folder, name), step_of(name)) for name in names]


def local_entry(path: str, step: int) -> StepFolder:
    """Blocks."""
    try:
        return _decoded(path, step, retry_if_locked(Path(path, MARKER).read_bytes))
    except _MISSING:
        return StepFolder(path, step, None, NO_MARKER)
    except OSError as error:
        if error.errno != errno.EIO:
            raise
        return StepFolder(path, step, None, f"its {MARKER} cannot be read ({error.strerror})")


def mismatch(file: Record, size: int | None, checksum: str | None) -> str | None:
    if size != file.size:
        return f"{file.path} is missing" if size is None else f"{file.path} has {size:,} bytes, not {file.size:,}"
    return None if checksum == f"sha256:{file.sha256}" else f"{file.path} does not have the checksum it was saved with"


def _decoded(location: str, step: int, content: bytes) -> StepFolder:
    try:
        return StepFolder(location, step, Inventory.decode(content, step))
    except ManifestError as error:
        return StepFolder(location, step, None, str(error))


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
