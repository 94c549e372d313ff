"""The files that an ``hf://`` source stands for, each at one commit and with its checksum."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TypeVar

from ..._backends.hub.address import HubPath
from ..._backends.hub.client import HubClient
from ..._backends.hub.replies import HubFile
from ..context import Context
from ..source import Source
from ..stall import StallTimer

T = TypeVar("T")


async def connect(context: Context, source: Source | None = None) -> HubClient:
    """A client with the run's connections, retry policy and headers, and those of ``source``."""

    async def retry(host: str, label: str, send: Callable[[], Awaitable[T]]) -> T:
        async def watched() -> T:
            with StallTimer(label, 1):  # a page in each window
                return await send()

        return await context.request(host, label, watched)

    return await context.backends.hub.client(list(filter(None, (context._headers, source and source.headers))), retry)


def source_of(pinned: HubPath, file: HubFile) -> Source:
    """One file of a listing, which needs no more look-ups."""
    return Source(pinned._replace(path=file.path).url, checksum=file.checksum, size=file.size)
