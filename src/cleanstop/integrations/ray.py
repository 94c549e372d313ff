"""``ingest`` on a Ray cluster. Needs ``cleanstop[ray]``, on the driver and on every node."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from .. import (
    Codec,
    EngineName,
    Errors,
    IfExists,
    MinFree,
    OnEvent,
    Report,
    RetryPolicy,
    Segments,
    Size,
    Sources,
    StrPath,
    Transform,
    UserHeaders,
)
from .._transfer.options import Options
from ._ray.work import spreading

__all__ = ["ingest"]


async def ingest(
    sources: Sources,
    dest: StrPath,
    *,
    address: str | None = None,
    workers: int | None = None,
    base_url: str | None = None,
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    concurrency: int = 16,
    segments: Segments = "auto",
    retry: RetryPolicy | None = None,
    headers: UserHeaders | None = None,
    engine: EngineName = "auto",
    if_exists: IfExists = "update",
    errors: Errors = "raise",
    keep_partial: bool = False,
    decompress: bool = False,
    decoder_memory: Size = "256MiB",
    extract: bool = False,
    transform: Transform | None = None,
    compress: Codec | None = None,
    quota: Size | None = None,
    min_free: MinFree = "auto",
    max_rate: Size | None = None,
    min_rate: Size | None = "1KiB",
    durable: bool = True,
    store_options: Mapping[str, Any] | None = None,
    progress: bool = False,
    on_event: OnEvent | None = None,
) -> Report:
    """``cleanstop.ingest``, spread over a running Ray cluster. Every node must have ``dest`` at the same path.

    There are ``workers`` actors, by default one on each node with CPUs, and each fetches ``concurrency`` files at
    once. ``quota`` and ``max_rate`` are for the whole run, and ``on_event`` is called here. A lost worker's files go
    to the others. There is no ``client``, since connections cannot be sent to another process, and no
    ``all_or_nothing``, since a worker that is cut off could still write into what was published.

    When cancelled, every live worker has removed its partial files before the cancellation leaves this call.
    """
    options = Options.from_kwargs(locals())
    async with spreading(sources, dest, options, address, workers, paced=False) as run:
        return await run.wait()
