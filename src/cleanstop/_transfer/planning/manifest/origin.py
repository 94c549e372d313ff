"""Where a manifest came from and which bytes it had, since an MDS index is itself one of the files to fetch."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path
from typing import IO

from ...._core.urls import scheme_of
from ...._formats.checksums import Digest
from ...._formats.manifests.shards import INDEX
from ...source import Source


class Origin:
    """Reads ``file``. ``location`` is its URL or absolute path, or None if it cannot be read again, as a pipe."""

    def __init__(self, file: IO[bytes], location: str | None) -> None:
        self.is_remote = bool(location and scheme_of(location))
        self.folder = os.path.dirname(location) if location and not self.is_remote else None
        self.may_be_index = True
        self._file = file
        self._location = location
        self._digest = Digest(None)
        self._held: list[bytes] = []

    def read(self, size: int) -> bytes:
        data = self._file.read(size)
        if self.may_be_index:
            self._digest.update(data)
            if self._location is None:
                self._held.append(data)
        return data

    def as_index(self) -> Source:
        """Once all is read. Its checksum refuses an index that has changed since, which may list other shards."""
        checksum, size = self._digest.checksum, self._digest.size
        if self._location is None:
            source = Source.from_stream(partial(_replay, self._held), INDEX, checksum=checksum, size=size)
        else:
            location = self._location if self.is_remote else Path(self._location)
            source = Source(location, INDEX, checksum=checksum, size=size)
        return source._replace(_last=True)


async def _replay(chunks: list[bytes], offset: int) -> AsyncIterator[bytes]:
    yield b"".join(chunks)
