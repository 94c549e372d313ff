"""Get a source into the cache: find it, ask whether it has changed, or download it once for the whole machine."""

from __future__ import annotations

import os
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Self

import anyio

from .._core import sizes
from .._core.contexts import asynccontextmanager
from .._core.errors import SourceError, add_note
from .._core.signals import logger
from .._core.tasks import reraise
from .._core.threads import run_io, run_to_completion
from .._disk.staging import StagedFile
from .._disk.target import Target
from .._formats.names import Shape
from .._retry.classify import transient
from .._stores.base import NotModified
from .._transfer.copy.job import copy
from .._transfer.destination.existing import Existing
from .._transfer.destination.folder import Destination
from .._transfer.destination.provenance import Provenance, fingerprint
from .._transfer.fetch import file_sink
from .._transfer.progress import current_file
from .._transfer.session import Session
from .._transfer.settings import Placement
from .._transfer.single_flight import Flights
from .._transfer.sinks.commit import Commit
from .._transfer.source import Source
from .eviction import SizeLimit
from .listings import CachedHub
from .store import CacheFolder, HeldFile


class OpenCache:
    """One run's use of a cache, whose folder is the destination of its downloads."""

    def __init__(self, session: Session, store: CacheFolder, limit: SizeLimit, placement: Placement) -> None:
        self.session = session
        self.store = store
        self.limit = limit
        self.folder = Destination(
            store.files, replace(placement, quota=None, all_or_nothing=False, if_exists="overwrite")
        )
        self.flights = Flights(session, self.folder)
        self.began_ns = time.time_ns()
        self.unreachable: set[str] = set()  # hosts
        self.has_added = False

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[Self]:
        stores = self.session.stores
        stores.hub_store.hub = CachedHub(stores.http, self.store)
        try:
            await run_io(self._open)
            async with self.flights.beating():
                yield self
        finally:
            with anyio.CancelScope(shield=True):
                await run_to_completion(self._close)

    def _open(self) -> None:
        try:
            os.makedirs(self.store.files, exist_ok=True)
            os.makedirs(self.store.sources, exist_ok=True)
        except OSError as error:
            add_note(error, "cleanstop: the cache's folder cannot be made. Choose another, or set CLEANSTOP_CACHE")
            raise
        self.folder.root = self.store.files
        self.folder.locks.open(self.store.files)

    def _close(self) -> None:
        self.folder.locks.close()
        if self.has_added:
            self.limit.enforce()


class _CacheCommit(Commit):
    """A download gets its name from its checksum, which is known only now."""

    def __init__(self, cache: OpenCache, fetch: CachedSource, key: str) -> None:
        super().__init__(cache.folder, Target(cache.folder.path(key), None), fetch.source, Shape(key))
        self._cache = cache
        self._fetch = fetch

    def publish(self, file: StagedFile, record: Provenance) -> None:
        cache = self._cache
        entry = self._fetch.entry
        cache.has_added = True
        entry.add(file, record, self.source.url, str(self.source))
        cache.limit.count(entry.info.st_size)
        self._fetch.record = record
        if self.source._stream is None:
            cache.store.remember(self.source.url, record)
        cache.limit.enforce()


class CachedSource:
    """One source's hold on the cache. Once ``run`` has returned, ``entry`` is its current content until ``release``."""

    record: Provenance | None = None  # of what `entry` holds
    attempts = 0
    notes: tuple[str, ...] = ()

    def __init__(self, cache: OpenCache, source: Source, name: str) -> None:
        self.source = source
        self.entry = HeldFile(cache.store)
        self._cache = cache
        self._name = name

    def find(self) -> None:
        """Hold what the cache has for the source, current or not. Blocks."""
        source = self.source
        self._key = source.checksum.replace(":", "-") if source.checksum else fingerprint(source.url)
        self._locations = {fingerprint(url): url for url in (source.url, *source.mirrors)}
        record = None if source._stream is not None else self._cache.store.recall(source.url)
        if source.checksum is not None and (record is None or record.checksum != source.checksum):
            record = Provenance(fingerprint(source.url), "", source.checksum, None)
        self.record = None
        if record is None or record.checksum is None or not self.entry.find(record.checksum, source.url):
            return
        if source.size in (None, self.entry.info.st_size):
            self.record = record._replace(size=self.entry.info.st_size)

    async def run(self) -> None:
        """After ``find``."""
        if not await self._is_current():
            await run_io(self.entry.release)
            await self._cache.flights.single_flight(self._key, self.source, self._download_if_needed)
        if not self.attempts:
            current_file().resumed = self.entry.info.st_size

    def release(self) -> None:
        """Blocks."""
        self.entry.release()
        with suppress(OSError):
            self._cache.limit.enforce()

    async def still_has(self, held: Existing) -> bool | None:
        """Ask the source, once, if ``held`` is its current content. None if it cannot be reached."""
        session = self._cache.session
        location = held.origin or self.source.url
        reader = session.reader(self.source, location, self._name)
        if reader.host in self._cache.unreachable:
            return None
        try:
            with anyio.fail_after(sizes.HOLDER_TIMEOUT):
                body = await session.retrier.host(reader.host).call(
                    partial(reader.open, 0, None, held.cached(location))
                )
        except Exception as error:
            answered = getattr(error, "status", None) is not None
            if reader.host is None or not (transient(error) or (isinstance(error, SourceError) and not answered)):
                return False  # the download reports it
            if not answered:
                self._cache.unreachable.add(reader.host)
            return None
        await body.dismiss()
        return isinstance(body, NotModified) or held.is_current(location, body.version)

    def _needs_no_request(self) -> bool:
        if self.record is None:
            return False
        return self.source.checksum is not None or self._cache.began_ns < self.record.written_ns <= time.time_ns()

    async def _is_current(self) -> bool:
        source, record = self.source, self.record
        if record is None or self._needs_no_request():
            return record is not None
        held = Existing(self.entry.path, self.entry.info, "", record, self._locations.get(record.source))
        if (listed := getattr(source, "_listed", None)) is not None and held.is_current(source.url, listed):
            return True
        current = await self.still_has(held)
        if current is None:
            self.notes = ("its source cannot be reached, so the cached copy was used, which may be out of date",)
            logger.warning("%s: %s", source, self.notes[0])
        return current is not False

    async def _download_if_needed(self) -> None:
        await run_io(self.find)  # another run may have fetched it meanwhile
        if self._needs_no_request():
            return
        cache = self._cache
        self.record = None
        sink = file_sink(cache.session, _CacheCommit(cache, self, self._key), keep_partial=cache.folder.keep_partial)
        result = await copy(cache.session, self.source, sink, name=self._name)
        self.attempts = result.attempts
        if result.error is not None:
            reraise(result.error)
