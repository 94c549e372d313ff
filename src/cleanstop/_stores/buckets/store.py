"""Buckets as a store: reading, listing, writing and deleting objects."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from ..._core.errors import SourceError
from ..._core.redact import redact
from ..._core.threads import run_io
from ..._guards.slots import Slots
from ..base import Body, Found, Listed, Metadata, NotModified, Reader, RestartDownload, Store, Survey, Version, Wanted
from ..encoding import ContentEncoding
from ..http import rules
from ..http.ahead import Ahead, AsksAhead
from ..http.engines.base import Response
from ..http.session import dismiss
from ..retries import Retrier
from ..stall import StallTimer
from .buckets import Buckets, split
from .client import Bucket
from .multipart import ObjectRequests
from .sink import ObjectSink

_LARGE_AT_ONCE = 3  # multipart uploads of files, each of which holds several parts in memory
_MAX_KEY = 1024  # bytes; on Azure, characters
_LEAST_SURVEYED = 16  # a page of a listing costs about as much as a dozen HEAD requests
_FILES_A_PAGE = 250  # a few files that join millions are not worth a listing of those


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

    async def survey(self, folder: str, urls: Sequence[str]) -> Survey | None:
        if len(urls) < _LEAST_SURVEYED:
            return None
        listing = Listing(self._buckets, folder)
        host = self._retrier.host(listing.host)

        async def more(timer: StallTimer) -> bool | None:
            try:
                return await listing.more()
            except SourceError:  # credentials may forbid it. No policy may retry that, since `find` will do.
                return None

        for _ in range(1 + len(urls) // _FILES_A_PAGE):
            goes_on = await self._retrier.request(host, listing.label, more)
            if goes_on is None:
                break
            if not goes_on:
                return await run_io(listing.sizes, urls)
        return None

    async def head(self, url: str) -> Mapping[str, str] | None:
        """The object's headers, or None if there is no such object."""
        return await self._send("HEAD", url)

    async def delete(self, url: str) -> None:
        await self._send("DELETE", url)

    async def _send(self, method: str, url: str, absent: tuple[int, ...] = (404,)) -> Mapping[str, str] | None:
        """The reply's headers, or None for a status in ``absent``, which is an answer that no policy may retry."""
        self.check_writable(url)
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
        bucket, key = split(url)
        label = redact(url)
        return ObjectRequests(await self._buckets.open(bucket, label), key, label)


def problem_with(url: str) -> str | None:
    """Why no object can have this name, if so."""
    bucket, key = split(url)
    if not key.isascii() and re.search("[\ud800-\udfff]", key):
        return "it is not valid UTF-8"
    if not {".", ".."}.isdisjoint(key.split("/")):
        return 'a server may take "." or ".." in it for another folder'
    if len(key if bucket.startswith("az:") else key.encode()) > _MAX_KEY:
        return f"it is longer than the store's limit of {_MAX_KEY:,}"
    return None


class ObjectReader(AsksAhead):
    def __init__(self, buckets: Buckets, url: str, name: str) -> None:
        self.label = redact(url)
        self._bucket, self._key = split(url)
        self.host: str | None = self._bucket
        self.encoding = ContentEncoding(self.label, (name, self._key))
        self._buckets = buckets

    async def login(self) -> str:
        bucket = await self._buckets.open(self._bucket, self.label)
        return await bucket.login(self.label)

    async def first_request(self) -> Ahead | None:
        bucket = await self._buckets.open(self._bucket, self.label)
        return await bucket.unsent(self._key, self.label, _read_headers(bucket, 0, None, None)) if self._key else None

    async def open(self, start: int, end: int | None, held: Version | None) -> Body:
        bucket = await self._buckets.open(self._bucket, self.label)
        if not self._key:
            raise SourceError(f"{self.label} is a bucket, not an object. Use ingest, or name an object in it.")
        ranged = held is not None and not held.cached
        headers = _read_headers(bucket, start, end, held)
        try:
            response = await bucket.request("GET", self._key, self.label, {}, headers, ahead=self._take_ahead())
        except SourceError as error:
            if error.status == 304 and held is not None and held.cached:
                return NotModified(held)
            if error.status in (412, 416) and ranged:
                raise RestartDownload(f"{self.label} changed while it was read", changed=True) from None
            raise
        try:
            body = _ObjectBody(self.label, response, ranged=ranged)
        except BaseException:
            await response.aclose()
            raise
        coding = response.headers.get("content-encoding")
        return await self.encoding.decode(body, coding) if coding else body


def _read_headers(bucket: Bucket, start: int, end: int | None, held: Version | None) -> dict[str, str]:
    headers = {"accept-encoding": bucket.accept_encoding, **bucket.customer_key}
    if held is not None and not held.cached:
        headers["range"] = f"bytes={start}-{'' if end is None else end - 1}"
    elif bucket.scheme == "s3":
        headers["x-amz-checksum-mode"] = "ENABLED"
    if held is not None and held.tag and held.tag.isascii() and (held.cached or held.tag == held.proof):
        headers["if-none-match" if held.cached else "if-match"] = held.tag
    return headers


class _ObjectBody(Body):
    def __init__(self, label: str, response: Response, *, ranged: bool) -> None:
        headers, self._response = response.headers, response
        self.start, self.end, total = rules.place(label, response.status, headers, response.length, ranged=ranged)
        self.version = rules.version_of(headers, total)
        self.partial = "content-range" in headers and (ranged or self.end != total)
        self.divisible = total is not None
        self.final = rules.is_final(self.end, total, framed=response.is_framed)
        self.content = response.content

    async def read(self) -> bytes:
        return await self._response.read()

    async def aclose(self) -> None:
        await self._response.aclose()

    async def dismiss(self) -> None:
        await dismiss(self._response)


class Listing:
    """Call ``more`` until it is false, then ``files``. After a failure, ``more`` asks for the same page again."""

    def __init__(self, buckets: Buckets, url: str, *, shallow: bool = False) -> None:
        self.label = redact(url)
        self.host, self._prefix = split(url)
        self._buckets = buckets
        self._query = {"delimiter": "/"} if shallow else {}  # a folder then stands for all that is in it
        self._objects: dict[str, Version] = {}
        self._position: dict[str, str] = {}
        self._visited: set[str] = set()

    async def more(self) -> bool:
        """Read a page. False if it was the last."""
        bucket = await self._buckets.open(self.host, self.label)
        page = await bucket.page(self._prefix, self._query | self._position, self.label)
        self._objects.update(each for each in page.objects if each[0].startswith(self._prefix))
        if page.following is None:
            return False
        if str(page.following) in self._visited:
            raise SourceError(f"{self.label}: the store gives the same page of its listing again. Check the endpoint.")
        self._visited.add(str(page.following))
        self._position = page.following
        return True

    def names(self) -> list[str]:
        """The relative name of each so far. That of a folder ends in a slash, or is empty for the prefix itself."""
        return [key[len(self._prefix) :] for key in self._objects]

    def sizes(self, urls: Sequence[str]) -> Survey:
        found = ((url, self._objects.get(split(url)[1])) for url in urls)
        return {url: version.size for url, version in found if version is not None}

    def files(self) -> list[Listed]:
        """The URL, relative name and version of each, but for the empty objects that mark folders."""
        folders: set[str] = set()
        for key in self._objects:
            while (key := key.rpartition("/")[0]) and key not in folders:
                folders.add(key)
        return [
            Listed(f"{self.host}/{key}", key[len(self._prefix) :], version)
            for key, version in sorted(self._objects.items())
            if version.size or not (key.endswith("/") or key in folders)
        ]
