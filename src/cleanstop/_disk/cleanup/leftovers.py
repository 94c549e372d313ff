"""Temp names, and removing the files and folders that have them.

Format 1 is ``.cleanstop-1-KIND-STAMP-RANDOM`` and then any suffix. KIND is ``t`` for what may be deleted once
its owner is dead, ``a`` for a folder that holds another one, set aside under its own name, and ``m`` for a marker,
which says that the file ``tmpRANDOM`` with the same suffix is unfinished.
"""

from __future__ import annotations

import asyncio
import atexit
import os
import re
import warnings
from contextlib import suppress
from functools import partial

from ..._core.redact import scrub
from ..._core.signals import logger, notify
from ..._core.threads.calls import stop_threads
from ..._core.threads.stop import cleaning_up, finish_cleanup
from ..locks import CLEANUP_GRACE, retry_if_locked
from ..system import with_room
from . import owners
from .removal import remove_any

PREFIX = ".cleanstop-"
TEMP_NAME = re.compile(rf"\.cleanstop-1-(?P<kind>[tam])-(?P<owner>{owners.STAMP})-[0-9a-f]{{12}}")

ROOM_INSIDE = 80
"""How much longer than a temp folder's path those of its contents are expected to be."""

FOLDER_LIST = "_CLEANSTOP_FOLDER_LIST"
"""Under ``run_in_process``, this variable names a file in which to list the folders that get temp names.

Each entry ends with a NUL. The caller sweeps those folders once it has killed this process.
"""

_ours: set[str] = set()
_listed: set[str] = set()
_folder_list = os.environ.get(FOLDER_LIST)


def new_path(folder: str, suffix: str = "", *, kind: str = "t", spare: int = 0) -> str:
    """Return a new temp path, registered for removal at exit before anything is created there."""
    path = os.path.join(folder, f"{PREFIX}1-{kind}-{owners.stamp()}-{os.urandom(6).hex()}{suffix}")
    path = with_room(path, spare)  # our name may be too long where the final one is not
    if _folder_list and folder not in _listed:
        with suppress(OSError), open(_folder_list, "ab") as file:
            file.write(os.fsencode(os.path.abspath(folder)) + b"\0")
        _listed.add(folder)
    _ours.add(path)
    return path


def take_over(path: str) -> str:
    """Register an existing path, such as a kept partial, so that ``discard`` removes it."""
    _ours.add(path)
    return path


def is_ours(path: str) -> bool:
    """Will ``discard`` remove this?"""
    return path in _ours


def forget(path: str) -> None:
    _ours.discard(path)


def marked_file(marker: str) -> str:
    """The path of the unfinished file that ``marker`` stands for."""
    folder, name = os.path.split(marker)
    random_and_suffix = name.split("-", 4)[4]
    return os.path.join(folder, f"tmp{random_and_suffix}")


def _remove_marked_file(marker: str) -> None:
    path = marked_file(marker)
    with suppress(FileNotFoundError):
        if os.lstat(path).st_uid == os.lstat(marker).st_uid:  # in a shared folder, anybody can make a marker
            remove_any(path)


def dispose(path: str) -> None:
    """Remove a temp file or folder, but first put back what was set aside in it, if its name is free."""
    folder, name = os.path.split(path)
    if (match := TEMP_NAME.match(name)) and match["kind"] == "a":
        # Its kind is changed first, so that a half-deleted folder is never put back. A repeated call finds it there.
        doomed = take_over(os.path.join(folder, name.replace("-a-", "-t-", 1)))
        if os.path.isdir(path) and not os.path.islink(path):
            for child in retry_if_locked(os.listdir, path):
                if not os.path.lexists(home := os.path.join(folder, child)):
                    retry_if_locked(os.rename, os.path.join(path, child), home)
            if retry_if_locked(os.listdir, path):
                retry_if_locked(os.rename, path, doomed)
        remove_any(doomed)
        forget(doomed)
    elif match and match["kind"] == "m":
        _remove_marked_file(path)
    remove_any(path)
    forget(path)


def discard(path: str, after: BaseException | None = None) -> None:
    """``dispose`` as clean-up: it finishes though cancelled, and warns rather than hide the error ``after``."""
    finish_cleanup(partial(_discard, path), after)


def _discard(path: str, after: BaseException | None) -> None:
    if path not in _ours:  # done already, or inherited through fork
        return
    try:
        with cleaning_up(after, CLEANUP_GRACE):
            dispose(path)
    except (OSError, asyncio.CancelledError) as error:
        notify("cleanup", outcome="left")
        cause = str(error) or "another process holds it"
        warn(f"could not remove {path} ({cause}). It goes when this process exits, or with `cleanstop sweep`.")
    else:
        notify("cleanup", outcome="removed")


def warn(message: str) -> None:
    logger.warning("%s", message)
    with suppress(RuntimeWarning):  # as an error it would cut the clean-up short
        warnings.warn(f"cleanstop {scrub(message)}", RuntimeWarning, stacklevel=2)


@atexit.register
def _discard_all() -> None:
    """For what was locked, and for what a repeated Ctrl-C kept the loop from cleaning up."""
    stop_threads()
    with cleaning_up(SystemExit(), CLEANUP_GRACE):
        for path in list(_ours):
            with suppress(OSError, asyncio.CancelledError):
                dispose(path)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_ours.clear)
