"""System calls that the standard library lacks, or that differ between platforms."""

from __future__ import annotations

import errno
import functools
import os
import re
import sys
from contextlib import suppress
from typing import Any

from .._core.turns import turns

O_BINARY: int = getattr(os, "O_BINARY", 0)
# An unnamed file gets its name through /proc.
O_TMPFILE: int = getattr(os, "O_TMPFILE", 0) if os.path.isdir("/proc/self/fd") else 0

UNSUPPORTED = frozenset({errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EPERM})

_MAX_PATH = 260
_TMPFS = 0x01021994
_SYNCFS_IS_COMPLETE = {0xEF53, 0x58465342, 0x9123683E, _TMPFS}  # ext4, XFS, Btrfs; not FUSE, NFS or overlays
_MOST_DIRTY = 64 << 20


def with_room(path: str, spare: int = 0) -> str:
    """An absolute path, spelled so that Windows takes it though it is long, or grows by ``spare`` characters."""
    if sys.platform == "win32" and len(path) + spare >= _MAX_PATH and not path.startswith(("\\\\?\\", "\\\\.\\")):
        path = os.path.normpath(path)  # behind the prefix, slashes and dots are taken literally
        path = "\\\\?\\UNC" + path[1:] if path.startswith("\\\\") else "\\\\?\\" + path
    return path


def identity(path: str) -> str:
    """The same text for every spelling of a path."""
    path = os.path.normcase(os.path.realpath(path))
    if sys.platform == "win32":
        path = path.replace("\\\\?\\unc\\", "\\\\").removeprefix("\\\\?\\")
    return path


@functools.cache
def _libc(name: str) -> Any:
    if sys.platform == "win32":
        return None
    try:
        import ctypes

        return getattr(ctypes.CDLL(None, use_errno=True), name, None)
    except (ImportError, OSError):
        return None


def _succeeded(result: int, *paths: Any) -> bool:
    """False if the filesystem does not know the call; any other failure is raised."""
    import ctypes

    if result == 0:
        return True
    code = ctypes.get_errno()
    if code not in UNSUPPORTED:
        raise OSError(code, os.strerror(code), *paths)
    return False


def _rename(source: str, target: str, *, linux: int, macos: int) -> bool:
    old = os.fsencode(source)
    new = os.fsencode(target)
    call = _libc("renameat2")
    if call:
        return _succeeded(call(-100, old, -100, new, linux), source, None, target)  # -100 is AT_FDCWD
    call = _libc("renamex_np")
    if call:
        return _succeeded(call(old, new, macos), source, None, target)
    return False


def exchange(first: str, second: str) -> bool:
    """Swap two names atomically. False if the system cannot."""
    try:
        return _rename(first, second, linux=2, macos=2)
    except OSError as error:
        if error.errno != errno.EXDEV:  # overlayfs, for a folder of a lower layer
            raise
        return False


def rename_new(source: str, target: str) -> None:
    """Rename, or raise ``FileExistsError``; atomically wherever the system offers a way."""
    if sys.platform == "win32":
        return os.rename(source, target)  # never replaces
    if _rename(source, target, linux=1, macos=4):
        return None
    try:
        os.link(source, target)  # NFS has no flags for rename, but this is atomic there
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
    else:
        return os.unlink(source)
    if os.path.lexists(target):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), target)
    return os.rename(source, target)


def sync(fd: int) -> None:
    """Force a file to the medium."""
    turns.end()
    if sys.platform == "darwin":
        import fcntl

        with suppress(OSError):  # network filesystems refuse it
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)  # here fsync stops at the drive's cache
            return
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise


def sync_folder(path: str) -> None:
    """Make a rename in ``path`` survive a power cut. Windows has no such call."""
    if sys.platform != "win32":
        with suppress(PermissionError):  # a folder that we may write but not read
            fd = os.open(path, os.O_RDONLY)
            try:
                sync(fd)
            finally:
                os.close(fd)


