"""The async temp files. When a block is left, in any way, no thread still writes and no handle is open."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from pathlib import Path
from typing import Any, overload

import anyio

from .._core.contexts import asynccontextmanager
from .._core.threads.calls import entered_in_thread
from .._core.units import Size
from .._disk.files.handle import Handle
from .._disk.files.modes import OpenMode, TempBinaryMode, TempTextMode
from .._disk.space.floor import MinFree
from .._disk.target import StrPath
from . import blocking
from .files import AsyncBinaryFile, AsyncTextFile, wrap


@asynccontextmanager
async def opened(context: AbstractContextManager[Handle]) -> AsyncIterator[Any]:
    file = None
    try:
        async with entered_in_thread(context) as handle:
            yield (file := wrap(handle))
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
) -> AbstractAsyncContextManager[Any]:
    """A private file at ``f.path``, deleted when the block ends unless ``await f.commit(dest)`` moved it.

    Args:
        mode: ``"w"``, ``"w+"`` or ``"r+"``, with ``"b"`` for bytes. The file starts empty in each.
        dir: Where to make it. By default the system's temp folder.
        prefix: Text for its name, after cleanstop's own part.
        suffix: The end of its name, such as ``".csv"``.
        encoding: For a text mode. UTF-8 by default.
        errors: For a text mode, as in ``open``.
        newline: For a text mode, as in ``open``.
        permissions: Its mode, also once committed. By default ``0o600``, and once committed that of the file it
            replaces, or what the umask allows.
        spool: Keep it in memory until it is larger than this, such as ``"1MiB"``, or until ``rollover()``.
        max_bytes: A write past this size raises ``SpaceError``.
        min_free: A write that would leave less free on the disk raises ``SpaceError``. ``None`` turns this off.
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
    )
    return opened(context)


def atomic_path(
    path: StrPath, *, overwrite: bool = True, durable: bool = True, permissions: int | None = None
) -> AbstractAsyncContextManager[Path]:
    """An unused path with the same file name. The file written there replaces ``path`` if the block ends cleanly.

    Run a blocking writer with ``run_in_thread``, so that it has ended before the clean-up starts.

    Args:
        path: The final name. If it is a link, its target is replaced.
        overwrite: If false, an existing file raises ``FileExistsError``.
        durable: Sync the file before the rename, and its folder after it.
        permissions: Its mode, such as ``0o600``. By default the one that the writer chose, else the old file's.
    """
    return entered_in_thread(blocking.atomic_path(path, overwrite=overwrite, durable=durable, permissions=permissions))


def atomic_dir(
    path: StrPath, *, overwrite: bool = False, durable: bool = True, permissions: int | None = None
) -> AbstractAsyncContextManager[Path]:
    """An empty folder that takes the name ``path`` if the block ends cleanly, and is deleted otherwise.

    Args:
        path: The final name.
        overwrite: If true, an existing folder is replaced with all that is in it. Else it raises ``FileExistsError``.
        durable: Sync its content before the rename, and its parent after it.
        permissions: Its mode, such as ``0o700``. By default the old folder's, or what the umask allows. A ``chmod``
            in the block is kept.
    """
    return entered_in_thread(blocking.atomic_dir(path, overwrite=overwrite, durable=durable, permissions=permissions))


def temp_dir(
    *, dir: StrPath | None = None, prefix: str = "", suffix: str = "", permissions: int | None = None
) -> AbstractAsyncContextManager[Path]:
    """A private folder, deleted with all that is in it when the block ends.

    Args:
        dir: Where to make it. By default the system's temp folder.
        prefix: Text for its name, after cleanstop's own part.
        suffix: The end of its name.
        permissions: Its mode. By default ``0o700``.
    """
    return entered_in_thread(blocking.temp_dir(dir, prefix=prefix, suffix=suffix, permissions=permissions))
