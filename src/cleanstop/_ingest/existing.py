"""Whether what is already in the destination is the source's current content."""

from __future__ import annotations

import errno
import os

from .._stores.base import Version
from ..fs._target import Target
from . import checksums
from .source import Source


def in_the_way(path: str) -> FileExistsError:
    return FileExistsError(errno.EEXIST, 'Already there (if_exists="overwrite" replaces it)', path)


def has_checksum(target: Target, source: Source) -> bool:
    """Blocks while it hashes."""
    assert target.old is not None
    return source.size in (None, target.old.st_size) and (
        checksums.of_file(target.path, source.checksum).checksum == source.checksum
    )


def looks_current(old: os.stat_result, version: Version, *, by_size: bool) -> bool:
    """By time, and ``by_size`` too. With no evidence, it is not."""
    if version.mtime_ns is None or (by_size and version.size != old.st_size):
        return False
    # Filesystems round times: NTFS to 100 ns, others to seconds, FAT to two.
    step = 2 * 10**9 if old.st_mtime_ns % 10**9 == 0 and version.mtime_ns % 10**9 else 1000
    return abs(old.st_mtime_ns - version.mtime_ns) < step
