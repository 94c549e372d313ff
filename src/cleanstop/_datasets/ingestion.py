"""Download many files, or one, into a folder or a bucket.

The functions that return a block take the keywords of ``ingest``, and build the parts that each use a few of them.
"""

from __future__ import annotations

import errno
import io
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext, suppress
from functools import partial
from typing import Any, TypeAlias, TypeGuard

from .._cache.api import Cache, checked_cache
from .._core import urls
from .._core.contexts import asynccontextmanager
from .._core.errors import ManifestError, SourceError
from .._core.redact import redact
from .._core.run import Batches, one_batch
from .._core.threads import run_io
from .._core.urls import scheme_of
from .._disk.target import StrPath, local_path
from .._formats.names import Shape
from .._stores.buckets.buckets import SCHEMES
from .._stores.registry import Access
from .._transfer.destination.folder import Destination
from .._transfer.fetch import fetch_file
from .._transfer.planning import names
from .._transfer.planning.items import Item, SourceLike, Sources, as_source
from .._transfer.planning.plan import Plan
from .._transfer.report import Result
from .._transfer.session import CallSession
from .._transfer.settings import Choice, Placement, SessionSettings, Steps
from .._transfer.single_flight import Flights
from .._transfer.small_files import SmallFiles
from .._transfer.source import Source, is_unchecked_on_hub
from .._transfer.transfers import Handle, Run, Sieve, Transfers, transferring
from .ending import Ending
from .index import IndexGate
from .place import Place

Fetch: TypeAlias = Callable[[Source, Shape, str], Awaitable[Result]]
"""Downloads a source in a shape. The text is what the source calls itself."""

_NEED_A_DISK = ("extract", "all_or_nothing", "keep_partial", "cache", "quota")


def ingestion(
    sources: Sources, dest: StrPath, marker: str | None, keywords: Mapping[str, Any], *, keeps_all: bool
) -> AbstractAsyncContextManager[Run]:
    """Without ``keeps_all``, the consumer may remove files as they come, so only one need fit at a time."""
    work = ingesting_work(sources, dest, marker, keywords, keeps_all=keeps_all)
    settings = SessionSettings.pick(keywords)
    return transferring(work, settings, keywords.get("errors", "raise"), Placement.pick(keywords), Steps.pick(keywords))


def ingesting_work(
    sources: Sources,
    dest: StrPath,
    marker: str | None,
    keywords: Mapping[str, Any],
    *,
    keeps_all: bool,
    elsewhere: Callable[[Destination, Transfers], AbstractAsyncContextManager[Fetch]] | None = None,
) -> Callable[[Transfers], Awaitable[None]]:
    """Check the keywords now, and return the run. ``elsewhere`` opens a folder for other processes to download into."""
    dest = urls.as_text(dest)
    choice = Choice.pick(keywords)
    steps = Steps.pick(keywords)
    placement = Placement.pick(keywords)
    if placement.all_or_nothing and choice.world_size > 1:
        raise ValueError("all_or_nothing needs world_size=1: each rank would publish only its own share")
    is_guarded = Access(allow=keywords.get("allow"), network=keywords.get("network")).allows
    original = None if is_guarded else _lone_path(sources, choice)
    destination = None if is_bucket(dest) else Destination(dest, placement, original=original)
    if elsewhere is None:
        fetching = _fetching(dest, destination, steps, placement, keywords)
    elif destination is None:
        raise ValueError("dest must be a folder that every node has. Fetch into one, then upload that")
    else:
        fetching = partial(elsewhere, destination)

    ending = Ending(destination or str(dest), keywords)

    def plan(sources: Sources) -> Plan:
        prefix = dest if is_bucket(dest) else ""
        planned = Plan(sources, choice, steps, destination, prefix=prefix, keeps_all=keeps_all)
        ending.follow(planned)
        return planned

    batches = plan(sources).batches if marker is None else Marked(sources, marker, choice, placement).planned_by(plan)

    gate = IndexGate(destination or str(dest), choice, steps)

    async def work(transfers: Transfers) -> None:
        await ending.check()
        async with fetching(transfers) as fetch:

            def handle(item: Item) -> Awaitable[Result]:
                assert item.name is not None
                shape = steps.shape(item.name)
                if ending.mirror is None:
                    return fetch(item.source, shape, item.name)
                return ending.mirror.fetch(transfers, partial(fetch, item.source, shape, item.name), shape.name)

            planned = batches(transfers.session)
            if destination is None or elsewhere is not None or keywords.get("cache") not in (None, False):
                await fill(transfers, destination, planned, handle, gate)
            else:
                async with aclosing(SmallFiles(transfers, destination, steps.shape, handle)) as small:
                    await fill(transfers, destination, planned, small.handle, gate, small.rest_of)
            await ending.run(transfers)

    return work


