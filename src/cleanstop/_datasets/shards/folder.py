"""The folder or prefix that holds a pattern's shards: their marker, and which of the old ones are ours.

Invariant: a marker is there only while every shard that it lists has the bytes that it says.
"""

from __future__ import annotations

import errno
import io
import math
import os
from contextlib import suppress

from ..._core.errors import CleanstopError, ManifestError, SourceError
from ..._core.redact import redact
from ..._core.signals import logger
from ..._core.threads import run_io, run_to_completion
from ..._core.urls import scheme_of
from ..._disk import system
from ..._disk.floor import full_disk_as_space_error
from ..._disk.name_locks import NameLock, NameLocks
from ..._disk.sweep import sweep_folder
from ..._formats.manifests import stored
from ..._stores.base import AlreadyExists, Found, Sink, Store
from ..._transfer.destination import ownership, provenance
from ..._transfer.destination.provenance import Provenance, name_hash
from ..._transfer.marker import Marker
from ..._transfer.session import CallSession
from .batches import Position
from .journal import Journal, Note, Shard, encode_marker
from .names import ShardNames

_MARK = "cleanstopshard"  # in an object's metadata: "1:" and a hash of its name


class ShardFolder:
    """For a dataset that starts at shard 0. Without ``overwrite``, an earlier one is an error."""

    def __init__(self, names: ShardNames, session: CallSession, store: Store, *, overwrite: bool) -> None:
        self.shards: list[Shard] = []  # those that have their names
        self.position = Position()  # after the last of them
        self.is_finished = False
        self._names = names
        self._session = session
        self._store = store
        self._overwrite = overwrite
        # GCS takes no condition on a large object, so there a look just before the commit must do.
        self._looks_first = not overwrite and scheme_of(names.folder) == "gs"
        self._marker = None if names.marker is None else Marker(session, names.url_of(names.marker), store=store)
        self._journal = None if names.marker is None else Journal(names, session, store)
        self._listed: dict[str, tuple[int, str]] | None = None  # the old marker's sizes and checksums, by name
        self._locks = NameLocks()
        self._held: list[NameLock] = []

    def lock(self) -> None:
        """Refuse a second writer on this disk, and remove a dead one's temp files. Blocks."""
        names = self._names
        with full_disk_as_space_error(names.folder):
            os.makedirs(names.folder, exist_ok=True)
        self._locks.open(names.folder)
        for name in filter(None, (names.shard(0), names.marker)):
            self._held.append(self._locks.lock(f"{_MARK} {name}"))
            if not self._held[-1].try_acquire():
                raise CleanstopError(
                    f"Another writer is at work on {names.shown + name}. Wait for it to end, "
                    "or give each process a pattern and a marker of its own."
                )
        _sweep(names.folder)

    def unlock(self) -> None:
        while self._held:
            self._held.pop().release()
        self._locks.close()

    async def begin(self, header: str | None) -> None:
        if self._overwrite:
            return
        for name in filter(None, (self._names.marker, self._names.shard(0))):
            if await self._store.find(self._names.url_of(name)) is not None:
                raise _in_the_way(self._names.shown + name)

    def create(self, number: int) -> Sink:
        name = self._names.shard(number)
        url = self._names.url_of(name)
        overwrite = self._overwrite or self._looks_first
        return self._store.create(url, overwrite=overwrite, metadata=lambda version: {_MARK: _mark(name)})

    async def prepare(self, shard: Shard, note: Note) -> None:
        """All of a shard is written, and it is about to get its name."""
        await self._unmark()
        await self._require_free(shard)
        if self._overwrite and not self._names.in_cloud:
            await run_io(self._make_way, shard)

    async def _require_free(self, shard: Shard) -> None:
        if self._looks_first and await self._store.find(self._names.url_of(self._names.shard(shard.number))):
            raise AlreadyExists

    def _make_way(self, shard: Shard) -> None:
        """Set aside a file of that name, unless it is our unchanged shard or has the same bytes. Blocks."""
        name = self._names.shard(shard.number)
        path = self._names.url_of(name)
        if not (os.path.isfile(path) or os.path.islink(path)) or self._is_unchanged(name):
            return
        if not ownership.has_content(path, shard.size, f"sha256:{shard.sha256}"):
            kept = ownership.set_aside(path, self._names.folder, name)
            logger.warning("%s is no shard as we wrote it, so it is kept as %s", self._names.shown + name, kept)

    def _is_unchanged(self, name: str) -> bool:
        path = self._names.url_of(name)
        listed = (self._listed or {}).get(name)
        return ownership.is_ours(path, _mark(name)) or (listed is not None and ownership.has_content(path, *listed))

    async def confirm(self, shard: Shard) -> None:
        """It has its name. The first step is taken also when cancelled."""
        if not self._names.in_cloud:
            name = self._names.shard(shard.number)
            record = Provenance(_MARK, "", f"sha256:{shard.sha256}", shard.size, name=name_hash(_mark(name)))
            await run_to_completion(record.write_on_file, self._names.url_of(name))
            if "/" in name:
                await run_io(_sweep, os.path.dirname(self._names.url_of(name)))

    def name_is_taken(self, number: int) -> Exception:
        return _in_the_way(self._names.shown + self._names.shard(number))

    async def finish(self, note: Note) -> None:
        await self._unmark()
        if self._overwrite:
            await self._remove_old_shards()
        await self._write_marker(note if note.position.state else None)

    async def _write_marker(self, note: Note | None) -> None:
        def encode() -> bytes:
            records = [stored.Record(None, self._names.shard(n), size, sha256) for n, size, sha256 in self.shards]
            return encode_marker(records, note) if note else b"".join(stored.encode(records))

        if self._marker is not None:
            await self._store_marker(await run_io(encode))

    async def _store_marker(self, content: bytes) -> None:
        assert self._marker is not None
        await self._marker.write(content)

    async def _unmark(self) -> None:
        """Before the first change, remove all that describes an earlier dataset."""
        if self._marker is None or self._journal is None or self._listed is not None:
            return
        self._listed = await self._read_marker(self._marker)
        with suppress(SourceError):  # credentials may allow writing only
            await self._journal.load()
        await self._journal.remove()
        await self._marker.remove()

    async def _read_marker(self, marker: Marker) -> dict[str, tuple[int, str]]:
        with suppress(SourceError, ManifestError):  # credentials may allow writing only
            if content := await marker.read():
                return await run_io(_sizes_and_checksums, content)
        return {}

    async def _remove_old_shards(self) -> None:
        """The last goes first, so that whatever a stop leaves is found again by counting."""
        old: list[tuple[str, Found]] = []
        listed = self._listed or {}
        number = len(self.shards)
        with suppress(SourceError):
            while True:
                name = self._names.shard(number)
                found = await self._store.find(self._names.url_of(name))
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
            await self._store.delete(self._names.url_of(name))
        return is_ours

    def _remove_file(self, name: str) -> bool:
        """One that has been changed is set aside. Blocks."""
        path = self._names.url_of(name)
        listed = (self._listed or {}).get(name)
        record = provenance.read(path)
        if self._is_unchanged(name):
            ownership.remove(path, self._names.folder)
        elif listed is not None or (record is not None and record.name == name_hash(_mark(name))):
            kept = ownership.set_aside(path, self._names.folder, name)
            logger.warning("%s is an old shard that was changed, so it is kept as %s", self._names.shown + name, kept)
        else:
            return False
        with suppress(FileNotFoundError):  # before the marker, or a power cut could bring it back beside that
            system.sync_folder(os.path.dirname(path))
        return True


def _sweep(folder: str) -> None:
    with suppress(OSError):  # one that cannot be listed can still be written to
        sweep_folder(folder, recursive=False, age=math.inf, partials=False, dry_run=False)


def _in_the_way(path: str) -> FileExistsError:
    ways = 'pass if_exists="resume", "append" or "overwrite"'
    return FileExistsError(errno.EEXIST, f"A dataset is there already; {ways}", redact(path))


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
