"""Who can reach a file: its owner, group, mode and POSIX access lists. Many mounts refuse them, and Windows has none.

Everything here blocks, and takes a path or a descriptor.

Invariants: nobody gains access by a write, unless the user asked for it. What the user set in a block is never undone.
"""

from __future__ import annotations

import errno
import os
import stat
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from . import system

_ACL = "system.posix_acl_access"
_DEFAULT_ACL = "system.posix_acl_default"  # a folder's, for what is made in it
_ACL_HEADER = 4
_ACL_ENTRY = struct.Struct("<HHI")  # kind, permissions, user or group
_SHIFT_IN_MODE = {0x01: 6, 0x10: 3, 0x20: 0}  # the kinds that a mode shows: owner, mask and others


class Access(NamedTuple):
    """-1 and None stand for what is to be left as it is."""

    uid: int
    gid: int
    mode: int
    acls: dict[str, bytes] | None

    @property
    def is_private(self) -> bool:
        """May somebody be unable to read it?"""
        return self.mode & 0o044 != 0o044 or _ACL in (self.acls or ())


def of(handle: str | int, info: os.stat_result) -> Access:
    """``info`` is its status."""
    acls: dict[str, bytes] = {}
    if sys.platform == "linux":
        for name in (_ACL, _DEFAULT_ACL) if stat.S_ISDIR(info.st_mode) else (_ACL,):
            with suppress(OSError):
                acls[name] = os.getxattr(handle, name)
    return Access(info.st_uid, info.st_gid, stat.S_IMODE(info.st_mode), acls)


def if_private(path: str) -> Access | None:
    """None if everybody can read it, or it is not there."""
    try:
        found = of(path, os.stat(path))
    except (OSError, ValueError):
        return None
    return found if found.is_private and sys.platform != "win32" else None


def if_private_behind(path: str, folders: Iterable[str]) -> Access | None:
    """``if_private``, less those whom one of ``folders`` keeps away from ``path``."""
    try:
        found = of(path, os.stat(path))
        for folder in folders:
            gate = of(folder, os.stat(folder))
            if gate.mode & 0o011 != 0o011:
                admits_group = gate.mode & 0o010 and _same_group(gate, found)
                found = found._replace(mode=found.mode & (0o7770 if admits_group else 0o7700))
    except (OSError, ValueError):
        return None
    return found if found.is_private and sys.platform != "win32" else None


def keeps_out_as(folder: str, original: str) -> bool:
    """Does ``folder`` let in nobody whom the folder ``original`` keeps out?"""
    try:
        ours = of(folder, os.stat(folder))
        theirs = of(original, os.stat(original))
    except OSError:
        return False
    return not ours.mode & 0o011 & ~(theirs.mode if _same_group(ours, theirs) else 0)


def _same_group(one: Access, other: Access) -> bool:
    """The group's bits mean the same people only under the same group and list."""
    return one.gid == other.gid and (one.acls or {}).get(_ACL) == (other.acls or {}).get(_ACL)


def readers(mode: int) -> int:
    """All the bits of the owner, and of the group and the others if ``mode`` lets them read."""
    return 0o7700 | (0o070 if mode & 0o040 else 0) | (0o007 if mode & 0o004 else 0)


def within(mode: int, old: Access) -> int:
    """``mode``, without what it would give to the group and the others beyond ``old``. Who may read may execute."""
    return mode & (0o7700 | old.mode | readers(old.mode) & 0o011)


def for_copy(original: Access | None, old: Access | None, mode: int | None, *, folder: bool = False) -> Access | None:
    """What a copy gets in place of ``old``. ``original`` is that of a private source. ``mode`` is the source's."""
    if old is not None:
        old = old if mode is None else old._replace(mode=within(mode, old))
        if original is None:
            return old
        return old._replace(mode=old.mode & (readers(original.mode) if _same_group(old, original) else 0o7700))
    if original is None:
        return None if mode is None else Access(-1, -1, mode, None)
    if mode is None:
        mode = (0o777 if folder else 0o666) & ~system.umask() & readers(original.mode)
    return original._replace(uid=-1, mode=mode)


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