def _lone_path(sources: Sources, choice: Choice) -> str | None:
    """The path of the only source, if that is local and has no name of its own in the destination."""
    only = sources[0] if isinstance(sources, list | tuple) and len(sources) == 1 else sources
    if not isinstance(only, str | os.PathLike | Source):
        return None
    with suppress(ValueError):  # the plan gives the error
        source = names.resolve(as_source(only), choice.base_url)
        if source.path is None and source._stream is None and urls.is_local(source.url):
            return urls.local_path(source.url)
    return None


def single_file(source: SourceLike, path: StrPath, keywords: Mapping[str, Any]) -> AbstractAsyncContextManager[Run]:
    """One source under a name that the caller chose, so it is neither expanded nor checked."""
    path = urls.as_text(path)
    choice = Choice.pick(keywords)
    steps = Steps.pick(keywords)
    placement = Placement.pick(keywords)
    folder, name = _split(path)
    destination = None
    if not is_bucket(path):
        destination = Destination(folder, placement, follows_links=True, may_replace=True, only=name)
    fetching = _fetching(folder, destination, steps, placement, keywords)
    resolved = names.resolve(as_source(source), choice.base_url)

    async def look_up(session: CallSession) -> Item:
        """The Hub knows a file's checksum, and whether it is a file at all."""
        from .._transfer.planning import hub

        if destination and placement.if_exists == "skip" and await run_io(os.path.exists, destination.path(name)):
            return Item(resolved, name)
        try:
            return Item(await hub.one_file(resolved, session), name)
        except SourceError as error:
            return Item(resolved, name, error)

    async def work(transfers: Transfers) -> None:
        transfers.has_one_file = True
        transfers.session.tally.expect(1)
        async with fetching(transfers) as fetch:
            item = Item(resolved, name, transfers.session.refusal(resolved))
            if item.error is None and is_unchecked_on_hub(resolved):
                item = await look_up(transfers.session)
            shape, own_name = _chosen_shape(item.source, name, steps)
            await fill(transfers, destination, one_batch([item]), lambda item: fetch(item.source, shape, own_name))

    return transferring(work, SessionSettings.pick(keywords), choice.errors, placement, steps)


async def fill(
    transfers: Transfers,
    destination: Destination | None,
    batches: Batches[Item],
    handle: Handle,
    gate: IndexGate | None = None,
    rest_of: Sieve | None = None,
) -> None:
    """Transfer the items. An index, or the folder of ``all_or_nothing``, appears only once the rest are seen there."""
    report = transfers.report

    async def check_present() -> None:
        if destination is not None:
            await run_io(destination.check_present, [*transfers.withheld, *report.done, *report.skipped])

    transfers.withholds = destination is not None and destination.all_or_nothing
    last = await transfers.run(batches, handle, rest_of)
    if destination is not None and destination.folders.root_remade:
        await check_present()
    for item in last:
        if not report.failed:
            await check_present()
            admitted = item if gate is None else await gate.admit(item, transfers)
            if admitted is not None:
                await transfers.run_last(admitted, handle)
    if destination is not None and destination.all_or_nothing and not report.failed:
        await check_present()
        try:
            await run_io(destination.publish)
        finally:
            if destination.published:  # also when a cancellation came just after that
                await transfers.release()


def _fetching(
    dest: StrPath, destination: Destination | None, steps: Steps, placement: Placement, keywords: Mapping[str, Any]
) -> Callable[[Transfers], AbstractAsyncContextManager[Fetch]]:
    """Check now that the destination suits the keywords, and return what opens it."""
    cache = checked_cache(keywords.get("cache"))
    if destination is not None:
        return partial(_into_folder, destination, placement, cache, steps.transform is not None)
    for name in _NEED_A_DISK:
        if keywords.get(name) not in (None, False):
            raise ValueError(f"{name} needs a local destination. Fetch into a folder, then upload that")
    if scheme_of(str(dest)) == "gs" and not placement.overwrites:
        raise ValueError('if_exists must be "update" or "overwrite": GCS cannot refuse to replace with a stream')
    from .to_bucket import fetch_object

    prefix = str(dest).removesuffix("/") + "/"
    return lambda transfers: nullcontext(partial(fetch_object, transfers.session, prefix, placement.if_exists))


