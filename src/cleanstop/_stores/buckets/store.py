"""List, stat and delete objects. Each request is retried, and what is missing raises ``FileNotFoundError``."""

from __future__ import annotations

import errno
import math
import os
import stat
from collections.abc import Awaitable, Callable, Iterator, Mapping
from functools import partial
from itertools import groupby
from typing import Any, TypeVar

import anyio

from ..._core.errors import SourceError
from ..._core.redact import redact
from ..._core.tasks import TaskGroup
from ..._retry.block import inherit
from ..._retry.policy import DEFAULT_POLICY
from ..._retry.settings import Settings
from ..base import TransientError, Version, Watch
from ..http.rules import version_of
from ..retries import begin, retried_request
from .buckets import Buckets, split
from .listing import Listing
from .multipart.requests import Requests
from .write import _problem_with

T = TypeVar("T")

_STALL_SECONDS = 60.0
_DELETES_AT_ONCE = 16


async def with_store(options: Mapping[str, Any] | None, work: Callable[[Store], Awaitable[T]]) -> T:
    """Await ``work(store)`` in a child task, where no cancellation can cut its clean-up short."""
    results: list[T] = []

    async def child() -> None:
        buckets = Buckets(options, "auto")
        try:
            results.append(await work(Store(buckets, inherit(DEFAULT_POLICY._settings))))
        finally:
            with anyio.CancelScope(shield=True):
                await buckets.aclose()

    async with TaskGroup() as group:
        group.start_soon(child)
    if not results:
        await anyio.lowlevel.checkpoint()
        raise RuntimeError("the request to the store was interrupted")
    return results.pop()


class Store:
    """A folder is a prefix that ends in a slash. It exists while an object is beneath it."""

    def __init__(self, buckets: Buckets, settings: Settings) -> None:
        self._buckets = buckets
        self._settings = settings

    async def retry(self, label: str, request: Callable[[Watch], Awaitable[T]], *, watched: bool = True) -> T:
        async def attempt() -> T:
            with anyio.CancelScope() as scope:

                def watch(count: int) -> None:
                    scope.deadline = anyio.current_time() + (_STALL_SECONDS if watched else math.inf)

                watch(0)
                return await request(watch)
            raise TransientError(f"{label}: nothing moved for {_STALL_SECONDS:g} s")

        return await retried_request(begin(self._settings, label), attempt)

    async def requests(self, url: str) -> Requests:
        (bucket, key), label = _checked(url), redact(url)
        return Requests(await self._buckets.open(bucket, label), key, label)

    async def head(self, url: str) -> Mapping[str, str] | None:
        """The object's headers, or None if there is no such object."""
        requests = await self.requests(url)
        if not requests.key or requests.key.endswith("/"):
            return None
        try:
            reply = await self.retry(requests.label, lambda _: requests.send("HEAD", {}, requests.bucket.customer_key))
        except SourceError as error:
            if error.status == 404:
                return None
            raise
        kind = reply.headers.get("content-type", "")
        is_folder = reply.headers.get("x-ms-meta-hdi_isfolder") == "true" or kind.endswith("-directory")
        return None if is_folder else reply.headers

    async def listing(self, url: str, *, shallow: bool = False, until_found: bool = False) -> Listing:
        """What is in the folder ``url``."""
        _checked(url)
        listing = Listing(self._buckets, url if url.endswith("/") else f"{url}/", shallow=shallow)
        try:
            while await self.retry(listing.label, lambda _: listing.more()):
                if until_found and listing.names():
                    break
        except SourceError as error:
            if error.status == 404:
                raise FileNotFoundError(errno.ENOENT, "No such bucket", redact(url)) from error
            raise
        return listing

    async def listdir(self, url: str) -> list[str]:
        names = (await self.listing(url, shallow=True)).names()
        if not names and split(url)[1]:
            raise await self._not_a_folder(url)
        return sorted({name.partition("/")[0] for name in names} - {""})

    async def stat(self, url: str) -> os.stat_result:
        if (headers := await self.head(url)) is not None:
            return _stat_result(stat.S_IFREG | 0o644, version_of(headers, int(headers.get("content-length", 0))))
        if await self._is_folder(url):
            return _stat_result(stat.S_IFDIR | 0o755, Version())
        raise _missing(url)

    async def remove(self, url: str) -> None:
        if await self.head(url) is not None:  # S3 reports success for what was never there
            return await self.delete(url)
        if await self._is_folder(url):
            raise IsADirectoryError(errno.EISDIR, "This is a folder, not an object; use rmtree", redact(url))
        raise _missing(url)

    async def delete(self, url: str) -> None:
        """One request. What is not there counts as deleted."""
        requests = await self.requests(url)
        if not requests.key:
            raise ValueError(f"{requests.label} is a bucket, not an object")
        try:
            await self.retry(requests.label, lambda _: requests.send("DELETE"))
        except SourceError as error:
            if error.status != 404:
                raise

    async def rmtree(self, url: str, failed: Callable[[str, Exception], object] | None = None) -> None:
        """Delete all beneath ``url``, even a bucket's root. With ``failed``, go on past what cannot be deleted."""
        folder = url if url.endswith("/") else f"{url}/"
        names = (await self.listing(url)).names()
        if not names and split(url)[1]:
            raise await self._not_a_folder(url)

        if url.lower().startswith("s3:"):  # SeaweedFS has real folders, and goes on listing an empty one
            folders = {name[: at + 1] for name in names for at, letter in enumerate(name) if letter == "/"}
            names = list({*names, *folders, *([""] if split(url)[1] else [])})

        async def delete(queue: Iterator[str]) -> None:
            for name in queue:
                try:
                    await self.delete(folder + name)
                except (SourceError, ValueError) as error:
                    if failed is None:
                        raise
                    failed(redact(folder + name), error)

        def turn(name: str) -> float:
            """Objects that mark folders go last, from the deepest: some stores keep one that is not empty."""
            return -name.count("/") if not name or name.endswith("/") else -math.inf

        for _, batch in groupby(sorted(names, key=turn), turn):
            work = partial(delete, iter(list(batch)))
            async with TaskGroup() as group:
                for _ in range(_DELETES_AT_ONCE):
                    group.start_soon(work)

    async def _is_folder(self, url: str) -> bool:
        return bool((await self.listing(url, shallow=True, until_found=True)).names()) or not split(url)[1]

    async def _not_a_folder(self, url: str) -> OSError:
        if await self.head(url) is None:
            return _missing(url)
        return NotADirectoryError(errno.ENOTDIR, "This is an object, not a folder", redact(url))


def _checked(url: str) -> tuple[str, str]:
    bucket, key = split(url)
    if problem := _problem_with(key, bucket):
        raise ValueError(f"{redact(url)!r} cannot be an object's name: {problem}")
    return bucket, key


def _missing(url: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, "No such object or folder", redact(url))


def _stat_result(mode: int, version: Version) -> os.stat_result:
    nanoseconds, times = version.mtime_ns or 0, ("st_atime", "st_mtime", "st_ctime")
    exact = dict.fromkeys(times, nanoseconds / 1e9) | {f"{name}_ns": nanoseconds for name in times}
    return os.stat_result((mode, 0, 0, 1, 0, 0, version.size or 0, *[nanoseconds // 10**9] * 3), exact)
