"""A file's times, extended attributes, mode and owner. Many mounts refuse them, and Windows has only the times.

Everything here blocks, and takes a path or a descriptor.

Invariant: a mode or owner that the user set in the block is never undone.
"""

from __future__ import annotations

import os
import shutil
import stat
import sys
import time
from contextlib import suppress

from .locks import retry_if_locked


def set_mtime(handle: str | int, mtime_ns: int) -> None:
    """Set the modification time, if the filesystem allows. The access time is now, since purges delete by it."""
    with suppress(OSError, OverflowError):
        if isinstance(handle, int):
            os.utime(handle, ns=(time.time_ns(), mtime_ns))
        else:
            retry_if_locked(os.utime, handle, ns=(time.time_ns(), mtime_ns))


def copy(source: str, dest: str) -> None:
    """Copy the times, attributes and mode, as far as the filesystem allows."""
    try:
        shutil.copystat(source, dest)
    except OSError:
        with suppress(OSError):  # the mode comes last, so a refused time has kept it from being set
            shutil.copymode(source, dest)


def get_attribute(path: str, name: str) -> bytes | None:
    """An extended attribute, or None if there is none to be had."""
    if sys.platform == "linux":
        try:
            return os.getxattr(path, name)
        except OSError:
            pass
    return None


def set_attribute(handle: str | int, name: str, value: bytes) -> bool:
    """Set an extended attribute. False if the system or the filesystem does not allow it."""
    if sys.platform == "linux":
        try:
            os.setxattr(handle, name, value)
            return True
        except OSError:
            pass
    return False


def check_permissions(permissions: int | None) -> None:
    if permissions is None:
        return
    if isinstance(permissions, bool) or not isinstance(permissions, int):
        raise TypeError(f"permissions must be a number such as 0o600, not {permissions!r}")
    if not 0 <= permissions <= 0o7777:
        raise ValueError(f"permissions must be from 0 to 0o7777, such as 0o600, not {permissions:#o}")


def changed_mode(before: int, after: int) -> int | None:
    """The permission bits of ``after``, if a ``chmod`` made them of ``before``."""
    before = stat.S_IMODE(before)
    after = stat.S_IMODE(after)
    cleared_by_a_write = before & (stat.S_ISUID | stat.S_ISGID) & ~after
    return None if after | cleared_by_a_write == before else after


def default_mode(folder: str) -> int:
    """The mode of a new file in ``folder``, which must be ours. It follows the umask, or the folder's default ACL."""
    probe = os.path.join(folder, os.urandom(6).hex())
    fd = os.open(probe, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        return stat.S_IMODE(os.fstat(fd).st_mode)
    finally:
        os.close(fd)
        os.unlink(probe)


def set_initial(handle: str | int, old: os.stat_result | None, mode: int | None, *, extra: int = 0) -> os.stat_result:
    """Give a temp file its final group and mode, plus the bits ``extra``, so that any later ``chmod`` shows."""
    if sys.platform != "win32":
        if old is not None:
            mode = stat.S_IMODE(old.st_mode) if mode is None else mode
            _set(handle, -1, old.st_gid, mode | extra)
        elif mode is not None:
            _set(handle, -1, -1, mode | extra)
    return os.stat(handle)


def set_final(handle: str | int, old: os.stat_result | None, mode: int | None, initial: os.stat_result | None) -> None:
    """Apply ``mode`` or else ``old``'s, and ``old``'s owner, except what has been changed since ``initial``."""
    if sys.platform == "win32" or (old is None and mode is None):
        return
    uid = gid = -1
    if old is not None:
        uid = old.st_uid if os.geteuid() == 0 else -1
        gid = old.st_gid
        mode = stat.S_IMODE(old.st_mode) if mode is None else mode
    if initial is not None:
        now = os.stat(handle)
        chosen = changed_mode(initial.st_mode, now.st_mode)
        if chosen is not None:
            mode = chosen
        uid = uid if now.st_uid == initial.st_uid else -1
        gid = gid if now.st_gid == initial.st_gid else -1
    assert mode is not None
    _set(handle, uid, gid, mode)


def _set(handle: str | int, uid: int, gid: int, mode: int) -> None:
    if sys.platform != "win32":
        if (uid, gid) != (-1, -1):
            with suppress(OSError):  # only root may give a file away
                os.chown(handle, uid, gid)
        with suppress(OSError):  # FAT has no modes
            os.chmod(handle, mode)
