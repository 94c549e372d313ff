"""The final name that a commit will take, checked before any work is done for it."""

from __future__ import annotations

import errno
import os
import re
import stat
from contextlib import suppress
from typing import NamedTuple, TypeAlias

from .._core.urls import as_text
from . import access
from .access import Access
from .locks import retry_if_locked

StrPath: TypeAlias = str | os.PathLike[str]

# One slash is enough, since pathlib and normpath make `s3:/b` of `s3://b`. One letter is a Windows drive.
_URL = re.compile(rf"\s*(?P<scheme>[a-zA-Z][\w+.:-]+):[/{re.escape(os.sep)}]", re.ASCII)
_DESCRIPTORS = re.compile(r"/dev/fd|/proc/\d+(/task/\d+)?/fd")
_MAX_LINKS = 40


class Target(NamedTuple):
    """A final name, and the status of what is there now."""

    path: str  # absolute, and never a link: the link's target is what gets replaced
    old: os.stat_result | None
    old_access: Access | None = None  # of what had this name when it was last seen
    original: Access | None = None  # of the private file that the new content is a copy of

    @property
    def folder(self) -> str:
        folder = self.path.rpartition("/")[0]
        if os.name == "posix" and folder and folder[-1] != "/":
            return folder  # the same as `dirname` gives, and many times quicker
        return os.path.dirname(self.path)

    @property
    def limits_access(self) -> bool:
        """Must the new content be private until its commit?"""
        return not (self.old is None and self.old_access is None and self.original is None)

    def seen_again(self) -> Target:
        """With the access of what is there now, if anything is. Blocks."""
        with suppress(OSError):
            info = os.lstat(self.path)
            if not stat.S_ISLNK(info.st_mode):
                return self._replace(old_access=access.of(self.path, info))
        if self.old is not None and self.old_access is None:  # it has gone, and with it any list that narrowed its mode
            return self._replace(old_access=Access(self.old.st_uid, self.old.st_gid, self.old.st_mode & 0o704, None))
        return self

    def new_access(self, most: int | None = None, *, folder: bool = False) -> Access | None:
        """What the new content gets, where ``most`` is the mode that it comes with. None for the system's default."""
        return access.for_copy(self.original, self.old_access, most, folder=folder)


def local_path(path: StrPath | bytes, argument: str = "path") -> str:
    """``path`` as text. A URL raises ``ValueError``, since the system would take ``s3:`` for a folder's name."""
    text = os.fsdecode(as_text(path))
    url = _URL.match(text)
    if url:  # the message leaves out the rest of it, which may hold a password
        advice = "To send files to a store, write them locally and use upload."
        if not text[url.end() :].startswith("/"):
            advice = "A Path drops one of a URL's slashes: give a str where a URL is taken, or else use upload."
        raise ValueError(
            f"{argument} must be a local path, not a URL ({url['scheme']}://...). {advice} "
            f"For a local folder named '{url['scheme']}:', give its absolute path."
        )
    return text


def absolute(path: StrPath, argument: str = "path") -> str:
    """Pinned against a later ``chdir``. Unlike ``abspath``, right for ``link/..``."""
    text = local_path(path, argument)
    if not text:
        raise ValueError("the path is empty")
    if os.name == "nt":
        return os.path.abspath(text)
    return text if os.path.isabs(text) else os.path.join(os.getcwd(), text)


def exists_error(path: str) -> FileExistsError:
    return FileExistsError(errno.EEXIST, "Already there (pass overwrite=True to replace it)", path)


def refuse_descriptor(path: str) -> None:
    """Raise ``OSError`` if ``path`` leads to an open descriptor, as ``/dev/stdout`` does.

    The file behind one may be a redirected log. Replacing it would lose both its past and its future lines.
    """
    hop = path
    for _ in range(_MAX_LINKS):
        folder = os.path.realpath(os.path.dirname(hop))
        if _DESCRIPTORS.fullmatch(folder):
            message = "An open stream such as standard output cannot be replaced atomically; write to it with open()"
            raise OSError(errno.EINVAL, message, path)
        if not os.path.islink(hop):
            return
        hop = os.path.join(folder, os.readlink(hop))


def file_target(path: StrPath, *, overwrite: bool = True) -> Target:
    target = _resolve(absolute(path))
    if os.fsdecode(path).endswith(("/", os.sep)) or (target.old and stat.S_ISDIR(target.old.st_mode)):
        raise IsADirectoryError(errno.EISDIR, "This is a folder; give the name of a file in it", target.path)
    if target.old is not None:
        if not stat.S_ISREG(target.old.st_mode):
            message = "A device, pipe or socket cannot be replaced atomically; write to it with open()"
            raise OSError(errno.EINVAL, message, target.path)
        if not overwrite:
            raise exists_error(target.path)
    return target


def check_replaceable(path: str) -> None:
    """For a rename onto ``path`` itself, which would replace even ``/dev/null`` or the link ``/dev/stdout``."""
    if os.path.islink(path):
        refuse_descriptor(path)
    else:
        file_target(path)


def folder_target(path: StrPath, *, overwrite: bool = True) -> Target:
    target = _resolve(os.path.realpath(absolute(path)))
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


def _resolve(path: str) -> Target:
    try:
        old = retry_if_locked(os.lstat, path)
        if stat.S_ISLNK(old.st_mode):
            refuse_descriptor(path)
            link = path
            path = os.path.realpath(path)
            old = retry_if_locked(os.stat, link)
    except FileNotFoundError:
        return Target(path, None)
    return Target(path, old, access.of(path, old))


def cloud_url(path: object) -> str | None:
    """``path`` if it is the URL of a bucket or of something in one."""
    path = as_text(path)
    return path if isinstance(path, str) and path[:5].lower() in ("s3://", "gs://", "az://") else None
