"""``Cache``. What does the work is loaded on first use."""

from __future__ import annotations

import math
import os
import sys
import time
from collections.abc import Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._core import units
from .._core.run import one_batch
from .._core.threads import run_io, run_to_completion
from .._core.units import Duration, Size
from .._disk.floor import MinFree
from .._disk.target import StrPath, local_path
from .._retry.policy import RetryPolicy
from .._stores.http.session import UserHeaders
from .._stores.registry import EngineName
from .._transfer.planning import names
from .._transfer.planning.items import Item, SourceLike, as_source
from .._transfer.report import Result
from .._transfer.session import CallSession
from .._transfer.settings import Choice, OnEvent, Placement, Segments, SessionSettings
from .._transfer.source import Source
from .._transfer.transfers import Transfers, finish, only_result, transferring

if TYPE_CHECKING:
    from .eviction import SizeLimit, Stored
    from .fetch import CachedSource, OpenCache
    from .store import CacheFolder


@dataclass(frozen=True, slots=True)
class CacheEntry:
    """One file in a ``Cache``.

    Attributes:
        path: Where it is. Read it through ``Cache.open``, or it may be evicted meanwhile.
        size: In bytes.
        checksum: What it is stored under, such as ``"sha256:9f86..."``.
        source: Where it was fetched from, without passwords or query values. None if that is not known.
        last_used: In seconds, as from ``time.time()``.
    """

    path: Path
    size: int
    checksum: str
    source: str | None
    last_used: float


class Cache:
    """A folder of downloads, stored by content, that the processes of a machine share.

    Pass it as ``cache=`` to ``ingest``, ``ingesting`` or ``download``, or read a file in place with ``open``.
    Nothing is created until it is used. It can be pickled, and used from any thread.

    Args:
        dir: Its folder. By default ``$CLEANSTOP_CACHE``, or else ``cleanstop`` in the user's cache folder.
        max_size: Beyond this size, such as ``"50GB"``, the least recently used files are removed, except those in use.

    Raises:
        ValueError: ``dir`` is a URL, or ``max_size`` is not a size.

    Examples:
        ```python
        cache = Cache(max_size="50GB")
        await ingest(urls, "data", cache=cache)
        ```
    """

    def __init__(self, dir: StrPath | None = None, *, max_size: Size | None = None) -> None:
        folder = Path(os.path.expanduser(local_path(_default_dir() if dir is None else dir, "dir")))
        self._dir = folder if folder.is_absolute() else Path.cwd() / folder  # a later chdir must not move it
        self._max_size = None if max_size is None else units.size(max_size, "max_size")

    @property
    def dir(self) -> Path:
        """Its folder, as an absolute path."""
        return self._dir

    @property
    def max_size(self) -> int | None:
        """Its limit in bytes, or None."""
        return self._max_size

    def __repr__(self) -> str:
        return f"Cache({str(self.dir)!r}, max_size={self.max_size})"

    def __getstate__(self) -> dict[str, Any]:
        return {"_dir": self._dir, "_max_size": self._max_size}

    def open(
        self,
        source: SourceLike,
        *,
        base_url: str | None = None,
        segments: Segments = "auto",
        retry: RetryPolicy | None = None,
        client: Any = None,
        headers: UserHeaders | None = None,
        trusted_hosts: str | Iterable[str] | None = None,
        engine: EngineName = "auto",
        keep_partial: bool = False,
        allow_placeholders: bool = False,
        min_free: MinFree = "auto",
        max_rate: Size | None = None,
        min_rate: Size | None = "1KiB",
        store_options: Mapping[str, Any] | None = None,
        progress: bool = False,
        on_event: OnEvent | None = None,
    ) -> CachedFile:
        """The path of ``source`` in the cache, for ``async with`` or ``with``. It is fetched if need be.

        The file must not be changed. It is not evicted while any process is inside the block. A cancellation
        leaves either the whole file in the cache or nothing of it.

        Args:
            source: A URL, a local file or a ``Source``. With a checksum, a cached file needs no request.
            base_url: What a relative ``source`` is resolved against.
            segments: How many connections a large file may use.
            retry: The retry policy.
            client: Your own HTTP client.
            headers: Sent to the source's own origin.
            trusted_hosts: As for ``cleanstop.ingest``.
            engine: The HTTP library.
            keep_partial: Keep an unfinished download, for the next call to resume.
            allow_placeholders: Accept a web page or a Git LFS pointer that comes in place of the file.
            min_free: What a download must leave free on the cache's disk.
            max_rate: The most bytes a second.
            min_rate: A connection that is slower than this is replaced.
            store_options: Settings for a cloud store.
            progress: Show a progress bar.
            on_event: Called with each ``Event``.

        Raises:
            SourceError: On entering, if the file is not cached and cannot be fetched.
            ChecksumError: On entering, if the source's bytes are not the expected ones.
            SpaceError: On entering, if the disk has no room for it.

        Examples:
            ```python
            async with cache.open("https://example.com/data.json") as path:
                data = json.loads(path.read_bytes())
            ```
        """
        keywords = dict(locals())
        resolved = names.resolve(as_source(source), Choice.pick(keywords).base_url)
        return CachedFile(self, resolved, SessionSettings.pick(keywords), Placement.pick(keywords))

    async def entries(self) -> list[CacheEntry]:
        """The files that it holds, least recently used first."""
        from .eviction import scan

        return await run_io(lambda: [_describe(file) for file in scan(self._store)])

    async def prune(
        self, *, max_size: Size | None = None, older_than: Duration | None = None, dry_run: bool = False
    ) -> list[CacheEntry]:
        """Remove files that are not in use, and what dead processes left. Returns the files that were removed.

        A cancellation stops it between two files.

        Args:
            max_size: Remove the least recently used until the rest fit. By default the cache's own; 0 empties it.
            older_than: Also remove those that have not been used for this long.
            dry_run: Only say what would be removed.
        """
        from .eviction import evict, remove_debris, scan, trim_partials

        limit = self.max_size if max_size is None else units.size(max_size, "max_size")
        age = math.inf if older_than is None else units.seconds(older_than, "older_than")

        def prune() -> list[CacheEntry]:
            files = scan(self._store, tidy=not dry_run)
            described = {file: _describe(file) for file in files}
            goal, before_ns = math.inf if limit is None else limit, (time.time() - age) * 1e9
            removed = evict(self._store, files, goal, before_ns=before_ns, dry_run=dry_run)
            if not dry_run:
                left = sum(file.size for file in files) - sum(file.size for file in removed)
                trim_partials(self._store, goal - left, before_ns=before_ns)
                remove_debris(self._store, before_ns)
            return [described[file] for file in removed]

        return await run_io(prune)

    @cached_property
    def _store(self) -> CacheFolder:
        from .store import CacheFolder

        return CacheFolder(str(self._dir))

    @cached_property
    def _limit(self) -> SizeLimit:
        from .eviction import SizeLimit

        return SizeLimit(self._store, self._max_size)

    def _opened(self, session: CallSession, placement: Placement) -> AbstractAsyncContextManager[OpenCache]:
        from .fetch import OpenCache

        return OpenCache(session, self._store, self._limit, placement).opened()


