"""``ingest(delete=True)``: remove what these sources gave earlier and no longer have.

Invariant: nothing goes unless its own record shows that we fetched it from there, under this name, and it is unchanged.
"""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain

import anyio

from .._core.redact import redact
from .._core.run import one_batch, run
from .._core.signals import logger
from .._core.threads import check_cancelled, run_io
from .._disk.leftovers import PREFIX
from .._disk.tree import is_real_folder
from .._formats.names import Shape
from .._transfer.destination import existing, ownership, provenance
from .._transfer.destination.folder import Destination
from .._transfer.planning.items import SourceExpander
from .._transfer.report import Result
from .._transfer.session import CallSession
from .._transfer.settings import IfExists
from .._transfer.source import Source
from .._transfer.transfers import Transfers
from . import to_bucket
from .deleting import delete_extras, names_in_store

_WRONG_KIND = (IsADirectoryError, NotADirectoryError)


class Mirror:
    """``place`` is the destination folder, or a prefix in a bucket. ``expander`` names the files of the run."""

    def __init__(self, place: Destination | str, expander: SourceExpander) -> None:
        self._place = place.removesuffix("/") + "/" if isinstance(place, str) else place
        self._expander = expander
        self._deleted: list[str] = []
        self._cleared: set[str] = set()  # the names that were in the way
        self._would_clear: set[str] = set()  # the same, in a dry run
        self._clearing = anyio.Lock()

    def shown(self, name: str) -> str:
        return redact(self._place + name) if isinstance(self._place, str) else str(self._place.shown / name)

    async def fetch(self, transfers: Transfers, fetch: Callable[[], Awaitable[Result]], name: str) -> Result:
        """``fetch``, and once more if a file has become a folder or a folder a file, when the old one has given way.

        That cannot wait for the end of a complete run, since no run would be complete.
        """
        result = await fetch()
        if isinstance(self._place, str) or not isinstance(result.error, _WRONG_KIND):
            return result
        transfers.report.deleted = self._deleted
        try:
            async with self._clearing:
                notes = await run_io(self._make_way, self._place, name, result.error)
        except OSError as error:
            return replace(result, error=error)
        if self._cleared.isdisjoint([*_folders_of(name), name]):  # also by another file of that folder
            return result
        result = await fetch()
        return replace(result, notes=notes + result.notes)

    def _make_way(self, destination: Destination, name: str, error: OSError) -> tuple[str, ...]:
        """Remove the extras that are in the way of ``name``, and set aside the rest. Returns the notes. Blocks."""
        obstacle = _obstacle(destination, name, error)
        if obstacle is None:
            return ()
        path = destination.path(obstacle)
        for extra in list(self._extra_files(destination, [obstacle])):
            self._remove_file(destination, extra)
        with suppress(OSError):
            os.rmdir(path)
        kept = None
        if os.path.lexists(path):
            if not destination.overwrites:
                return ()
            kept = ownership.set_aside(path, destination.root, obstacle)
        self._cleared.add(obstacle)
        if kept is None:
            return ()
        note = f"{self.shown(obstacle)} was in the way, and was yours or changed, so it is kept as {self.shown(kept)}"
        logger.warning("%s", note)
        return (note,)

    def _remove_file(self, destination: Destination, name: str) -> None:
        if ownership.is_ours(destination.path(name), name):  # again, since finding them all may have taken long
            ownership.remove(destination.path(name), destination.root)
            self._deleted.append(self.shown(name))

    async def delete(self, transfers: Transfers) -> None:
        """Once the expander has been through every source."""
        place = self._place
        transfers.report.deleted = self._deleted

        async def remove(name: str) -> None:
            if isinstance(place, str):
                await transfers.session.stores.bucket_store.delete(place + name)
                self._deleted.append(self.shown(name))
            else:
                await run_io(self._remove_file, place, name)

        await delete_extras(transfers, self.shown(""), self.extras, remove)

    async def extras(self, session: CallSession) -> list[str]:
        """The names of what is to go."""
        if not self._expander.listing:
            return []
        if isinstance(self._place, str):
            return await self._extra_objects(self._place, session)
        names = chain(self._would_clear, self._unclaimed_in(self._place, ""))
        return sorted(await run_io(set, self._extra_files(self._place, names)))

    def _is_gone(self, name: str, home: str, last_part: str) -> bool:
        """``last_part`` is that of its name at the source, if that is another. The patterns are for that name."""
        folder, slash, last = name.rpartition("/")
        listed = folder + slash + (last_part or last)
        expander = self._expander
        assert expander.listing is not None
        return expander.selection.filter.matches(listed) and expander.listing.has_lost(home, listed)

    def _extra_files(self, destination: Destination, names: Iterable[str]) -> Iterator[str]:
        """Among ``names`` and beneath them. It follows no link, and an extracted folder is one thing. Blocks."""
        pending = list(names)
        while pending:
            check_cancelled()
            name = pending.pop()
            path = destination.path(name)
            record = provenance.read(path)
            if record is None:
                if _is_folder(path):
                    pending += self._unclaimed_in(destination, name + "/")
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
        try:
            _, held, skipped = await run_io(existing.look, place, source, shape, place.shown / shape.name)
        except _WRONG_KIND as error:
            obstacle = await run_io(_obstacle, place, shape.name, error)
            if obstacle is None:
                raise
            self._would_clear.add(obstacle)
            return False
        if held is None or held.needs_checking or source._stream is not None:
            return skipped is not None
        return held.is_current(*await session.current(source))


def _folders_of(name: str) -> list[str]:
    """The outermost first."""
    return [name[:end] for end, character in enumerate(name) if character == "/"]


def _obstacle(destination: Destination, name: str, error: OSError) -> str | None:
    """The file where ``name`` needs a folder, or the folder where it needs a file. Blocks."""
    destination.refuse_linked_folders(os.path.dirname(destination.path(name)))
    folders = _folders_of(name)
    if isinstance(error, NotADirectoryError):  # an archive is a folder itself
        folders.append(name)
    for folder in folders:
        if not os.path.isdir(destination.path(folder)):
            return folder if os.path.lexists(destination.path(folder)) else None
    return name if isinstance(error, IsADirectoryError) and _is_folder(destination.path(name)) else None


def _is_folder(path: str) -> bool:
    try:
        return is_real_folder(os.lstat(path))
    except FileNotFoundError:
        return False
