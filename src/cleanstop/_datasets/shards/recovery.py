"""Find out how far an earlier writer got, and that its shards are still as it left them. Nothing is changed."""

from __future__ import annotations

import errno
import os
from contextlib import suppress
from typing import NamedTuple

from ..._core.errors import ChecksumError
from ..._core.redact import redact
from ..._core.run import one_batch, run
from ..._core.threads import check_cancelled, run_io
from ..._stores.base import Store, Version
from ..._transfer.fetch import checksum_of
from ..._transfer.session import CallSession
from .journal import BASE, COUNT, Journal, Note, Shard, damaged_record, decode_marker
from .names import ShardNames

_WAY_OUT = 'Nothing was changed. Restore it, or start again with if_exists="overwrite".'


class Earlier(NamedTuple):
    shards: list[Shard]
    note: Note
    is_marked: bool  # the marker lists them all


async def recover(
    names: ShardNames, session: CallSession, store: Store, journal: Journal, marker: bytes | None
) -> Earlier:
    assert names.marker is not None
    base = await journal.read(BASE) if marker is None and BASE in journal.files else marker
    note, listed = (Note(), {}) if base is None else await run_io(decode_marker, base, names.url_of(names.marker))
    noted = [number for number in journal.notes if number >= len(listed)]
    if noted:
        _require_pattern(names, (await journal.read_note(journal.notes[max(noted)][0])).pattern)
    _require_pattern(names, note.pattern)
    if any(names.shard(number) not in listed for number in range(len(listed))):
        _require_pattern(names, f"names such as {min(listed)}")

    # A note is written only once the shard before it is there.
    certain = max([len(listed), await journal.read_count(), *noted])
    present = await _versions(names, store, certain + 2)
    count = certain + (names.shard(certain) in present and certain in noted)
    for number in (count, count + 1):
        if names.shard(number) in present:
            cause = "A file has the next shard's name, and no record says how it was made. Move it away, or start again"
            raise FileExistsError(errno.EEXIST, f'{cause} with if_exists="overwrite"', names.shown_as(number))

    witness = journal.files.get(COUNT) or journal.files.get(BASE) if marker is None else present.get(names.marker)
    checked_ns = (witness and witness.mtime_ns) or 0
    shards: dict[int, Shard] = {}
    suspects: list[tuple[int, list[Shard]]] = []
    for number in range(count):
        name = names.shard(number)
        candidates = [Shard(number, *listed[name])] if name in listed else journal.notes.get(number)
        if not candidates:
            raise damaged_record(journal.url_of(""))
        if name not in present:
            raise FileNotFoundError(
                errno.ENOENT, f"A shard of the dataset is missing. {_WAY_OUT}", names.shown_as(number)
            )
        seen = present[name]
        # One that is older than our last write beside it has not been edited since, and need not be read.
        if len(candidates) == 1 and seen.size == candidates[0].size and (seen.mtime_ns or checked_ns) < checked_ns:
            shards[number] = candidates[0]
        else:
            suspects.append((number, candidates))

    async def identify(suspect: tuple[int, list[Shard]]) -> None:
        number, candidates = suspect
        checksum = (await checksum_of(session, names.url_of(names.shard(number)))).checksum
        match = next((shard for shard in candidates if checksum == f"sha256:{shard.sha256}"), None)
        if match is None:
            raise ChecksumError(f"{names.shown_as(number)} is not the shard that was written. {_WAY_OUT}")
        shards[number] = match

    await run(one_batch(suspects), identify, concurrency=session.concurrency)
    if count > len(listed):
        note = await journal.read_note(shards[count - 1])
    elif marker is None:
        note = note._replace(is_last=False)  # an append has begun
    return Earlier([shards[number] for number in range(count)], note, marker is not None and count == len(listed))


def _require_pattern(names: ShardNames, earlier: str | None) -> None:
    if earlier not in (None, names.pattern):
        raise ValueError(
            f"the dataset in {redact(names.folder)} was written as {earlier}, not {names.pattern}. "
            'Nothing was changed. Keep its names and compression, or start again with if_exists="overwrite".'
        )


async def _versions(names: ShardNames, store: Store, count: int) -> dict[str, Version]:
    """Of the marker, and of at least the first ``count`` shards, by name."""
    assert names.marker is not None
    if not names.in_cloud:
        return await run_io(_local_versions, names, [names.marker, *map(names.shard, range(count))])
    listed = [each for start in (names.prefix, names.marker) for each in await store.list(names.url_of(start))]
    return {each.url.split("/", 3)[3].removeprefix(names.folder.split("/", 3)[3]): each.version for each in listed}


def _local_versions(names: ShardNames, wanted: list[str]) -> dict[str, Version]:
    versions = {}
    for name in wanted:
        check_cancelled()
        with suppress(FileNotFoundError):
            info = os.stat(names.url_of(name))
            # `cp -p` can bring an older time, but not an older status. The marker vouches only as far as its own time.
            changed_ns = info.st_mtime_ns if name == names.marker else max(info.st_mtime_ns, info.st_ctime_ns)
            versions[name] = Version(info.st_size, changed_ns)
    return versions
