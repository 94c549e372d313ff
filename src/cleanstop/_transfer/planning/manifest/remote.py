"""A manifest that is not a local file."""

from __future__ import annotations

import io

from ...._core.errors import CleanstopError, ManifestError
from ...._core.redact import redact
from ...._core.threads.bridge import run_blocking
from ...._core.units import format_size
from ...._core.urls import scheme_of
from ...download.streaming import streaming
from ...options import Options
from ...source import Source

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
    try:
        return io.BytesIO(run_blocking(lambda: content(url, options)))
    except ManifestError:
        raise
    except CleanstopError as error:
        raise ManifestError(f"cannot read the manifest: {error}") from error


def folder_of(url: str) -> str:
    """With the query, which may be a signature for the whole folder."""
    address, mark, query = url.partition("#")[0].partition("?") if scheme_of(url).startswith("http") else (url, "", "")
    return (address.rpartition("/")[0] if address.count("/") > 2 else address) + "/" + mark + query
