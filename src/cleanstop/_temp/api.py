"""The async temp files. When a block is left, in any way, no thread still writes and no handle is open."""

from __future__ import annotations

import math
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from pathlib import Path
from typing import Any, overload

import anyio

from .._core import units
from .._core.contexts import asynccontextmanager
from .._core.threads import entered_in_thread, run_io
from .._core.units import Size
from .._disk.floor import MinFree
from .._disk.handles import BinaryMode, Handle, OpenMode, TempBinaryMode, TempTextMode, TextMode
from .._disk.sweep import SweepResult, sweep_folder
from .._disk.target import StrPath, cloud_url
from . import blocking
from .blocking import temp_root
from .files import AsyncBinaryFile, AsyncTextFile, wrap


@asynccontextmanager
async def opened(context: AbstractContextManager[Handle]) -> AsyncIterator[Any]:
    file = None
    try:
        async with entered_in_thread(context) as handle:
            file = wrap(handle)
            yield file
            if file._write_buffer.has_unstarted_call:  # a task that was cancelled just now has yet to hear of it
                await anyio.lowlevel.checkpoint()
    finally:
        if file is not None:
            file._write_buffer.forget_calls()


@overload
def temp_file(
    mode: TempBinaryMode = "w+b",
    *,
    dir: StrPath | None = None,
    prefix: str = "",
    suffix: str = "",
    permissions: int | None = None,
    spool: Size | None = None,
    max_bytes: Size | None = None,
    min_free: MinFree = "auto",
    delete: bool = True,
) -> AbstractAsyncContextManager[AsyncBinaryFile]: ...
@overload
def temp_file(
    mode: TempTextMode,
    *,
    dir: StrPath | None = None,
    prefix: str = "",
    suffix: str = "",
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    permissions: int | None = None,
    spool: Size | None = None,
    max_bytes: Size | None = None,
    min_free: MinFree = "auto",
    delete: bool = True,
) -> AbstractAsyncContextManager[AsyncTextFile]: ...
def temp_file(
    mode: str = "w+b",
    *,
    dir: StrPath | None = None,
    prefix: str = "",
    suffix: str = "",
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    permissions: int | None = None,
    spool: Size | None = None,
    max_bytes: Size | None = None,
    min_free: MinFree = "auto",
    delete: bool = True,
) -> AbstractAsyncContextManager[Any]:
    """Create a private temp file at ``f.path``, and delete it when the ``async with`` block ends.

    To keep it, call ``await f.commit(dest)`` or pass ``delete=False``. After an error or a cancellation the file is
    closed and deleted.

    Args:
        mode: ``"w"``, ``"w+"`` or ``"r+"``, with ``"b"`` for bytes. The file starts empty in each.
        dir: Where to make it. By default the system's temp folder.
        prefix: Text to put in its name, after the part that cleanstop generates.
        suffix: The end of its name, such as ``".csv"``.
        encoding: For a text mode. UTF-8 by default.
        errors: For a text mode, as in ``open``.
        newline: For a text mode, as in ``open``.
        permissions: Its mode, also once committed. By default ``0o600``.
        spool: Keep it in memory until it is larger than this, such as ``"1MiB"``, or until ``rollover()``.
        max_bytes: A write past this size raises ``SpaceError``.
        min_free: A write that would leave less free on the disk raises ``SpaceError``. ``None`` turns this off.
        delete: If false and the block ends cleanly, the file stays at ``f.path``, and is yours to delete.

    Raises:
        SpaceError: A limit was passed, or the disk is full. The file is deleted.
        OSError: ``dir`` is missing or cannot be written to.

    Examples:
        ```python
        async with temp_file("w", suffix=".csv") as f:
            await f.write("id,label\\n")
            await f.flush()  # now another program can read f.path
        ```
    """
    context = blocking.temp_file(
        OpenMode(mode, encoding, errors, newline),
        dir,
        prefix=prefix,
        suffix=suffix,
        permissions=permissions,
        spool=spool,
        max_bytes=max_bytes,
        min_free=min_free,
        delete=delete,
    )
    return opened(context)


def atomic_path(
    path: StrPath, *, overwrite: bool = True, durable: bool = True, permissions: int | None = None
) -> AbstractAsyncContextManager[Path]:
    """Give a temp path to write to, and move that file to ``path`` if the ``async with`` block ends cleanly.

    It is for code that wants a path and not a file object. An error or a cancellation in the block deletes the temp
    file and leaves the old one.

    Run a blocking writer with ``run_in_thread``, so that it has ended before the clean-up starts.

    Args:
        path: The final name. If it is a link, its target is replaced.
        overwrite: If false, an existing file raises ``FileExistsError``.
        durable: Sync the file before the rename, and its folder after it.
        permissions: Its mode, such as ``0o600``. By default the one that the writer chose, else the old file's.

    Raises:
        FileExistsError: ``path`` exists, and ``overwrite`` is false.
        OSError: The block wrote nothing at the temp path, or left other files beside it.

    Examples:
        ```python
        async with atomic_path("model.bin") as tmp:
            await run_in_thread(tmp.write_bytes, b"weights")
        ```
    """
    return entered_in_thread(blocking.atomic_path(path, overwrite=overwrite, durable=durable, permissions=permissions))


