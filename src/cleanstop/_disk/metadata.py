"""Times and extended attributes. Many mounts refuse them, each with its own error, and no file is lost for that.

Everything here blocks, and takes a path or a descriptor.
"""

from __future__ import annotations

import os
import shutil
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


def set_attribute(handle: str | int, name: str, value: bytes) -> None:
    """Set an extended attribute, if the system and the filesystem allow."""
    if sys.platform == "linux":
        try:  # noqa: SIM105 (this runs for each small file)
            os.setxattr(handle, name, value)
        except OSError:
            pass