@asynccontextmanager
async def _into_folder(
    destination: Destination, placement: Placement, cache: Cache | None, transforms: bool, transfers: Transfers
) -> AsyncIterator[Fetch]:
    if cache is not None:
        from .._cache.delivery import fetch_through

    session = transfers.session
    # Where another run's file would not be accepted, or not be seen, there is no sense in waiting for it.
    waits = not (placement.if_exists == "overwrite" or transforms or placement.all_or_nothing)
    async with (
        destination.opened(transfers.report),
        Flights(session, destination).beating() as flights,
        nullcontext() if cache is None else cache._opened(session, placement) as cached,
    ):

        def fetch(source: Source, shape: Shape, name: str) -> Awaitable[Result]:
            if cached is not None:
                return fetch_through(cached, destination, source, shape, name)
            if waits and source._stream is None:
                return flights.fetch_file(source, shape, name=name)
            return fetch_file(session, destination, source, shape, name=name)

        yield fetch


def is_bucket(dest: object) -> TypeGuard[str]:
    return isinstance(dest, str) and scheme_of(dest) in SCHEMES


def _split(path: StrPath) -> tuple[str, str]:
    """The folder or prefix of a download's target, and its name there."""
    if is_bucket(path):
        prefix, _, name = path.rpartition("/")
        if not name or path.count("/") < 3:
            problem = "download needs an object's name; for a prefix, use ingest"
            raise IsADirectoryError(errno.EISDIR, problem, redact(path))
        return prefix + "/", name
    folder, name = os.path.split(local_path(path))
    if name in ("", ".", ".."):
        raise IsADirectoryError(errno.EISDIR, "download needs a file's name; to fill a folder, use ingest", str(path))
    return folder or ".", name


def _chosen_shape(source: Source, name: str, steps: Steps) -> tuple[Shape, str]:
    """What becomes of a source under a ``name`` that the caller chose, and what the source calls itself."""
    if not steps.renames:
        return steps.shape(name)._replace(source_name=""), name
    own = names.own_name(source)  # its suffix tells the codec, which the final name no longer does
    archive = "any" if steps.extract else None
    return steps.shape(own)._replace(name=name, archive=archive, sniff=False, source_name=""), own


class Marked:
    """The files that an upload's marker lists, in the one folder or prefix that holds it."""

    def __init__(self, sources: Sources, marker: str, choice: Choice, placement: Placement) -> None:
        from .._transfer.marker import checked_marker

        if placement.if_exists == "skip":
            raise ValueError('marker and if_exists="skip" exclude each other: files would be kept unchecked')
        if isinstance(sources, list | tuple):
            if len(sources) != 1:
                raise ValueError(f"marker needs one source, the folder or prefix that holds it, not {len(sources)}")
            sources = sources[0]
        self.prefix = names.resolve(as_source(sources), choice.base_url)
        self._marker = checked_marker(marker)

    def planned_by(self, plan: Callable[[list[Source]], Plan]) -> Callable[[CallSession], Batches[Item]]:
        async def batches(session: CallSession) -> Batches[Item]:
            try:
                sources = await self.sources(session)
            except (SourceError, ManifestError) as error:
                yield [Item(self.prefix, None, error)]
                return
            async with aclosing(plan(sources).batches(session)) as planned:
                async for batch in planned:
                    yield batch

        return batches

    async def sources(self, session: CallSession) -> list[Source]:
        """Raises ``SourceError`` if the marker cannot be read, and ``ManifestError`` if it is no marker."""
        from .._transfer.marker import Marker

        if refusal := session.refusal(self.prefix):
            raise refusal
        place = await run_io(Place, self.prefix.url, for_folder=True)
        url = place.url_of(self._marker)
        content = await Marker(session, url).read(self.prefix.headers)
        if content is None:
            raise SourceError(
                f"{self.prefix} has no {self._marker}, so its upload did not finish. "
                "Check the prefix, or upload it again.",
                404,
            )
        return await run_io(self._listed, url, place.url_of(""), content)

    def _listed(self, url: str, base: str, content: bytes) -> list[Source]:
        from .._transfer.planning import manifest

        sources = []
        for entry, source in manifest.read(redact(url), base, io.BytesIO(content)):
            if entry.url or entry.mirrors or not (entry.path and entry.checksum):
                raise ManifestError(
                    f"{redact(url)} is not a marker, which gives a path and a checksum for each file beside it. "
                    "For another kind of list, use read_manifest."
                )
            path = f"{self.prefix.path}/{source.path}" if self.prefix.path else source.path
            sources.append(source._replace(path=path, headers=self.prefix.headers))
        return sources
