"""The files that an ``hf://`` source stands for, each at one commit and with its checksum."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TypeVar

from ..._core.errors import SourceError
from ..._core.threads import check_cancelled, run_io
from ..._disk.leftovers import is_hidden
from ..._stores.hub.address import HubPath
from ..._stores.hub.client import HubClient
from ..._stores.hub.replies import HubFile
from ..session import CallSession
from ..source import Source, is_unchecked_on_hub
from .remote import Glob

T = TypeVar("T")

_FEW_FOLDERS = 4  # up to so many are listed one by one


async def connect(session: CallSession, source: Source | None = None) -> HubClient:
    """A client with the run's connections, retry policy and headers, and those of ``source``."""

    def retry(host: str, label: str, send: Callable[[], Awaitable[T]]) -> Awaitable[T]:
        return session.retrier.request(session.retrier.host(host), label, lambda _: send())

    stores = session.stores
    hub = (stores.hub_at(source.url, session.trust(source)) if source else stores.hub_store).hub
    own = [source.headers] if source and source.headers else []
    return await hub.client([*stores.headers, *own] if hub.takes_headers else [], retry)


def source_of(pinned: HubPath, file: HubFile) -> Source:
    """One file of a listing, which needs no more look-ups."""
    return Source(pinned._replace(path=file.path).url, checksum=file.checksum, size=file.size)


async def one_file(source: Source, session: CallSession) -> Source:
    """``source`` at its commit, with its checksum and size. Raises ``SourceError`` if it is not a file."""
    if not is_unchecked_on_hub(source):
        return source
    if (file := await as_file(source, session)) is None:
        raise SourceError(f"{source} is a folder; to fetch one, use ingest.")
    return file


async def as_file(source: Source, session: CallSession) -> Source | None:
    """As ``one_file``, but None for a folder."""
    where = parsed(source)
    try:
        client = await connect(session, source)
        file = await client.find(where := await client.pin(where))
    except SourceError:
        if source.mirrors:  # they may have it, and the download tries each in turn
            return source
        raise
    if file is None:
        return None
    size = file.size if source.size is None else source.size
    return source._replace(url=where.url, checksum=source.checksum or file.checksum, size=size)


async def files_beneath(source: Source, glob: Glob | None, session: CallSession) -> list[Source]:
    """The files of a folder, or those that match ``glob``. The ``path`` of each is its relative name."""
    client = await connect(session, source)
    top = await client.pin(parsed(source if glob is None else Source(glob.folder)))
    prefix = f"{top.path}/" if top.path else ""

    def chosen(files: list[HubFile]) -> list[Source]:
        sources = []
        for file in files:
            name = file.path.removeprefix(prefix)
            if not is_hidden(name) and (glob is None or glob.matches(name)):
                sources.append(source_of(top, file)._replace(path=name, headers=source.headers, _homes=source._homes))
            check_cancelled()
        return sources

    if glob is not None:  # so that `*.json` does not list a million files in other folders
        entries = await client.entries(top)
        inner = [path for path, file in entries.items() if not file and glob.may_match_in(path.removeprefix(prefix))]
        if len(inner) <= _FEW_FOLDERS:
            deeper = [file for path in inner for file in await client.files(top._replace(path=path))]
            return await run_io(chosen, sorted([*filter(None, entries.values()), *deeper]))
    return await run_io(chosen, await client.files(top))


def parsed(source: Source) -> HubPath:
    try:
        return HubPath.parse(source.url)
    except ValueError as error:
        raise SourceError(f"{source} cannot be used: {error}.") from None
