"""An MDS index vouches for its shards, so it is written only once all of them are in the destination."""

from __future__ import annotations

import os
from dataclasses import dataclass

from .._core.errors import SourceError
from .._core.run import one_batch, run
from .._core.signals import logger
from .._core.threads import run_io
from .._disk.target import Target
from .._formats.names import quoted
from .._transfer.destination import provenance
from .._transfer.destination.existing import has_checksum
from .._transfer.destination.folder import Destination
from .._transfer.planning.items import Item
from .._transfer.session import CallSession
from .._transfer.settings import Choice, Steps
from .._transfer.source import Source
from .._transfer.transfers import Transfers


@dataclass(frozen=True, slots=True)
class IndexGate:
    """``place`` is the destination folder, or a prefix in a bucket."""

    place: Destination | str
    choice: Choice
    steps: Steps

    async def admit(self, index: Item, transfers: Transfers) -> Item | None:
        """``index``, with an error if it lacks shards. None if another rank may yet bring them."""
        report = transfers.report
        fetched = {result.source.path for result in (*transfers.withheld, *report.done, *report.skipped)}
        others = [shard for shard in index.source._shards if shard.path not in fetched]
        absent = await self._first_absent(others, transfers.session)
        if absent is None:
            return index
        if self.choice.world_size > 1:
            logger.warning("%s is left to the last rank to finish, since %s is not there yet", index.name, absent)
            return None
        problem = f"{index.name} is not written, since it lists {quoted(absent)}, which was left out."
        return index._replace(error=SourceError(f"{problem} Fetch every shard, or leave the index out too."))

    async def _first_absent(self, shards: list[Source], session: CallSession) -> str | None:
        absent: list[str] = []

        async def look(shard: Source) -> None:
            if not absent and not await self._holds(shard, session):
                absent.append(shard.path or "")

        await run(one_batch(shards), look, concurrency=session.concurrency)
        return min(absent, default=None)

    async def _holds(self, shard: Source, session: CallSession) -> bool:
        """A shard of an earlier version of the dataset has the same name, and does not count."""
        shape = self.steps.shape(shard.path or "")
        if isinstance(self.place, str):
            from .to_bucket import holds_object

            return await holds_object(session, self.place.removesuffix("/") + "/", shard, shape)
        return await run_io(_holds_file, self.place.path(shape.name), shard, shape.changes_bytes)


def _holds_file(path: str, shard: Source, is_changed: bool) -> bool:
    try:
        info = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    record = provenance.read(path)
    if is_changed:
        # Without attributes, the record of another machine's rank is not to be had.
        return record is None or (record.size in (None, shard.size) and shard.checksum in (None, record.checksum))
    if shard.size not in (None, info.st_size):
        return False
    return shard.checksum is None or has_checksum(Target(path, info), shard.checksum, record, may_write=False)
