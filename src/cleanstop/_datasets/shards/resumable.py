"""A folder of shards that a later writer can go on with."""

from __future__ import annotations

from ..._core.errors import CleanstopError
from ..._stores.base import Store
from ..._transfer.session import CallSession
from .folder import ShardFolder
from .journal import BASE, COUNT, Journal, Note, Shard, create, taken_over
from .names import ShardNames
from .recovery import recover


class ResumableFolder(ShardFolder):
    """It replaces and removes no shard. With ``appends``, it goes on with a finished dataset too."""

    _journal: Journal

    def __init__(self, names: ShardNames, session: CallSession, store: Store, *, appends: bool) -> None:
        super().__init__(names, session, store, overwrite=False)
        self._appends = appends
        self._old_marker: bytes | None = None
        self._has_changed = False

    async def begin(self, header: str | None) -> None:
        assert self._marker is not None
        self._old_marker = await self._marker.read()
        try:
            if self._names.in_cloud and (self._appends or self._old_marker is None):
                await self._journal.take_over()  # before we look, so that the last writer adds nothing unseen
                self._old_marker = await self._marker.read()
            await self._journal.load()
            earlier = await recover(self._names, self._session, self._store, self._journal, self._old_marker)
        except (OSError, CleanstopError):
            await self._journal.require_turn()  # what a later writer changes as we look is no damage
            raise
        if earlier.shards and earlier.note.pattern is not None and earlier.note.header != header:
            raise ValueError(
                f"the shards of {self._names.label} begin with another header. Nothing was changed. "
                'Keep that one, or start again with if_exists="overwrite".'
            )
        self.shards = earlier.shards
        self.position = earlier.note.position
        self._has_changed = not earlier.is_marked
        self.is_finished = not self._appends and (earlier.is_marked or earlier.note.is_last)
        if self.is_finished:  # a stop may have come between its last shard and its marker
            await self.finish(earlier.note)

    async def prepare(self, shard: Shard, note: Note) -> None:
        assert self._marker is not None
        await self._journal.require_turn()
        if self._old_marker is not None:
            await self._journal.write(BASE, self._old_marker)
            await self._journal.write(COUNT, b"%d" % shard.number)
            await self._journal.require_turn()  # or the marker may be that of a later writer, who has finished
            await self._marker.remove()
            self._old_marker = None
        self._has_changed = True
        await self._journal.write_note(shard, note)
        await self._require_free(shard)

    async def confirm(self, shard: Shard) -> None:
        await super().confirm(shard)
        await self._journal.confirm(shard)

    def name_is_taken(self, number: int) -> Exception:
        return taken_over(self._names)

    async def finish(self, note: Note) -> None:
        await self._journal.require_turn()
        if self._has_changed or note.position != self.position:
            await self._write_marker(note)
            self._has_changed = False
        await self._journal.remove()

    async def _store_marker(self, content: bytes) -> None:
        """A request that is held up must not replace the marker of a later writer, who may have added shards."""
        if self._names.in_cloud and self._old_marker is None:
            assert self._names.marker is not None
            if await create(self._store, self._names.url_of(self._names.marker), content):
                return
            await self._journal.require_turn()
        await super()._store_marker(content)
