"""Buckets as a store."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from ..._core.errors import SourceError
from ..._core.redact import redact
from ..._core.threads import run_io
from ..._guards.slots import Slots
from ..base import Found, Listed, Metadata, Reader, Store, Wanted
from ..retries import Retrier
from ..stall import StallTimer
from .buckets import Buckets, split
from .listing import Listing
from .multipart.requests import ObjectRequests
from .read import ObjectReader
from .sink import ObjectSink

_LARGE_AT_ONCE = 3  # multipart uploads of files, each of which holds several parts in memory
_MAX_KEY = 1024  # bytes; on Azure, characters


class BucketStore(Store):
    def __init__(self, buckets: Buckets, retrier: Retrier) -> None:
        self._buckets = buckets
        self._retrier = retrier
        self._large = Slots(_LARGE_AT_ONCE)

    def reader(self, url: str, wanted: Wanted) -> Reader:
        return ObjectReader(self._buckets, url, wanted.name)

    async def list(self, url: str, enters: Callable[[str], bool] = lambda name: True) -> Sequence[Listed]:
        return await run_io((await self.listing(url)).files)

    async def listing(self, url: str, *, shallow: bool = False, until_found: bool = False) -> Listing:
        listing = Listing(self._buckets, url, shallow=shallow)
        host = self._retrier.host(listing.host)
        while await self._retrier.request(host, listing.label, lambda _: listing.more()):
            if until_found and listing.names():
                break
        return listing

    def check_writable(self, url: str) -> None:
        if problem := problem_with(url):
            raise SourceError(f"{redact(url)!r} cannot be an object's name: {problem}. Rename it.")

    def create(
        self, url: str, *, overwrite: bool = True, metadata: Metadata | None = None, content: Reader | None = None
    ) -> ObjectSink:
        self.check_writable(url)
        return ObjectSink(
            self,
            self._retrier,
            url,
            connect=partial(self._requests, url),
            large=self._large,
            overwrite=overwrite,
            metadata=metadata,
            content=content,
        )

    async def find(self, url: str, size: int | None = None) -> Found | None:
        headers = await self._send("HEAD", url, absent=(403, 404))
        if headers is None:
            return None
        metadata = {name.partition("-meta-")[2]: text for name, text in headers.items() if "-meta-" in name}
        has_size = headers.get("content-length", str(size)) == str(size)
        return Found(f"sha256:{metadata['sha256']}" if has_size and "sha256" in metadata else None, metadata)

    async def head(self, url: str) -> Mapping[str, str] | None:
        """The object's headers, or None if there is no such object."""
        return await self._send("HEAD", url)

    async def delete(self, url: str) -> None:
        await self._send("DELETE", url)

    async def _send(self, method: str, url: str, absent: tuple[int, ...] = (404,)) -> Mapping[str, str] | None:
        """The reply's headers, or None for a status in ``absent``, which is an answer that no policy may retry."""
        requests = await self._requests(url)
        headers = requests.bucket.customer_key if method == "HEAD" else {}

        async def send(timer: StallTimer) -> Mapping[str, str] | None:
            try:
                return (await requests.send(method, {}, headers)).headers
            except SourceError as error:
                if error.status not in absent:
                    raise
                return None

        return await self._retrier.request(self._retrier.host(split(url)[0], writing=True), requests.label, send)

    async def _requests(self, url: str) -> ObjectRequests:
        self.check_writable(url)
        bucket, key = split(url)
        label = redact(url)
        return ObjectRequests(await self._buckets.open(bucket, label), key, label)


def problem_with(url: str) -> str | None:
    """Why no object can have this name, if so."""
    bucket, key = split(url)
    if re.search("[\ud800-\udfff]", key):
        return "it is not valid UTF-8"
    if not {".", ".."}.isdisjoint(key.split("/")):
        return 'a server may take "." or ".." in it for another folder'
    if len(key if bucket.startswith("az:") else key.encode()) > _MAX_KEY:
        return f"it is longer than the store's limit of {_MAX_KEY:,}"
    return None
