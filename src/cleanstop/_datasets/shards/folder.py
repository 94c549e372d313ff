"""The folder or prefix that holds a pattern's shards: their marker, and which of the old ones are ours.

Invariant: a marker is there only while every shard that it lists has the bytes that it says.
"""

from __future__ import annotations

import io
import os
from contextlib import suppress

from ..._core.errors import ManifestError, SourceError
from ..._core.signals import logger
from ..._core.threads import run_io, run_to_completion
from ..._disk import system
from ..._stores.base import Found, Sink, Store
from ..._transfer.destination import ownership, provenance
from ..._transfer.destination.provenance import Provenance, name_hash
from ..._transfer.marker import Marker
from ..._transfer.session import Session
from .names import ShardNames

_MARK = "cleanstopshard"  # in an object's metadata: "1:" and a hash of its name


class ShardFolder:
    def __init__(self, names: ShardNames, session: Session, store: Store) -> None:
        self._names = names
        self._store = store
        self._count = 0
        self._marker = None if names.marker is None else Marker(session, self.url_of(names.marker), store=store)
        self._listed: dict[str, tuple[int, str]] | None = None  # the old marker's sizes and checksums, by name

    def url_of(self, name: str) -> str:
        folder = self._names.folder
        return folder + name if self._names.in_cloud else os.path.join(folder, name)

    def create(self, name: str) -> Sink:
        return self._store.create(self.url_of(name), metadata=lambda version: {_MARK: _mark(name)})

    async def unmark(self) -> None:
        """Call this before each change to the shards."""
        if self._marker is None:
            return
        if self._listed is None:
            self._listed = await self._read_marker(self._marker)
        await self._marker.remove()

    async def add(self, name: str, size: int, checksum: str) -> None:
        """Take note of a shard that has its name, also when cancelled."""
        self._count += 1
        if self._marker is not None:
            self._marker.add(name, size, checksum)
        if not self._names.in_cloud:
            record = Provenance(_MARK, "", checksum, size, name=name_hash(_mark(name)))
            await run_to_completion(record.write_on_file, self.url_of(name))

    async def finish(self) -> None:
        await self.unmark()
        await self._remove_old_shards()
        if self._marker is not None:
            await self._marker.write()

    async def _read_marker(self, marker: Marker) -> dict[str, tuple[int, str]]:
        with suppress(SourceError, ManifestError):  # credentials may allow writing only
            if content := await marker.read():
                return await run_io(_sizes_and_checksums, content)
        return {}

    async def _remove_old_shards(self) -> None:
        """The last goes first, so that whatever a stop leaves is found again by counting."""
        old: list[tuple[str, Found]] = []
        listed = self._listed or {}
        number = self._count
        with suppress(SourceError):
            while True:
                name = self._names.shard(number)
                found = await self._store.find(self.url_of(name))
                if found is not None:
                    old.append((name, found))
                elif name not in listed:
                    break
                number += 1
        for name, found in reversed(old):
            if not await (
                self._remove_object(name, found) if self._names.in_cloud else run_io(self._remove_file, name)
            ):
                logger.warning("%s looks like a shard but is none of ours, so it stays", self._names.shown + name)

    async def _remove_object(self, name: str, found: Found) -> bool:
        """An object that another program has written has lost our metadata."""
        is_streamed = not found.metadata.keys().isdisjoint(("cleanstop-write", "cleanstop_write"))
        is_ours = found.metadata.get(_MARK) == _mark(name) or (is_streamed and name in (self._listed or {}))
        if is_ours:
            await self._store.delete(self.url_of(name))
        return is_ours

    def _remove_file(self, name: str) -> bool:
        """One that has been changed is set aside. Blocks."""
        path = self.url_of(name)
        listed = (self._listed or {}).get(name)
        record = provenance.read(path)
        if ownership.is_ours(path, _mark(name)) or (listed is not None and ownership.has_content(path, *listed)):
            ownership.remove(path, self._names.folder)
        elif listed is not None or (record is not None and record.name == name_hash(_mark(name))):
            kept = ownership.set_aside(path, self._names.folder, name)
            logger.warning("%s is an old shard that was changed, so it is kept as %s", self._names.shown + name, kept)
        else:
            return False
        with suppress(FileNotFoundError):  # before the marker, or a power cut could bring it back beside that
            system.sync_folder(os.path.dirname(path))
        return True


def _mark(name: str) -> str:
    """Not the plain name, under which a download would take the shard for its own."""
    return f"1:{name_hash(name)}"


def _sizes_and_checksums(content: bytes) -> dict[str, tuple[int, str]]:
    from ..._transfer.planning import manifest

    sources = (source for _, source in manifest.read("the marker", None, io.BytesIO(content)))
    return {
        source.path: (source.size, source.checksum)
        for source in sources
        if source.path and source.size is not None and source.checksum
    }
