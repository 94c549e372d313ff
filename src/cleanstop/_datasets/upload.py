"""Upload a file or a folder: remove an earlier marker, send the files, write the marker, delete the extras."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from .._core.errors import SourceError
from .._core.redact import redact
from .._core.run import one_batch
from .._core.threads import check_cancelled, run_io
from .._core.urls import scheme_of
from .._disk.target import StrPath, local_path
from .._formats.names import Shape
from .._formats.patterns import NameFilter
from .._stores.base import Survey
from .._stores.local import LocalStore, list_folder
from .._stores.registry import Stores
from .._transfer.destination.folder import Destination
from .._transfer.fetch import fetch_file
from .._transfer.marker import Marker, checked_marker
from .._transfer.planning import names, remote
from .._transfer.planning.items import Item, SourceExpander
from .._transfer.put import HashedFile, put
from .._transfer.report import IngestError, Report, Result
from .._transfer.session import CallSession, with_session
from .._transfer.settings import Choice, Placement, SessionSettings
from .._transfer.source import Source
from .._transfer.transfers import Run, Transfers, transferring
from .deleting import delete_extras, names_in_store
from .place import Place


class Planned(NamedTuple):
    """A file that an upload would send unless it is there already, or with an ``error`` one that it cannot."""

    source: Source
    url: str | None  # safe to show
    size: int | None  # None for the marker
    error: Exception | None = None


class Upload:
    """Takes the keywords of ``upload``. ``deleted`` grows as the extras go."""

    _place: Place

    def __init__(
        self, path: StrPath, url: StrPath, marker: str | None, keywords: Mapping[str, Any], *, delete: bool = False
    ) -> None:
        self.deleted: list[str] = []
        self.placement = Placement.pick(keywords)
        self._settings = SessionSettings.pick(keywords, allow_placeholders=True, is_upload=True)  # the user's own files
        self._choice = Choice.pick(keywords, delete=False)  # that is for a mirror's records
        self._delete = delete
        self._source = Source(Path(path))
        self._url = Source(url).url
        if scheme_of(os.fspath(path)):
            raise ValueError("upload sends a local file or folder, not a URL; to fetch one, use ingest")
        local_path(path)
        if not scheme_of(self._url):
            local_path(self._url, "url, if it lacks its ://,")
        self._marker = None if marker is None else checked_marker(marker)
        if marker is not None and self.placement.if_exists == "skip":
            raise ValueError('marker and if_exists="skip" exclude each other: it would vouch for unchecked files')
        self._items: list[Item] = []
        self._is_folder = False
        self._survey: Survey | None = None
        self._place_of: Callable[[str], str] = str  # the same text for all the names of one file in the target

    def sending(self) -> AbstractAsyncContextManager[Run]:
        return transferring(self._send_all, self._settings, self._choice.errors, self.placement)

    async def _send_all(self, transfers: Transfers) -> None:
        session = transfers.session
        if self._delete:
            transfers.report.deleted = self.deleted
        await run_io(self._plan)
        items = self._items
        if self._choice.errors == "raise":
            items = [item for item in items if item.error][:1] or items
        session.tally.expect(len(items))
        place = self._place
        destination = None
        if place.local:
            destination = Destination(
                place.folder,
                self.placement,
                follows_links=place.name is not None,
                may_replace=True,
                original=self._source.url if self._is_folder else None,
            )
        async with nullcontext() if destination is None else destination.opened(transfers.report):
            marker = await self._new_marker(session, destination)
            if destination is None and self._is_folder and self.placement.if_exists != "overwrite":
                self._survey = await self._look_at_target(session, items)
            await transfers.run(one_batch(items), partial(self._send, session, destination, marker))
            if transfers.report.failed or not (marker or self._delete):
                return
            if destination is not None:
                await run_io(destination.check_present, [*transfers.report.done, *transfers.report.skipped])
            if marker is not None:
                await self._mark(transfers, marker)
            if self._delete:
                await self._delete_extras(transfers)

    async def _look_at_target(self, session: CallSession, items: list[Item]) -> Survey | None:
        place = self._place
        urls = await run_io(lambda: [place.url_of(item.name) for item in items if item.name is not None])
        try:
            return await session.stores.at(place.folder).survey(place.folder, urls)
        except SourceError:  # each file will meet it, and have it in its result
            return None

    async def _new_marker(self, session: CallSession, destination: Destination | None) -> Marker | None:
        if self._marker is None:
            return None
        overwrite = self.placement.if_exists != "error"
        if destination is None:
            return Marker(session, self._place.url_of(self._marker), overwrite=overwrite)
        path = destination.path(self._marker)
        await run_io(destination.refuse_linked_folders, os.path.dirname(path))
        store = LocalStore(durable=destination.durable, min_free=self.placement.min_free, follows_links=False)
        return Marker(session, path, store=store, overwrite=overwrite)

    async def _send(
        self, session: CallSession, destination: Destination | None, marker: Marker | None, item: Item
    ) -> Result:
        source, name = item.source, item.name
        assert name is not None
        unmark = None if marker is None else partial(marker.remove, or_warn=True)
        content = HashedFile(source)
        try:
            await content.measure(session, item.size)
        except SourceError as error:
            return Result(source, Path(name), "failed", attempts=1, error=error)
        if destination is not None:
            known = source._replace(checksum=content.checksum, size=content.size)
            result = await fetch_file(session, destination, known, Shape(name), before_change=unmark)
        else:
            url = self._place.url_of(name)
            if_exists = self.placement.if_exists
            result = await put(
                session,
                source,
                content,
                session.stores.at(url),
                url,
                path=Path(name),
                if_exists=if_exists,
                # Over HTTP a look is a download, and a lone file's URL is mostly signed for PUT only.
                looks=self._is_folder or not self._place.http or if_exists != "update",
                survey=self._survey,
                resumable=self.placement.keep_partial,
                before_change=unmark,
            )
        if marker is not None and result.error is None:
            marker.add(name, content.size, content.checksum)
        return result

    async def _mark(self, transfers: Transfers, marker: Marker) -> None:
        """A marker is no file of the user's, so the report has it only if it fails."""
        assert self._marker is not None
        try:
            await marker.write(
                update=self.placement.if_exists == "update" and (self._is_folder or not self._place.http)
            )
        except Exception as error:
            await transfers.add(Result(Source(self._marker), Path(self._marker), "failed", error=error))

    async def _delete_extras(self, transfers: Transfers) -> None:
        session = transfers.session

        async def delete(name: str) -> None:
            url = self._place.url_of(name)
            await session.stores.at(url).delete(url)
            self.deleted.append(redact(url))

        await delete_extras(transfers, self._url, self._extras, delete)

    async def _extras(self, session: CallSession) -> list[str]:
        """The names of the target's files that the source lacks, but for those that the patterns leave out."""
        folder = self._place.folder
        found = await (run_io(_names_beneath, folder) if self._place.local else names_in_store(folder, session))
        sent = [self._marker, *(item.name for item in self._items)]
        kept = await run_io(lambda: {self._place_of(name) for name in sent if name is not None})
        patterns = NameFilter(self._choice.include, self._choice.exclude)

        def is_extra(name: str) -> bool:
            check_cancelled()
            if self._place_of(name) in kept or not patterns.matches(name):
                return False
            own = f"{self._source.url}/{name}"  # it may be there in another case, or be new since the plan
            return os.path.isdir(own) or not os.path.lexists(own)

        return await run_io(lambda: sorted(filter(is_extra, found)))

    def check_delete(self) -> None:
        """Raise ``ValueError`` where ``delete`` cannot work, or would harm the source. Blocks."""
        source = self._source.url
        place = Place(self._url, for_folder=True)
        if not os.path.isdir(source):
            raise ValueError("delete needs a folder to compare with, not a file or a glob; choose files with include")
        if place.http:
            raise ValueError("delete needs a cloud store or a local folder: an HTTP server's files cannot be listed")
        if place.local and Path(source).resolve().is_relative_to(Path(place.folder).resolve()):
            raise ValueError(f"delete would remove {source} itself, which is inside the target; choose another target")

    def _plan(self) -> None:
        """Blocks."""
        source = self._source
        self._is_folder = os.path.isdir(source.url) or remote.local_glob(source) is not None
        self._place = Place(self._url, for_folder=self._is_folder)
        self._items = self._files(source, self._place)

    def _files(self, source: Source, place: Place) -> list[Item]:
        if not (self._is_folder or os.path.exists(source.url)):
            return [Item(source, None, SourceError(f"{source} is not there. Check the path."))]
        if self._delete:
            self.check_delete()
        expander = SourceExpander(self._choice, dest=lambda: place.folder if place.local else "")
        self._place_of = expander.names.place
        found = []
        if place.name is None:
            found = list(map(_with_advice_for_upload, expander.items(source)))
        elif expander.selection.takes(os.path.basename(source.url), source):
            found = [Item(source, place.name, size=os.path.getsize(source.url))]
        if unmatched := expander.unmatched():
            return unmatched
        files = [item for item in found if item.error or item.name != self._marker]  # a fetched folder has its marker
        if not files and not self._is_folder:
            raise ValueError(f"marker must not have the name of the file, {self._marker!r}")
        if not files and self._delete:
            problem = f"{source} holds no files, so delete would empty the target. Check the path."
            return [Item(source, None, SourceError(problem))]
        return list(map(self._unless_at_marker, files))

    def _unless_at_marker(self, item: Item) -> Item:
        if item.name is None or self._marker is None or self._place_of(item.name) != self._place_of(self._marker):
            return item
        problem = f"{item.source} and the marker {self._marker!r} are one file in the target. Choose another marker."
        return Item(item.source, None, SourceError(problem))

    def dry_run(self) -> list[Planned]:
        """What would be sent, the marker last. Blocks, makes no request, and changes nothing.

        Raises:
            SourceError: The URL cannot be used, for one because of its scheme.
            ValueError: The marker has the name of the lone file.
        """
        self._plan()
        stores = Stores(replace(self._settings, engine="auto"))
        stores.check_options(self._url)
        store = stores.at(self._url)
        store.check_writable(self._url)

        def plan(item: Item) -> Planned:
            if item.name is None:
                return Planned(item.source, None, item.size, item.error)
            url = self._place.url_of(item.name)
            try:
                store.check_writable(url)
            except SourceError as error:
                return Planned(item.source, None, item.size, error)
            return Planned(item.source, redact(url), item.size)

        planned = [plan(item) for item in self._items]
        if self._marker is not None and not any(each.error for each in planned):
            planned.append(plan(Item(Source(self._marker), self._marker)))
        return planned

    async def would_delete(self) -> list[str]:
        """After a ``dry_run`` with no error: what ``delete`` would remove. It only lists the target."""
        extras = await with_session(replace(self._settings, progress=False), self._extras) if self._delete else []
        return [redact(self._place.url_of(name)) for name in extras]

    async def preview(self) -> Report:
        """A dry run as a report. With ``errors="raise"``, a file that cannot be sent raises ``IngestError``."""
        planned = await run_io(self.dry_run)
        report = Report()
        report.failed = [Result(each.source, None, "failed", error=each.error) for each in planned if each.error]
        if report.failed and self._choice.errors == "raise":
            raise IngestError(str(report.failed[0].error), report) from report.failed[0].error
        report.would_send = [each.url for each in planned if each.url]
        report.would_delete = [] if report.failed else await self.would_delete()
        return report


def _with_advice_for_upload(item: Item) -> Item:
    if isinstance(item.error, SourceError) and item.error._advice == names.RENAME_ADVICE:
        return item._replace(error=SourceError._advising(item.error._problem, "Rename it."))
    if isinstance(item.error, SourceError) and item.error._advice == names.CLASH_ADVICE:
        return item._replace(error=SourceError._advising(item.error._problem, "Rename one, or remove the link."))
    return item


def _names_beneath(top: str) -> list[str]:
    """Links to folders are not followed, and other runs' temp files are left out. Blocks."""
    if not os.path.isdir(top):
        return []
    return [name for _, name, _ in list_folder(top, enters=lambda name: not os.path.islink(top + name[:-1]))]