class Initial(NamedTuple):
    """How a temp file or folder was when the user got it, so that their changes show."""

    info: os.stat_result
    acls: dict[str, bytes] | None = None  # only if we set them


def set_initial(handle: str | int, wanted: Access | None, mode: int | None, *, extra: int = 0) -> Initial:
    """Give a temp file its final group, lists and mode, plus the bits ``extra``. ``mode`` is the user's."""
    if wanted is None:
        if mode is not None:
            _chmod(handle, mode | extra)
        return Initial(os.stat(handle))
    apply(handle, wanted._replace(uid=-1, mode=wanted.mode | extra), None if mode is None else mode | extra)
    info = os.stat(handle)
    return Initial(info, of(handle, info).acls)


def set_final(handle: str | int, wanted: Access | None, mode: int | None, initial: Initial | None) -> None:
    """``apply``, except for what has been changed since ``initial``."""
    if wanted is None and mode is None:
        return
    wanted = wanted or Access(-1, -1, 0, None)
    if initial is not None:
        now = of(handle, os.stat(handle))
        chosen = changed_mode(initial.info.st_mode, now.mode)
        if chosen is not None:
            mode = chosen
        if chosen is not None or initial.acls not in (None, now.acls):
            wanted = wanted._replace(acls=None)
        if now.uid != initial.info.st_uid:
            wanted = wanted._replace(uid=-1)
        if now.gid != initial.info.st_gid:
            wanted = wanted._replace(gid=-1)
    apply(handle, wanted, mode)


def apply(handle: str | int, wanted: Access, mode: int | None = None) -> None:
    """Give it ``wanted``, or less where a part of that is refused. ``mode`` is the user's, and outranks both."""
    if sys.platform != "win32":
        safe_mode = wanted.mode
        if not _chown(handle, wanted.uid if os.geteuid() == 0 else -1, wanted.gid):
            # Under another group, its members and the others may have only what both had.
            shared = 0 if wanted.acls else safe_mode & safe_mode >> 3 & 0o007
            safe_mode = safe_mode & ~0o077 | shared << 3 | shared
        if wanted.acls is not None and not _set_acls(handle, wanted.acls, safe_mode if mode is None else mode):
            safe_mode &= ~0o077  # the group's bits were the list's mask, and the list may have kept others out
        _chmod(handle, safe_mode if mode is None else mode)


def _chown(handle: str | int, uid: int, gid: int) -> bool:
    """False if it has another group afterwards."""
    if sys.platform != "win32" and (uid, gid) != (-1, -1):
        try:
            os.chown(handle, uid, gid)
        except OSError:  # only root may give a file away, and only a member may give it to a group
            return gid in (-1, os.stat(handle).st_gid)
    return True


def _set_acls(handle: str | int, acls: dict[str, bytes], mode: int) -> bool:
    """Those that it inherited from its folder go, since they may name further users."""
    if sys.platform == "linux":
        for name in of(handle, os.stat(handle)).acls or ():
            if name not in acls:
                try:
                    os.removexattr(handle, name)
                except OSError as error:
                    if error.errno != errno.ENODATA:
                        return False
        for name, acl in acls.items():
            try:
                os.setxattr(handle, name, _with_mode(acl, mode) if name == _ACL else acl)
            except OSError:
                if name == _ACL:
                    return False
    return True


def _with_mode(acl: bytes, mode: int) -> bytes:
    """As a ``chmod`` would leave it. Setting a list sets the mode too, which must not be wider for a moment."""
    entries = [
        _ACL_ENTRY.pack(kind, mode >> _SHIFT_IN_MODE[kind] & 0o7 if kind in _SHIFT_IN_MODE else permissions, who)
        for kind, permissions, who in _ACL_ENTRY.iter_unpack(acl[_ACL_HEADER:])
    ]
    return acl[:_ACL_HEADER] + b"".join(entries)


def _chmod(handle: str | int, mode: int) -> None:
    if sys.platform != "win32":
        with suppress(OSError):  # FAT has no modes
            os.chmod(handle, mode)
