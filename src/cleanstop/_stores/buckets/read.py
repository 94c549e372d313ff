"""Objects as sources."""

from __future__ import annotations

from ..._core.errors import SourceError
from ..._core.redact import redact
from ..base import Body, NotModified, RestartDownload, Version
from ..encoding import ContentEncoding
from ..http import rules
from ..http.engines.base import Response
from ..http.session import dismiss
from .buckets import Buckets, split


class ObjectReader:
    def __init__(self, buckets: Buckets, url: str, name: str) -> None:
        self.label = redact(url)
        self._bucket, self._key = split(url)
        self.host: str | None = self._bucket
        self.encoding = ContentEncoding(self.label, (name, self._key))
        self._buckets = buckets

    async def open(self, start: int, end: int | None, held: Version | None) -> Body:
        bucket = await self._buckets.open(self._bucket, self.label)
        if not self._key:
            raise SourceError(f"{self.label} is a bucket, not an object. Use ingest, or name an object in it.")
        headers = {"accept-encoding": bucket.accept_encoding, **bucket.customer_key}
        ranged = held is not None and not held.cached
        if ranged:
            headers["range"] = f"bytes={start}-{'' if end is None else end - 1}"
        if held is not None and held.tag and held.tag.isascii() and (held.cached or held.tag == held.proof):
            headers["if-none-match" if held.cached else "if-match"] = held.tag
        try:
            response = await bucket.request("GET", self._key, self.label, {}, headers)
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


class _ObjectBody(Body):
    def __init__(self, label: str, response: Response, *, ranged: bool) -> None:
        headers, self._response = response.headers, response
        self.start, self.end, total = rules.place(label, response.status, headers, response.length, ranged=ranged)
        self.version = rules.version_of(headers, total)
        self.partial = "content-range" in headers and (ranged or self.end != total)
        self.divisible = total is not None
        self.final = total is not None or self.end is None
        self.content = response.content

    async def read(self) -> bytes:
        return await self._response.read()

    async def aclose(self) -> None:
        await self._response.aclose()

    async def dismiss(self) -> None:
        await dismiss(self._response)
