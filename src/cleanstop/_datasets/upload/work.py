"""An upload as the work of a run: which files go where, and the marker after them."""

from __future__ import annotations

import os
from collections.abc import AsyncGenerator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import anyio

from ..._core.errors import CleanstopError, SourceError, add_note
from ..._core.redact import redact
from ..._core.signals import logger
from ..._core.tasks import reraise
from ..._core.threads import run_io, run_to_completion
from ..._core.urls import scheme_of
from ..._disk.locks import retry_if_locked
from ..._disk.target import StrPath, local_path
from ..._formats.manifests import stored
from ..._formats.names import Shape
from ..._stores.base import TransientError, UploadBackend
from ..._stores.buckets.write import CloudUploadBackend
from ..._stores.registry import BackendRegistry
from ..._temp import blocking
from ..._transfer.context import Context
from ..._transfer.destination import existing
from ..._transfer.destination.folder import Destination
from ..._transfer.download.file import FileDownload
from ..._transfer.options import Options
from ..._transfer.planning import globs
from ..._transfer.planning.items import Item, SourceExpander
from ..._transfer.report import IngestError, Report, Result
from ..._transfer.run import Task
from ..._transfer.source import Source
from .extras import Extras
from .job import Content, UploadJob
from .target import UploadTarget, checked_marker


class Planned(NamedTuple):
    """A file that an upload would send unless it is there already, or with an ``error`` one that it cannot."""

    source: Source
    url: str | None  # safe to show
    size: int | None  # None for the marker
    error: Exception | None = None


