"""Links in a destination. Nothing is written through one that leads out of it. Everything here blocks.

Caches such as DVC's and Hugging Face's fill folders with links to their own files, which are not ours to change.
"""

from __future__ import annotations

import errno
import os
import stat

from ..._disk.locks import retry_if_locked
from ..._disk.tree import is_real_folder


def is_link(path: str) -> bool:
    """A symbolic link or a Windows junction."""
    try:
        info = retry_if_locked(os.lstat, path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return stat.S_ISLNK(info.st_mode) or (stat.S_ISDIR(info.st_mode) and not is_real_folder(info))


def leads_outside(path: str, root: str) -> bool:
    """Is ``path`` a link to anything that is not beneath ``root``?"""
    if not is_link(path):
        return False
    inside = os.path.normcase(os.path.join(os.path.realpath(root), ""))
    return not os.path.normcase(os.path.realpath(path)).startswith(inside)


def refuse_linked_folders(folder: str, root: str) -> None:
    """Raise if the way from ``root`` down to ``folder`` leaves ``root``.

    Such a link is not replaced, since that would take every other file behind it out of the dataset.
    """
    while folder.startswith(os.path.join(root, "")) and len(folder) > len(root):
        if leads_outside(folder, root) and os.path.realpath(folder) != os.path.realpath(root):
            message = "This link leads out of the destination; remove it, or make where it leads the destination"
            raise PermissionError(errno.EPERM, message, folder)
        folder = os.path.dirname(folder)


def content_behind(link: str, *, folder: bool) -> os.stat_result | None:
    """What ``link`` leads to, if that is a regular file, or with ``folder`` a folder that holds something."""
    try:
        info = retry_if_locked(os.stat, link)
        usable = bool(retry_if_locked(os.listdir, link)) if folder else stat.S_ISREG(info.st_mode)
    except OSError:  # it dangles, loops or may not be followed
        return None
    return info if usable else None
