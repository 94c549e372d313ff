"""Write an archive's members beneath one folder.

Nothing lands outside it: every step of a member's path is a real folder, no folder is ever replaced, and every entry
is created anew, never opened. Where links lead is judged at the end, since a later link can redirect an earlier one.
"""

from __future__ import annotations

import errno
import os
import re
import stat
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from ..._core.errors import CleanstopError, SpaceError
from ..._core.threads import check_cancelled
from ..._disk.access import readers
from ..._disk.locks import retry_if_locked
from ..._disk.quota import Space
from ..._disk.system import O_BINARY
from ..._disk.tree import is_real_folder
from .. import names
from .member import CHUNK, MAX_NAME, SMALL_MEMBER, BadArchive, Member, Notes, refusal

ENTRY_SIZE = 4096
"""The least that a file, folder or link counts for."""
_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | O_BINARY
_BAD_TIME = (OverflowError, ValueError, OSError)  # one that this disk cannot hold
_MAX_HOPS = 40
_MAX_LEFT_OUT = 1_000_000
_OUTSIDE = "it is a link that leads outside the archive"


class _LeftOut(Exception):
    """The member is not made, and the rest are. The message says why."""


def _lstat(path: str) -> os.stat_result | None:
    try:
        return retry_if_locked(os.lstat, path)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR):
            raise
        return None


def _split(name: str) -> tuple[str, str]:
    """The folder and the last part of a member's name. An unsafe name raises ``ValueError``."""
    if len(name) > MAX_NAME:
        raise ValueError(f"it is longer than {MAX_NAME} characters")
    parent, _, last = names.safe_name(name).rpartition("/")
    return parent, last


def _set_time(path: str, mtime: float) -> None:
    with suppress(*_BAD_TIME):
        retry_if_locked(os.utime, path, (time.time(), mtime))


def _allowed(member: Member) -> int:
    """Who cannot read it in the archive gets nothing. An archive from a system with no modes gives 0."""
    return readers(member.mode) if member.mode & 0o777 else 0o7777


