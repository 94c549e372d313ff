"""Objects and prefixes as sources."""

from __future__ import annotations

from typing import Any

from .base import Body, Version
from .cloud import Buckets, split, translating

_LEAST_CHUNK = 16 << 10  # what obstore holds back, min_rate cannot see


class CloudStore:
    def __init__(self, buckets: Buckets, url: str) -> None:
        self.label = url
        self._bucket, self._key = split(url)
        self.host: str | None = self._bucket
        self._buckets = buckets

    async def open(self, start: int, end: int | None, held: Version | None) -> Body:
        client = await self._buckets.client(self._bucket, "read")
        options: dict[str, Any] = {}
        if held is not None:
            options = {"range": {"offset": start} if end is None else (start, end)}
            options |= {"if_match": held.proof} if held.proof else {}
        with translating(self.label):
            return _CloudBody(self.label, await client.get_async(self._key, options=options))


class _CloudBody(Body):
    divisible = True

    def __init__(self, label: str, result: Any) -> None:
        meta, self._label = result.meta, label
        modified = int(meta["last_modified"].timestamp()) * 10**9
        self.version = Version(meta["size"], modified or None, meta["e_tag"], meta["e_tag"])
        self.start, self.end = result.range
        self._chunks = result.stream(_LEAST_CHUNK)

    async def read(self) -> bytes:
        with translating(self._label):
            return bytes(await anext(self._chunks, b""))

    async def aclose(self) -> None:
        self._chunks = None  # its connection goes with it


class Listing:
    """The objects beneath a prefix, as (URL, relative name, size). After a failure, ``more`` may be called again."""

    def __init__(self, buckets: Buckets, url: str) -> None:
        self.label = url
        self._bucket, self._prefix = split(url)
        self._buckets = buckets
        self._sizes: dict[str, int] = {}
        self._pages: Any = None

    async def more(self) -> bool:
        """Read a page. False at the end."""
        client = await self._buckets.client(self._bucket, "read")
        pages, self._pages = self._pages, None
        with translating(self.label):
            pages = pages or client.list(self._prefix or None, chunk_size=1000)
            page = await anext(pages, None)
        if page is not None:
            self._pages = pages
            self._sizes |= {meta["path"]: meta["size"] for meta in page}
        return page is not None

    def files(self) -> list[tuple[str, str, int]]:
        """In order, and without the empty objects by which consoles and Hadoop mark folders."""
        folders = {key[:index] for key in self._sizes for index, char in enumerate(key) if char == "/"}
        return [
            (f"{self._bucket}/{key}", key[len(self._prefix) :], size)
            for key, size in sorted(self._sizes.items())
            if key.startswith(self._prefix) and (size or key not in folders)
        ]
