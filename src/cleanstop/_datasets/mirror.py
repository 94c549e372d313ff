"""``ingest(delete=True)``: remove what these sources gave earlier and no longer have.

Invariant: nothing goes unless its own record shows that we fetched it from there, under this name, and it is unchanged.
"""

from __future__ import annotations

import os
from collections.abc import Iterator

from .._core.redact import redact
from .._core.run import one_batch, run
from .._core.threads import check_cancelled, run_io
from .._disk.leftovers import PREFIX
from .._disk.tree import is_real_folder
from .._formats.names import Shape
from .._transfer.destination import existing, ownership, provenance
from .._transfer.destination.folder import Destination
from .._transfer.planning.items import SourceExpander
from .._transfer.session import CallSession
from .._transfer.settings import IfExists
from .._transfer.source import Source
from .._transfer.transfers import Transfers
from . import to_bucket
from .deleting import delete_extras, names_in_store


class Mirror:
    """``place`` is the destination folder, or a prefix in a bucket. ``expander`` has been through every source."""

    def __init__(self, place: Destination | str, expander: SourceExpander) -> None:
        self._place = place.removesuffix("/") + "/" if isinstance(place, str) else place
        self._expander = expander

    def shown(self, name: str) -> str:
        return redact(self._place + name) if isinstance(self._place, str) else str(self._place.shown / name)

    async def delete(self, transfers: Transfers) -> None:
        place = self._place
        deleted: list[str] = []
        transfers.report.deleted = deleted

        def remove_file(folder: Destination, name: str) -> None:
            if ownership.is_ours(folder.path(name), name):  # again, since finding them all may have taken long
                ownership.remove(folder.path(name), folder.root)
                deleted.append(self.shown(name))

        async def remove(name: str) -> None:
            if isinstance(place, str):
                await transfers.session.stores.bucket_store.delete(place + name)
                deleted.append(self.shown(name))
            else:
                await run_io(remove_file, place, name)

        await delete_extras(transfers, self.shown(""), self.extras, remove)

    async def extras(self, session: CallSession) -> list[str]:
        """The names of what is to go."""
        if not self._expander.listing:
            return []
        if isinstance(self._place, str):
            return await self._extra_objects(self._place, session)
        return await run_io(sorted, self._extra_files(self._place))

    def _is_gone(self, name: str, home: str, last_part: str) -> bool:
        """``last_part`` is that of its name at the source, if that is another. The patterns are for that name."""
        folder, slash, last = name.rpartition("/")
        listed = folder + slash + (last_part or last)
        expander = self._expander
        assert expander.listing is not None
        return expander.selection.filter.matches(listed) and expander.listing.has_lost(home, listed)

    def _extra_files(self, destination: Destination) -> Iterator[str]:
        """It follows no link, and an extracted folder is one thing. Blocks."""
        pending = [""]
        while pending:
            folder = pending.pop()
            for name in self._unclaimed_in(destination, folder):
                path = destination.path(name)
                record = provenance.read(path)
                if record is None:
                    if _is_folder(path):
                        pending.append(name + "/")
                elif self._is_gone(name, record.home, record.source_name) and ownership.is_ours(path, name):
                    yield name

    def _unclaimed_in(self, destination: Destination, folder: str) -> Iterator[str]:
        try:
            entries = os.listdir(destination.path(folder))
        except (FileNotFoundError, PermissionError):  # such as lost+found, where we have put nothing
            return
        for entry in entries:
            check_cancelled()
            if not entry.startswith(PREFIX) and not self._expander.names.is_taken(folder + entry):
                yield folder + entry

    async def _extra_objects(self, prefix: str, session: CallSession) -> list[str]:
        extras = []

        async def look(name: str) -> None:
            origin = await to_bucket.fetched_from(session, prefix, name)
            if origin is not None and self._is_gone(name, *origin):
                extras.append(name)

        found = await names_in_store(prefix, session)
        unclaimed = await run_io(lambda: [name for name in found if not self._expander.names.is_taken(name)])
        await run(one_batch(unclaimed), look, concurrency=session.concurrency)
        return sorted(extras)

    async def would_skip(self, session: CallSession, source: Source, shape: Shape, if_exists: IfExists) -> bool:
        """For a dry run. It may ask the source, and changes nothing. It raises what would fail the file."""
        place = self._place
        if isinstance(place, str):
            return await to_bucket.would_skip(session, place, if_exists, source, shape)
        _, held, skipped = await run_io(existing.look, place, source, shape, place.shown / shape.name)
        if held is None or held.needs_checking or source._stream is not None:
            return skipped is not None
        return held.is_current(*await session.current(source))


def _is_folder(path: str) -> bool:
    try:
        return is_real_folder(os.lstat(path))
    except FileNotFoundError:
        return False