class Upload:
    published = was_removed = False

    def __init__(
        self, path: StrPath, url: StrPath, marker: str | None, options: Options, *, delete: bool = False
    ) -> None:
        self.deleted: list[str] = []
        self._delete = delete
        self._extras: Extras | None = None
        self._source, self._url = Source(Path(path)), Source(url).url
        if scheme_of(os.fspath(path)):
            raise ValueError("upload sends a local file or folder, not a URL; to fetch one, use ingest")
        local_path(path)
        if not scheme_of(self._url):
            local_path(self._url, "url, if it lacks its ://,")
        self._marker = None if marker is None else checked_marker(marker)
        if marker is not None and options.if_exists == "skip":
            raise ValueError('marker and if_exists="skip" exclude each other: it would vouch for unchecked files')
        self._options = options
        self._destination: Destination | None = None  # for a local target
        self._items: list[Item] = []
        self._records: list[stored.Record] = []
        self._scratch = ExitStack()
        self._unmarking = anyio.Lock()
        self._unmarked = marker is None

    async def begin(self, context: Context) -> None:
        self._context = context
        await run_io(self._plan)
        context.expect(len(self._items))

    def dry_run(self) -> list[Planned]:
        """What would be sent, the marker last. Blocks, makes no request, and changes nothing.

        Raises:
            SourceError: The URL cannot be used, for one because of its scheme.
            ValueError: The marker has the name of the lone file.
        """
        items = self._items = self._files()
        options, target = self._options, self._target
        backends = BackendRegistry(options.client, options.engine, options.store_options)

        def plan(item: Item) -> Planned:
            if item.name is None:
                return Planned(item.source, None, item.size, item.error)
            url = target.url_of(item.name)
            try:
                return Planned(item.source, redact(url) if target.local else backends.outlet(url, []).label, item.size)
            except SourceError as error:
                return Planned(item.source, None, item.size, error)

        if not target.local:
            backends.outlet(self._url, [])
        planned = [plan(item) for item in items]
        if self._marker is not None and not any(each.error for each in planned):
            planned.append(plan(Item(Source(self._marker), self._marker)))
        return planned

    async def preview(self) -> Report:
        """A dry run as a report. With ``errors="raise"``, a file that cannot be sent raises ``IngestError``."""
        planned, report = await run_io(self.dry_run), Report()
        report.failed = [Result(each.source, None, "failed", error=each.error) for each in planned if each.error]
        if report.failed and self._options.errors == "raise":
            raise IngestError(str(report.failed[0].error), report) from report.failed[0].error
        report.would_send = [each.url for each in planned if each.url]
        report.would_delete = [] if report.failed else await self.would_delete()
        return report

    async def would_delete(self) -> list[str]:
        """After ``dry_run``: what ``delete`` would remove if every file were sent. It only lists the target."""
        if self._extras is None:
            return []
        context = Context(self._options, reraise)
        try:
            return [self._extras.shown(name) for name in await self._extras.find(context, self._kept())]
        finally:
            with anyio.CancelScope(shield=True):
                await context.backends.aclose()

    def check_delete(self) -> None:
        """Raise ``ValueError`` now if ``delete`` cannot work with this source and target. Blocks."""
        Extras(self._source.url, UploadTarget(self._url, for_folder=True), self._options)

    def _kept(self) -> set[str | None]:
        return {self._marker, *(item.name for item in self._items)}

    async def delete_extras(self) -> None:
        assert self._extras is not None
        names = await self._extras.find(self._context, self._kept())
        await self._extras.delete(self._context, names, self.deleted)

    def _plan(self) -> None:
        self._items = self._files()
        if self._options.errors == "raise" and (doomed := next((item for item in self._items if item.error), None)):
            self._items = [doomed]
        if self._target.local:
            named = self._target.name is not None
            self._destination = Destination(self._target.folder, self._options, follows_links=named)
            self._destination.open()

    def _files(self) -> list[Item]:
        source = self._source
        self._is_folder = os.path.isdir(source.url) or globs.local_glob(source) is not None
        target = self._target = UploadTarget(self._url, for_folder=self._is_folder)
        if not (self._is_folder or os.path.exists(source.url)):
            return [Item(source, None, SourceError(f"{source} is not there. Check the path."))]
        extras = Extras(source.url, target, self._options) if self._delete else None
        expander = SourceExpander(self._options, lambda: target.folder if target.local else "")
        if target.name is None:
            found = list(expander.items(source))
        elif expander.selection.takes(os.path.basename(source.url), source):
            found = [Item(source, target.name, size=os.path.getsize(source.url))]
        if unmatched := expander.unmatched():
            return unmatched
        found = [item._replace(error=_for_upload(item.error)) if item.error else item for item in found]
        files = [item for item in found if item.error or item.name != self._marker]  # a fetched folder has its marker
        if not files and not self._is_folder:
            raise ValueError(f"marker must not have the name of the file, {self._marker!r}")
        if not files and extras:
            problem = f"{source} holds no files, so delete would empty the target. Check the path."
            return [Item(source, None, SourceError(problem))]
        self._extras = None if any(item.error for item in files) else extras
        return files

    async def batches(self) -> AsyncGenerator[list[Item]]:
        yield self._items
        if self._marker is not None:
            yield [Item(Source(self._marker)._replace(_last=True), self._marker, reported=False)]
        if self._extras is not None:
            yield [Item(Source(self._url)._replace(_last=True), "", reported=False)]

    def task(self, context: Context, item: Item) -> Task:
        assert item.name is not None
        if not item.name:
            return _Deletion(self, item.source)
        return _Marker(self, item.name) if item.source._last else _Recorded(self, item.source, item.name)

    def _outlet(self, name: str) -> UploadBackend:
        headers = self._options.headers
        return self._context.backends.outlet(self._target.url_of(name), [headers] if headers else [])

    async def sender(self, source: Source, name: str) -> Task:
        context = self._context
        if self._destination is None:
            # Over HTTP a look is a download, and a lone file's URL is mostly signed for PUT only.
            look = self._is_folder or not self._target.http or self._options.if_exists != "update"
            outlet = self._outlet(name)
            if self._options.keep_partial and isinstance(outlet, CloudUploadBackend) and name != self._marker:
                outlet.resumes = await run_io(os.path.abspath, source.url)
            return UploadJob(
                context,
                source,
                Path(name),
                outlet,
                self._unmark,
                if_exists=self._options.if_exists,
                look=look,
            )
        await (content := Content(source)).measure()
        known = source._replace(checksum=content.checksum, size=content.size)
        return FileDownload(context, self._destination, known, name, Shape(name), self._unmark)

    async def _unmark(self) -> None:
        """An earlier marker must not vouch for a mix of two uploads. With ``if_exists="error"``, it stops this one."""
        async with self._unmarking:
            if self._unmarked or self._marker is None:
                return
            if self._destination is not None:
                await run_io(self._unmark_folder, self._destination, self._marker)
            elif self._options.if_exists == "error":
                outlet = self._outlet(self._marker)
                there, _ = await self._context.host(outlet.host).call(lambda: outlet.look(0, lambda size: None))
                if there:
                    raise existing.in_the_way(outlet.label)
            else:
                try:
                    outlet = self._outlet(self._marker)
                    await self._context.host(outlet.host).call(outlet.remove)
                except TransientError:
                    raise
                except SourceError as error:  # its checksums still give a mix away
                    logger.warning("an earlier marker could not be removed: %s", error)
            self._unmarked = True

    def _unmark_folder(self, destination: Destination, marker: str) -> None:
        path = destination.path(marker)
        destination.refuse_linked_folders(os.path.dirname(path))
        if self._options.if_exists != "error":
            with suppress(FileNotFoundError):
                retry_if_locked(os.remove, path)
        elif os.path.lexists(path):
            raise existing.in_the_way(path)

    async def check_present(self, results: Sequence[Result]) -> None:
        if len(self._records) != len(self._items):
            undone = "Nothing was deleted" if self._marker is None else f"{self._marker} was not written"
            raise CleanstopError(
                f"{undone}: only {len(self._records):,} of the {len(self._items):,} files are "
                "known to have arrived. Run it again."
            )
        if self._destination is not None:
            await run_io(self._destination.check_present, results)

    def record(self, name: str, size: int, checksum: str) -> None:
        self._records.append(stored.Record(None, name, size, checksum.partition(":")[2]))

    def write_marker(self) -> Source:
        """Blocks."""
        path = self._scratch.enter_context(blocking.temp_dir(None)) / "marker"
        stored.write(path, self._records)
        self._unmarked = True  # it is replaced in one step
        return Source(path)

    async def publish(self) -> None:
        """An upload has no ``all_or_nothing``; the marker serves for that."""

    async def end(self, *, complete: bool) -> None:
        await run_to_completion(self._close, complete)

    def _close(self, complete: bool) -> None:
        with self._scratch:
            if self._destination is not None:
                self._destination.close(complete=complete)


