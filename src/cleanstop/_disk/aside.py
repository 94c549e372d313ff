"""Move a file or folder out of the way, also a folder of a container's image, which overlayfs will not rename."""

from __future__ import annotations

import errno
import os
import shutil
import sys

from .._core.units import Duration
from . import leftovers, metadata, system
from .locks import LOCK_TIMEOUT, retry_if_locked
from .tree import is_real_folder, remove_any, sync_tree, walk


def move_aside(path: str, dest: str, *, may_race: bool = False, lock_timeout: Duration = LOCK_TIMEOUT) -> None:
    """To the same filesystem. With ``may_race``, ``dest`` may be taken, which raises ``FileExistsError``. Blocks."""
    try:
        retry_if_locked(system.rename_new if may_race else os.rename, path, dest, lock_timeout=lock_timeout)
    except OSError as error:
        if error.errno != errno.EXDEV or not is_real_folder(os.lstat(path)):
            raise
        _move_by_copying(path, dest)


def _move_by_copying(path: str, dest: str) -> None:
    """The copy is whole before anything is removed. After a failure or a kill, disposing of it puts it back."""
    folder, name = os.path.split(path)
    unfinished = leftovers.new_path(folder)
    whole = leftovers.new_path(folder, kind="r")
    try:
        os.mkdir(unfinished, 0o700)
        _copy_tree(path, os.path.join(unfinished, name))
        sync_tree(unfinished)
        os.rename(unfinished, whole)
        system.sync_folder(folder)
        remove_any(path)
        system.rename_new(os.path.join(whole, name), dest)
    finally:
        try:
            leftovers.discard(whole, sys.exception())
        finally:
            leftovers.discard(unfinished, sys.exception())


def _copy_tree(source: str, dest: str) -> None:
    def copy_of(path: str) -> str:
        return dest + path[len(source) :]

    for path, info in walk(source, lambda path: os.mkdir(copy_of(path))):
        if is_real_folder(info):
            metadata.copy(path, copy_of(path))
            continue
        try:
            os.link(path, copy_of(path), follow_symlinks=False)
        except OSError:  # it is another user's
            shutil.copy2(path, copy_of(path), follow_symlinks=False)
