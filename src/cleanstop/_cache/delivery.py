"""A cached file's ways into a destination: as a clone, as a hard link, or read like any source."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Literal

import anyio

from .._core.errors import ChecksumError
from .._core.threads import run_io, run_to_completion
from .._disk import leftovers
from .._disk.quota import Space
from .._disk.staging import StagedFile
from .._disk.target import Target
from .._formats.names import Shape
from .._stores.base import Body, Version
from .._stores.local import LocalReader
from .._transfer.destination import existing
from .._transfer.destination.folder import Destination
from .._transfer.destination.provenance import Provenance
from .._transfer.fetch import fetch_file
from .._transfer.report import Result
from .._transfer.session import Session
from .._transfer.source import Source
from .fetch import CachedSource, OpenCache
from .store import SMALL, HeldFile

_FICLONE = 0x40049409


async def fetch_through(cache: OpenCache, destination: Destination, source: Source, shape: Shape, name: str) -> Result:
    """``fetch_file`` by way of the cache."""
    cached = CachedSource(cache, source, name)
    try:
        return await _Delivery(cache.session, cached, destination, shape, name).run()
    except Exception as error:
        return Result(source, destination.shown / shape.name, "failed", attempts=cached.attempts, error=error)
    finally:
        with anyio.CancelScope(shield=True):
            await run_to_completion(cached.release)


class _Delivery:
    def __init__(
        self, session: Session, cached: CachedSource, destination: Destination, shape: Shape, name: str
    ) -> None:
        self._session = session
        self._cached = cached
        self._source = cached.source
        self._destination = destination
        self._shape = shape
        self._name = name
        self._path = destination.shown / shape.name
        self._is_verbatim = not (shape.changes_bytes or shape.archive or shape.sniff)

    async def run(self) -> Result:
        cached = self._cached
        target, held, skipped = await run_io(self._look)
        if skipped is not None:
            return skipped
        if held is not None and cached.record is None and await cached.still_has(held):
            return held.result(self._source, self._path, self._source.size)
        result = await self._deliver(target)
        if not isinstance(result.error, ChecksumError):
            return result
        cached.record = None  # damage that the file's status did not show
        await run_io(cached.entry.discard_damaged)
        return await self._deliver(target)

    def _look(self) -> existing.Finding:
        destination = self._destination
        self._cached.find()
        if self._cached.record is not None and destination.if_exists == "update" and self._is_linked():
            # A look would hash it, since links change its status.
            return existing.Finding(Target(destination.path(self._shape.name), self._cached.entry.info))
        return existing.look(destination, self._source, self._shape, self._path)

    def _is_linked(self) -> bool:
        with suppress(OSError):
            info = os.lstat(self._destination.path(self._shape.name))
            return self._is_verbatim and info.st_nlink > 1 and os.path.samestat(info, self._cached.entry.info)
        return False

    async def _deliver(self, target: Target) -> Result:
        cached = self._cached
        await cached.run()
        record = cached.record
        assert record is not None
        if self._is_verbatim and cached.entry.info.st_size > SMALL and (status := await self._share(record, target)):
            size, checksum = record.size, record.checksum
            return Result(self._source, self._path, status, size, checksum, cached.attempts, notes=cached.notes)
        known = self._source._replace(checksum=record.checksum, size=record.size, mirrors=())
        reader = CachedReader(cached.entry.path, record.version)
        result = await fetch_file(self._session, self._destination, known, self._shape, name=self._name, cached=reader)
        return replace(result, source=self._source, attempts=cached.attempts, notes=cached.notes + result.notes)

    async def _share(self, record: Provenance, target: Target) -> Literal["done", "skipped"] | None:
        """None if its bytes must be copied."""
        destination = self._destination
        if destination.if_exists == "update":
            if await run_io(self._is_linked):
                return "skipped"
            if target.old is not None and not self._source.checksum and not self._cached.attempts:
                return None  # what is there may be a current copy
        shared = SharedCopy(self._cached.entry, record, destination, target, destination.label + self._shape.name)
        try:
            await run_io(shared.make)
        except FileExistsError:
            if destination.if_exists != "skip":
                raise
            return "skipped"  # another process was quicker
        except anyio.get_cancelled_exc_class():
            if not shared.file.committed:
                raise
        return "done" if shared.file.committed else None


class SharedCopy:
    """Puts a cached file at ``target`` without copying its bytes. ``file.committed`` says if that could be done."""

    def __init__(
        self, entry: HeldFile, record: Provenance, destination: Destination, target: Target, what: str
    ) -> None:
        self._entry = entry
        self._record = record
        self._destination = destination
        self._target = target
        space = destination.space
        self.file = StagedFile(Space(space), what, durable=destination.durable, keeper=space)

    def make(self) -> None:
        """Blocks."""
        if sys.platform == "win32":  # there a read-only link could be neither replaced nor deleted
            return
        destination, file, target = self._destination, self.file, self._target
        with file:
            destination.in_folder(target.folder, partial(file.create_for, target))
            file.grow(self._entry.info.st_size)
            if self._clone():
                destination.commit_file(file, target, self._record)
            else:
                self._link()

    def _clone(self) -> bool:
        if sys.platform == "linux":
            import fcntl

            with suppress(OSError), open(self._entry.path, "rb", buffering=0) as cached:
                fcntl.ioctl(self.file.fd, _FICLONE, cached.fileno())
                return True
        return False

    def _link(self) -> None:
        file, target = self.file, self._target
        file.close()
        if file.path is not None:
            leftovers.discard(file.path, None)
        file.path = path = leftovers.new_path(target.folder)
        try:
            os.link(self._entry.path, path)
            file.fd = os.open(path, os.O_RDONLY)
        except OSError:  # another filesystem, one with no links, or another user's file
            return
        if os.fstat(file.fd).st_mode & 0o222:  # the filesystem has no modes, so an edit would reach the cache
            return
        # As if it replaced nothing, since the old file's mode and owner must not pass to the cache's.
        file.commit(Target(target.path, None), overwrite=self._destination.overwrites, sync_folder=False)
        with suppress(FileNotFoundError):  # a rename onto another link to the same file does nothing
            os.unlink(path)
        self._entry.note_link()


class CachedReader(LocalReader):
    """Reads a cached file, under the version that its source gave it."""

    def __init__(self, path: str, version: Version) -> None:
        super().__init__(path)
        self._version = version

    async def open(self, start: int, end: int | None, held: Version | None) -> Body:
        return _CachedBody(await super().open(start, end, None), self._version)


class _CachedBody(Body):
    def __init__(self, body: Body, version: Version) -> None:
        self._body = body
        self.start, self.end, self.version = body.start, body.end, replace(version, size=body.end, cached=False)

    async def read(self) -> bytes:
        return await self._body.read()

    async def aclose(self) -> None:
        await self._body.aclose()
