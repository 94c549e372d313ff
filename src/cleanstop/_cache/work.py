"""The tasks of a run that has a cache: a source into a destination by way of it, or into the cache alone."""

from __future__ import annotations

import os
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from .._core.errors import ChecksumError
from .._core.threads import run_io, run_to_completion
from .._core.urls import scheme_of
from .._disk.target import Target
from .._formats.names import Shape
from .._transfer.context import Context
from .._transfer.copy.state import DownloadState
from .._transfer.destination import existing
from .._transfer.destination.folder import Destination
from .._transfer.download.file import FileDownload
from .._transfer.planning import names
from .._transfer.planning.items import Item
from .._transfer.report import Result
from .._transfer.source import Source
from .delivery import CachedBackend, SharedCopy
from .fetch import CacheSession, Fetch
from .store import SMALL


class CachedDownload:
    """``FileDownload`` by way of the cache."""

    result: Result | None = None

    def __init__(
        self, context: Context, session: CacheSession, destination: Destination, source: Source, name: str, shape: Shape
    ) -> None:
        self._context, self._destination, self._source, self._name = context, destination, source, name
        self._shape, self._shown = shape, destination.shown / shape.name
        self._plain = not (shape.codec or shape.archive or shape.sniff or shape.compress or context.transform)
        self._fetch = Fetch(context, session, source, name)

    @property
    def state(self) -> DownloadState | None:
        return self._fetch.state

    @property
    def resumed(self) -> int:
        return self._fetch.resumed

    async def run(self) -> None:
        fetch = self._fetch
        try:
            target, old, self.result = await run_io(self._look)
            if old is not None and fetch.record is None and await fetch.still_has(old):
                self.result = old.result(self._source, self._shown, self._source.size)
            if self.result is None:
                await fetch.run()
                await self._deliver(target)
            if self.result is not None and isinstance(self.result.error, ChecksumError):
                self.result = fetch.record = None  # damage that the file's status did not show
                await run_io(fetch.entry.discard_damaged)
                await fetch.run()
                await self._deliver(target)
        except Exception as error:
            self.result = Result(self._source, self._shown, "failed", attempts=fetch.attempts, error=error)
        finally:
            await fetch.aclose()

    def _look(self) -> existing.Finding:
        destination, fetch = self._destination, self._fetch
        path = destination.path(self._shape.name)
        fetch.find()
        if fetch.record is not None and destination.if_exists == "update" and self._is_linked():
            # A look would hash it, since links change its status.
            return existing.Finding(Target(path, fetch.entry.info))
        return existing.look(destination, self._source, self._shape, self._context.transform is not None, self._shown)

    def _is_linked(self) -> bool:
        with suppress(OSError):
            info = os.lstat(self._destination.path(self._shape.name))
            return self._plain and info.st_nlink > 1 and os.path.samestat(info, self._fetch.entry.info)
        return False

    async def _deliver(self, target: Target) -> None:
        fetch, source, destination = self._fetch, self._source, self._destination
        record, entry = fetch.record, fetch.entry
        assert record is not None
        done = Result(source, self._shown, "done", record.size, record.checksum, fetch.attempts, None, fetch.notes)
        if self._plain and entry.info.st_size > SMALL:
            if destination.if_exists == "update" and await run_io(self._is_linked):
                self.result = replace(done, status="skipped")
                return
            shared = SharedCopy(entry, record, destination, target, destination.label + self._shape.name)
            unchanged = target.old is not None and not source.checksum and not fetch.attempts
            try:
                if not unchanged or destination.if_exists != "update":  # else what is there may be a current copy
                    await run_io(shared.make)
            except FileExistsError:
                if destination.if_exists != "skip":
                    raise
                self.result = Result(source, self._shown, "skipped")  # another process was quicker
            finally:
                if shared.file.committed:
                    self.result = done
        if self.result is None:
            known = source._replace(checksum=record.checksum, size=record.size, mirrors=())
            backend = CachedBackend(entry.path, record.version)
            copy = FileDownload(self._context, destination, known, self._name, self._shape, cached=backend)
            try:
                await copy.run()
            finally:
                if copy.result is not None:
                    notes = fetch.notes + copy.result.notes
                    self.result = replace(copy.result, source=source, attempts=fetch.attempts, notes=notes)


class Opening:
    """The work of ``Cache.open``. Its caller releases ``fetch``, which outlives the run."""

    fetch: Fetch | None = None
    state: DownloadState | None = None  # nobody asks for this run's progress
    result: Result | None = None
    was_removed = published = False

    def __init__(self, session: CacheSession, source: Source) -> None:
        self._session, self._source = session, source

    async def begin(self, context: Context) -> None:
        context.expect(1)
        await self._session.begin(context)
        if scheme_of(self._source.url) == "hf":
            from .._transfer.planning.hub import one_file

            self._source = await one_file(self._source, context)

    async def batches(self) -> AsyncGenerator[list[Item]]:
        yield [Item(self._source, None)]

    def task(self, context: Context, item: Item) -> Opening:
        self.fetch = Fetch(context, self._session, item.source, names.own_name(item.source))
        return self

    async def run(self) -> None:
        fetch = self.fetch
        assert fetch is not None
        try:
            await run_io(fetch.find)
            await fetch.run()
        except Exception as error:
            self.result = Result(self._source, None, "failed", attempts=fetch.attempts, error=error)
        else:
            entry, tries = fetch.entry, fetch.attempts
            self.result = Result(
                self._source, Path(entry.path), "done", entry.info.st_size, entry.checksum, tries, None, fetch.notes
            )

    async def check_present(self, results: Sequence[Result]) -> None:
        pass  # the entry is held

    async def publish(self) -> None:
        pass

    async def end(self, *, complete: bool) -> None:
        await run_to_completion(self._session.close, complete=complete)
