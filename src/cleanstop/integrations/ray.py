"""``ingest`` on a Ray cluster. Needs ``cleanstop[ray]``, on the driver and on every node."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from .. import (
    Allow,
    Cache,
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
from .._transfer.transfers import finish
from ._ray.work import spreading

__all__ = ["ingest"]


async def ingest(
    sources: Sources,
    dest: StrPath,
    *,
    address: str | None = None,
    workers: int | None = None,
    marker: str | None = None,
    base_url: str | None = None,
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    concurrency: int = 16,
    segments: Segments = "auto",
    retry: RetryPolicy | None = None,
    client: Any = None,
    headers: UserHeaders | None = None,
    trusted_hosts: str | Iterable[str] | None = None,
    allow: Allow | None = None,
    engine: EngineName = "auto",
    if_exists: IfExists = "update",
    errors: Errors = "raise",
    keep_partial: bool = False,
    keep_paths: bool = False,
    server_names: bool = False,
    delete: bool = False,
    write_manifest: StrPath | None = None,
    all_or_nothing: bool = False,
    allow_placeholders: bool = False,
    decompress: bool = False,
    decoder_memory: Size = "256MiB",
    extract: bool = False,
    name_encoding: str | None = None,
    transform: Transform | None = None,
    compress: Codec | None = None,
    cache: Cache | None = None,
    max_bytes: Size | None = None,
    quota: Size | None = None,
    min_free: MinFree = "auto",
    max_rate: Size | None = None,
    min_rate: Size | None = "1KiB",
    durable: bool = True,
    store_options: Mapping[str, Any] | None = None,
    rank: int = 0,
    world_size: int = 1,
    progress: bool = False,
    on_event: OnEvent | None = None,
) -> Report:
    """Download files as ``cleanstop.ingest`` does, spread over a running Ray cluster. It works on asyncio only.

    If a worker is lost, the others take over its files. When cancelled, every live worker has removed its partial files
    before the cancellation leaves this call.

    ``retry``, ``headers``, ``transform`` and ``store_options`` are pickled, so their functions run on the workers.

    Args:
        sources: As for ``cleanstop.ingest``. A local source must be at the same path on every node.
        dest: A folder that every node has at the same path.
        address: ``"HOST:PORT"`` or ``"auto"``. By default, the cluster that this process is connected to, or else
            ``"auto"``. No cluster is started, and the process stays connected.
        workers: The number of actors, spread over the nodes that have CPUs. By default one on each. They reserve no
            CPU.
        concurrency: The most files at once on each worker.
        quota: The most bytes for all workers' finished files. An unfinished file counts only on its own worker, so the
            disk may briefly hold more.
        max_rate: The most bytes a second for the whole run, split evenly between the workers.
        on_event: Called in this process with each ``Event``. A file has about five ``"progress"`` events a second.
        cache: Each worker uses the folder of that path on its own node.
        client: Must be ``None``, since connections cannot be sent to another process.
        all_or_nothing: Must be false, since a worker that is cut off could still write after the folder is published.
        marker: As for ``cleanstop.ingest``.
        base_url: As for ``cleanstop.ingest``.
        include: As for ``cleanstop.ingest``.
        exclude: As for ``cleanstop.ingest``.
        segments: As for ``cleanstop.ingest``.
        retry: As for ``cleanstop.ingest``.
        headers: As for ``cleanstop.ingest``.
        trusted_hosts: As for ``cleanstop.ingest``.
        allow: As for ``cleanstop.ingest``.
        engine: As for ``cleanstop.ingest``.
        if_exists: As for ``cleanstop.ingest``.
        errors: As for ``cleanstop.ingest``.
        keep_partial: As for ``cleanstop.ingest``.
        keep_paths: As for ``cleanstop.ingest``.
        server_names: As for ``cleanstop.ingest``.
        delete: As for ``cleanstop.ingest``.
        write_manifest: As for ``cleanstop.ingest``.
        allow_placeholders: As for ``cleanstop.ingest``.
        rank: As for ``cleanstop.ingest``.
        world_size: As for ``cleanstop.ingest``.
        decompress: As for ``cleanstop.ingest``.
        decoder_memory: As for ``cleanstop.ingest``.
        extract: As for ``cleanstop.ingest``.
        name_encoding: As for ``cleanstop.ingest``.
        transform: As for ``cleanstop.ingest``.
        compress: As for ``cleanstop.ingest``.
        max_bytes: As for ``cleanstop.ingest``.
        min_free: As for ``cleanstop.ingest``.
        min_rate: As for ``cleanstop.ingest``.
        durable: As for ``cleanstop.ingest``.
        store_options: As for ``cleanstop.ingest``.
        progress: As for ``cleanstop.ingest``.

    Returns:
        A ``Report`` of all workers' files.

    Raises:
        IngestError: A file failed, with ``errors="raise"``.
        CleanstopError: Every worker was lost. Complete files stay, so run it again.

    Examples:
        ```python
        report = await ingest("s3://bucket/dataset/", "/mnt/shared/data", workers=2)
        ```
    """
    return await finish(spreading(sources, dest, marker, dict(locals()), address, workers))
