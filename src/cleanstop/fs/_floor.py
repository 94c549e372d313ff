"""The free space that our writes leave on a disk."""

from __future__ import annotations

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, TypeAlias

from .._core import units
from .._core.errors import SpaceError
from .._core.units import format_size
from ._system import disk_space

MinFree: TypeAlias = units.Size | Literal["auto"] | None

SMALL = 1 << 20
"""``min_free="auto"`` spares what is smaller than this in all."""
_BLOCK = 4096  # what a write may take beyond its length
_DISK_FULL = (errno.ENOSPC, getattr(errno, "EDQUOT", errno.ENOSPC))


def parse_floor(min_free: MinFree) -> tuple[int, bool]:
    """The ``floor`` and ``auto`` of ``check_floor``."""
    auto = min_free == "auto"
    return 0 if auto or min_free is None else units.size(min_free, "min_free"), auto


def check_floor(folder: str, amount: int, what: str, *, floor: int, auto: bool) -> float:
    """Raise ``SpaceError`` unless ``amount`` fits above the floor. Returns what would be left above it."""
    free, total = disk_space(folder) if floor or auto else (0, 0)
    if not total:
        return float("inf")
    if auto:
        floor = max(floor, min(1 << 30, total // 20))
    if (spare := free - floor - amount - _BLOCK) < 0:
        raise SpaceError(
            f"{what} needs at least {format_size(amount)} more, but {folder} has {format_size(free)} free and "
            f"min_free keeps {format_size(floor)} of that. Free {format_size(-spare)} or more, choose another "
            "disk, or lower min_free."
        )
    return spare


@contextmanager
def full_disk_as_space_error(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _DISK_FULL or isinstance(error, SpaceError):
            raise
        message = f"The disk is full, so {what} cannot be written. Free space or choose another disk."
        raise SpaceError(message) from error
