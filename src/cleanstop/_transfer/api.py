"""``ingest``, ``ingesting``, ``download``, ``stream`` and ``upload``."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any

from .._backends.http.session import UserHeaders
from .._core.tasks import reraise
from .._core.units import Size
from .._disk.space.floor import MinFree
from .._disk.target import StrPath
from .._retry.policy import RetryPolicy
from .cache.api import Cache
from .download.work import Ingestion, is_bucket, single_file
from .options import Codec, EngineName, Errors, IfExists, OnEvent, Options, Segments, Transform
from .planning import names
from .planning.items import SourceLike, Sources, as_source
from .report import Report, Result
from .run import Run, Work, running


async def ingest(
    sources: Sources,
    dest: StrPath,
    *,
    marker: str | None = None,
    base_url: str | None = None,
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    concurrency: int = 16,
    segments: Segments = "auto",
    retry: RetryPolicy | None = None,
    client: Any = None,
    headers: UserHeaders | None = None,
    engine: EngineName = "auto",
    if_exists: IfExists = "update",
    errors: Errors = "raise",
    keep_partial: bool = False,
    keep_paths: bool = False,
    all_or_nothing: bool = False,
    allow_placeholders: bool = False,
    decompress: bool = False,
    decoder_memory: Size = "256MiB",
    extract: bool = False,
    transform: Transform | None = None,
    compress: Codec | None = None,
    cache: Cache | None = None,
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
    """Fetch ``sources`` into the folder ``dest``. Each file there is whole and verified, or is not there.

    ``sources`` is one, or an iterable or async iterable, of URLs, local files and folders, or ``Source``s.
    A local or cloud source may be a glob. ``include`` and ``exclude`` are ``fnmatch`` patterns for the names in
    ``dest``, in which ``*`` also matches ``/``; ``exclude`` wins, and matching nothing is an error.
    ``dest`` may be a prefix in a cloud store, which is written with no local copy; ``extract``, ``all_or_nothing``,
    ``keep_partial``, ``cache`` and ``quota`` then raise ``ValueError``.
    With ``marker``, the one source is a folder or prefix that ``upload`` wrote with that marker. Just the files that
    it lists are fetched, each verified; if it is missing, the run fails.
    With a ``cache``, each file is fetched once on this machine, and linked or copied from there.
    When a file fails, ``errors="raise"`` stops the rest and raises ``IngestError`` from its error;
    ``"continue"`` goes on and returns the report.

    When cancelled, writing stops at the next chunk. Whole files stay. Partial ones are gone, and all connections
    closed, before the cancellation leaves this call.
    """
    options = Options.from_kwargs(locals())
    return await finish(_ingestion(sources, dest, marker, options, keeps_all=True), options)


def ingesting(
    sources: Sources,
    dest: StrPath,
    *,
    marker: str | None = None,
    base_url: str | None = None,
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    concurrency: int = 16,
    segments: Segments = "auto",
    retry: RetryPolicy | None = None,
    client: Any = None,
    headers: UserHeaders | None = None,
    engine: EngineName = "auto",
    if_exists: IfExists = "update",
    errors: Errors = "raise",
    keep_partial: bool = False,
    keep_paths: bool = False,
    all_or_nothing: bool = False,
    allow_placeholders: bool = False,
    decompress: bool = False,
    decoder_memory: Size = "256MiB",
    extract: bool = False,
    transform: Transform | None = None,
    compress: Codec | None = None,
    cache: Cache | None = None,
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
) -> AbstractAsyncContextManager[Run]:
    """``ingest`` as it happens: ``async for result in run``, or ``await run.wait()``.

    Leaving the block stops what is unfinished. ``run.report`` is live and survives a cancellation.
    """
    options = Options.from_kwargs(locals())
    return running(_ingestion(sources, dest, marker, options, keeps_all=False), options, paced=True)


def _ingestion(sources: Sources, dest: StrPath, marker: str | None, options: Options, *, keeps_all: bool) -> Work:
    if is_bucket(dest):
        from .download.to_bucket import BucketIngestion

        return BucketIngestion(sources, dest, marker, options)
    if marker is None:
        return Ingestion(sources, dest, options, keeps_all=keeps_all)
    from .download.marked import MarkedIngestion

    return MarkedIngestion(sources, dest, marker, options, keeps_all=keeps_all)


async def download(
    source: SourceLike,
    path: StrPath,
    *,
    base_url: str | None = None,
    segments: Segments = "auto",
    retry: RetryPolicy | None = None,
    client: Any = None,
    headers: UserHeaders | None = None,
    engine: EngineName = "auto",
    if_exists: IfExists = "update",
    keep_partial: bool = False,
    allow_placeholders: bool = False,
    decompress: bool = False,
    decoder_memory: Size = "256MiB",
    extract: bool = False,
    transform: Transform | None = None,
    compress: Codec | None = None,
    cache: Cache | None = None,
    quota: Size | None = None,
    min_free: MinFree = "auto",
    max_rate: Size | None = None,
    min_rate: Size | None = "1KiB",
    durable: bool = True,
    store_options: Mapping[str, Any] | None = None,
    progress: bool = False,
    on_event: OnEvent | None = None,
) -> Result:
    """Fetch one source to the file or cloud object ``path``, as ``ingest`` would. Its error is raised as itself."""
    options = Options.from_kwargs(locals() | {"errors": "continue"})
    report = await finish(single_file(source, path, options), options)
    (result,) = report.done + report.skipped + report.failed
    if result.error is not None:
        reraise(result.error)
    return result


def stream(
    source: SourceLike,
    *,
    base_url: str | None = None,
    retry: RetryPolicy | None = None,
    client: Any = None,
    headers: UserHeaders | None = None,
    engine: EngineName = "auto",
    allow_placeholders: bool = False,
    decompress: bool = False,
    decoder_memory: Size = "256MiB",
    transform: Transform | None = None,
    compress: Codec | None = None,
    max_rate: Size | None = None,
    min_rate: Size | None = "1KiB",
    store_options: Mapping[str, Any] | None = None,
    progress: bool = False,
    on_event: OnEvent | None = None,
) -> AbstractAsyncContextManager[AsyncIterator[bytes]]:
    """A source's bytes as they arrive, resumed unseen when a connection breaks. Leaving the block closes it.

    Bytes cannot be taken back, so it raises ``SourceChanged`` where a file would start again, and
    ``ChecksumError`` after the last chunk: trust what you made of them only when the loop has ended.
    """
    options = Options.from_kwargs(locals())
    from .download.streaming import streaming

    return streaming(names.resolve(as_source(source), options.base_url), options)


async def upload(
    path: StrPath,
    url: StrPath,
    *,
    marker: str | None = None,
    delete: bool = False,
    dry_run: bool = False,
    keep_partial: bool = False,
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    concurrency: int = 16,
    retry: RetryPolicy | None = None,
    client: Any = None,
    headers: UserHeaders | None = None,
    engine: EngineName = "auto",
    if_exists: IfExists = "update",
    errors: Errors = "raise",
    min_free: MinFree = "auto",
    max_rate: Size | None = None,
    min_rate: Size | None = "1KiB",
    durable: bool = True,
    store_options: Mapping[str, Any] | None = None,
    progress: bool = False,
    on_event: OnEvent | None = None,
) -> Report:
    """Send a file, or a folder's contents, to a cloud store, an HTTP ``PUT`` URL or a local path.

    ``path`` may be a glob, and ``include`` and ``exclude`` choose files by their relative names, as in ``ingest``.
    A file is skipped only if the other side has its checksum. ``marker`` names a manifest of sizes and checksums
    that is written last, so that readers can tell a whole upload; an earlier one goes before anything changes.

    ``delete`` removes the target's files that the folder ``path`` lacks, but only once everything is sent, and none
    that ``include`` or ``exclude`` leave out. An empty folder is then an error. ``dry_run`` changes nothing, and fills
    the report's ``would_send`` (which counts files that may be skipped) and ``would_delete``.

    A cancelled or failed upload leaves no partial object and no multipart upload. It waits up to 10 s for the store
    to agree to that, then warns. With ``keep_partial``, a multipart upload to S3 or GCS stays,
    and the next run resumes it.
    """
    options = Options.from_kwargs(locals() | {"allow_placeholders": True})  # the files are the user's own
    from .upload.work import Upload

    work = Upload(path, url, marker, options, delete=delete)
    if dry_run:
        return await work.preview()
    async with running(work, options, paced=False) as run:
        if delete:
            run.report.deleted = work.deleted
        return await run.wait()


async def finish(work: Work, options: Options) -> Report:
    async with running(work, options, paced=False) as run:
        return await run.wait()
