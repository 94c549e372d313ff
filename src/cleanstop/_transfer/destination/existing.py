"""Whether what is already in the destination is the source's current content."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ..._backends.base import Version
from ..._core.threads.stop import check_cancelled
from ..._disk.locks import retry_if_locked
from ..._disk.target import Target, file_target, folder_target
from ..._formats import checksums
from ..._formats.names import Shape
from ..report import Result
from ..source import Source
from . import links
from .folder import Destination


def in_the_way(path: str) -> FileExistsError:
    return FileExistsError(errno.EEXIST, 'Already there (if_exists="overwrite" replaces it)', path)


class Finding(NamedTuple):
    target: Target  # what a commit replaces
    wanted: Callable[[Version], bool] | None = None  # if only the source's reply can tell
    skipped: Result | None = None


def look(destination: Destination, source: Source, shape: Shape, transformed: bool) -> Finding:
    """Apply ``if_exists``, as far as that needs no request. Blocks."""
    check_cancelled()
    how, shown = destination.if_exists, destination.shown / shape.name
    found, target = _find(destination, shape, str(shown))
    old, as_sent = found.old, not (shape.codec or shape.archive or transformed)
    if old is None or how == "overwrite" or (shape.archive and not retry_if_locked(os.listdir, found.path)):
        return Finding(target)
    if how == "error":
        raise in_the_way(str(shown))
    if how == "skip":
        return Finding(target, skipped=Result(source, shown, "skipped", old.st_size if as_sent else source.size))
    if not (as_sent and source.checksum):
        return Finding(target, partial(_needs_update, found, shape, transformed))
    if (
        source.size in (None, old.st_size)
        and checksums.of_file(found.path, source.checksum).checksum == source.checksum
    ):
        return Finding(target, skipped=Result(source, shown, "skipped", old.st_size, source.checksum))
    return Finding(target)


def _find(destination: Destination, shape: Shape, shown: str) -> tuple[Target, Target]:
    """What a reader finds under the final name, and what a commit replaces."""
    path, is_folder = destination.path(shape.name), bool(shape.archive)
    if destination.replaces_link(path):
        old = links.content_behind(path, folder=is_folder)
        if old is None and destination.if_exists in ("skip", "error"):  # nothing there is worth skipping for
            raise in_the_way(shown)
        return Target(path, old), Target(path, None)
    found = (folder_target if is_folder else file_target)(path)
    # Only a link is resolved, so that the destination still sees a linked folder on the way.
    return found, found if links.is_link(path) else Target(path, found.old)


def _needs_update(target: Target, shape: Shape, transformed: bool, version: Version) -> bool:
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
