"""Walk, measure and sync folder trees. Nothing here follows a link."""

from __future__ import annotations

import io
import os
import stat
import sys
from collections.abc import Callable, Iterator

from .._core.threads.stop import check_cancelled
from . import system
from .locks import retry_if_locked

_MANY_FILES = 64


def is_real_folder(info: os.stat_result) -> bool:
    """A folder, and not a link or Windows junction to one."""
    return stat.S_ISDIR(info.st_mode) and getattr(info, "st_reparse_tag", 0) != 0xA0000003


def walk(top: str, entering: Callable[[str], object] | None = None) -> Iterator[tuple[str, os.stat_result]]:
    """``top`` and all beneath it, children before their folder. Stops between entries when cancelled."""
    pending: list[tuple[str, os.stat_result | None]] = [(top, None)]
    while pending:
        check_cancelled()
        path, info = pending.pop()
        if info is None:
            try:
                info = retry_if_locked(os.lstat, path)
                if is_real_folder(info):
                    if entering is not None:
                        entering(path)
                    children = retry_if_locked(os.listdir, path)
                    pending += [(path, info), *((os.path.join(path, name), None) for name in children)]
                    continue
            except (FileNotFoundError, NotADirectoryError):
                continue
        yield path, info


def tree_size(top: str) -> int:
    return sum(info.st_size for _, info in walk(top) if stat.S_ISREG(info.st_mode))


def open_to_sync(path: str) -> int:
    writable = sys.platform == "win32" and os.access(path, os.W_OK)  # Windows syncs only what it may write
    return retry_if_locked(os.open, path, (os.O_RDWR if writable else os.O_RDONLY) | system.O_BINARY)


def sync_tree(top: str, filesystem: int | None = None) -> None:
    """Force a tree to the medium. With ``system.open_filesystem``'s descriptor, many files may take one call."""
    if filesystem is not None and _sync_at_once(top, filesystem):
        return system.sync_folder(top)
    for path, info in walk(top):
        if stat.S_ISDIR(info.st_mode):
            system.sync_folder(path)
        else:
            _with_open_file(system.sync, path, info)


def _sync_at_once(top: str, filesystem: int) -> bool:
    """Start each file's write-back, until so little is unwritten that the filesystem can be synced.

    False if that never happens, or the sync fails. Syncing each file is then quicker, and shows whose failure it was.
    """
    for count, (path, info) in enumerate(walk(top), 1):
        if count % _MANY_FILES == 0 and system.little_to_sync(filesystem):
            return system.sync_filesystem(filesystem)
        _with_open_file(system.start_write_back, path, info)
    return False


def _with_open_file(call: Callable[[int], None], path: str, info: os.stat_result) -> None:
    if stat.S_ISREG(info.st_mode) and os.access(path, os.W_OK if sys.platform == "win32" else os.R_OK):
        fd = open_to_sync(path)
        try:
            call(fd)
        finally:
            os.close(fd)


def same_content(first: str, second: str) -> bool:
    """Do two folders hold the same names, with the same bytes or link targets?"""
    entries = {os.path.relpath(path, first): info for path, info in walk(first)}
    for path, info in walk(second):
        name = os.path.relpath(path, second)
        twin, twin_path = entries.pop(name, None), os.path.join(first, name)
        if twin is None or stat.S_IFMT(twin.st_mode) != stat.S_IFMT(info.st_mode):
            return False
        if stat.S_ISLNK(info.st_mode) and os.readlink(path) != os.readlink(twin_path):
            return False
        if stat.S_ISREG(info.st_mode) and not _same_bytes(path, twin_path):
            return False
    return not entries


def _same_bytes(first: str, second: str) -> bool:
    with retry_if_locked(io.FileIO, first) as one, retry_if_locked(io.FileIO, second) as other:
        while (chunk := one.read(1 << 20)) == other.read(1 << 20):
            check_cancelled()
            if not chunk:
                return True
    return False
