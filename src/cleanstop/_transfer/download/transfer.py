"""One source, from "is it there already?" to its commit."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Literal

from ..._core import sizes
from ..._core.threads.calls import run_in_thread
from ..._disk.counted_file import CountedFile
from ..._disk.locks import retry_if_locked
from ..._disk.space.quota import Space
from ..._disk.staging import StagedFolder
from ..._disk.target import Target, file_target, folder_target
from ..._formats.checksums import Digest
from ..._formats.names import Shape
from ..context import Context
from ..destination import existing, links
from ..destination.folder import Destination, replaceable_folder
from ..report import Event, Result
from ..source import Source
from .fetch import Fetch
from .sinks.channel import Read
from .sinks.partials import PartialWriter
from .sinks.pipeline import Pipeline, pipeline
from .sinks.writer import Writer


class Transfer:
    """Sets ``result`` as soon as the file is committed or skipped, since a cancellation may come right after."""

    def __init__(self, context: Context, destination: Destination, source: Source, name: str, shape: Shape) -> None:
        self.context = context
        self.options = context.options
        self.destination = destination
        self.source = source
        self.shape = shape
        self.path = destination.shown / shape.name
        self.target = Target(destination.path(shape.name), None)
        self.fetch = Fetch(context, source, name)
        self.result: Result | None = None
        self.before_change: Callable[[], Awaitable[None]] | None = None

    async def run(self) -> None:
        """Raises nothing but a cancellation."""
        try:
            if self.destination.may_hold(self.shape.name):
                await run_in_thread(self._look)
            if self.result is None:
                if self.context.listening:
                    await self.context.emit(Event("started", self.source, 0, self.source.size))
                if self.before_change is not None:
                    await self.before_change()
                await self.fetch.until_right(self._deliver)
        except Exception as error:
            attempts = self.fetch.schedule.attempt
            self.result = Result(self.source, self.path, "failed", attempts=attempts, error=error)

    def _look(self) -> None:
        """Apply ``if_exists``, as far as that needs no request. Blocks."""
        shape, how = self.shape, self.options.if_exists
        found = self._find_existing()
        old, as_sent = found.old, not (shape.codec or shape.archive or self.options.transform)
        if old is None or how == "overwrite" or (shape.archive and not retry_if_locked(os.listdir, found.path)):
            return
        if how == "error":
            raise existing.in_the_way(str(self.path))
        if how == "skip":
            self._end("skipped", old.st_size if as_sent else self.source.size)
        elif as_sent and self.source.checksum:
            if existing.has_checksum(found, self.source):
                self._end("skipped", old.st_size, self.source.checksum)
        else:
            self.fetch.wanted = partial(existing.needs_update, found, shape, self.options.transform is not None)

    def _find_existing(self) -> Target:
        """What a reader finds under the final name. Also sets ``target``, which is what a commit replaces."""
        path, is_folder = self.target.path, bool(self.shape.archive)
        if self.destination.replaces_link(path):
            old = links.content_behind(path, folder=is_folder)
            if old is None and self.options.if_exists in ("skip", "error"):  # nothing there is worth skipping for
                raise existing.in_the_way(str(self.path))
            return Target(path, old)
        found = (folder_target if is_folder else file_target)(path)
        # Only a link is resolved, so that the destination still sees a linked folder on the way.
        self.target = found if links.is_link(path) else Target(path, found.old)
        return found

    async def _deliver(self) -> None:
        piped = bool(self.shape.codec or self.options.transform)
        if piped and not self.options.keep_partial:
            async with pipeline(self.fetch) as stages:
                incoming = stages.stage(stages.fetching)
                await incoming.ready()
                if not self._skipped():
                    await self._pipe(stages, stages.verified(incoming.read), None)
            return
        writer = self._writer(PartialWriter if self.options.keep_partial else Writer)
        try:
            resumer = self.fetch.into(writer)
            if isinstance(writer, PartialWriter):
                await writer.resume(resumer)
            await self.fetch.run()
            if self._skipped():
                return
            if not piped:
                return await writer.finish(
                    lambda draft: self._commit(writer, self._verified(writer, draft), writer.digest)
                )
            # Only the source's own bytes can be resumed, so the stages run once they are all in.
            draft = await writer.finish(partial(self._verified, writer))
            async with pipeline(self.fetch) as stages:
                await self._pipe(stages, _reader(draft), writer.digest)
        finally:
            await writer.aclose(sys.exception())

    async def _pipe(self, stages: Pipeline, read: Read, digest: Digest | None) -> None:
        writer, size = self._writer(Writer), 0
        writer.hashing = False
        try:
            async for chunk in stages.output(read, self.shape.codec, self.options.transform):
                if writer.add(size, chunk):
                    await writer.make_room()
                size += len(chunk)
            await writer.finish(lambda draft: self._commit(writer, draft, digest or stages.digest))
        finally:
            await writer.aclose(sys.exception())

    def _writer(self, kind: type[Writer]) -> Writer:
        durable = self.options.durable and not self.shape.archive
        return kind(self.destination, self.target, str(self.path), durable=durable, like=self.source.checksum)

    def _skipped(self) -> bool:
        resumer = self.fetch.resumer
        if resumer.unwanted:
            self._end("skipped", resumer.version.size if resumer.version else None)
        return resumer.unwanted

    # The rest runs in the writer's last thread call.

    def _verified(self, writer: Writer, draft: CountedFile) -> CountedFile:
        assert writer.digest.size == self.fetch.resumer.received, "the temp file has a hole"
        self.fetch.verify(writer.digest)
        return draft

    def _commit(self, writer: Writer, draft: CountedFile, digest: Digest | None) -> None:
        version, folder = self.fetch.resumer.version, StagedFolder()
        assert version is not None
        try:
            if self.shape.archive:
                self._extract(draft, folder, version.mtime_ns)
            else:
                overwrite = self.options.if_exists in ("update", "overwrite")
                writer.commit(draft, overwrite=overwrite, mtime_ns=version.mtime_ns)
        except FileExistsError:
            if self.options.if_exists != "skip":
                raise
            self._end("skipped")  # another process was quicker
        finally:
            if draft.committed or folder.committed:
                self._end("done", digest.size if digest else version.size, digest.checksum if digest else None)

    def _extract(self, draft: CountedFile, folder: StagedFolder, mtime_ns: int | None) -> None:
        from ..._formats.archives import extract as archives

        destination, space = self.destination, Space(self.destination.space)
        target = self.target
        if not destination.replaces_link(target.path):
            target = replaceable_folder(target.path, self.options.if_exists)
        try:
            with folder, io.BufferedReader(io.FileIO(draft.fd, closefd=False)) as file:
                file.seek(0)
                archives.unpack(file, destination.stage(folder, target), space, str(self.source))
                destination.commit_folder(folder, target, mtime_ns)
        finally:
            space.settle(destination.space if folder.committed else None)

    def _end(self, status: Literal["done", "skipped"], size: int | None = None, checksum: str | None = None) -> None:
        attempts = self.fetch.schedule.attempt if status == "done" else 0
        self.result = Result(self.source, self.path, status, size, checksum, attempts)


def _reader(draft: CountedFile) -> Read:
    offset = 0

    async def read() -> bytes:
        nonlocal offset
        data = await run_in_thread(draft.read_at, offset, sizes.BATCH)
        offset += len(data)
        return data

    return read
