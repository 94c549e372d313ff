"""fsspec's local filesystem, waiting out locks. ``install()`` makes it the one that Lightning and pandas get."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .._core import units
from .._core.errors import requiring
from .._disk.locks import LOCK_TIMEOUT, retry_if_locked
from .._disk.system import umask
from .._disk.target import local_path
from ..fs import sync

with requiring("fsspec"):
    import fsspec
    from fsspec.implementations import local
    from fsspec.utils import stringify_path

__all__ = ["LocalFileSystem", "install"]


def _patient(method: Callable[..., Any]) -> Callable[..., Any]:
    """For a method that is safe to repeat."""

    @functools.wraps(method)
    def call(self: LocalFileSystem, *args: Any, **kwargs: Any) -> Any:
        return retry_if_locked(functools.partial(method, self, *args, **kwargs), lock_timeout=self.lock_timeout)

    return call


def _refuse_remote(path: Any) -> None:
    text = stringify_path(path)
    if isinstance(text, str) and not text.startswith(("file:", "local:")):
        local_path(text)


class LocalFileSystem(local.LocalFileSystem):  # type: ignore[misc]
    """Each operation waits up to ``lock_timeout`` while another process holds the file."""

    def __init__(self, auto_mkdir: bool = False, *, lock_timeout: units.Duration = LOCK_TIMEOUT, **kwargs: Any) -> None:
        super().__init__(auto_mkdir=auto_mkdir, **kwargs)
        self.lock_timeout = units.seconds(lock_timeout, "lock_timeout")

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        _refuse_remote(path)
        return super()._strip_protocol(path)

    def get(self, rpath: Any, lpath: Any, *args: Any, **kwargs: Any) -> Any:
        for one in lpath if isinstance(lpath, list) else [lpath]:  # fsspec makes these absolute by itself
            _refuse_remote(one)
        return super().get(rpath, lpath, *args, **kwargs)

    chmod = _patient(local.LocalFileSystem.chmod)
    cp_file = _patient(local.LocalFileSystem.cp_file)
    info = _patient(local.LocalFileSystem.info)
    link = _patient(local.LocalFileSystem.link)
    ls = _patient(local.LocalFileSystem.ls)
    makedirs = _patient(local.LocalFileSystem.makedirs)
    mkdir = _patient(local.LocalFileSystem.mkdir)
    rm_file = _patient(local.LocalFileSystem.rm_file)
    symlink = _patient(local.LocalFileSystem.symlink)
    touch = _patient(local.LocalFileSystem.touch)
    _rm_one = _patient(local.LocalFileSystem.rm)
    _open_file = _patient(local.LocalFileSystem._open)

    def rmdir(self, path: Any) -> None:
        sync.rmdir(self._strip_protocol(path), lock_timeout=self.lock_timeout)

    def rm(self, path: Any, recursive: bool = False, maxdepth: int | None = None) -> None:
        for one in path if isinstance(path, list) else [path]:  # or a repeat would miss what it had removed
            name = self._strip_protocol(one)
            if recursive and self.isdir(name) and not self.islink(name) and os.path.abspath(name) != os.getcwd():
                sync.rmtree(name, lock_timeout=self.lock_timeout)
            else:
                self._rm_one(one, recursive, maxdepth)

    def mv(self, path1: Any, path2: Any, recursive: bool = True, **kwargs: Any) -> None:
        source, dest = self._strip_protocol(path1), self._strip_protocol(path2)
        if self.auto_mkdir:
            self.makedirs(self._parent(dest), exist_ok=True)
        sync.move(source, dest, min_free=0, lock_timeout=self.lock_timeout)

    def get_file(self, path1: Any, path2: Any, callback: Any = None, **kwargs: Any) -> None:
        if hasattr(path2, "write"):  # wait for the source first: what was written cannot be taken back
            self._open_file(path1).close()
        super().get_file(path1, path2, callback, **kwargs)

    def _open(self, path: Any, mode: str = "rb", block_size: int | None = None, **kwargs: Any) -> Any:
        file = self._open_file(path, mode, block_size, **kwargs)
        if not file.autocommit and "w" in mode:  # in a transaction, which is how Lightning saves
            file.__class__ = _InTransaction
        return file


class _InTransaction(local.LocalFileOpener):  # type: ignore[misc]
    def commit(self) -> None:
        # fsspec's own takes a locked destination for a success, and leaves the old content there.
        self.f.close()
        with suppress(OSError):  # some mounts have no modes
            os.chmod(self.temp, 0o666 & ~umask())
        sync.move(self.temp, self.path, min_free=0, lock_timeout=self.fs.lock_timeout)

    def discard(self) -> None:
        self.f.close()
        sync.remove(self.temp, lock_timeout=self.fs.lock_timeout)


def install() -> None:
    """Register ``LocalFileSystem`` for ``file`` and ``local``, and so for plain paths, in this process."""
    for protocol in ("file", "local"):
        fsspec.register_implementation(protocol, LocalFileSystem, clobber=True)
