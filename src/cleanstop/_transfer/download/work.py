"""Ingestion as the work of a run."""

from __future__ import annotations

import errno
import os
from collections.abc import AsyncGenerator, Sequence
from typing import TypeGuard

from ..._core.errors import SourceError
from ..._core.threads import run_io, run_to_completion
from ..._core.urls import scheme_of
from ..._disk.target import StrPath, local_path
from ..._formats.names import Shape
from ..._stores.buckets import buckets as cloud
from ..context import Context
from ..destination.folder import Destination
from ..options import Options
from ..planning import names
from ..planning.items import Item, SourceLike, Sources, as_source
from ..planning.plan import Plan
from ..report import Result
from ..run import Task, Work
from ..source import Source, is_unchecked_on_hub
from .file import FileDownload
from .locking import LockedDownload


class Ingestion:
    def __init__(
        self, sources: Sources, dest: StrPath, options: Options, *, follows_links: bool = False, keeps_all: bool = True
    ) -> None:
        self._options = options
        self._destination = Destination(dest, options, follows_links=follows_links)
        self._cache = None if options.cache is None else options.cache._session(options)
        # Where another run's file would not be accepted, or not be seen, there is no sense in waiting for it.
        self._locks = not (options.if_exists == "overwrite" or options.transform or options.all_or_nothing)
        self._plan = Plan(sources, options, self._destination, keeps_all=keeps_all)

    async def begin(self, context: Context) -> None:
        self._context = context
        await run_io(self._destination.open)
        if self._cache is not None:
            await self._cache.begin(context)

    def batches(self) -> AsyncGenerator[list[Item]]:
        return self._plan.batches(self._context)

    def task(self, context: Context, item: Item) -> Task:
        assert item.name is not None
        return self._task(context, item.source, item.name, names.shape(item.name, self._options))

    def _task(self, context: Context, source: Source, name: str, shape: Shape) -> Task:
        if self._cache is not None and (source._stream is None or source.checksum):
            from ..._cache.work import CachedDownload

            return CachedDownload(context, self._cache, self._destination, source, name, shape)
        download = FileDownload(context, self._destination, source, name, shape)
        if self._locks and source._stream is None:
            return LockedDownload(context, self._destination, download, shape)
        return download

    async def check_present(self, results: Sequence[Result]) -> None:
        await run_io(self._destination.check_present, results)

    @property
    def was_removed(self) -> bool:
        return self._destination.folders.root_remade

    async def publish(self) -> None:
        await run_io(self._destination.publish)

    @property
    def published(self) -> bool:
        return self._destination.published

    async def end(self, *, complete: bool) -> None:
        try:
            await run_to_completion(self._destination.close, complete=complete)
        finally:
            if self._cache is not None:
                await run_to_completion(self._cache.close, complete=complete)


class Download(Ingestion):
    """One source under a name that the caller chose, so it is neither expanded nor checked."""

    def __init__(self, item: Item, folder: StrPath, options: Options) -> None:
        super().__init__((), folder, options, follows_links=True)
        self._item = item

    async def batches(self) -> AsyncGenerator[list[Item]]:
        self._context.expect(1)
        yield [await self._looked_up() if is_unchecked_on_hub(self._item.source) else self._item]

    async def _looked_up(self) -> Item:
        from ..planning import hub

        item = self._item
        assert item.name is not None
        if self._options.if_exists == "skip" and await run_io(os.path.exists, self._destination.path(item.name)):
            return item
        try:
            return item._replace(source=await hub.one_file(item.source, self._context))
        except SourceError as error:
            return item._replace(error=error)

    def task(self, context: Context, item: Item) -> Task:
        assert item.name is not None
        return self._task(context, item.source, *chosen_shape(item.source, item.name, self._options))


def chosen_shape(source: Source, name: str, options: Options) -> tuple[str, Shape]:
    """What a source calls itself, and what becomes of it under a ``name`` that the caller chose."""
    if not options.renames:
        return name, Shape(name)
    own = names.own_name(source)  # its suffix tells the codec, which the final name no longer does
    return own, names.shape(own, options)._replace(name=name, archive="any" if options.extract else None, sniff=False)


def is_bucket(dest: object) -> TypeGuard[str]:
    return isinstance(dest, str) and scheme_of(dest) in cloud.SCHEMES


def single_file(source: SourceLike, path: StrPath, options: Options) -> Work:
    if is_bucket(path):
        from .to_bucket import BucketDownload

        return BucketDownload(source, path, options)
    folder, name = os.path.split(local_path(path))
    if name in ("", ".", ".."):
        raise IsADirectoryError(errno.EISDIR, "download needs a file's name; to fill a folder, use ingest", str(path))
    return Download(Item(names.resolve(as_source(source), options.base_url), name), folder or ".", options)
