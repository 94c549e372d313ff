"""fsspec's local filesystem, waiting out locks. ``install()`` makes it the one that Lightning and pandas get."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Any

from .._core import units
from .._core.contexts import contextmanager
from .._core.errors import requiring
from .._disk.locks import LOCK_TIMEOUT, retry_if_locked
from .._disk.target import local_path
from ..fs import sync
from ..sync import temp_dir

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
    """fsspec's local filesystem, with each operation waiting while another process has the file locked.

    Args:
        auto_mkdir: Create a file's parent folders when it is opened for writing.
        lock_timeout: How many seconds to wait. After that, the original error is raised.
        **kwargs: Passed to fsspec's ``LocalFileSystem``.

    Raises:
        ValueError: An operation was given a URL that is not local.
    """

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
        source = self._strip_protocol(path1)
        dest = self._strip_protocol(path2)
        if self.auto_mkdir:
            self.makedirs(self._parent(dest), exist_ok=True)
        sync.move(source, dest, min_free=0, lock_timeout=self.lock_timeout)

    def get_file(self, path1: Any, path2: Any, callback: Any = None, **kwargs: Any) -> None:
        if hasattr(path2, "write"):  # wait for the source first: what was written cannot be taken back
            self._open_file(path1).close()
        super().get_file(path1, path2, callback, **kwargs)

    def _open(self, path: Any, mode: str = "rb", block_size: int | None = None, **kwargs: Any) -> Any:
        if kwargs.get("autocommit", True) or "w" not in mode:
            return self._open_file(path, mode, block_size, **kwargs)
        path = self._strip_protocol(path)  # in a transaction, which is how Lightning saves
        with _not_saved(path):
            if self.auto_mkdir:
                self.makedirs(self._parent(path), exist_ok=True)
            return _InTransaction(path, mode, fs=self, **kwargs)


@contextmanager
def _not_saved(path: str) -> Iterator[None]:
    """Lightning takes a ``PermissionError`` for a success, so raise a plain ``OSError`` with the same number."""
    try:
        yield
    except PermissionError as error:
        failure = OSError()  # given the number, the constructor would make a PermissionError again
        failure.errno = error.errno
        failure.strerror = f"Not saved: {error.strerror or error}"
        failure.filename = path
        failure.args = (failure.errno, failure.strerror)
        raise failure from error


# The temp folders of open transactions. They are kept here because fsspec may pickle a file and commit the copy.
_folders: dict[str, ExitStack] = {}


class _InTransaction(local.LocalFileOpener):  # type: ignore[misc]
    """Written in a temp folder beside its destination, where ``sweep`` finds it after a kill."""

    def _open(self) -> None:
        with ExitStack() as stack:
            folder = stack.enter_context(temp_dir(dir=os.path.dirname(self.path)))
            self.temp = os.path.join(folder, "file")
            self.f = open(self.temp, self.mode)  # noqa: SIM115
            _folders[self.temp] = stack.pop_all()

    def commit(self) -> None:
        # fsspec's own takes a locked destination for a success, and leaves the old content there.
        try:
            with _not_saved(self.path):
                if self.f is not None:
                    self.f.close()
                sync.move(self.temp, self.path, min_free=0, lock_timeout=self.fs.lock_timeout)
        finally:
            self.discard()

    def discard(self) -> None:
        with _folders.pop(self.temp, ExitStack()), suppress(OSError):
            if self.f is not None:
                self.f.close()


def install() -> None:
    """Register ``LocalFileSystem`` for ``file`` and ``local``, and so for plain paths, in this process.

    Filesystem objects that were created earlier are not changed.
    """
    for protocol in ("file", "local"):
        fsspec.register_implementation(protocol, LocalFileSystem, clobber=True)
