"""Temp files and transfers for code that is not async. They work under a running loop, and clean up on Ctrl-C.

The temp files are the ones that the async functions run in a thread. A transfer runs on a loop in a thread of its
own, so that is where its hooks are called and its sources are iterated.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from ._core.bridge import run_blocking
from ._core.units import Size
from ._ingest import api
from ._temp import blocking
from .fs._floor import MinFree
from .fs._target import StrPath

__all__ = ["atomic_dir", "atomic_path", "atomic_write", "download", "ingest", "temp_dir", "temp_file", "upload"]

_P = ParamSpec("_P")
_T = TypeVar("_T")


@contextmanager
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
) -> Iterator[Any]:
    """An ordinary file that takes the name ``path`` if the block ends cleanly. Anything else leaves the old one."""
    with blocking.atomic_write(path, mode, encoding, newline, overwrite, durable, max_bytes, min_free) as handle:
        yield handle.file


@contextmanager
def temp_file(
    mode: str = "w+b",
    *,
    dir: StrPath | None = None,
    suffix: str = "",
    encoding: str | None = None,
    newline: str | None = None,
    max_bytes: Size | None = None,
    min_free: MinFree = "auto",
) -> Iterator[Any]:
    """A private file at ``f.path``, deleted when the block ends unless ``f.commit(dest)`` moved it."""
    with blocking.temp_file(mode, dir, suffix, encoding, newline, max_bytes, min_free) as handle:
        yield handle.file


def atomic_path(path: StrPath, *, overwrite: bool = True, durable: bool = True) -> AbstractContextManager[Path]:
    """An unused path with the same suffix. The file written there replaces ``path`` if the block ends cleanly."""
    return blocking.atomic_path(path, overwrite, durable)


def atomic_dir(path: StrPath, *, overwrite: bool = False, durable: bool = True) -> AbstractContextManager[Path]:
    """An empty folder that takes the name ``path`` if the block ends cleanly, and is deleted otherwise."""
    return blocking.atomic_dir(path, overwrite, durable)


def temp_dir(*, dir: StrPath | None = None) -> AbstractContextManager[Path]:
    """A private folder, deleted with all that is in it when the block ends."""
    return blocking.temp_dir(dir)


def _blocking(fn: Callable[_P, Coroutine[Any, Any, _T]]) -> Callable[_P, _T]:
    @functools.wraps(fn, assigned=("__name__", "__qualname__", "__doc__"))
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        return run_blocking(functools.partial(fn, *args, **kwargs))

    return call


download = _blocking(api.download)
ingest = _blocking(api.ingest)
upload = _blocking(api.upload)
