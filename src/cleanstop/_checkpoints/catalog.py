"""List and verify the checkpoints in a folder or under a URL. Nothing here changes one."""

from __future__ import annotations

import errno
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple, TypeVar, cast

from .._core.errors import ChecksumError, ManifestError, SourceError
from .._core.redact import redact
from .._core.run import one_batch, run
from .._core.threads import check_cancelled, run_io
from .._core.urls import is_local, local_path
from .._disk.handles import OpenMode
from .._disk.locks import retry_if_locked
from .._disk.tree import is_real_folder
from .._formats import checksums
from .._formats.manifests.stored import Record
from .._temp.blocking import atomic_write
from .._transfer.fetch import checksum_of
from .._transfer.marker import Marker
from .._transfer.session import CallSession, with_session
from .._transfer.settings import SessionSettings
from ..fs._cloud import BucketFolders
from .changes import Stamp, Suspects, mismatch, plain_change
from .layout import MARKER, NAME, RECORD, Inventory, RunRecord, StepFolder, step_of

T = TypeVar("T")

NO_MARKER = f"it has no {MARKER}"
GONE = "it is no longer there"
_MISSING = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


class Contents(NamedTuple):
    entries: list[StepFolder]
    record: RunRecord


class Catalog:
    """The checkpoints in one place."""

    def __init__(self, location: str, suspects: Suspects | None) -> None:
        self.location = location
        self.suspects = suspects or Suspects()

    def join(self, name: str) -> str:
        raise NotImplementedError

    async def entries(self) -> list[StepFolder]:
        """By step. A place that does not exist has none; one that cannot be read raises."""
        raise NotImplementedError

    async def entry(self, name: str) -> StepFolder:
        raise NotImplementedError

    async def contents(self) -> Contents:
        return Contents(await self.entries(), await self.record())

    async def record(self) -> RunRecord:
        return RunRecord.decode(await self.read(RECORD), redact(self.join(RECORD)))

    async def read(self, name: str) -> bytes | None:
        """A small file of ours, or None if it is not there."""
        raise NotImplementedError

    async def write(self, name: str, content: bytes) -> None:
        raise NotImplementedError

    async def changes_in(self, entries: list[StepFolder]) -> list[str | None]:
        """How each differs from what we wrote, if at all. Only files that look touched are read."""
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
    def __init__(self, location: str, suspects: Suspects | None = None) -> None:
        super().__init__(location, suspects)
        self._path = local_path(location)

    def join(self, name: str) -> str:
        return os.path.join(self._path, name)

    async def entries(self) -> list[StepFolder]:
        return await run_io(local_entries, self._path)

    async def entry(self, name: str) -> StepFolder:
        return await run_io(local_entry, self.join(name), step_of(name))

    async def read(self, name: str) -> bytes | None:
        try:
            return await run_io(lambda: retry_if_locked(Path(self.join(name)).read_bytes))
        except _MISSING:
            return None

    async def write(self, name: str, content: bytes) -> None:
        await run_io(write_small_file, self.join(name), content)

    async def changes_in(self, entries: list[StepFolder]) -> list[str | None]:
        return await run_io(lambda: [local_change(entry, self.suspects) for entry in entries])

    async def _list(self, folder: str) -> list[str]:
        return await run_io(lambda: retry_if_locked(os.listdir, folder))

    async def _check(self, folder: str, file: Record) -> str | None:
        return await run_io(_check_file, folder, file)


