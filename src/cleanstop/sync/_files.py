"""The blocking temp files."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from .._core.contexts import contextmanager
from .._core.units import Size
from .._disk.floor import MinFree
from .._disk.handles import OpenMode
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
    """Write a file whole or not at all. It gives an ordinary file object.

    The blocking form of ``cleanstop.atomic_write``, which explains the parameters and errors.
    An error or Ctrl-C in the block deletes what was written and leaves the old file.

    Examples:
        ```python
        with sync.atomic_write("state.pkl") as f:
            pickle.dump({"epoch": 3}, f)
        ```
    """
    how = OpenMode(mode, encoding, errors, newline)
    url = cloud_url(path)
    if url:
        from .._temp.objects import blocking_file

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
    delete: bool = True,
) -> Iterator[Any]:
    """Create a private temp file at ``f.path``. It gives an ordinary file object.

    The blocking form of ``cleanstop.temp_file``, which explains the parameters and errors.
    The file is deleted when the block ends, also by an error or Ctrl-C, unless ``f.commit(dest)`` moved it.
    With ``delete=False`` it stays after a block that ends cleanly.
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
        delete=delete,
    )
    with life as handle:
        yield handle.file


def atomic_path(
    path: StrPath, *, overwrite: bool = True, durable: bool = True, permissions: int | None = None
) -> AbstractContextManager[Path]:
    """Give a temp path to write to, and move that file to ``path`` if the block ends cleanly.

    The blocking form of ``cleanstop.atomic_path``, which explains the parameters and errors.
    An error or Ctrl-C in the block deletes the temp file and leaves the old one.
    """
    return blocking.atomic_path(path, overwrite=overwrite, durable=durable, permissions=permissions)


def atomic_dir(
    path: StrPath, *, overwrite: bool = False, durable: bool = True, permissions: int | None = None
) -> AbstractContextManager[Path]:
    """Give an empty temp folder, and rename it to ``path`` if the block ends cleanly.

    The blocking form of ``cleanstop.atomic_dir``, which explains the parameters and errors.
    An error or Ctrl-C in the block deletes the temp folder, and leaves ``path`` as it was.
    """
    return blocking.atomic_dir(path, overwrite=overwrite, durable=durable, permissions=permissions)


def temp_dir(
    *, dir: StrPath | None = None, prefix: str = "", suffix: str = "", permissions: int | None = None
) -> AbstractContextManager[Path]:
    """Create a private temp folder.

    The blocking form of ``cleanstop.temp_dir``, which explains the parameters and errors.
    It is deleted with its contents when the block ends, also by an error or Ctrl-C.
    """
    return blocking.temp_dir(dir, prefix=prefix, suffix=suffix, permissions=permissions)
