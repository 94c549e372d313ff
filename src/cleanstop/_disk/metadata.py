"""A file's times and extended attributes. Many mounts refuse them, and Windows has only the times.

Everything here blocks, and takes a path or a descriptor.
"""

from __future__ import annotations

import os
import shutil
import sys
import time
from contextlib import suppress

from . import access
from .locks import retry_if_locked


def set_mtime(handle: str | int, mtime_ns: int) -> None:
    """Set the modification time, if the filesystem allows. The access time is now, since purges delete by it."""
    with suppress(OSError, OverflowError):
        if isinstance(handle, int):
            os.utime(handle, ns=(time.time_ns(), mtime_ns))
        else:
            retry_if_locked(os.utime, handle, ns=(time.time_ns(), mtime_ns))


def copy(source: str, dest: str) -> None:
    """Copy the times, attributes and mode, as far as the filesystem allows. What is private keeps its group."""
    try:
        shutil.copystat(source, dest)
    except OSError:
        with suppress(OSError):  # the mode comes last, so a refused time has kept it from being set
            shutil.copymode(source, dest)
    if private := access.if_private(source):
        access.apply(dest, private._replace(uid=-1))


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