def checked_cache(cache: object) -> Cache | None:
    if not isinstance(cache, Cache | None):
        raise TypeError(f"cache must be a Cache, such as Cache() or Cache(folder), not {cache!r}")
    return cache


class CachedFile:
    """What ``Cache.open`` returns: a context manager, async or not, that gives the path of a cached file."""

    def __init__(self, cache: Cache, source: Source, settings: SessionSettings, placement: Placement) -> None:
        self._cache = cache
        self._source = source
        self._settings = settings
        self._placement = placement
        self._is_open = False
        self._held: CachedSource | None = None

    async def __aenter__(self) -> Path:
        self._begin()
        try:
            return await self._fetch()
        except BaseException:
            await run_to_completion(self._release)
            raise

    async def __aexit__(self, *exc_info: object) -> None:
        await run_to_completion(self._release)

    def __enter__(self) -> Path:
        from .._core.portal import run_blocking

        self._begin()
        try:
            return run_blocking(self._fetch)
        except BaseException:
            self._release()
            raise

    def __exit__(self, *exc_info: object) -> None:
        self._release()

    def _begin(self) -> None:
        if self._is_open:
            raise RuntimeError("this block is already open: call cache.open() again for another")
        self._is_open = True

    async def _fetch(self) -> Path:
        path = only_result(await finish(transferring(self._work, self._settings, "continue", self._placement))).path
        assert path is not None
        return path

    async def _work(self, transfers: Transfers) -> None:
        from .._transfer.planning.hub import one_file

        transfers.session.tally.expect(1)
        async with self._cache._opened(transfers.session, self._placement) as cache:
            source = await one_file(self._source, transfers.session)
            await transfers.run(one_batch([Item(source, None)]), partial(self._hold, cache))

    async def _hold(self, cache: OpenCache, item: Item) -> Result:
        from .fetch import CachedSource

        self._held = held = CachedSource(cache, item.source, names.own_name(item.source))
        try:
            await held.run()
        except Exception as error:
            return Result(item.source, None, "failed", attempts=held.attempts, error=error)
        file = held.entry
        return Result(
            item.source, Path(file.path), "done", file.info.st_size, file.checksum, held.attempts, None, held.notes
        )

    def _release(self) -> None:
        held, self._held = self._held, None
        self._is_open = False
        if held is not None:
            held.release()


def _describe(file: Stored) -> CacheEntry:
    from .store import read_record

    path, record = Path(file.path), read_record(file.path + ".json")
    checksum = record.get("checksum") or ":".join(path.name.partition("~")[0].rsplit("-", 1))
    return CacheEntry(path, file.size, checksum, record.get("source"), file.used_ns / 1e9)


def _default_dir() -> str:
    if chosen := os.environ.get("CLEANSTOP_CACHE"):
        return chosen
    usual = {"win32": os.environ.get("LOCALAPPDATA"), "darwin": "~/Library/Caches"}.get(sys.platform)
    return os.path.join(os.environ.get("XDG_CACHE_HOME") or usual or "~/.cache", "cleanstop")
