"""The final name that a commit will take, checked before any work is done for it."""

from __future__ import annotations

import errno
import os
import stat
from typing import NamedTuple, TypeAlias

from ._locks import patiently

StrPath: TypeAlias = str | os.PathLike[str]


class Target(NamedTuple):
    path: str  # absolute, and never a link: the link's target is what gets replaced
    old: os.stat_result | None

    @property
    def folder(self) -> str:
        return os.path.dirname(self.path)


def absolute(path: StrPath) -> str:
    """Pinned against a later ``chdir``. Unlike ``abspath``, right for ``link/..``."""
    text = os.fsdecode(path)
    if not text:
        raise ValueError("the path is empty")
    if os.name == "nt":
        return os.path.abspath(text)
    return text if os.path.isabs(text) else os.path.join(os.getcwd(), text)


def exists_error(path: str) -> FileExistsError:
    return FileExistsError(errno.EEXIST, "Already there (pass overwrite=True to replace it)", path)


def file_target(path: StrPath, *, overwrite: bool = True) -> Target:
    target = _look(absolute(path))
    if os.fsdecode(path).endswith(("/", os.sep)) or (target.old and stat.S_ISDIR(target.old.st_mode)):
        raise IsADirectoryError(errno.EISDIR, "This is a folder; give the name of a file in it", target.path)
    if target.old is not None:
        if not stat.S_ISREG(target.old.st_mode):
            message = "A device, pipe or socket cannot be replaced atomically; write to it with open()"
            raise OSError(errno.EINVAL, message, target.path)
        if not overwrite:
            raise exists_error(target.path)
    return target


def folder_target(path: StrPath, *, overwrite: bool = True) -> Target:
    target = _look(os.path.realpath(absolute(path)))
    if target.old is not None:
        if not stat.S_ISDIR(target.old.st_mode):
            raise NotADirectoryError(errno.ENOTDIR, "This is a file, where a folder should go", target.path)
        if not overwrite:
            raise exists_error(target.path)
        inside = os.path.normcase(os.path.join(target.path, ""))
        if os.path.ismount(target.path) or os.path.normcase(os.path.join(os.getcwd(), "")).startswith(inside):
            message = "The current folder, its parents and mount points cannot be replaced; name a folder inside"
            raise OSError(errno.EBUSY, message, target.path)
    return target


def _look(path: str) -> Target:
    try:
        old = patiently(os.lstat, path)
        if stat.S_ISLNK(old.st_mode):
            link, path = path, os.path.realpath(path)
            old = patiently(os.stat, link)  # /dev/stdout leads to a pipe that no path names
    except FileNotFoundError:
        return Target(path, None)
    return Target(path, old)
