"""The async ``atomic_write``, to a disk or a bucket."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, overload

from ._core.units import Size
from ._disk.files.modes import BinaryMode, OpenMode, TextMode
from ._disk.space.floor import MinFree
from ._disk.target import StrPath, cloud_url
from ._temp import blocking
from ._temp.api import opened
from ._temp.files import AsyncBinaryFile, AsyncTextFile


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
    if url := cloud_url(path):
        from ._transfer.objects.files import async_file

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
