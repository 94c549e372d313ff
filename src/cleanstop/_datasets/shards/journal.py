"""What an unfinished dataset needs to go on: the stored format, and reading and writing it.

A shard is committed by getting its name, which only one writer can give it. Before that, a note named after its number,
size and checksum says where the source goes on. So whatever shard is there has its note, and a note is never changed
by a rival. A finished dataset has its marker alone, whose header says the same as the last note.
"""

from __future__ import annotations

import json
import os
import re
from collections import defaultdict
from contextlib import suppress
from typing import Any, NamedTuple

from ..._core.errors import CleanstopError, ManifestError
from ..._core.redact import redact
from ..._core.run import one_batch, run
from ..._core.threads import run_io
from ..._disk import system
from ..._disk.leftovers import PREFIX
from ..._formats.manifests import stored
from ..._stores.base import AlreadyExists, Store, Version, writing
from ..._stores.local import LocalStore, version_of
from ..._transfer.destination.provenance import name_hash
from ..._transfer.marker import Marker
from ..._transfer.session import CallSession
from .batches import Position
from .names import ShardNames

MARK = "cleanstop_shards"
VERSION = 1
BASE = "base"  # the marker of the dataset that is being appended to
COUNT = "count"  # at least so many shards were committed
WRITER = "writer"  # in a bucket, who may write
_NOTE = re.compile(r"(?P<number>[0-9]+)-(?P<size>[0-9]+)-(?P<sha256>[0-9a-f]{64})")


class Shard(NamedTuple):
    number: int
    size: int
    sha256: str

    @property
    def note(self) -> str:
        return f"{self.number}-{self.size}-{self.sha256}"


class Note(NamedTuple):
    pattern: str | None = None
    position: Position = Position()
    is_last: bool = False  # the block ended cleanly with this shard
    header: str | None = None  # the SHA-256 of what the shards begin with

    def fields(self) -> dict[str, Any]:
        state = self.position.state and json.loads(self.position.state)
        described = {"pattern": self.pattern, "state": state, "behind": self.position.is_behind, "last": self.is_last}
        return {MARK: VERSION} | described | ({"header": self.header} if self.header else {})


def encode_marker(records: list[stored.Record], note: Note) -> bytes:
    first, *lines = stored.encode(records)
    return json.dumps(json.loads(first) | note.fields()).encode("ascii") + b"\n" + b"".join(lines)


def decode_marker(content: bytes, label: str) -> tuple[Note, dict[str, tuple[int, str]]]:
    """Its note, and each shard's size and checksum by name. A marker that was given no state has an empty note."""
    try:
        header, *lines = map(json.loads, content.splitlines())
        files = {line["path"]: (int(line["size"]), str(line["sha256"])) for line in lines}
        if header[stored.MARK] != stored.VERSION or header["count"] != len(files):
            raise ValueError
        return (_note(header) if MARK in header else Note()), files
    except (ValueError, LookupError, TypeError):
        raise damaged_record(label) from None


def _note(fields: Any) -> Note:
    if fields[MARK] != VERSION:
        raise ValueError
    state = None if fields["state"] is None else json.dumps(fields["state"])
    return Note(fields["pattern"], Position(state, bool(fields["behind"])), bool(fields["last"]), fields.get("header"))


def damaged_record(label: str) -> ManifestError:
    return ManifestError(
        f"{redact(label)} is damaged, or is no shard writer's of this version, so the dataset cannot go on. "
        'Restore it, or start again with if_exists="overwrite".'
    )


class Journal:
    """A hidden folder beside the marker, which is there only while the dataset is unfinished."""

    def __init__(self, names: ShardNames, session: CallSession, store: Store) -> None:
        assert names.marker is not None
        self.files: dict[str, Version] = {}  # as they were when it was read
        self.notes: defaultdict[int, list[Shard]] = defaultdict(list)  # more than one, if a writer was stopped
        self._folder = names.url_of(f"{PREFIX}shards-{name_hash(names.marker)}")
        self._marker_url = names.url_of(names.marker)
        self._names = names
        self._session = session
        self._store = store
        self._written: set[str] = set()
        self._writer: bytes | None = None

    def url_of(self, name: str) -> str:
        return f"{self._folder}/{name}"

    async def load(self) -> None:
        if self._names.in_cloud:
            self.files = {each.name: each.version for each in await self._store.list(self.url_of(""))}
        else:
            self.files = await run_io(self._local_files)
        for match in filter(None, map(_NOTE.fullmatch, self.files)):
            shard = Shard(int(match["number"]), int(match["size"]), match["sha256"])
            self.notes[shard.number].append(shard)

    def _local_files(self) -> dict[str, Version]:
        with suppress(FileNotFoundError), os.scandir(self._folder) as entries:
            return {entry.name: version_of(entry.stat()) for entry in entries}
        return {}

    async def read(self, name: str) -> bytes | None:
        return await Marker(self._session, self.url_of(name), store=self._store).read()

    async def read_note(self, shard: Shard) -> Note:
        try:
            return _note(json.loads(await self.read(shard.note) or b""))
        except (ValueError, LookupError, TypeError):
            raise damaged_record(self.url_of(shard.note)) from None

    async def read_count(self) -> int:
        content = await self.read(COUNT) if COUNT in self.files else None
        return int(content) if content and content.isdigit() else 0

    async def write(self, name: str, content: bytes) -> None:
        is_first = not self._written
        self._written.add(name)
        if isinstance(self._store, LocalStore):  # it holds the state, as the marker does
            await self._store.lend_access(self._marker_url, self.url_of(name))
        await Marker(self._session, self.url_of(name), store=self._store).write(content)
        if is_first and not self._names.in_cloud:  # the folder's own name must outlast a power cut too
            await run_io(system.sync_folder, self._names.folder)

    async def write_note(self, shard: Shard, note: Note) -> None:
        await self.write(shard.note, json.dumps(note.fields()).encode("ascii"))

    async def confirm(self, shard: Shard) -> None:
        """It has its name, so its absence would be damage, and no rival's shard can still arrive."""
        await self.write(COUNT, b"%d" % (shard.number + 1))
        for rival in self.notes.pop(shard.number, []):
            if rival != shard:
                await self._store.delete(self.url_of(rival.note))

    async def take_over(self) -> None:
        writer = os.urandom(8).hex().encode()
        await self.write(WRITER, writer)
        self._writer = writer
        # The first conditional put tests the store with an object beside it. Here, one that a kill leaves is removed.
        await create(self._store, self.url_of(WRITER), writer)

    async def require_turn(self) -> None:
        if self._writer is not None and await self.read(WRITER) != self._writer:
            raise taken_over(self._names)

    async def remove(self) -> None:
        async def delete(name: str) -> None:
            await self._store.delete(self.url_of(name))

        await run(one_batch(sorted({*self.files, *self._written})), delete, concurrency=self._session.concurrency)
        if not self._names.in_cloud:
            with suppress(OSError):
                await run_io(os.rmdir, self._folder)
        elif self.files or self._written:
            await self._store.delete(self.url_of(""))  # some stores have real folders, and go on listing an empty one


async def create(store: Store, url: str, content: bytes) -> bool:
    """False if something has that name."""
    sink = store.create(url, overwrite=False)
    try:
        async with writing(sink):
            if sink.write(0, content):
                await sink.drain()
    except AlreadyExists:
        return False
    return True


def taken_over(names: ShardNames) -> CleanstopError:
    return CleanstopError(
        f"Another writer has taken over {names.label}, so this one stops. Its whole shards are kept. "
        "Give each process a pattern and a marker of its own."
    )
