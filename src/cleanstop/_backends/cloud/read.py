"""Objects and prefixes as sources."""

from __future__ import annotations

import asyncio
from typing import Any

from ..._core.errors import SourceError
from ..._core.redact import redact
from ..base import Body, Version
from .buckets import Buckets, split, translating

_LEAST_CHUNK = 16 << 10  # what obstore holds back, min_rate cannot see


class CloudBackend:
    def __init__(self, buckets: Buckets, url: str) -> None:
        self.label = redact(url)
        self._bucket, self._key = split(url)
        self.host: str | None = self._bucket
        self._buckets = buckets

    async def open(self, start: int, end: int | None, held: Version | None) -> Body:
        client = await self._buckets.client(self._bucket, "read", self.label)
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
    """The objects beneath a prefix, as (URL, relative name, size). After a failure, ``more`` may be called again.

    Consoles and Hadoop mark a folder by an empty object, whose final slash obstore drops. These are left out.
    """

    def __init__(self, buckets: Buckets, url: str) -> None:
        self.label = redact(url)
        self._bucket, self._prefix = split(url)
        self._buckets = buckets
        self._sizes: dict[str, int] = {}
        self._folders: set[str] = set()
        self._pages: Any = None
        self._doubtful: list[str] | None = None  # set after the last page

    async def more(self) -> bool:
        """Read a page, or look at an object that may mark an empty folder. False at the end."""
        client = await self._buckets.client(self._bucket, "read", self.label)
        if self._doubtful is None:
            if (page := await self._page(client)) is not None:
                self._note(page)
                return True
            empty = (key for key, size in self._sizes.items() if not size and key not in self._folders)
            self._doubtful = [key for key in empty if "." not in key.rpartition("/")[2]]  # each costs a request
        elif self._doubtful:
            if await self._is_folder(client, self._doubtful[-1]):
                self._folders.add(self._doubtful[-1])
            self._doubtful.pop()
        return bool(self._doubtful)

    async def _page(self, client: Any) -> Any:
        with translating(self.label):
            if self._pages is None:
                self._pages = client.list(self._prefix or None, chunk_size=1000)
            coming = asyncio.ensure_future(self._pages.__anext__())
            try:
                await asyncio.wait([coming])
                return coming.result()
            except StopAsyncIteration:
                return None
            except BaseException:
                # In this order: obstore panics if a request under way loses its last reference on our thread.
                self._pages = None
                coming.cancel()
                raise

    def _note(self, page: Any) -> None:
        for meta in page:
            if (key := meta["path"]).startswith(self._prefix):
                self._sizes[key] = meta["size"]
                while (key := key.rpartition("/")[0]) and key not in self._folders:
                    self._folders.add(key)

    async def _is_folder(self, client: Any, key: str) -> bool:
        try:
            with translating(redact(f"{self._bucket}/{key}")):
                attributes = (await client.get_async(key, options={"head": True})).attributes
        except SourceError as error:  # any other refusal is for its own fetch to report
            return error.status == 404
        return "directory" in attributes.get("Content-Type", "") or attributes.get("hdi_isfolder") == "true"

    def files(self) -> list[tuple[str, str, int]]:
        return [
            (f"{self._bucket}/{key}", key[len(self._prefix) :], size)
            for key, size in sorted(self._sizes.items())
            if size or key not in self._folders
        ]
