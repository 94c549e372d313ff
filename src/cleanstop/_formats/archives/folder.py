"""Write an archive's members beneath one folder.

Nothing lands outside it: every step of a member's path is a real folder, no folder is ever replaced, and every entry
is created anew, never opened. Where links lead is judged at the end, since a later link can redirect an earlier one.
"""

from __future__ import annotations

import errno
import os
import re
import stat
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from ..._core.errors import CleanstopError
from ..._core.threads.stop import check_cancelled
from ..._disk.locks import retry_if_locked
from ..._disk.space.quota import Space
from ..._disk.system import O_BINARY
from ..._disk.tree import is_real_folder, walk
from .. import names
from .member import MAX_NAME, Member, refusal

T = TypeVar("T")

ENTRY_SIZE = 4096
"""The least that a file, folder or link counts for."""
_MAX_HOPS = 40
_OUTSIDE = "it is a link that leads outside the archive"


def _lstat(path: str) -> os.stat_result | None:
    try:
        return retry_if_locked(os.lstat, path)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR):
            raise
        return None


def _parts(name: str) -> list[str]:
    if len(name) > MAX_NAME:
        raise ValueError(f"it is longer than {MAX_NAME} characters")
    return names.safe_name(name).split("/")


def _set_time(path: str, mtime: float) -> None:
    with suppress(OverflowError, ValueError, OSError):  # a time that this disk cannot hold
        retry_if_locked(os.utime, path, (mtime, mtime))