class ExtractionFolder:
    """The folder that an archive is extracted into. Call ``add`` for each member, then ``finish``."""

    def __init__(self, root: str, space: Space, display_name: str, notes: Notes) -> None:
        self._root = root
        self._space = space
        self._display_name = display_name
        self._notes = notes
        self._left_out: set[int] = set()  # the hashes of their paths, which may be long
        self._entries = 0  # how many were made, to notice if another process removes some
        self._checked: list[str] = []  # the last path found to be all real folders
        self._listing: tuple[str, set[str]] = ("", set())  # a folder in which a name came twice, and names in it
        # The folder that is being filled. Its time is put back on leaving it, which spares a list of all folders.
        self._current: str | None = None
        self._current_path = ""
        self._current_mtime = 0.0

    def add(self, member: Member) -> None:
        """A later file or link takes the place of an earlier one of its name, as in an archive that was added to."""
        try:
            if member.kind == "folder":
                self._add_folder(member)
                return
            parent, name = _split(member.name)
            if parent != self._current:
                self._enter(parent)
            path = self._current_path + os.sep + name
            if member.kind == "file":
                self._add_file(path, member)
            elif member.kind == "special":
                raise _LeftOut("it is a device or a pipe")
            else:
                self._add_link(path, member, depth=parent.count("/") + 1 if parent else 0)
        except _LeftOut as why:
            self._leave_out(path, member.name, why)
        except ValueError as error:
            raise refusal(member.name, error) from None
        except OSError as error:
            if error.errno not in (errno.ENAMETOOLONG, errno.EILSEQ):
                raise
            raise refusal(member.name, f"this disk cannot hold its name ({error.strerror})") from None

    def _leave_out(self, path: str, name: str, why: _LeftOut) -> None:
        self._notes.add(f"its member {name[:200]!r} is left out, as {why}")
        self._left_out.add(hash(path))
        if len(self._left_out) > _MAX_LEFT_OUT:
            raise BadArchive(f"it has more devices and outward links than the limit of {_MAX_LEFT_OUT:,}")

    def _enter(self, folder: str) -> None:
        self._leave()
        self._current_path = self._real_folder(folder)
        self._current_mtime = retry_if_locked(os.stat, self._current_path).st_mtime
        self._current = folder

    def _leave(self) -> None:
        if self._current:  # the root is given its time by the commit
            _set_time(self._current_path, self._current_mtime)
        self._current = None

    def _add_folder(self, member: Member) -> None:
        path = self._root
        if member.name.strip("./") or ".." in member.name:  # else it is the root
            self._leave()
            name = member.name.rstrip("/" if member.name.endswith("/") else "/\\")
            path = self._real_folder("/".join(_split(name)).lstrip("/"))
            _set_time(path, member.mtime)
        if _allowed(member) != 0o7777 and sys.platform != "win32":
            with suppress(OSError):  # FAT has no modes
                os.chmod(path, os.stat(path).st_mode & _allowed(member))

    def _real_folder(self, folder: str, create: bool = True) -> str:
        """The path of ``folder``, after checking that no step of it is a link or a file."""
        parts = folder.split("/") if folder else []
        path = self._root
        known = True
        for depth, part in enumerate(parts):
            parent = path
            path = os.path.join(parent, part)
            known = known and self._checked[depth : depth + 1] == [part]
            if known:
                continue
            info = _lstat(path)
            if info is None and create and hash(path) not in self._left_out:
                mtime = retry_if_locked(os.stat, parent).st_mtime
                self._create(os.mkdir, path)
                if depth:
                    _set_time(parent, mtime)
            elif info is None or not is_real_folder(info):
                raise ValueError(f"it needs {'/'.join(parts[: depth + 1])!r} to be a folder, and not a link or a file")
        self._checked = parts
        return path

    def _create(self, call: Callable[..., None], *args: str) -> None:
        """Make a folder or a link."""
        self._space.take(ENTRY_SIZE, self._display_name)
        self._space.create_entry(self._root, self._display_name, partial(retry_if_locked, call, *args), ENTRY_SIZE)
        self._entries += 1

    def _remove_earlier(self, path: str) -> bool:
        """Remove the earlier member at ``path``. False if there is none."""
        info = _lstat(path)
        if info is None:
            return False
        parent, name = os.path.split(path)
        if stat.S_ISDIR(info.st_mode):
            raise ValueError("a folder has the same name")
        if not self._is_spelled_so(parent, name):
            raise ValueError("this disk does not tell its name from an earlier member's")
        retry_if_locked(os.unlink, path)
        self._entries -= 1
        if stat.S_ISREG(info.st_mode) and info.st_nlink == 1:
            self._space.take(-max(info.st_size, ENTRY_SIZE), self._display_name)
        return True

    def _is_spelled_so(self, folder: str, name: str) -> bool:
        if self._listing[0] != folder or name not in self._listing[1]:  # an archive may have every name twice
            self._listing = folder, set(retry_if_locked(os.listdir, folder))
        return name in self._listing[1]

    def _add_file(self, path: str, member: Member) -> None:
        if sys.platform == "win32":  # there a folder in the way looks like a lock
            self._remove_earlier(path)
        used = self._space.used
        try:
            fd, has_room = self._open(path, member)
        except (FileExistsError, SpaceError):  # rare, so looking first would not pay
            self._space.take(used - self._space.used, self._display_name)
            if not self._remove_earlier(path):
                raise
            fd, has_room = self._open(path, member)
        try:
            self._entries += 1
            for chunk in member.chunks:
                if isinstance(chunk, int):
                    self._add_hole(fd, chunk)
                elif has_room:
                    _write_all(fd, chunk)
                else:
                    self._write(fd, chunk)
            if sys.platform != "win32":
                try:  # noqa: SIM105 - suppress() costs as much as the call
                    os.utime(fd, (time.time(), member.mtime))
                except _BAD_TIME:
                    pass
        except BaseException:
            with suppress(OSError):
                os.ftruncate(fd, 0)  # or a child that was forked meanwhile would hold its space
            raise
        finally:
            os.close(fd)
        if sys.platform == "win32":  # closing would set the time again
            _set_time(path, member.mtime)

    def _write(self, fd: int, chunk: bytes) -> None:
        check_cancelled()
        self._space.reserve(self._root, self._display_name, size=len(chunk))
        self._space.above_floor(self._root, self._display_name, partial(_write_all, fd, chunk), size=len(chunk))

    def _add_hole(self, fd: int, size: int) -> None:
        """It counts as written, since not every disk has holes."""
        check_cancelled()
        self._space.reserve(self._root, self._display_name, size=size)
        try:
            grow = partial(os.ftruncate, fd, os.lseek(fd, 0, os.SEEK_CUR) + size)
            self._space.above_floor(self._root, self._display_name, grow, size=size)
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.ESPIPE):
                raise
            for done in range(0, size, CHUNK):  # a mount that takes only sequential writes
                self._write(fd, bytes(min(CHUNK, size - done)))
        else:
            os.lseek(fd, size, os.SEEK_CUR)

    def _open(self, path: str, member: Member) -> tuple[int, bool]:
        """Count a file and create it. Returns its descriptor, and whether all of it fits far above the floor."""
        space = self._space
        mode = (0o666 | member.mode & 0o111) & _allowed(member)  # an archive may add only the executable bits
        small = member.size <= SMALL_MEMBER
        total = space.used + max(member.size, ENTRY_SIZE)
        if space.reserve(self._root, self._display_name, total, member.size if small else 0, 1) and small:
            return retry_if_locked(os.open, path, _CREATE, mode), True
        space.check_disk(self._root, member.size, self._display_name)
        create = partial(retry_if_locked, os.open, path, _CREATE, mode)
        return space.above_floor(self._root, self._display_name, create, size=ENTRY_SIZE, entries=1), False

    def _add_link(self, path: str, member: Member, depth: int) -> None:
        if member.kind == "hardlink" and member.target == member.name and _lstat(path):
            return  # the file was given to tar twice
        self._remove_earlier(path)
        if member.kind == "symlink":
            return self._symlink(path, member.target, depth)
        try:
            parent, name = _split(member.target)
        except ValueError:
            raise _LeftOut(_OUTSIDE) from None
        original = os.path.join(self._real_folder(parent, create=False), name)
        info = _lstat(original)
        if info is None and hash(original) in self._left_out:
            raise _LeftOut("it is a hard link to a member that is left out")
        if info is None or stat.S_ISDIR(info.st_mode):
            raise ValueError("it is a hard link to no earlier file")
        if stat.S_ISLNK(info.st_mode):  # os.link might follow it
            return self._symlink(path, os.readlink(original), depth)
        return self._create(os.link, original, path)

    def _symlink(self, path: str, target: str, depth: int) -> None:
        if re.match(r"[/\\]|[a-zA-Z]:[/\\]", target) or os.path.normpath(target).split(os.sep).count("..") > depth:
            raise _LeftOut(_OUTSIDE)
        if not target or "\0" in target:
            raise ValueError("it is a link with no valid target")
        if names.WINDOWS:
            raise ValueError("it is a symbolic link, and those are not extracted on Windows")
        self._create(os.symlink, target, path)

    def finish(self) -> None:
        """Check that every entry is still there, and remove the links that lead outside."""
        self._leave()
        found = 0
        folders = [self._root]
        while folders:
            with suppress(FileNotFoundError), retry_if_locked(os.scandir, folders.pop()) as entries:
                for entry in entries:
                    check_cancelled()
                    found += 1
                    if entry.is_symlink():
                        self._check_link(entry.path)
                    elif entry.is_dir():
                        folders.append(entry.path)
        if found < self._entries or not os.path.isdir(self._root):
            raise CleanstopError(f"Files of {self._display_name} vanished while it was extracted. Run it again.")

    def _check_link(self, path: str) -> None:
        """Removing one cannot turn a link that has passed outward: none that leads through it has passed."""
        name = os.path.relpath(path, self._root)
        try:
            self._follow(name)
        except _LeftOut as why:
            parent = os.path.dirname(path)
            mtime = retry_if_locked(os.stat, parent).st_mtime
            retry_if_locked(os.unlink, path)
            _set_time(parent, mtime)
            self._leave_out(path, name, why)

    def _follow(self, link: str) -> None:
        """Unlike ``realpath``, refuses to leave and come back, which would end elsewhere once the folder is moved."""
        *here, last = link.split(os.sep)
        ahead = [last]  # the parts still to walk, next one last
        hops = 0
        while ahead:
            check_cancelled()
            part = ahead.pop()
            if part in ("", "."):
                continue
            if part == "..":
                if not here:
                    raise _LeftOut(_OUTSIDE)
                here.pop()
                continue
            path = os.path.join(self._root, *here, part)
            try:
                info = _lstat(path)
            except OSError as error:  # too long for us to look at, yet the system could follow it
                raise refusal(link, f"it is a link that cannot be followed ({error.strerror})") from None
            if info is None or not stat.S_ISLNK(info.st_mode):
                here.append(part)
                continue
            hops += 1
            if hops > _MAX_HOPS:
                raise _LeftOut(f"it is a loop of links, or a chain of more than {_MAX_HOPS}")
            ahead += reversed(os.readlink(path).split("/"))


def _write_all(fd: int, data: bytes) -> None:
    while data:
        data = data[retry_if_locked(os.write, fd, data) :]
