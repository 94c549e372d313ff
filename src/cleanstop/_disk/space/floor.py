"""The free space and the free inodes that our writes leave on a disk."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from typing import Literal, TypeAlias

from ..._core import units
from ..._core.contexts import contextmanager
from ..._core.errors import SpaceError
from ..._core.units import format_size, plural
from ..system import disk_inodes, disk_space

MinFree: TypeAlias = units.Size | Literal["auto"] | None

SMALL = 1 << 20
"""Work that takes less than this in all may use most of what ``min_free="auto"`` keeps, but not the last of it."""
FEW = 16
"""The same for the number of files and folders, and the inodes that are kept."""
BLOCK = 4096
"""The least that a file or folder takes, and what a write may take beyond its length."""
_DISK_FULL = (errno.ENOSPC, getattr(errno, "EDQUOT", errno.ENOSPC))


def parse_floor(min_free: MinFree) -> tuple[int, bool]:
    """The ``floor`` and ``auto`` of ``check_floor``."""
    auto = min_free == "auto"
    return 0 if auto or min_free is None else units.size(min_free, "min_free"), auto


def check_floor(folder: str, amount: int, what: str, *, floor: int, auto: bool, small: bool) -> float:
    """Raise ``SpaceError`` unless ``amount`` fits above the floor. Returns what would be left above it."""
    free, total = disk_space(folder) if floor or auto else (0, 0)
    if not total:
        return float("inf")
    if auto:
        floor = max(floor, min(16 << 20, total // 160) if small else min(1 << 30, total // 20))
    if (spare := free - floor - amount - BLOCK) < 0:
        raise SpaceError(
            f"{what} needs at least {format_size(amount)} more, but {folder} has {format_size(free)} free and "
            f"min_free keeps {format_size(floor)} of that. Free {format_size(-spare)} or more, choose another "
            "disk, or lower min_free."
        )
    return spare


def check_inodes(folder: str, count: int, what: str, *, few: bool) -> float:
    """Raise ``SpaceError`` unless ``count`` more files or folders leave some inodes. Returns how many are spare."""
    free, total = disk_inodes(folder)
    if not total or not free:  # some network filesystems always say 0; if it is true, the system refuses
        return float("inf")
    floor = max(1, min(100, total // 160) if few else min(10_000, total // 20))
    if (spare := free - floor - count) < 0:
        raise SpaceError(
            f"{what} needs {plural(count, 'inode')} (one for each file or folder), but {folder} has {free:,} free "
            f"and min_free keeps {floor:,}. Delete files there, choose another disk, or set min_free to 0."
        )
    return spare


def whole_blocks(size: int) -> int:
    """What a file of ``size`` bytes takes on a disk."""
    return -(-size // BLOCK) * BLOCK


@contextmanager
def full_disk_as_space_error(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _DISK_FULL or isinstance(error, SpaceError):
            raise
        if _out_of_inodes(error.filename2 or error.filename):
            message = (
                f"The disk has no inodes left (one for each file or folder), so {what} cannot be created. Delete "
                "files there or choose another disk."
            )
        else:
            message = f"The disk is full, so {what} cannot be written. Free space or choose another disk."
        raise SpaceError(message) from error


def _out_of_inodes(path: object) -> bool:
    if not isinstance(path, str):  # a write failed, which takes no inode
        return False
    free, total = disk_inodes(path if os.path.isdir(path) else os.path.dirname(path))
    return total > 0 and free == 0
