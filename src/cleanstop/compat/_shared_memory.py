"""Remove the shared memory that MosaicML Streaming left behind, and none that is in use."""

from __future__ import annotations

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from .._core.signals import logger
from .._core.threads import check_cancelled

_NAME = re.compile(
    "[0-9]{6}_(locals|barrier|next_epoch|cache_usage|shard_states|shard_access_times|resume|epoch_shape|epoch_data)"
)


def remove_stale() -> None:
    if sys.platform == "win32":  # a segment ends with its last handle
        return
    if sys.platform != "linux" or not os.path.exists("/proc/self/maps"):
        logger.warning("no shared memory was removed: this system does not show which segments are in use")
        return
    # Listed before the processes are, so that a segment made meanwhile is never taken for unused.
    found = {path: _identity(path) for path in Path("/dev/shm").glob("*") if _NAME.fullmatch(path.name)}
    held = _held_by_others() if found else set()
    for path, identity in found.items():
        if identity is not None and identity not in held and _identity(path) == identity:
            with suppress(FileNotFoundError, PermissionError, IsADirectoryError):  # gone, or not ours
                path.unlink()


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _held_by_others() -> set[tuple[int, int] | None]:
    """By device and inode: the same name may be another file in a container, or one that was since replaced."""
    held: set[tuple[int, int] | None] = set()
    if sys.platform == "linux":
        own = os.readlink("/proc/self")  # not getpid: /proc may number processes as an outer namespace does
        for process in Path("/proc").iterdir():
            if not process.name.isdigit() or process.name == own:
                continue
            check_cancelled()
            # Descriptors first: a segment is opened, then mapped, and then perhaps closed.
            with suppress(OSError):  # it has ended, or is another user's
                for descriptor in (process / "fd").iterdir():
                    with suppress(OSError):
                        if _NAME.search(os.readlink(descriptor)):  # spares a stat on a mount that may hang
                            held.add(_identity(descriptor))
            with suppress(OSError):
                for line in (process / "maps").read_bytes().splitlines():
                    device, inode = line.split()[3:5]
                    major, minor = device.split(b":")
                    held.add((os.makedev(int(major, 16), int(minor, 16)), int(inode)))
    return held