def write_back(fd: int) -> bool:
    """Wait for the last write-back and start the next, so that little is left to sync. False if we cannot."""
    call = _libc("sync_file_range")
    if call is None:
        return False
    import ctypes

    whole = ctypes.c_int64(0)
    return _succeeded(call(fd, whole, whole, 3))  # WAIT_BEFORE | WRITE


def start_write_back(fd: int) -> None:
    """Start writing a file to the medium, without waiting. Any failure is left for the sync to report."""
    call = _libc("sync_file_range")
    if call:
        import ctypes

        call(fd, ctypes.c_int64(0), ctypes.c_int64(0), 2)  # WRITE


def _filesystem_type(fd: int) -> int:
    import ctypes

    info = (ctypes.c_ulong * 32)()  # more than a struct statfs, whose first field is the type
    call = _libc("fstatfs")
    return int(info[0]) if call and call(fd, info) == 0 else 0


def can_sync_filesystem(fd: int) -> bool:
    """Is ``sync_filesystem`` a match for syncing each file?

    Open ``fd`` before writing: failed writes are reported from then on, and only since Linux 5.8.
    """
    if sys.platform == "linux" and _libc("syncfs"):
        version = [int(part) for part in re.findall(r"\d+", os.uname().release)[:2]]
        return version >= [5, 8] and _filesystem_type(fd) in _SYNCFS_IS_COMPLETE
    return False


def open_filesystem(folder: str) -> int | None:
    """A descriptor for ``sync_filesystem``, or None where that is no match for syncing each file."""
    if sys.platform == "linux":
        with suppress(OSError):
            fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            if can_sync_filesystem(fd):
                return fd
            os.close(fd)
    return None


def little_to_sync(fd: int) -> bool:
    """Would ``sync_filesystem`` be short? It cannot be interrupted, and waits for other programs' data too."""
    if _filesystem_type(fd) == _TMPFS:
        return True
    with suppress(OSError), open("/proc/meminfo", "rb") as file:
        kibibytes = re.findall(rb"^(?:Dirty|Writeback): +(\d+)", file.read(), re.MULTILINE)
        return len(kibibytes) == 2 and sum(map(int, kibibytes)) * 1024 <= _MOST_DIRTY
    return False


def sync_filesystem(fd: int) -> bool:
    """Force a whole filesystem to the medium. False if a write to any file on it has failed."""
    turns.end()
    return bool(_libc("syncfs")(fd) == 0)


def disk_space(folder: str) -> tuple[int, int]:
    """The free and the total bytes of a filesystem. Those that cannot tell give a total of 0."""
    try:
        if sys.platform == "win32":
            import shutil

            usage = shutil.disk_usage(folder)
            return usage.free, usage.total
        info = os.statvfs(folder)
    except OSError:
        return 0, 0
    return info.f_bavail * info.f_frsize, info.f_blocks * info.f_frsize


def disk_inodes(folder: str) -> tuple[int, int]:
    """The free and the total inodes of a filesystem. Those that have no fixed number give a total of 0."""
    if sys.platform != "win32":
        with suppress(OSError):
            info = os.statvfs(folder)
            if 0 <= info.f_favail <= info.f_files:
                return info.f_favail, info.f_files
    return 0, 0


def spare_descriptors() -> int:
    """How many more files this process may open."""
    if sys.platform == "win32":
        return 4096  # half of what the C runtime allows
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    try:
        in_use = len(os.listdir("/proc/self/fd" if sys.platform == "linux" else "/dev/fd"))
    except OSError:
        return 0
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit - in_use


def umask() -> int:
    with suppress(OSError), open("/proc/self/status", "rb") as status:
        for line in status:
            if line.startswith(b"Umask:"):
                return int(line.split()[1], 8)
    mask = os.umask(0o077)  # the only other way to read it; other threads get private files for an instant
    os.umask(mask)
    return mask