class Folder:
    def __init__(self, root: str, space: Space, what: str) -> None:
        self._root, self._space, self._what = root, space, what
        self._checked: list[str] = []  # the last path found to be all real folders
        self._entries = 0

    def add(self, member: Member) -> None:
        """A later file or link takes the place of an earlier one of its name, as in an archive that was added to."""
        try:
            if member.kind != "folder":
                self._add_leaf(member, _parts(member.name))
            elif member.name.strip("./") or ".." in member.name:  # else it is the folder itself
                _set_time(self._folder(_parts(member.name.rstrip("/\\"))), member.mtime)
        except ValueError as error:
            raise refusal(member.name, error) from None
        except OSError as error:
            if error.errno not in (errno.ENAMETOOLONG, errno.EILSEQ):
                raise
            raise refusal(member.name, f"this disk cannot hold its name ({error.strerror})") from None

    def _counted(self, amount: int, on_disk: int, write: Callable[[], T]) -> T:
        self._space.reserve(self._root, self._what, self._space.used + amount, on_disk)
        return self._space.above_floor(self._root, self._what, write, size=on_disk)

    def _create(self, path: str, create: Callable[[str], object]) -> None:
        parent = os.path.dirname(path)
        before = retry_if_locked(os.stat, parent).st_mtime
        counted = partial(self._counted, ENTRY_SIZE, ENTRY_SIZE, partial(retry_if_locked, create, path))
        self._space.create_entry(self._root, self._what, counted)
        self._entries += 1
        if parent != self._root:
            _set_time(parent, before)  # spares a list of all folders' times

    def _folder(self, parts: list[str], create: bool = True) -> str:
        path, known = self._root, True
        for depth, part in enumerate(parts):
            path = os.path.join(path, part)
            if known := known and self._checked[depth : depth + 1] == [part]:
                continue
            if (info := _lstat(path)) is None and create:
                self._create(path, os.mkdir)
            elif info is None or not is_real_folder(info):
                raise ValueError(f"it needs {'/'.join(parts[: depth + 1])!r} to be a folder, and not a link or a file")
        self._checked = parts
        return path

    def _add_leaf(self, member: Member, parts: list[str]) -> None:
        path = os.path.join(self._folder(parts[:-1]), parts[-1])
        if member.kind == "hardlink" and member.target == member.name and _lstat(path):
            return  # the file was given to tar twice
        self._make_way(path)
        if member.kind == "file":
            self._write(path, member)
        elif member.kind == "symlink":
            self._symlink(path, member.target, len(parts) - 1)
        else:
            try:
                *folders, name = _parts(member.target)
            except ValueError:
                raise ValueError(_OUTSIDE) from None
            original = os.path.join(self._folder(folders, create=False), name)
            if (info := _lstat(original)) is None or stat.S_ISDIR(info.st_mode):
                raise ValueError("it is a hard link to no earlier file")
            if stat.S_ISLNK(info.st_mode):  # os.link might follow it
                self._symlink(path, os.readlink(original), len(parts) - 1)
            else:
                self._create(path, partial(os.link, original))

    def _make_way(self, path: str) -> None:
        if (info := _lstat(path)) is None:
            return
        parent, name = os.path.split(path)
        if stat.S_ISDIR(info.st_mode):
            raise ValueError("a folder has the same name")
        if names.FOLDS_CASE and name not in retry_if_locked(os.listdir, parent):
            raise ValueError("this disk does not tell its name from an earlier member's")
        retry_if_locked(os.unlink, path)
        self._entries -= 1
        if stat.S_ISREG(info.st_mode) and info.st_nlink == 1:
            self._space.take(-max(info.st_size, ENTRY_SIZE), self._what)

    def _write(self, path: str, member: Member) -> None:
        self._space.check_quota(member.size, self._what)
        self._space.check_disk(self._root, member.size, self._what)
        flags, mode = os.O_WRONLY | os.O_CREAT | os.O_EXCL | O_BINARY, 0o666 | member.mode & 0o111
        opened: list[int] = []
        try:
            self._create(path, lambda path: opened.append(os.open(path, flags, mode)))
            size = 0
            for chunk in member.chunks:
                check_cancelled()
                more = max(size + len(chunk), ENTRY_SIZE) - max(size, ENTRY_SIZE)
                self._counted(more, len(chunk), partial(_write_all, opened[0], memoryview(chunk)))
                size += len(chunk)
        except BaseException:
            for fd in opened:
                with suppress(OSError):
                    os.ftruncate(fd, 0)  # or a child that was forked meanwhile would hold its space
            raise
        finally:
            for fd in opened:
                os.close(fd)
        _set_time(path, member.mtime)

    def _symlink(self, path: str, target: str, depth: int) -> None:
        if re.match(r"[/\\]|[a-zA-Z]:", target) or os.path.normpath(target).split(os.sep).count("..") > depth:
            raise ValueError(_OUTSIDE)
        if not target or "\0" in target:
            raise ValueError("it is a link with no valid target")
        if names.WINDOWS:
            raise ValueError("it is a symbolic link, and those are not extracted on Windows")
        self._create(path, partial(os.symlink, target))

    def check_whole(self) -> None:
        """Every entry is still there, and no link leads outside."""
        found = 0
        for path, info in walk(self._root):
            found += 1
            if stat.S_ISLNK(info.st_mode):
                self._follow(os.path.relpath(path, self._root))
        if found < self._entries + 1:  # the root counts too
            raise CleanstopError(f"Files of {self._what} vanished while it was extracted. Run it again.")

    def _follow(self, link: str) -> None:
        """Unlike ``realpath``, refuses to leave and come back, which would end elsewhere once the folder is moved."""
        *here, last = link.split(os.sep)
        ahead, hops = [last], 0
        while ahead:
            check_cancelled()
            if (part := ahead.pop()) == "..":
                if not here:
                    raise refusal(link, _OUTSIDE)
                here.pop()
            elif part not in ("", "."):
                try:
                    info = _lstat(path := os.path.join(self._root, *here, part))
                except OSError as error:  # too long for us to look at, yet the system could follow it
                    raise refusal(link, f"it is a link that cannot be followed ({error.strerror})") from None
                if info is None or not stat.S_ISLNK(info.st_mode):
                    here.append(part)
                elif (hops := hops + 1) > _MAX_HOPS:
                    raise refusal(link, f"it is a loop of links, or a chain of more than {_MAX_HOPS}")
                else:
                    ahead += reversed(os.readlink(path).split("/"))


def _write_all(fd: int, data: memoryview) -> None:
    while data:
        data = data[retry_if_locked(os.write, fd, data) :]
