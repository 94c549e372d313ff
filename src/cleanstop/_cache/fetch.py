"""Get a source into the cache: find it, ask whether it has changed, or download it once for the whole machine."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial

import anyio

from .._core import sizes
from .._core.errors import SourceError, add_note
from .._core.signals import logger
from .._core.tasks import reraise
from .._core.threads import run_io, run_to_completion
from .._disk.staging import StagedFile
from .._disk.target import Target
from .._formats.names import Shape
from .._retry.classify import transient
from .._stores.base import NotModified
from .._transfer.context import Context
from .._transfer.copy.state import DownloadState
from .._transfer.destination.existing import Existing
from .._transfer.destination.folder import Destination
from .._transfer.destination.provenance import Provenance, fingerprint
from .._transfer.download.file import FileDownload
from .._transfer.download.locking import DownloadLock
from .._transfer.options import Options
from .._transfer.source import Source
from .eviction import SizeLimit
from .listings import CachedHub
from .store import Entry, Store


class CacheSession(Destination):
    """One run's use of a cache, which is the destination of its downloads."""

    def __init__(self, store: Store, limit: SizeLimit, options: Options) -> None:
        super().__init__(store.files, replace(options, quota=None, all_or_nothing=False, if_exists="overwrite"))
        self.store, self.limit = store, limit
        self.began_ns = time.time_ns()
        self.unreachable: set[str] = set()  # hosts
        self.downloads: dict[str, Fetch] = {}  # by the path that each believes it is writing
        self.waits: dict[str, anyio.Event] = {}  # by key, for those being fetched
        self._added = False

    async def begin(self, context: Context) -> None:
        context.backends.hub = CachedHub(context.backends.http, self.store)
        await run_io(self.open)

    def open(self) -> None:
        try:
            os.makedirs(self.store.files, exist_ok=True)
            os.makedirs(self.store.sources, exist_ok=True)
        except OSError as error:
            add_note(error, "cleanstop: the cache's folder cannot be made. Choose another, or set CLEANSTOP_CACHE")
            raise
        self.root = self.store.files
        self.locks.open(self.root)

    def may_hold(self, path: str) -> bool:
        return False

    def commit_file(self, file: StagedFile, target: Target, mtime_ns: int | None, record: Provenance) -> None:
        fetch, self._added = self.downloads[target.path], True
        fetch.entry.add(file, record, fetch.source.url, str(fetch.source))
        fetch.record = record
        if fetch.source._stream is None:
            self.store.remember(fetch.source.url, record)
        self.limit.enforce(fetch.entry.info.st_size)

    def close(self, *, complete: bool) -> None:
        self.locks.close()
        if self._added:
            self.limit.enforce(exactly=True)


class Fetch:
    """One source's hold on the cache. Once ``run`` has returned, ``entry`` is its current content until ``release``."""

    record: Provenance | None = None  # of what `entry` holds
    attempts = 0
    notes: tuple[str, ...] = ()
    _download: FileDownload | None = None

    def __init__(self, context: Context, session: CacheSession, source: Source, name: str) -> None:
        self.source, self.entry = source, Entry(session.store)
        self._context, self._session, self._name = context, session, name

    def find(self) -> None:
        """Hold what the cache has for the source, current or not. Blocks."""
        source = self.source
        self._key = source.checksum.replace(":", "-") if source.checksum else fingerprint(source.url)
        self._locations = {fingerprint(url): url for url in (source.url, *source.mirrors)}
        record = None if source._stream is not None else self._session.store.recall(source.url)
        if source.checksum is not None and (record is None or record.checksum != source.checksum):
            record = Provenance(fingerprint(source.url), "", source.checksum, None)
        self.record = None
        if record is None or record.checksum is None or not self.entry.find(record.checksum, source.url):
            return
        if source.size in (None, self.entry.info.st_size):
            self.record = record._replace(size=self.entry.info.st_size)

    async def run(self) -> None:
        """After ``find``."""
        if await self._is_current():
            return
        context, session, source = self._context, self._session, self.source
        key = self._key
        await run_io(self.entry.release)
        # Within a run, the lock would not keep apart two sources with one content.
        while (other := session.waits.get(key)) is not None:
            await other.wait()
        session.waits[key] = done = anyio.Event()
        lock = DownloadLock(session.locks, key, context.heartbeat, self._progress)
        try:
            if not await lock.try_acquire():
                await lock.wait(source, context.settings.timeout)
            await run_io(self.find)
            if not self._needs_no_request():
                await self._fetch(key)
        finally:
            del session.waits[key]
            done.set()
            await lock.release()

    def release(self) -> None:
        """Blocks."""
        self.entry.release()
        with suppress(OSError):
            self._session.limit.enforce()

    async def aclose(self) -> None:
        await run_to_completion(self.release)

    async def still_has(self, old: Existing) -> bool | None:
        """Ask the source, once, if ``old`` is its current content. None if it cannot be reached."""
        context, source = self._context, self.source
        location = old.origin or source.url
        backend = context.backend(source, location, self._name)
        if backend.host in self._session.unreachable:
            return None
        try:
            with anyio.fail_after(sizes.HOLDER_TIMEOUT):
                body = await context.host(backend.host).call(partial(backend.open, 0, None, old.cached(location)))
        except Exception as error:
            answered = getattr(error, "status", None) is not None
            if backend.host is None or not (transient(error) or (isinstance(error, SourceError) and not answered)):
                return False  # the download reports it
            if not answered:
                self._session.unreachable.add(backend.host)
            return None
        await body.dismiss()
        return isinstance(body, NotModified) or old.is_current(location, body.version)

    def _needs_no_request(self) -> bool:
        if self.record is None:
            return False
        return self.source.checksum is not None or self._session.began_ns < self.record.written_ns <= time.time_ns()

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

    async def _fetch(self, key: str) -> None:
        session, self.record = self._session, None
        self._download = FileDownload(self._context, session, self.source, self._name, Shape(key), raw=True)
        session.downloads[session.path(key)] = self
        try:
            await self._download.run()
        finally:
            del session.downloads[session.path(key)]
        result = self._download.result
        assert result is not None
        self.attempts = result.attempts
        if result.error is not None:
            reraise(result.error)

    @property
    def state(self) -> DownloadState | None:
        return None if self._download is None else self._download.state

    @property
    def resumed(self) -> int:
        """The bytes that did not have to be fetched."""
        if self._download is not None:
            return self._download.resumed
        return 0 if self.record is None else self.entry.info.st_size

    def _progress(self) -> int | None:
        return None if self._download is None else self._download.progress()
