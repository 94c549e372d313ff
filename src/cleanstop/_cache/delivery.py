"""A cached file's ways into a destination: as a clone, or read like any source.

Never as a hard link, through which an edit would reach the cache and every other copy.
"""

from __future__ import annotations

import os
import sys
from dataclasses import replace
from functools import partial

import anyio

from .._core.errors import ChecksumError
from .._core.signals import logger
from .._core.tasks import reraise
from .._core.threads import run_io, run_to_completion
from .._disk.quota import Space
from .._disk.staging import StagedFile
from .._disk.target import Target
from .._formats.names import Shape
from .._stores.base import Body, Version
from .._stores.local import LocalReader
from .._transfer.destination import existing, provenance
from .._transfer.destination.existing import Existing
from .._transfer.destination.folder import Destination
from .._transfer.destination.provenance import Provenance
from .._transfer.fetch import fetch_file, is_as_listed
from .._transfer.report import Result
from .._transfer.session import CallSession
from .._transfer.sinks.commit import Commit
from .._transfer.source import Source
from .fetch import CachedSource, OpenCache
from .store import SMALL, HeldFile

_FICLONE = 0x40049409


async def fetch_through(cache: OpenCache, destination: Destination, source: Source, shape: Shape, name: str) -> Result:
    """``fetch_file`` by way of the cache."""
    if source._stream is not None and not source.checksum:  # nothing would tell it from another
        return await fetch_file(cache.session, destination, source, shape, name=name)
    cached = CachedSource(cache, source, name, shape.max_bytes)
    try:
        return await _Delivery(cache.session, cached, destination, shape, name).run()
    except Exception as error:
        return Result(source, destination.shown / shape.name, "failed", attempts=cached.attempts, error=error)
    finally:
        with anyio.CancelScope(shield=True):
            await run_to_completion(cached.release)


class _Delivery:
    def __init__(
        self, session: CallSession, cached: CachedSource, destination: Destination, shape: Shape, name: str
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
        target, held, skipped = await run_io(existing.look, self._destination, self._source, self._shape, self._path)
        if skipped is not None:
            return skipped
        if held is not None and await is_as_listed(self._session, self._source, held):
            return held.result(self._source, self._path, self._source.size)
        result = await self._deliver(target, held)
        if not isinstance(result.error, ChecksumError):
            return result
        await run_io(self._cached.entry.discard_damaged)  # damage that the file's status did not show
        return await self._deliver(target, held)

    async def _deliver(self, target: Target, held: Existing | None) -> Result:
        cached = self._cached
        skipped = await cached.run(held)
        if skipped is not None:
            return replace(skipped, path=self._path)
        record = cached.record
        assert record is not None
        if cached.outage is not None and await run_io(_may_be_newer, target.path, record):
            return self._keep_newer(held, cached.outage)

        known = self._source._replace(checksum=record.checksum, size=record.size, mirrors=())
        result = None
        size = cached.entry.info.st_size
        fits = self._shape.max_bytes is None or size <= self._shape.max_bytes.size  # or else the copy refuses it
        if self._is_verbatim and size > SMALL and fits:
            result = await self._clone(known, record)
        if result is None:
            reader = CachedReader(cached.entry.path, record.version, cached.login)
            result = await fetch_file(
                self._session, self._destination, known, self._shape, name=self._name, cached=reader
            )
        notes = cached.notes + result.notes
        content_type = cached.content_type if result.status == "done" else None
        return replace(result, source=self._source, attempts=cached.attempts, notes=notes, content_type=content_type)

    def _keep_newer(self, held: Existing | None, outage: Exception) -> Result:
        """It stands in itself, if it came from this source under this login."""
        record = held.record if held is not None and held.origin and not held.needs_checking else None
        if held is None or record is None or record.login != self._cached.identity.login:
            reraise(outage)
        return replace(held.result(self._source, self._path, None), notes=self._cached.notes)

    async def _clone(self, known: Source, record: Provenance) -> Result | None:
        """None if its bytes must be copied."""
        target, _, skipped = await run_io(existing.look, self._destination, known, self._shape, self._path)
        if skipped is not None:
            return skipped
        commit = Commit(self._destination, target, known, self._shape)
        try:
            await run_io(_clone, self._cached.entry, commit, record._replace(login=self._cached.identity.login))
        except anyio.get_cancelled_exc_class():
            if commit.delivery.status is None:
                raise
        status = commit.delivery.status
        if status is None:
            return None
        for note in commit.delivery.notes:
            logger.warning("%s: %s", self._path, note)
        return Result(known, self._path, status, record.size, record.checksum, notes=commit.delivery.notes)


def _may_be_newer(path: str, cached: Provenance) -> bool:
    """Was something else put at ``path`` after the cache got its copy? Blocks."""
    record = provenance.read(path)
    if record is not None and record.checksum == cached.checksum:
        return False
    try:
        return max(os.stat(path).st_mtime_ns, record.written_ns if record else 0) > cached.written_ns
    except OSError:
        return False


def _clone(entry: HeldFile, commit: Commit, record: Provenance) -> None:
    """Commit a file that shares the cached one's blocks until either is changed, if the filesystem can. Blocks."""
    if sys.platform == "linux":
        import fcntl

        destination = commit.destination
        space = destination.space
        with StagedFile(Space(space), commit.display_name, durable=destination.durable, keeper=space) as file:
            destination.in_folder(commit.target.folder, partial(file.create_for, commit.limited_target()))
            file.grow(entry.info.st_size)
            try:
                with open(entry.path, "rb", buffering=0) as cached:
                    fcntl.ioctl(file.fd, _FICLONE, cached.fileno())
            except OSError:
                return
            commit.finish(file, record, record.version)


class CachedReader(LocalReader):
    """Reads a cached file, under the version that its source gave it and the login that asked."""

    def __init__(self, path: str, version: Version, login: str) -> None:
        super().__init__(path)
        self._version = version
        self._login = login

    async def login(self) -> str:
        return self._login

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
