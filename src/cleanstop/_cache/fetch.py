"""Get a source into the cache: find it, ask whether it has changed, or download it once for the whole machine."""

from __future__ import annotations

import os
import re
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Self

import anyio

from .._core.contexts import asynccontextmanager
from .._core.errors import NotAllowed, SourceError, add_note
from .._core.signals import logger
from .._core.tasks import reraise
from .._core.threads import run_io, run_to_completion
from .._disk.quota import MaxBytes
from .._disk.staging import StagedFile
from .._disk.target import Target
from .._formats.names import Shape
from .._stores.base import Arrival, Version
from .._transfer.copy.job import copy
from .._transfer.destination.existing import Existing, origin_of
from .._transfer.destination.folder import Destination
from .._transfer.destination.provenance import Provenance
from .._transfer.fetch import file_sink, is_as_listed
from .._transfer.identity import Identity, identity_of
from .._transfer.progress import current_file
from .._transfer.report import Result
from .._transfer.session import CallSession
from .._transfer.settings import Placement
from .._transfer.single_flight import Flights
from .._transfer.sinks.commit import Commit
from .._transfer.source import Source
from .eviction import SizeLimit
from .listings import CachedHub
from .store import CacheFolder, HeldFile

STANDS_IN = "its source cannot be reached, so an earlier copy is used, which may be out of date"


class OpenCache:
    """One run's use of a cache, whose folder is the destination of its downloads."""

    def __init__(self, session: CallSession, store: CacheFolder, limit: SizeLimit, placement: Placement) -> None:
        self.session = session
        self.store = store
        self.limit = limit
        self.folder = Destination(
            store.files, replace(placement, quota=None, all_or_nothing=False, if_exists="overwrite")
        )
        self.flights = Flights(session, self.folder)
        self.began_ns = time.time_ns()
        self.outages: dict[str, Exception] = {}  # by the host that cannot be reached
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

    joins_batches = False  # a small entry is not synced

    def __init__(self, cache: OpenCache, cached: CachedSource) -> None:
        super().__init__(cache.folder, Target(cache.folder.path(cached.key), None), cached.source, Shape(cached.key))
        self._cache = cache
        self._cached = cached

    def _guards(self, original: str) -> list[Path]:
        """All of them, since nobody asked for this copy to be where others look."""
        return list(Path(os.path.realpath(original)).parents)

    def steps(self, file: StagedFile, arrival: Arrival, local_checksum: str | None, turn: int | None) -> Iterator[bool]:
        self._cached.content_type = arrival.content_type
        return super().steps(file, arrival, local_checksum, turn)

    def publish(self, file: StagedFile, record: Provenance, version: Version) -> None:
        cache = self._cache
        cached = self._cached
        cache.has_added = True
        cached.entry.add(file, record, self.source.url, str(self.source))
        cache.limit.count(cached.entry.info.st_size)
        cached.record = record

        identity = cached.identity
        if self.source.checksum is not None:  # then nothing has asked for the login, but the request itself
            identity = Identity(self.source.url, record.login)
        directives = set(re.findall(r"[\w-]+", version.headers.get("cache-control", "").lower()))
        is_private = "private" in directives
        # With no login, we cannot tell whom a private reply was for.
        is_anonymous = not identity.login or cache.session.stores.is_guarded  # whose rules count as a login
        may_keep = "no-store" not in directives and not (is_private and is_anonymous)
        cached.entry.is_passing = not may_keep and self.source.checksum is None
        if self.source._stream is None and (self.source.checksum is None or record.source == identity.place):
            cache.store.remember(identity, record if may_keep else None, cached.content_type, private=is_private)
        cache.limit.enforce()


