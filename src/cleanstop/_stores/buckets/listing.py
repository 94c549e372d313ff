"""The objects beneath a prefix."""

from __future__ import annotations

from ..._core.errors import SourceError
from ..._core.redact import redact
from ..base import Listed, Version
from .buckets import Buckets, split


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
