"""Whether what is already in the destination is the source's current content."""

from __future__ import annotations

import errno

from ..._backends.base import Version
from ..._disk.target import Target
from ..._formats import checksums
from ..._formats.names import Shape
from ..source import Source


def in_the_way(path: str) -> FileExistsError:
    return FileExistsError(errno.EEXIST, 'Already there (if_exists="overwrite" replaces it)', path)


def has_checksum(target: Target, source: Source) -> bool:
    """Blocks while it hashes."""
    assert target.old is not None
    return source.size in (None, target.old.st_size) and (
        checksums.of_file(target.path, source.checksum).checksum == source.checksum
    )


def needs_update(target: Target, shape: Shape, transformed: bool, version: Version) -> bool:
    """Judged by time, and by size for a file that is as its source sent it. With no evidence, it does."""
    old = target.old
    assert old is not None
    sizes_agree = bool(shape.codec or shape.archive) or version.size == old.st_size
    if (
        not transformed
        and sizes_agree
        and version.mtime_ns is not None
        and _same_time(old.st_mtime_ns, version.mtime_ns)
    ):
        return False
    if shape.archive:  # the user may have added to the folder
        raise in_the_way(target.path)
    return True


def _same_time(stored: int, given: int) -> bool:
    # Filesystems round times: NTFS to 100 ns, others to seconds, FAT to two.
    return abs(stored - given) < (2 * 10**9 if stored % 10**9 == 0 and given % 10**9 else 1000)
