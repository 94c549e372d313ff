"""A manifest that is not a local file."""

from __future__ import annotations

import io
from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio

from ...._core.errors import CleanstopError, ManifestError
from ...._core.portal import run_blocking
from ...._core.redact import redact
from ...._core.tasks import reraise
from ...._core.units import format_size
from ...._core.urls import scheme_of
from ...context import Context
from ...download.streaming import streaming
from ...options import Options
from ...source import Source

T = TypeVar("T")

LIMIT = 1 << 30  # it is held in memory, and the URL may be that of the data by mistake


async def content(url: str, options: Options) -> bytes:
    held = io.BytesIO()
    async with streaming(Source(url), options) as chunks:
        async for chunk in chunks:
            if held.tell() + len(chunk) > LIMIT:
                raise ManifestError(f"{redact(url)} is larger than {format_size(LIMIT)}; is it really a manifest?")
            held.write(chunk)
    return held.getvalue()


def opened(url: str, options: Options) -> io.BytesIO:
    """Blocks."""
    return io.BytesIO(_blocking(lambda: content(url, options)))


def pinned(url: str, options: Options) -> str:
    """An ``hf://`` URL at its commit, so that the files beside a manifest are of the same one. Blocks."""
    from .. import hub

    async def pin() -> str:
        context = Context(options, reraise)
        try:
            return (await (await hub.connect(context)).pin(hub.parsed(Source(url)))).url
        finally:
            with anyio.CancelScope(shield=True):
                await context.backends.aclose()

    return _blocking(pin)


def _blocking(work: Callable[[], Awaitable[T]]) -> T:
    try:
        return run_blocking(work)
    except ManifestError:
        raise
    except CleanstopError as error:
        raise ManifestError(f"cannot read the manifest: {error}") from error


def folder_of(url: str) -> str:
    """With the query, which may be a signature for the whole folder."""
    address, mark, query = url.partition("#")[0].partition("?") if scheme_of(url).startswith("http") else (url, "", "")
    return (address.rpartition("/")[0] if address.count("/") > 2 else address) + "/" + mark + query
