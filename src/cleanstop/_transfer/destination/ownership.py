"""What may be replaced or deleted in a destination. Everything here blocks.

Only what we can show to be ours and unchanged may go, or what the caller named. Anything else in the way is set aside,
whole, in ``.cleanstop-replaced/``. A lost record is safe, since it makes a file look like the user's.
"""

from __future__ import annotations

import os
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import count

from ..._core.contexts import contextmanager
from ..._disk import leftovers, system
from ..._disk.aside import move_aside
from ..._disk.leftovers import REPLACED
from ..._disk.locks import retry_if_locked
from ..._disk.staging import Staged
from ..._disk.tree import is_real_folder, remove_any
from ..._formats import checksums
from . import provenance
from .provenance import Provenance

_WORTH_NOT_READING = 16 << 20


def is_ours(path: str, name: str) -> bool:
    """Did we put this file or folder here as ``name``, and is it as we left it? Never a link, since we make none."""
    try:
        info = retry_if_locked(os.lstat, path)
        record = provenance.read(path)
        if record is None or not record.source or record.name not in ("", provenance.name_hash(name)):
            return False
        if is_real_folder(info):
            return _folder_is_unchanged(path, record)
        return stat.S_ISREG(info.st_mode) and _file_is_unchanged(path, info, record)
    except (OSError, ValueError, ImportError):  # it cannot be read, or not hashed with the record's algorithm
        return False


def _file_is_unchanged(path: str, info: os.stat_result, record: Provenance) -> bool:
    checksum = record.content_checksum
    if checksum is None:
        return provenance.is_untouched(record, info)
    # Filesystems that have no attributes mostly have no status change time either.
    if record.is_attached and info.st_size > _WORTH_NOT_READING and provenance.is_untouched(record, info):
        return True
    return info.st_size == record.local_size and checksums.of_file(path, checksum).checksum == checksum


def _folder_is_unchanged(path: str, record: Provenance) -> bool:
    found = provenance.survey(path)
    same_files = found.checksum == record.local_checksum and found.newest_mtime_ns <= record.local_mtime_ns
    return same_files and found.newest_ctime_ns <= record.written_ns


def has_content(path: str, size: int, checksum: str | None) -> bool:
    """Whoever's it is, nothing is lost when a file is replaced by the same bytes."""
    with suppress(OSError):
        info = retry_if_locked(os.lstat, path)
        if stat.S_ISREG(info.st_mode) and info.st_size == size and checksum is not None:
            return checksums.of_file(path, checksum).checksum == checksum
    return False


@contextmanager
def setting_aside(path: str, root: str, name: str, successor: Staged, *, durable: bool) -> Iterator[str | None]:
    """Keep what is at ``path`` under another name, which is given, if ``successor`` is committed in the block.

    None is given if nothing is there any more.
    """
    top = os.path.join(root, REPLACED)
    wanted = os.path.join(top, *name.split("/"))
    os.makedirs(top, 0o700, exist_ok=True)  # the file may come from a folder that few can enter
    kept = None
    try:
        with suppress(FileNotFoundError):
            kept = _move(path, _with_folder(top, wanted))
        if kept is not None and durable:  # or a power cut could keep the new file and lose this name
            _sync_upwards(os.path.dirname(kept), root)
        yield kept and os.path.relpath(kept, root).replace(os.sep, "/")
    finally:
        if kept is not None and not successor.committed:
            _put_back(kept, path)
        if kept is None or not successor.committed:
            _remove_empty(os.path.dirname(kept or wanted), root)


def set_aside(path: str, root: str, name: str) -> str | None:
    """For what has no successor. Returns its new name, relative to ``root``."""
    nothing = Staged()
    with setting_aside(path, root, name, nothing, durable=True) as kept:
        with suppress(FileNotFoundError):  # it is still there if it got a second name
            retry_if_locked(os.unlink, path)
        nothing.committed = True
    return kept


def remove(path: str, root: str) -> None:
    """Remove what ``is_ours``, and the folders beneath ``root`` that this leaves empty."""
    if os.path.isdir(path):
        _remove_folder(path)
    else:
        remove_any(path)
    _remove_empty(os.path.dirname(path), root)


def _remove_folder(path: str) -> None:
    """It loses its name first: half of it would look like a folder that the user has changed, and stay for ever."""
    doomed = leftovers.new_path(os.path.dirname(path))
    try:
        move_aside(path, doomed)
    finally:
        leftovers.discard(doomed, sys.exception())


def _with_folder(top: str, wanted: str) -> str:
    """``wanted``, or a name at the top if a file or a link of its folder's name was set aside earlier."""
    folder = os.path.dirname(wanted)
    with suppress(FileExistsError, NotADirectoryError):
        if os.path.realpath(folder) == os.path.realpath(top) + folder[len(top) :]:
            os.makedirs(folder, exist_ok=True)
            return wanted
    return os.path.join(top, os.path.basename(wanted))


def _move(path: str, wanted: str) -> str:
    """A file gets a second name where it can, so that its own never stands empty."""
    is_file = stat.S_ISREG(os.lstat(path).st_mode)
    for number in count(1):
        kept = wanted if number == 1 else f"{wanted}~{number}"
        if os.path.lexists(kept):
            continue
        with suppress(FileExistsError):  # another run was quicker
            if not (is_file and _link(path, kept)):
                move_aside(path, kept, may_race=True)
            return kept
    raise AssertionError


def _link(path: str, kept: str) -> bool:
    try:
        os.link(path, kept)
    except (FileExistsError, FileNotFoundError):
        raise
    except OSError:  # the filesystem has no links, or it is another user's file
        return False
    return True


def _put_back(kept: str, path: str) -> None:
    with suppress(OSError):  # then it stays set aside, which loses nothing
        if not os.path.lexists(path):
            system.rename_new(kept, path)
        elif os.path.samestat(os.lstat(kept), os.lstat(path)):
            os.unlink(kept)


def _sync_upwards(folder: str, root: str) -> None:
    while len(folder) >= len(root.removesuffix(os.sep)) and folder != os.path.dirname(folder):
        system.sync_folder(folder)
        folder = os.path.dirname(folder)


def _remove_empty(folder: str, root: str) -> None:
    with suppress(OSError):
        while len(folder) > len(root.removesuffix(os.sep)):
            os.rmdir(folder)
            folder = os.path.dirname(folder)
