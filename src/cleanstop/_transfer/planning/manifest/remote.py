"""A manifest that is not a local file."""

from __future__ import annotations

import io
from dataclasses import fields
from functools import partial

from ...._core.errors import CleanstopError, ManifestError
from ...._core.portal import run_blocking
from ...._core.urls import scheme_of
from ...._stores.registry import Access
from ...fetch import read_whole
from ...session import Session, with_session
from ...settings import SessionSettings
from ...source import Source, is_unchecked_on_hub

LIMIT = 1 << 30  # it is held in memory, and the URL may be that of the data by mistake


async def content(url: str, session: Session) -> bytes:
    source = Source(url)
    if is_unchecked_on_hub(source):
        from .. import hub

        source = await hub.one_file(source, session)
    return await read_whole(session, source, LIMIT)


def opened(url: str, access: Access) -> tuple[io.BytesIO, str]:
    """Its content and its URL, which on the Hub is at one commit, for the files beside it too. Blocks."""

    async def read(session: Session) -> tuple[io.BytesIO, str]:
        pinned = url
        if scheme_of(url) == "hf":
            from .. import hub

            client = await hub.connect(session)
            pinned = (await client.pin(hub.parsed(Source(url)))).url
        return io.BytesIO(await content(pinned, session)), pinned

    settings = SessionSettings(**{field.name: getattr(access, field.name) for field in fields(Access)})
    try:
        return run_blocking(partial(with_session, settings, read))
    except ManifestError:
        raise
    except CleanstopError as error:
        raise ManifestError(f"cannot read the manifest: {error}") from error


def folder_of(url: str) -> str:
    """With the query, which may be a signature for the whole folder."""
    address, mark, query = url.partition("#")[0].partition("?") if scheme_of(url).startswith("http") else (url, "", "")
    return (address.rpartition("/")[0] if address.count("/") > 2 else address) + "/" + mark + query
