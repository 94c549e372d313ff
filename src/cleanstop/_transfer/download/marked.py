"""Ingestion of the files that an upload's marker lists."""

from __future__ import annotations

import io
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace

from ..._core.cancel import causes
from ..._core.errors import ManifestError, SourceError
from ..._core.redact import redact
from ..._core.threads import run_io
from ..._datasets.upload.target import UploadTarget, checked_marker
from ..._disk.target import StrPath
from ..context import Context
from ..options import Options
from ..planning import names
from ..planning.items import Item, Sources, as_source
from ..planning.manifest import reader, remote
from ..planning.plan import Plan
from ..source import Source
from .work import Ingestion


class MarkedIngestion(Ingestion):
    def __init__(self, sources: Sources, dest: StrPath, marker: str, options: Options, *, keeps_all: bool) -> None:
        super().__init__((), dest, options, keeps_all=keeps_all)
        self._marked = Marked(sources, marker, options)
        self._keeps_all = keeps_all

    def batches(self) -> AsyncGenerator[list[Item]]:
        return self._marked.batches(
            self._context, lambda sources: Plan(sources, self._options, self._destination, keeps_all=self._keeps_all)
        )


class Marked:
    """A folder or prefix, and the name of the marker in it."""

    def __init__(self, sources: Sources, marker: str, options: Options) -> None:
        if options.if_exists == "skip":
            raise ValueError('marker and if_exists="skip" exclude each other: files would be kept unchecked')
        if isinstance(sources, list | tuple):
            if len(sources) != 1:
                raise ValueError(f"marker needs one source, the folder or prefix that holds it, not {len(sources)}")
            sources = sources[0]
        self.prefix = names.resolve(as_source(sources), options.base_url)
        self._marker = checked_marker(marker)
        self._options = options

    async def batches(self, context: Context, plan: Callable[[list[Source]], Plan]) -> AsyncGenerator[list[Item]]:
        try:
            sources = await self.sources()
        except (SourceError, ManifestError) as error:
            yield [Item(self.prefix, None, error)]
            return
        async with aclosing(plan(sources).batches(context)) as batches:
            async for batch in batches:
                yield batch

    async def sources(self) -> list[Source]:
        """Raises ``SourceError`` if the marker cannot be read, and ``ManifestError`` if it is no marker."""
        given, prefix = self._options, self.prefix
        place = await run_io(UploadTarget, prefix.url, for_folder=True)
        url = place.url_of(self._marker)
        options = Options(retry=given.retry, client=given.client, engine=given.engine, min_rate=given.min_rate)
        options = replace(options, headers=prefix.headers or given.headers, store_options=given.store_options)
        try:
            content = await remote.content(url, options)
        except SourceError as error:
            if error.status != 404 and not any(isinstance(each, FileNotFoundError) for each in causes(error)):
                raise
            raise SourceError(
                f"{prefix} has no {self._marker}, so its upload did not finish. Check the prefix, or upload it again.",
                404,
            ) from error
        return await run_io(self._listed, url, place.url_of(""), content)

    def _listed(self, url: str, base: str, content: bytes) -> list[Source]:
        prefix, sources = self.prefix, []
        for entry, source in reader.read(redact(url), base, io.BytesIO(content)):
            if entry.url or entry.mirrors or not (entry.path and entry.checksum):
                raise ManifestError(
                    f"{redact(url)} is not a marker, which gives a path and a checksum for each file beside it. "
                    "For another kind of list, use read_manifest."
                )
            path = f"{prefix.path}/{source.path}" if prefix.path else source.path
            sources.append(source._replace(path=path, headers=prefix.headers))
        return sources