def _for_upload(error: Exception) -> Exception:
    """A bad name's error, with advice that ``upload`` can follow."""
    problem, found, _ = str(error).partition(" Give it a name with ")
    return SourceError(f"{problem} Rename it.") if found else error


class _Deletion:
    """The last step of a run, which it takes only if no file has failed."""

    def __init__(self, upload: Upload, target: Source) -> None:
        self.result: Result | None = None
        self._upload = upload
        self._target = target

    async def run(self) -> None:
        try:
            await self._upload.delete_extras()
        except Exception as error:
            add_note(error, "every file was sent, but not all of the others were deleted")
            self.result = Result(self._target, None, "failed", error=error)
        else:
            self.result = Result(self._target, None, "done")


class _Recorded:
    def __init__(self, upload: Upload, source: Source, name: str) -> None:
        self.result: Result | None = None
        self._upload = upload
        self._source = source
        self._name = name

    async def run(self) -> None:
        await self._send()
        if (result := self.result) is not None and result.checksum and result.size is not None:
            self._upload.record(self._name, result.size, result.checksum)

    async def _send(self) -> None:
        try:
            sender = await self._upload.sender(await self._what(), self._name)
        except Exception as error:
            self.result = Result(self._source, Path(self._name), "failed", error=error)
            return
        try:
            await sender.run()
        finally:
            self.result = sender.result

    async def _what(self) -> Source:
        return self._source


class _Marker(_Recorded):
    def __init__(self, upload: Upload, name: str) -> None:
        super().__init__(upload, Source(name), name)

    async def run(self) -> None:
        try:
            await self._send()
        finally:
            self.result = self.result and replace(self.result, source=self._source)  # not its temp file

    async def _what(self) -> Source:
        return await run_io(self._upload.write_marker)
