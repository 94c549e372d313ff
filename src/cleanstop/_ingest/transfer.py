"""One source, from "is it there already?" to its commit."""

from __future__ import annotations

import sys
from typing import Literal

from .._core.threads import run_in_thread
from .._temp.draft import Draft
from ..fs._target import Target, file_target
from . import existing
from .context import Context
from .destination import Destination
from .fetch import Fetch
from .report import Event, Result
from .source import Source
from .writer import Writer


class Transfer:
    """Sets ``result`` as soon as the file is committed or skipped, since a cancellation may come right after."""

    def __init__(self, context: Context, destination: Destination, source: Source, name: str) -> None:
        self.context = context
        self.options = context.options
        self.destination = destination
        self.source = source
        self.name = name
        self.path = destination.shown / name
        self.fetch = Fetch(context, source, name)
        self.result: Result | None = None

    async def run(self) -> None:
        """Raises nothing but a cancellation."""
        try:
            await self._run()
        except Exception as error:
            if isinstance(error, FileExistsError) and self.options.if_exists == "skip":
                self._end("skipped")  # another process was quicker
            else:
                self.result = Result(
                    self.source, self.path, "failed", attempts=self.fetch.schedule.attempt, error=error
                )

    async def _run(self) -> None:
        self.target = Target(self.destination.path(self.name), None)
        if self.destination.may_hold(self.name):
            await run_in_thread(self._look)
        if self.result is None:
            await self.context.emit(Event("started", self.source, 0, self.source.size))
            await self.fetch.until_right(self._deliver)

    def _look(self) -> None:
        self.target = file_target(self.target.path)
        old, how = self.target.old, self.options.if_exists
        if old is None or how == "overwrite":
            return
        if how == "error":
            raise existing.in_the_way(str(self.path))
        if how == "skip":
            self._end("skipped", old.st_size)
        elif self.source.checksum is None:
            self.fetch.wanted = lambda version: not existing.looks_current(old, version, by_size=True)
        elif existing.has_checksum(self.target, self.source):
            self._end("skipped", old.st_size, self.source.checksum)

    async def _deliver(self) -> None:
        writer = Writer(
            self.destination, self.target, str(self.path), durable=self.options.durable, like=self.source.checksum
        )
        try:
            resumer = self.fetch.into(writer)
            await self.fetch.run()
            assert resumer.version is not None
            if resumer.unwanted:
                return self._end("skipped", resumer.version.size)
            await writer.finish(lambda draft: self._commit(writer, draft))
        finally:
            await writer.aclose(sys.exception())

    def _commit(self, writer: Writer, draft: Draft) -> None:
        version, digest = self.fetch.resumer.version, writer.digest
        assert version is not None
        self.fetch.verify(digest)
        try:
            writer.commit(draft, overwrite=self.options.if_exists in ("update", "overwrite"), mtime_ns=version.mtime_ns)
        finally:
            if draft.committed:
                self._end("done", digest.size, digest.checksum)

    def _end(self, status: Literal["done", "skipped"], size: int | None = None, checksum: str | None = None) -> None:
        attempts = self.fetch.schedule.attempt if status == "done" else 0
        self.result = Result(self.source, self.path, status, size, checksum, attempts)
