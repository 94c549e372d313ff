"""Download one source into a folder: look at what is there, choose the sink, and copy."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial

from .._core.run import Slot, current_slot
from .._core.tasks import reraise
from .._disk.target import Target
from .._formats.checksums import Digest
from .._formats.names import Shape
from .._stores.base import Reader, Sink, Version
from .copy.job import copy
from .destination import existing
from .destination.existing import Existing
from .destination.folder import Destination
from .identity import identify
from .planning.names import own_name
from .report import Result
from .session import CallSession
from .sinks.commit import Commit
from .sinks.file import FileSink
from .sinks.memory import HashingSink, WholeFile
from .sinks.partials import PartialSink
from .source import Source


async def fetch_file(
    session: CallSession,
    destination: Destination,
    source: Source,
    shape: Shape,
    *,
    name: str | None = None,
    cached: Reader | None = None,
    resumable: bool = True,
    looks: bool = False,
    before_change: Callable[[], Awaitable[None]] | None = None,
) -> Result:
    """Download ``source`` as ``shape`` says, unless it is there already. As ``copy``, it returns a failure.

    Args:
        session: Its stores, limits and listeners.
        destination: The open folder.
        source: What to read, and what is known of it.
        shape: Its final name, and what is done to its bytes.
        name: What the source calls itself, if not that.
        cached: Where to read the bytes instead, unannounced and at full speed.
        resumable: False if a part of it is not worth keeping.
        looks: It may be there, though the folder was empty at the start.
        before_change: Awaited unless the file is found to be there.
    """
    path = destination.shown / shape.name
    target = Target(destination.path(shape.name), None)
    held = None
    try:
        if looks or destination.may_hold(target.path):
            target, held, skipped = await session.short_io(partial(existing.look, destination, source, shape, path))
            if skipped is not None:
                return skipped
            if held is not None and await is_as_listed(session, source, held):
                return held.result(source, path, source.size if held.steps else held.info.st_size)
        if before_change is not None:
            await before_change()
        resumes = resumable and cached is None
        if resumes and not destination.keep_partial:
            is_likely = destination.may_hold_partial(target.folder)
            resumes = is_likely and await session.short_io(partial(destination.holds_partial, target))
    except Exception as error:
        return Result(source, path, "failed", attempts=1, error=error)
    commit = Commit(destination, target, source, shape, held)
    quiet = cached is not None
    # A file keeps its slot while it holds an entry of the cache, or may have to be unpacked.
    slot = None if quiet or shape.sniff else current_slot()
    sink = file_sink(session, commit, keep_partial=resumes, slot=slot)
    return await copy(
        session,
        source,
        sink,
        path=path,
        name=name or shape.name,
        held=held,
        reader=cached,
        quiet=quiet,
        max_bytes=shape.max_bytes,
    )


async def is_as_listed(session: CallSession, source: Source, held: Existing) -> bool:
    """Does a listing of this run show ``held`` to be current? That spares a request."""
    listed: Version | None = getattr(source, "_listed", None)
    if listed is None or source.size not in (None, listed.size):
        return False
    return held.is_current(await identify(session.reader(source, source.url), source.url), listed)


def file_sink(session: CallSession, commit: Commit, *, keep_partial: bool, slot: Slot | None = None) -> Sink:
    stages = None
    if commit.shape.changes_bytes:
        from .sinks.pipeline import Pipeline  # it loads the codecs

        stages = Pipeline(FileSink(commit, verifies=False), commit.source, commit.shape, verifies=not keep_partial)
    if keep_partial:
        return PartialSink(commit, session.disk_workers, session.stores.http.scope, then=stages)
    return stages or FileSink(commit, session.disk_workers, slot=slot)


async def read_whole(session: CallSession, source: Source, limit: int) -> bytes:
    """The bytes of a manifest or a marker."""
    sink = WholeFile(source, limit)
    result = await copy(session, source, sink, name=own_name(source), quiet=True)
    if result.error is not None:
        reraise(result.error)
    return bytes(sink.content)


async def checksum_of(session: CallSession, url: str) -> Digest:
    """The size and SHA-256 of a file, of which nothing is kept."""
    sink = HashingSink()
    source = Source(url)
    result = await copy(session, source, sink, name=own_name(source), quiet=True)
    if result.error is not None:
        reraise(result.error)
    return sink.digest
