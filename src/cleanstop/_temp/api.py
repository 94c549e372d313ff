"""The async temp files. When a block is left, in any way, no thread still writes and no handle is open."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, asynccontextmanager
from pathlib import Path
from typing import Any, Literal, TypeAlias, overload

from .._core.threads import entered_in_thread
from .._core.units import Size
from ..fs._floor import MinFree
from ..fs._target import StrPath
from . import blocking
from .files import AsyncBinaryFile, AsyncTextFile, wrap
from .handle import Handle

BinaryMode: TypeAlias = Literal["wb", "w+b", "wb+"]
TextMode: TypeAlias = Literal["w", "wt", "w+", "w+t", "wt+"]


@asynccontextmanager
async def opened(life: AbstractContextManager[Handle]) -> AsyncIterator[Any]:
    async with entered_in_thread(life) as handle:
        yield wrap(handle)


@overload
def atomic_write(
    path: StrPath,
    mode: BinaryMode = "wb",
    *,
    overwrite: bool = True,
    durable: bool = True,
    max_bytes: Size | None = None,
    min_free: MinFree = "auto",
) -> AbstractAsyncContextManager[AsyncBinaryFile]: ...
@overload
def atomic_write(
    path: StrPath,
    mode: TextMode,
    *,
    encoding: str | None = None,
    newline: str | None = None,
    overwrite: bool = True,
    durable: bool = True,
    max_bytes: Size | None = None,
    min_free: MinFree = "auto",
) -> AbstractAsyncContextManager[AsyncTextFile]: ...
def atomic_write(
    path: StrPath,
    mode: str = "wb",
    *,
    encoding: str | None = None,
    newline: str | None = None,
    overwrite: bool = True,
    durable: bool = True,
    max_bytes: Size | None = None,
    min_free: MinFree = "auto",
) -> AbstractAsyncContextManager[Any]:
    """A file that takes the name ``path`` if the block ends cleanly. Anything else leaves the old file.

    Text is UTF-8 unless ``encoding`` says otherwise. ``durable`` syncs the file and its folder. A write past
    ``max_bytes`` or ``min_free`` raises ``SpaceError``. A cancellation can arrive after the rename;
    ``f.committed`` says which happened.
    """
    return opened(blocking.atomic_write(path, mode, encoding, newline, overwrite, durable, max_bytes, min_free))


@overload
def temp_file(
    mode: BinaryMode = "w+b",
    *,
    dir: StrPath | None = None,
    suffix: str = "",
    max_bytes: Size | None = None,
    min_free: MinFree = "auto",
) -> AbstractAsyncContextManager[AsyncBinaryFile]: ...
@overload
def temp_file(
    mode: TextMode,
    *,
    dir: StrPath | None = None,
    suffix: str = "",
    encoding: str | None = None,
    newline: str | None = None,
    max_bytes: Size | None = None,
    min_free: MinFree = "auto",
) -> AbstractAsyncContextManager[AsyncTextFile]: ...
def temp_file(
    mode: str = "w+b",
    *,
    dir: StrPath | None = None,
    suffix: str = "",
    encoding: str | None = None,
    newline: str | None = None,
    max_bytes: Size | None = None,
    min_free: MinFree = "auto",
) -> AbstractAsyncContextManager[Any]:
    """A private file at ``f.path``, deleted when the block ends unless ``await f.commit(dest)`` moved it."""
    return opened(blocking.temp_file(mode, dir, suffix, encoding, newline, max_bytes, min_free))


def atomic_path(path: StrPath, *, overwrite: bool = True, durable: bool = True) -> AbstractAsyncContextManager[Path]:
    """An unused path with the same suffix. The file written there replaces ``path`` if the block ends cleanly.

    Run a blocking writer with ``run_in_thread``, so that it has ended before the clean-up starts.
    """
    return entered_in_thread(blocking.atomic_path(path, overwrite, durable))


def atomic_dir(path: StrPath, *, overwrite: bool = False, durable: bool = True) -> AbstractAsyncContextManager[Path]:
    """An empty folder that takes the name ``path`` if the block ends cleanly, and is deleted otherwise."""
    return entered_in_thread(blocking.atomic_dir(path, overwrite, durable))


def temp_dir(*, dir: StrPath | None = None) -> AbstractAsyncContextManager[Path]:
    """A private folder, deleted with all that is in it when the block ends."""
    return entered_in_thread(blocking.temp_dir(dir))
