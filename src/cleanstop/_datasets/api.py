"""``ingest``, ``ingesting``, ``download``, ``stream`` and ``upload``."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any

from .._cache.api import Cache
from .._core.units import Size
from .._disk.floor import MinFree
from .._disk.target import StrPath
from .._retry.policy import RetryPolicy
from .._stores.allow import Allow
from .._stores.http.session import UserHeaders
from .._stores.registry import EngineName
from .._transfer.planning.items import SourceLike, Sources
from .._transfer.report import Report, Result
from .._transfer.settings import Codec, Errors, IfExists, OnEvent, Segments, Transform
from .._transfer.transfers import Run
from . import calls
from .reply import Reply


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
    """Download files into a folder. Each file there is complete and verified, or is not there.

    Transient errors are retried, broken transfers are resumed, and a second run skips the files that are up to date.

    When cancelled, writing stops at the next chunk. Complete files stay. Partial files are removed (unless
    ``keep_partial``) and all connections are closed before the cancellation leaves this call.

    Args:
        sources: A URL, a local file or folder, or a ``Source``; or an iterable or async iterable of them. A cloud URL
            that ends in ``/`` is a prefix, ``shard-{000..127}.tar`` is a range, and all but HTTP URLs may be globs.
        dest: The folder, which is created if needed. It may be a prefix in a cloud store, which is written with no
            local copy; ``extract``, ``all_or_nothing``, ``keep_partial``, ``cache`` and ``quota`` are then refused.
        marker: The name of the manifest that ``upload`` wrote into the one folder or prefix in ``sources``. Only the
            files that it lists are fetched, each verified. If it is missing, the run fails.
        base_url: The URL or local folder that relative sources are joined to. Files keep their paths below it.
        include: One or more ``fnmatch`` patterns. Only files whose names in ``dest`` match one are fetched. ``*`` also
            matches ``/``. Matching nothing is an error.
        exclude: Patterns for files to leave out, even if ``include`` matches them.
        concurrency: The most files to transfer at once.
        segments: The most connections for one large file. ``"auto"`` adds them, up to 12, while that is faster.
        retry: The policy for each file, such as ``retrying(attempts=3)``. Its ``timeout`` limits one file. By default
            it is inherited from the enclosing ``retrying()`` block, or else is the default policy.
        client: Your own ``httpx.AsyncClient`` (or httpx2's), which sends every HTTP request and is left open.
        headers: Request headers, or a function, sync or async, that returns them for each request. They are sent only
            to the origins that you named, never to where a redirect, a mirror or a server's manifest leads.
        trusted_hosts: Further hosts that may have ``headers``, the ``client``'s login and that in ``store_options``,
            as patterns such as ``"*.example.com"``.
        allow: An ``Allow``, for URLs that you do not trust. Each source must then be one HTTP URL that leads only to
            public addresses, or it fails with ``NotAllowed``.
        engine: The HTTP library, if there is no ``client``. ``"fast"`` is libcurl, which needs the ``fast`` extra.
            ``"auto"`` uses it if it can, and else ``"httpx"``.
        if_exists: What to do with a file that is already in ``dest``. ``"update"`` fetches it unless it is up to date,
            ``"skip"`` keeps it unchecked, ``"overwrite"`` always fetches it, and ``"error"`` fails it.
        errors: What to do when a file fails. ``"raise"`` stops the others and raises ``IngestError``. ``"continue"``
            fetches the others, and lists the failure in ``report.failed``.
        keep_partial: Keep unfinished files under hidden names. The next run resumes them, with or without it.
        keep_paths: Save each remote source under its URL's whole path, and not only the last part.
        server_names: Name each HTTP source that has no ``path`` by its ``Content-Disposition``, or else by the URL
            that it redirects to. That takes one more request for each, before any is fetched.
        delete: Once every file is in, remove what an earlier run fetched from these sources and they no longer have,
            within ``include`` and ``exclude``. What you added or changed stays. It cannot be combined with
            ``all_or_nothing`` or several ranks.
        write_manifest: A local file in which to record each source's URL, name, size and SHA-256, once every file is
            in. ``read_manifest`` reads it. It needs a local ``dest`` and one rank.
        all_or_nothing: Download into a temp folder, and rename it to ``dest`` once every file has arrived. It cannot be
            combined with ``keep_partial`` or several ranks.
        allow_placeholders: Accept a web page, an error message or a Git LFS pointer that arrives in place of a file.
        decompress: Decompress files by their suffix (``.gz``, ``.bz2``, ``.xz``, ``.zst``, ``.br``, ``.sz``), and drop
            that suffix. Other files are saved as they are.
        decoder_memory: The most memory that decompressing one file may use.
        extract: Unpack each zip or tar archive into a folder, which appears complete or not at all.
        name_encoding: The encoding of the names in a zip that does not say, such as ``"cp932"``. By default cp437.
        transform: A function that takes a file's chunks as an async iterator of bytes, and yields the bytes to save. It
            runs on the event loop, after ``decompress``.
        compress: Compress each file with this codec, and add its suffix. It cannot be combined with ``extract``.
        cache: A ``Cache``. Each file is then downloaded once on this machine, and cloned or copied from there.
        max_bytes: The most bytes of one file, before and after each of ``decompress``, ``transform``, ``compress`` and
            ``extract``. A larger one fails with ``SpaceError``: at once, if its size is announced.
        quota: The most bytes that this run may write and keep, such as ``"50GB"``.
        min_free: The free space to leave on the disk, as for ``atomic_write``. ``None`` turns the check off.
        max_rate: The most bytes a second, for all files together.
        min_rate: A connection that brings fewer bytes a second than this, over 30 s, is dropped and retried. ``None``
            waits for ever.
        durable: Sync each file before it gets its name, and each folder at the end, so that they survive a power cut.
        store_options: Settings for a cloud store or an fsspec filesystem, such as ``{"skip_signature": True}``.
        rank: Which share of the files this process fetches, counting from 0.
        world_size: The number of processes that share the files. Each file is in exactly one share.
        progress: Show a progress bar on stderr.
        on_event: A function, sync or async, that is called with each ``Event``. If it raises, the run stops.

    Returns:
        A ``Report`` with a ``Result`` for each file.

    Raises:
        IngestError: A file failed, with ``errors="raise"``. The file's error is the ``__cause__``, and ``report`` lists
            what was kept.
        TypeError: An argument has the wrong type.
        ValueError: An argument has a wrong value, or two cannot be combined.

    Examples:
        ```python
        report = await ingest("https://example.com/shard-{000..003}.tar", "data", progress=True)
        print(len(report.done), "fetched,", len(report.skipped), "up to date")
        ```
    """
    return await calls.ingest(locals())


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
) -> AbstractAsyncContextManager[Run]:
    """Download files as ``ingest`` does, and get each result as soon as it is ready.

    The block gives a ``Run``. Iterate over it, or call its ``wait()``. Leaving the block in any way, cancellation
    included, stops the unfinished files and removes their partial files. Complete files stay, and ``run.report`` lists
    them.

    Args:
        sources: As for ``ingest``.
        dest: As for ``ingest``.
        marker: As for ``ingest``.
        base_url: As for ``ingest``.
        include: As for ``ingest``.
        exclude: As for ``ingest``.
        concurrency: As for ``ingest``.
        segments: As for ``ingest``.
        retry: As for ``ingest``.
        client: As for ``ingest``.
        headers: As for ``ingest``.
        trusted_hosts: As for ``ingest``.
        allow: As for ``ingest``.
        engine: As for ``ingest``.
        if_exists: As for ``ingest``.
        errors: As for ``ingest``.
        keep_partial: As for ``ingest``.
        keep_paths: As for ``ingest``.
        server_names: As for ``ingest``.
        delete: As for ``ingest``.
        write_manifest: As for ``ingest``.
        all_or_nothing: As for ``ingest``.
        allow_placeholders: As for ``ingest``.
        decompress: As for ``ingest``.
        decoder_memory: As for ``ingest``.
        extract: As for ``ingest``.
        name_encoding: As for ``ingest``.
        transform: As for ``ingest``.
        compress: As for ``ingest``.
        cache: As for ``ingest``.
        max_bytes: As for ``ingest``.
        quota: As for ``ingest``.
        min_free: As for ``ingest``.
        max_rate: As for ``ingest``.
        min_rate: As for ``ingest``.
        durable: As for ``ingest``.
        store_options: As for ``ingest``.
        rank: As for ``ingest``.
        world_size: As for ``ingest``.
        progress: As for ``ingest``.
        on_event: As for ``ingest``.

    Raises:
        IngestError: A file failed, with ``errors="raise"``.
        TypeError: An argument has the wrong type.
        ValueError: An argument has a wrong value, or two cannot be combined.

    Examples:
        ```python
        async with ingesting(["a.csv", "b.csv"], "data", base_url="https://example.com/") as run:
            async for result in run:
                print(result.path, run.progress.files_done)
        ```
    """
    return calls.ingesting(locals())


async def download(
    source: SourceLike,
    path: StrPath,
    *,
    base_url: str | None = None,
    segments: Segments = "auto",
    retry: RetryPolicy | None = None,
    client: Any = None,
    headers: UserHeaders | None = None,
    trusted_hosts: str | Iterable[str] | None = None,
    allow: Allow | None = None,
    engine: EngineName = "auto",
    if_exists: IfExists = "update",
    keep_partial: bool = False,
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
    progress: bool = False,
    on_event: OnEvent | None = None,
) -> Result:
    """Download one file, with the retries, resuming and checks of ``ingest``.

    After an error or a cancellation, ``path`` holds what it held before or the complete new file. No partial file is
    left, unless ``keep_partial``.

    Args:
        source: A URL, a local file or a ``Source``. Use a ``Source`` to give a checksum or mirrors.
        path: The file to write, or a cloud object's URL. With ``extract``, the folder to unpack into.
        extract: Unpack the source into the folder ``path``. A source that is not an archive is an error.
        name_encoding: As for ``ingest``.
        compress: Compress the file with this codec. No suffix is added to ``path``.
        base_url: As for ``ingest``.
        segments: As for ``ingest``.
        retry: As for ``ingest``.
        client: As for ``ingest``.
        headers: As for ``ingest``.
        trusted_hosts: As for ``ingest``.
        allow: As for ``ingest``.
        engine: As for ``ingest``.
        if_exists: As for ``ingest``.
        keep_partial: As for ``ingest``.
        allow_placeholders: As for ``ingest``.
        decompress: As for ``ingest``.
        decoder_memory: As for ``ingest``.
        transform: As for ``ingest``.
        cache: As for ``ingest``.
        max_bytes: As for ``ingest``.
        quota: As for ``ingest``.
        min_free: As for ``ingest``.
        max_rate: As for ``ingest``.
        min_rate: As for ``ingest``.
        durable: As for ``ingest``.
        store_options: As for ``ingest``.
        progress: As for ``ingest``.
        on_event: As for ``ingest``.

    Returns:
        The file's ``Result``, whose ``status`` is ``"done"`` or ``"skipped"``.

    Raises:
        SourceError: The source cannot be read. ``status`` has the HTTP status, if there was one.
        SourceChanged: The source kept changing during the download.
        ChecksumError: The checksum or size is not the expected one.
        SpaceError: The file does not fit in ``max_bytes``, ``quota``, ``min_free`` or the disk.
        OSError: ``path`` cannot be written, or it exists and ``if_exists="error"``.

    Examples:
        ```python
        result = await download("https://example.com/model.bin", "models/latest.bin")
        print(result.size, result.checksum)
        ```
    """
    return await calls.download(locals())


def stream(
    source: SourceLike,
    *,
    base_url: str | None = None,
    retry: RetryPolicy | None = None,
    client: Any = None,
    headers: UserHeaders | None = None,
    trusted_hosts: str | Iterable[str] | None = None,
    allow: Allow | None = None,
    engine: EngineName = "auto",
    allow_placeholders: bool = False,
    decompress: bool = False,
    decoder_memory: Size = "256MiB",
    transform: Transform | None = None,
    compress: Codec | None = None,
    max_bytes: Size | None = None,
    max_rate: Size | None = None,
    min_rate: Size | None = "1KiB",
    store_options: Mapping[str, Any] | None = None,
    progress: bool = False,
    on_event: OnEvent | None = None,
) -> AbstractAsyncContextManager[Reply]:
    """Read a source's bytes as they arrive, without saving them. A broken connection is resumed.

    Entering the block sends the request and waits for the first bytes, so that is where a 404 is raised. The block
    gives a ``Reply``: iterate over it for the chunks. Leaving it in any way, cancellation included, closes the
    connection. The checksum can be checked only after the last chunk, so do not trust what you made of the bytes until
    the loop has ended.

    Args:
        source: A URL, a local file or a ``Source``.
        base_url: As for ``ingest``.
        retry: As for ``ingest``.
        client: As for ``ingest``.
        headers: As for ``ingest``.
        trusted_hosts: As for ``ingest``.
        allow: As for ``ingest``.
        engine: As for ``ingest``.
        allow_placeholders: As for ``ingest``.
        decompress: As for ``ingest``.
        decoder_memory: As for ``ingest``.
        transform: As for ``ingest``.
        compress: As for ``ingest``.
        max_bytes: As for ``ingest``.
        max_rate: As for ``ingest``.
        min_rate: As for ``ingest``.
        store_options: As for ``ingest``.
        progress: As for ``ingest``.
        on_event: As for ``ingest``.

    Raises:
        SourceError: The source cannot be read.
        SourceChanged: The transfer would have to start again, after some chunks were handed out.
        ChecksumError: After the last chunk, if the checksum or size is not the expected one.
        SpaceError: It is larger than ``max_bytes``. No byte beyond that is handed out.

    Examples:
        ```python
        async with stream("https://example.com/train.csv") as chunks:
            async for line in lines(chunks):
                print(line)
        ```
    """
    return calls.stream(locals())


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
    trusted_hosts: str | Iterable[str] | None = None,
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
    """Upload a file, or a folder's contents, to a cloud store, an HTTP ``PUT`` URL or a local path.

    After an error or a cancellation, the files that had arrived stay, and there is no partial object. Unfinished
    multipart uploads are aborted; if the store does not confirm that within 10 s, there is a ``RuntimeWarning``.

    Args:
        path: A local file, folder or glob.
        url: The target. A folder's contents go beneath it. A single file goes to ``url`` itself, or keeps its name if
            ``url`` ends in ``/``.
        marker: The name of a manifest of sizes and checksums to write last, so that readers can tell that the upload is
            complete. An earlier one is removed before anything else changes.
        delete: Once everything is sent, remove the target's files that the folder ``path`` lacks, except those that
            ``include`` or ``exclude`` leave out. An empty folder is then an error.
        dry_run: Change nothing, and fill the report's ``would_send`` and ``would_delete``.
        keep_partial: Keep an unfinished multipart upload to S3 or GCS, for the next run with this option to resume.
        include: As for ``ingest``, matched against the files' relative names.
        if_exists: As for ``ingest``. ``"update"`` skips a file only if the target has the same checksum.
        exclude: As for ``ingest``.
        concurrency: As for ``ingest``.
        retry: As for ``ingest``.
        client: As for ``ingest``.
        headers: As for ``ingest``.
        trusted_hosts: As for ``ingest``.
        engine: As for ``ingest``.
        errors: As for ``ingest``.
        min_free: As for ``ingest``.
        max_rate: As for ``ingest``.
        min_rate: As for ``ingest``.
        durable: As for ``ingest``.
        store_options: As for ``ingest``.
        progress: As for ``ingest``.
        on_event: As for ``ingest``.

    Returns:
        A ``Report`` with a ``Result`` for each file.

    Raises:
        IngestError: A file failed, with ``errors="raise"``. The file's error is the ``__cause__``.
        TypeError: An argument has the wrong type.
        ValueError: An argument has a wrong value, or two cannot be combined.

    Examples:
        ```python
        await upload("checkpoint", "s3://bucket/run/step-100/", marker="DONE")
        ```
    """
    return await calls.upload(locals())
