"""The free space and inodes that our writes leave on a disk, and a full disk behind a failed ``torch.save``."""

from __future__ import annotations

import errno
import os
import traceback
from collections.abc import Iterator
from functools import partial
from typing import Literal, NamedTuple, TypeAlias

from .._core import units
from .._core.contexts import contextmanager
from .._core.errors import SpaceError
from .._core.tasks import reraise
from .._core.units import format_size, plural
from .system import disk_inodes, disk_space

MinFree: TypeAlias = units.Size | Literal["auto"] | None

SMALL = 1 << 20
"""Work that takes less than this in all may use most of what ``min_free="auto"`` keeps, but not the last of it."""
FEW = 16
"""The same for the number of files and folders, and the inodes that are kept."""
BLOCK = 4096
"""The least that a file or folder takes, and what a write may take beyond its length."""
_DISK_FULL = (errno.ENOSPC, getattr(errno, "EDQUOT", errno.ENOSPC))


class Floor(NamedTuple):
    """What ``min_free`` keeps free: ``size`` bytes, with ``auto`` a share of the disk too, and some inodes."""

    size: int
    auto: bool
    given: MinFree = None  # as the user wrote it, for its units

    def _bytes_kept(self, total: int, *, small: bool) -> int:
        if not self.auto:
            return self.size
        if small:
            return max(self.size, min(16 << 20, total // 160))
        return max(self.size, min(1 << 30, total // 20))  # 5% of the disk, up to 1 GiB

    def is_far(self, folder: str, size: int, entries: int) -> bool:
        """Is there room above the floor for ``size`` bytes and ``entries`` inodes, even for large work?"""
        free, total = disk_space(folder)
        # A total of 0 means that the filesystem does not say.
        if total and free - self._bytes_kept(total, small=False) <= size:
            return False
        free, total = disk_inodes(folder)
        return not (total and free) or free - _inodes_kept(total, few=False) > entries

    def check_bytes(self, folder: str, amount: int, what: str, *, small: bool) -> None:
        """Raise ``SpaceError`` unless ``amount`` fits above the floor."""
        free, total = disk_space(folder)
        kept = self._bytes_kept(total, small=small)
        missing = kept + amount + BLOCK - free
        if total and missing > 0:
            shown = partial(format_size, like=self.given)
            raise SpaceError(
                f"{what} needs at least {shown(amount)} more, but {folder} has {shown(free)} free and "
                f"min_free keeps {shown(kept)} of that. Free {shown(missing)} or more, choose another "
                "disk, or lower min_free.",
                "min_free",
            )

    def check_inodes(self, folder: str, count: int, what: str, *, few: bool) -> None:
        """Raise ``SpaceError`` unless ``count`` more files or folders leave some inodes."""
        free, total = disk_inodes(folder)
        kept = _inodes_kept(total, few=few)
        # Some network filesystems always report 0 free. If it is true, the system refuses.
        if total and 0 < free < kept + count:
            raise SpaceError(
                f"{what} needs {plural(count, 'inode')} (one for each file or folder), but {folder} has {free:,} free "
                f"and min_free keeps {kept:,}. Delete files there, choose another disk, or set min_free to 0.",
                "min_free",
            )


def parse_floor(min_free: MinFree) -> Floor | None:
    """None if ``min_free`` keeps nothing."""
    if min_free == "auto":
        return Floor(0, auto=True)
    size = 0 if min_free is None else units.size(min_free, "min_free")
    return Floor(size, auto=False, given=min_free) if size else None


def _inodes_kept(total: int, *, few: bool) -> int:
    return max(1, min(100, total // 160) if few else min(10_000, total // 20))


def whole_blocks(size: int) -> int:
    """What a file of ``size`` bytes takes on a disk."""
    return -(-size // BLOCK) * BLOCK


def raise_if_disk_full(error: OSError, what: str) -> None:
    """Raise a ``SpaceError`` from ``error``, if that is the system's report of a full disk."""
    if error.errno not in _DISK_FULL or isinstance(error, SpaceError):
        return
    if _out_of_inodes(error.filename2 or error.filename):
        raise SpaceError(
            f"The disk has no inodes left (one for each file or folder), so {what} cannot be created. Delete "
            "files there or choose another disk."
        ) from error
    raise SpaceError(f"The disk is full, so {what} cannot be written. Free space or choose another disk.") from error


@contextmanager
def full_disk_as_space_error(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise_if_disk_full(error, what)
        raise


def _out_of_inodes(path: object) -> bool:
    if not isinstance(path, str):  # a write failed, which takes no inode
        return False
    free, total = disk_inodes(path if os.path.isdir(path) else os.path.dirname(path))
    return total > 0 and free == 0


@contextmanager
def unmasking_torch_errors(folder: str | None = None, what: str = "") -> Iterator[None]:
    """Raise the error that torch's own has hidden. With ``folder``, a full disk there raises ``SpaceError``.

    When a write fails or is stopped, torch still tries to finish its archive, and raises "unexpected pos" from that.
    Given a path, it writes from C++, and does not say why a write failed.
    """
    try:
        yield
        return
    except Exception as error:
        cause: BaseException = error
        while cause.__context__ is not None and _raised_in_torch(cause, "__exit__"):
            cause = cause.__context__
        if folder is not None and isinstance(cause, RuntimeError) and _raised_in_torch(cause, "save", "_save"):
            free, total = disk_space(folder)
            if total and free < SMALL:
                raise_if_disk_full(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)), what)
        if folder is not None and isinstance(cause, OSError):
            raise_if_disk_full(cause, what)
        if cause is error:
            raise
    reraise(cause)


def _raised_in_torch(error: BaseException, *functions: str) -> bool:
    return any(
        frame.f_globals.get("__name__") == "torch.serialization" and frame.f_code.co_name in functions
        for frame, _ in traceback.walk_tb(error.__traceback__)
    )