class CachedSource:
    """One source's hold on the cache. Once ``run`` has returned, ``entry`` is its content until ``release``."""

    identity: Identity
    key: str  # of the single flight, and of a kept partial
    login = ""  # as its reader gives it
    record: Provenance | None = None  # of what `entry` holds
    _origin: str | None = None
    attempts = 0
    content_type: str | None = None  # as this source stated it for what `entry` holds
    outage: Exception | None = None  # why `entry` stands in for a source that could not be asked

    def __init__(self, cache: OpenCache, source: Source, name: str, max_bytes: MaxBytes | None = None) -> None:
        self.source = source
        self.entry = HeldFile(cache.store)
        self._cache = cache
        self._name = name
        self._max_bytes = max_bytes

    @property
    def notes(self) -> tuple[str, ...]:
        return () if self.outage is None else (STANDS_IN,)

    async def run(self, delivered: Existing | None = None) -> Result | None:
        """If the cache has nothing, and the source shows ``delivered`` to be current, that result is returned."""
        source = self.source
        await self._identify()
        await run_io(self._find)
        if not (self._needs_no_request() or await self._is_as_listed()):
            await run_io(self.entry.release)
            skipped = await self._cache.flights.single_flight(self.key, source, partial(self._refresh, delivered))
            if skipped is not None:
                return skipped
        if not self.attempts:
            current_file().resumed = self.entry.info.st_size
        return None

    def release(self) -> None:
        """Blocks."""
        self.entry.release()
        with suppress(OSError):
            self._cache.limit.enforce()

    async def _identify(self) -> None:
        source = self.source
        session = self._cache.session
        if source.checksum is None or session.stores.is_guarded:
            reader = session.reader(source, source.url, self._name)
            host = session.retrier.host(None)  # a login is no request to the source's host
            self.login = await session.retrier.request(host, reader.label, lambda timer: reader.login())
        self.identity = await identity_of(source.url, self.login)

    def _find(self) -> None:
        """Hold what the cache has for the source, current or not. Blocks."""
        source = self.source
        self.key = source.checksum.replace(":", "-") if source.checksum else self.identity.place
        record, self.content_type = self._cache.store.recall(self.identity) if source._stream is None else (None, None)
        if self._cache.session.stores.is_guarded:
            # Neither a checksum nor an ETag earns a stranger a file: only that this URL gave it under the same rules.
            is_ours = record and record.login == self.identity.login and source.checksum in (None, record.checksum)
            record = record if is_ours else None
        elif source.checksum is not None and (record is None or record.checksum != source.checksum):
            record = Provenance(self.identity.place, "", source.checksum, None)
            self.content_type = None
        self.record = None
        if record is None or record.checksum is None or not self.entry.find(record.checksum, source.url):
            return
        if source._required_size in (None, self.entry.info.st_size):
            self.record = record._replace(size=self.entry.info.st_size)
            self._origin = origin_of(record, source)

    def _held(self) -> Existing | None:
        if self.record is None:
            return None
        return Existing(self.entry.path, self.entry.info, "", self.record, self._origin)

    def _is_for_this_login(self) -> bool:
        return self.record is not None and self.record.login == self.identity.login

    def _needs_no_request(self) -> bool:
        if self.record is None or self.source.checksum is not None:
            return self.record is not None
        is_fresh = self._cache.began_ns < self.record.written_ns <= time.time_ns()
        return is_fresh and self._is_for_this_login() and not self.identity.is_signed

    async def _is_as_listed(self) -> bool:
        held = self._held()
        return held is not None and await is_as_listed(self._cache.session, self.source, held)

    async def _refresh(self, delivered: Existing | None) -> Result | None:
        """One copy asks whether the source has changed and fetches it if so, so both are retried alike."""
        cache = self._cache
        await run_io(self._find)  # another run may have fetched it meanwhile
        if self._needs_no_request():
            return None
        hosts = self._hosts()
        if self._is_for_this_login() and hosts <= cache.outages.keys():
            self._stand_in(cache.outages[min(hosts)])
            return None

        held = self._held()
        sink = file_sink(cache.session, _CacheCommit(cache, self), keep_partial=cache.folder.keep_partial)
        try:
            result = await copy(
                cache.session, self.source, sink, name=self._name, held=held or delivered, max_bytes=self._max_bytes
            )
        finally:
            if cache.folder.keep_partial and sink.delivery.status is None:
                await run_to_completion(cache.limit.recount)
        self.attempts = result.attempts
        if result.error is not None:
            if not (self._is_for_this_login() and self._is_unreachable(result.error, hosts)):
                reraise(result.error)
            cache.outages |= dict.fromkeys(hosts, result.error)  # so that each file does not wait to learn the same
            self._stand_in(result.error)
        elif result.status == "skipped" and held is None:
            return result
        elif result.status == "skipped" and self.record is not None and not self._is_for_this_login():
            await run_io(cache.store.remember, self.identity, self.record, self.content_type)
        return None

    def _hosts(self) -> set[str]:
        """A location that is not on the network counts as a host with no name, which is never away."""
        session = self._cache.session
        return {session.reader(self.source, url).host or "" for url in (self.source.url, *self.source.mirrors)}

    def _is_unreachable(self, error: Exception, hosts: set[str]) -> bool:
        """A host that has said anything in this run, if only that it is busy, can be reached."""
        if not isinstance(error, SourceError) or isinstance(error, NotAllowed) or error.status is not None:
            return False
        return all(host and not self._cache.session.retrier.has_answered(host) for host in hosts)

    def _stand_in(self, error: Exception) -> None:
        self.outage = error
        self.attempts = 0
        logger.warning("%s: %s", self.source, STANDS_IN)