class BucketCatalog(Catalog):
    """Every request goes through ``session``, and so follows its retry policy."""

    def __init__(self, url: str, session: CallSession, suspects: Suspects | None = None) -> None:
        super().__init__(url, suspects)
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
            content = await self.read(f"{name}/{MARKER}")
        except (ChecksumError, ManifestError):
            content = b""  # damaged
        if content is None:
            return StepFolder(location, step_of(name), None, NO_MARKER)
        return _decoded(location, step_of(name), content)

    async def read(self, name: str) -> bytes | None:
        return await Marker(self._session, self.join(name)).read()

    async def write(self, name: str, content: bytes) -> None:
        await Marker(self._session, self.join(name)).write(content)

    async def changes_in(self, entries: list[StepFolder]) -> list[str | None]:
        return [await self._change_in(entry) for entry in entries]

    async def _change_in(self, entry: StepFolder) -> str | None:
        listed = await self._session.stores.bucket_store.list(f"{entry.location}/")
        stamps = {name: Stamp(seen.size, seen.mtime_ns or 0, tag=seen.tag) for _, name, seen in listed}
        if MARKER not in stamps:
            return GONE
        if change := _marker_change(entry, await self.entry(entry.name)) or plain_change(entry, stamps):
            return change
        for file in self.suspects.among(entry, stamps, stamps[MARKER].modified_ns):
            if change := await self._check(entry.location, file):
                return change
        return None

    async def _list(self, folder: str) -> list[str]:
        return await self.folders.listdir(folder)

    async def _check(self, folder: str, file: Record) -> str | None:
        try:
            digest = await checksum_of(self._session, f"{folder}/{file.path}")
        except ChecksumError:
            return mismatch(file, file.size, None)
        except SourceError as error:
            if error.status != 404:
                raise
            return mismatch(file, None, None)
        return mismatch(file, digest.size, digest.checksum)


def catalog_at(location: str, session: CallSession, suspects: Suspects | None = None) -> Catalog:
    return FolderCatalog(location, suspects) if is_local(location) else BucketCatalog(location, session, suspects)


async def with_catalog(location: str, settings: SessionSettings, work: Callable[[Catalog], Awaitable[T]]) -> T:
    """Await ``work``, in a session that is closed afterwards."""
    return await with_session(settings, lambda session: work(catalog_at(location, session)))


def write_small_file(path: str, content: bytes, *, overwrite: bool = True) -> None:
    """Atomic, since others watch for it. No floor: on a full disk, it takes a marker to remove anything. Blocks."""
    mode = OpenMode("wb")
    with atomic_write(
        path, mode, overwrite=overwrite, durable=True, permissions=None, max_bytes=None, min_free=0
    ) as handle:
        cast(IO[bytes], handle.file).write(content)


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


def local_change(entry: StepFolder, suspects: Suspects) -> str | None:
    """``Catalog.changes_in`` for one on a disk. Blocks."""
    if os.path.islink(entry.location):
        return "it is a link"
    stamps = local_stamps(entry.location)
    if MARKER not in stamps:
        return GONE
    if change := _local_marker_change(entry, suspects) or plain_change(entry, stamps):
        return change
    # A copy of the whole folder has a later marker, which says nothing of edits before the copy.
    for file in suspects.among(entry, stamps, min(stamps[MARKER].modified_ns, entry.saved)):
        if change := _check_file(entry.location, file):
            return change
    return None


def local_stamps(folder: str) -> dict[str, Stamp]:
    """All beneath it but folders, by name. Blocks.

    Every save lists several checkpoints, so this takes a folder at a time, which costs far less than ``walk``.
    """
    stamps = {}
    pending = [""]
    while pending:
        check_cancelled()
        prefix = pending.pop()
        for name, info in retry_if_locked(_children, os.path.join(folder, prefix)):
            if is_real_folder(info):
                pending.append(f"{prefix}{name}/")
            else:
                stamps[prefix + name] = Stamp(info.st_size, info.st_mtime_ns, info.st_ctime_ns)
    return stamps


def _children(folder: str) -> list[tuple[str, os.stat_result]]:
    """``folder`` ends in a separator."""
    children = []
    with suppress(FileNotFoundError, NotADirectoryError):
        for name in os.listdir(folder):
            try:  # noqa: SIM105  # ``suppress`` would cost as much as the call
                children.append((name, os.lstat(folder + name)))
            except FileNotFoundError:
                pass
    return children


def _local_marker_change(entry: StepFolder, suspects: Suspects) -> str | None:
    with suppress(OSError), open(os.path.join(entry.location, MARKER), "rb", buffering=0) as marker:
        if hash(marker.read()) == suspects.markers.get(entry.key):
            return None
    return _marker_change(entry, local_entry(entry.location, entry.step))


def _marker_change(entry: StepFolder, now: StepFolder) -> str | None:
    if now.inventory == entry.inventory:
        return None
    return GONE if now.problem in (None, NO_MARKER) else now.problem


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
