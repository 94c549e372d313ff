"""Remove files and trees, stopping between entries when cancelled.

No link is followed. Where the system allows it, each folder is reached through a handle on its parent, so
that holds even if a folder is swapped for a link meanwhile.
"""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

from ..._core.contexts import contextmanager
from ..._core.threads.stop import check_cancelled
from ..._core.units import Duration
from ..._retry.classify import file_locked
from ..locks import LOCK_TIMEOUT, retry_if_locked
from ..tree import is_real_folder

OnFailure: TypeAlias = Callable[[Callable[..., Any], str, OSError], object]

_BY_HANDLE = os.unlink in os.supports_dir_fd and os.listdir in os.supports_fd


class Entry(NamedTuple):
    path: str  # as the user would write it
    name: str  # relative to `parent`, if there is one
    parent: int | None


class Removal:
    """The removal of one file or tree.

    ``force`` first makes our own read-only folders writable. With ``failed``, errors go to it and are not raised.
    """

    def __init__(self, lock_timeout: Duration, *, force: bool = False, failed: OnFailure | None = None) -> None:
        self._lock_timeout = lock_timeout
        self._force = force
        self._failed = failed
        self._open: list[tuple[Entry, int | None, list[str]]] = []  # folders, with the names still in them

    def run(self, top: str, dir_fd: int | None = None) -> None:
        try:
            self._visit(Entry(top, top, dir_fd))
            while self._open:
                check_cancelled()
                folder, fd, names = self._open[-1]
                if names:
                    path = os.path.join(folder.path, name := names.pop())
                    self._visit(Entry(path, path if fd is None else name, fd))
                else:
                    self._leave()
                    self._delete(os.rmdir, folder)
        finally:
            while self._open:
                self._leave()

    def _visit(self, entry: Entry) -> None:
        info = None
        with self._reporting(os.lstat, entry), suppress(NotADirectoryError):
            info = retry_if_locked(os.lstat, entry.name, dir_fd=entry.parent, lock_timeout=self._lock_timeout)
            if sys.platform == "win32" and not info.st_mode & stat.S_IWRITE and not stat.S_ISLNK(info.st_mode):
                os.chmod(entry.path, stat.S_IWRITE)  # Windows will not delete what is read-only
        if info is not None and is_real_folder(info):
            self._enter(entry, info)
        elif info is not None:
            self._delete(os.rmdir if stat.S_ISDIR(info.st_mode) else os.unlink, entry)

    def _enter(self, entry: Entry, info: os.stat_result) -> None:
        fd, names = None, list[str]()
        with self._reporting(os.scandir, entry):
            if sys.platform != "win32" and _BY_HANDLE:
                if self._force and info.st_mode & 0o700 != 0o700 and os.geteuid() == info.st_uid != 0:
                    os.chmod(entry.name, 0o700, dir_fd=entry.parent)
                fd = os.open(entry.name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=entry.parent)
            self._open.append((entry, fd, names))
            names += retry_if_locked(os.listdir, entry.name if fd is None else fd, lock_timeout=self._lock_timeout)

    def _leave(self) -> None:
        if (fd := self._open.pop()[1]) is not None:
            os.close(fd)

    def _delete(self, call: Callable[..., None], entry: Entry) -> None:
        with self._reporting(call, entry):
            remove_entry(call, entry, self._lock_timeout)

    @contextmanager
    def _reporting(self, call: Callable[..., Any], entry: Entry) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            pass
        except OSError as error:
            error.filename = entry.path
            if self._failed is None:
                raise
            if file_locked(error):
                self._lock_timeout = 0  # one wait for the whole tree, not one for each entry
            self._failed(call, entry.path, error)


def remove_entry(call: Callable[..., None], entry: Entry, lock_timeout: Duration) -> None:
    options = {} if entry.parent is None else {"dir_fd": entry.parent}
    retry_if_locked(call, entry.name, lock_timeout=lock_timeout, **options)


def remove_any(top: str) -> None:
    """Remove a file or a tree that we made, whatever modes it was given, if it is there."""
    Removal(LOCK_TIMEOUT, force=True).run(top)
