"""The blocking temp files."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from .._core.contexts import contextmanager
from .._core.units import Size
from .._disk.files.modes import OpenMode
from .._disk.space.floor import MinFree
from .._disk.target import StrPath, cloud_url
from .._temp import blocking


@contextmanager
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
) -> Iterator[Any]:
    """An ordinary file that takes the name ``path`` if the block ends cleanly. Anything else leaves the old one.

    A cancellation can arrive after the rename; ``f.committed`` says which happened.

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
        FileExistsError: It is there, and ``overwrite`` is false.
        SpaceError: A limit was passed, or the disk is full.
        SourceError: The store refused, or could not be reached.
    """
    how = OpenMode(mode, encoding, errors, newline)
    if url := cloud_url(path):
        from .._transfer.objects.files import blocking_file

        with blocking_file(url, how, overwrite, permissions, max_bytes, store_options) as file:
            yield file
        return
    life = blocking.atomic_write(
        path, how, overwrite=overwrite, durable=durable, permissions=permissions, max_bytes=max_bytes, min_free=min_free
    )
    with life as handle:
        yield handle.file


@contextmanager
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
) -> Iterator[Any]:
    """A private file at ``f.path``, deleted when the block ends unless ``f.commit(dest)`` moved it.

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
    how = OpenMode(mode, encoding, errors, newline)
    life = blocking.temp_file(
        how,
        dir,
        prefix=prefix,
        suffix=suffix,
        permissions=permissions,
        spool=spool,
        max_bytes=max_bytes,
        min_free=min_free,
    )
    with life as handle:
        yield handle.file


def atomic_path(
    path: StrPath, *, overwrite: bool = True, durable: bool = True, permissions: int | None = None
) -> AbstractContextManager[Path]:
    """An unused path with the same file name. The file written there replaces ``path`` if the block ends cleanly.

    Args:
        path: The final name. If it is a link, its target is replaced.
        overwrite: If false, an existing file raises ``FileExistsError``.
        durable: Sync the file before the rename, and its folder after it.
        permissions: Its mode, such as ``0o600``. By default the one that the writer chose, else the old file's.
    """
    return blocking.atomic_path(path, overwrite=overwrite, durable=durable, permissions=permissions)


def atomic_dir(
    path: StrPath, *, overwrite: bool = False, durable: bool = True, permissions: int | None = None
) -> AbstractContextManager[Path]:
    """An empty folder that takes the name ``path`` if the block ends cleanly, and is deleted otherwise.

    Args:
        path: The final name.
        overwrite: If true, an existing folder is replaced with all that is in it. Else it raises ``FileExistsError``.
        durable: Sync its content before the rename, and its parent after it.
        permissions: Its mode, such as ``0o700``. By default the old folder's, or what the umask allows. A ``chmod``
            in the block is kept.
    """
    return blocking.atomic_dir(path, overwrite=overwrite, durable=durable, permissions=permissions)


def temp_dir(
    *, dir: StrPath | None = None, prefix: str = "", suffix: str = "", permissions: int | None = None
) -> AbstractContextManager[Path]:
    """A private folder, deleted with all that is in it when the block ends.

    Args:
        dir: Where to make it. By default the system's temp folder.
        prefix: Text for its name, after cleanstop's own part.
        suffix: The end of its name.
        permissions: Its mode. By default ``0o700``.
    """
    return blocking.temp_dir(dir, prefix=prefix, suffix=suffix, permissions=permissions)