def atomic_dir(
    path: StrPath, *, overwrite: bool = False, durable: bool = True, permissions: int | None = None
) -> AbstractAsyncContextManager[Path]:
    """Give an empty temp folder, and rename it to ``path`` if the ``async with`` block ends cleanly.

    An error or a cancellation in the block deletes the temp folder, and leaves ``path`` as it was.

    Args:
        path: The final name.
        overwrite: If true, an existing folder is replaced with all that is in it. Else it raises ``FileExistsError``.
        durable: Sync its content before the rename, and its parent after it.
        permissions: Its mode, such as ``0o700``. By default the old folder's, or what the umask allows. A ``chmod``
            in the block is kept.

    Raises:
        FileExistsError: ``path`` exists, and ``overwrite`` is false.
        OSError: ``path`` is the current folder, a parent of it or a mount point, or its parent is missing.

    Examples:
        ```python
        async with atomic_dir("export") as folder:
            await run_in_thread((folder / "config.json").write_text, "{}")
        ```
    """
    return entered_in_thread(blocking.atomic_dir(path, overwrite=overwrite, durable=durable, permissions=permissions))


def temp_dir(
    *, dir: StrPath | None = None, prefix: str = "", suffix: str = "", permissions: int | None = None
) -> AbstractAsyncContextManager[Path]:
    """Create a private temp folder, and delete it and its contents when the ``async with`` block ends.

    It is also deleted after an error or a cancellation.

    Args:
        dir: Where to make it. By default the system's temp folder.
        prefix: Text to put in its name, after the part that cleanstop generates.
        suffix: The end of its name.
        permissions: Its mode. By default ``0o700``.

    Raises:
        OSError: ``dir`` is missing or cannot be written to. ``SpaceError`` if the disk is full.
    """
    return entered_in_thread(blocking.temp_dir(dir, prefix=prefix, suffix=suffix, permissions=permissions))


@overload
def atomic_write(
    path: StrPath,
    mode: BinaryMode = "wb",
    *,
    overwrite: bool = True,
    durable: bool = True,
    permissions: int | None = None,
    max_bytes: Size | None = None,
    min_free: MinFree = "auto",
    store_options: Mapping[str, Any] | None = None,
) -> AbstractAsyncContextManager[AsyncBinaryFile]: ...
@overload
def atomic_write(
    path: StrPath,
    mode: TextMode,
    *,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    overwrite: bool = True,
    durable: bool = True,
    permissions: int | None = None,
    max_bytes: Size | None = None,
    min_free: MinFree = "auto",
    store_options: Mapping[str, Any] | None = None,
) -> AbstractAsyncContextManager[AsyncTextFile]: ...
def atomic_write(
    path: StrPath,
    mode: str = "wb",
    *,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    overwrite: bool = True,
    durable: bool = True,
    permissions: int | None = None,
    max_bytes: Size | None = None,
    min_free: MinFree = "auto",
    store_options: Mapping[str, Any] | None = None,
) -> AbstractAsyncContextManager[Any]:
    """Write a file whole or not at all: it gets the name ``path`` only if the ``async with`` block ends cleanly.

    An error or a cancellation in the block deletes what was written and leaves the old file.

    A cancellation can also arrive just after the rename. ``f.committed`` is then true.

    Args:
        path: The final name. If it is a link, its target is replaced. An ``s3://``, ``gs://`` or ``az://`` URL is
            sent as it is written, with no local copy; that file cannot seek or be read.
        mode: ``"w"``, ``"wb"``, ``"w+"`` or ``"w+b"``.
        encoding: For a text mode. UTF-8 by default.
        errors: For a text mode, as in ``open``.
        newline: For a text mode, as in ``open``.
        overwrite: If false, an existing file raises ``FileExistsError``.
        durable: Sync the file before the rename, and its folder after it.
        permissions: Its mode, such as ``0o600``. By default the old file's, or what the umask allows. A ``chmod``
            in the block is kept.
        max_bytes: A write past this size raises ``SpaceError``.
        min_free: A write that would leave less free on the disk raises ``SpaceError``. ``None`` turns this off.
        store_options: For a cloud URL, the store's endpoint and credentials, as in ``ingest``.

    Raises:
        FileExistsError: ``path`` exists, and ``overwrite`` is false.
        SpaceError: A limit was passed, or the disk is full.
        SourceError: The store refused, or could not be reached.

    Examples:
        ```python
        async with atomic_write("metrics.json", "w") as f:
            await f.write('{"loss": 0.93}')
        ```
    """
    url = cloud_url(path)
    if url:
        from .objects import async_file

        how = OpenMode(mode, encoding, errors, newline)
        return async_file(url, how, overwrite, permissions, max_bytes, store_options)
    context = blocking.atomic_write(
        path,
        OpenMode(mode, encoding, errors, newline),
        overwrite=overwrite,
        durable=durable,
        permissions=permissions,
        max_bytes=max_bytes,
        min_free=min_free,
    )
    return opened(context)


async def sweep(
    dir: StrPath | None = None,
    *,
    older_than: units.Duration | None = None,
    partials: bool = False,
    dry_run: bool = False,
) -> SweepResult:
    """Remove the temp files that killed or crashed processes left.

    If a process died while ``atomic_dir`` was replacing a folder, the old folder is put back. A cancellation stops the
    sweep between entries.

    Args:
        dir: The folder to search, with all beneath it. By default the top of the system's temp folder.
        older_than: Also remove what other hosts and containers left, once nothing in it has changed for this long
            (seconds or a ``timedelta``). Their owners cannot be checked. A process seen to be alive keeps its files.
        partials: Also remove what ``keep_partial`` kept.
        dry_run: Remove nothing, and return what would go.

    Returns:
        The removed paths. Its ``kept`` has the temp files that stay, each with the reason.

    Raises:
        OSError: ``dir`` cannot be read. A file that cannot be removed only gives a ``RuntimeWarning``.
    """
    age = math.inf if older_than is None else units.seconds(older_than, "older_than")
    return await run_io(
        lambda: sweep_folder(temp_root(dir), recursive=dir is not None, age=age, partials=partials, dry_run=dry_run)
    )
