"""Blocking file operations that wait out locks. ``cleanstop.fs`` has the same ones, async.

Each takes the standard library's arguments, and waits up to ``lock_timeout`` while another process holds the
file. Any other error is raised at once. Under ``run_in_thread`` they notice a cancellation.
A URL in place of a path raises ``ValueError``.
"""

from __future__ import annotations

import builtins
import errno
import math
import os
import shutil
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import IO, Any, TypeVar

from .._core import units
from .._core.threads.stop import pause
from .._core.units import Duration
from .._disk.buffered import flush_temp_files
from .._disk.cleanup.removal import Removal
from .._disk.copying import Copier
from .._disk.locks import LOCK_TIMEOUT, retry_if_locked
from .._disk.space.floor import MinFree
from .._disk.target import StrPath, local_path
from .._disk.tree import is_real_folder

__all__ = [
    "copy",
    "listdir",
    "makedirs",
    "move",
    "open",
    "remove",
    "rename",
    "replace",
    "rmdir",
    "rmtree",
    "stat",
    "wait_for_file",
]

_PathT = TypeVar("_PathT", bound=StrPath)
_POLL_SECONDS = 0.05


def open(
    file: StrPath | int,
    mode: str = "r",
    buffering: int = -1,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    closefd: bool = True,
    opener: Callable[[str, int], int] | None = None,
    *,
    lock_timeout: Duration = LOCK_TIMEOUT,
) -> IO[Any]:
    """The built-in ``open``."""
    if not isinstance(file, int):
        local_path(file, "file")
    arguments = file, mode, buffering, encoding, errors, newline, closefd, opener
    return retry_if_locked(builtins.open, *arguments, lock_timeout=lock_timeout)


def remove(
    path: StrPath, *, dir_fd: int | None = None, missing_ok: bool = False, lock_timeout: Duration = LOCK_TIMEOUT
) -> None:
    """``os.remove``."""
    local_path(path)
    with suppress(FileNotFoundError) if missing_ok else nullcontext():
        retry_if_locked(os.remove, path, lock_timeout=lock_timeout, **_given(dir_fd=dir_fd))


def rmdir(
    path: StrPath, *, dir_fd: int | None = None, missing_ok: bool = False, lock_timeout: Duration = LOCK_TIMEOUT
) -> None:
    """``os.rmdir``."""
    local_path(path)
    with suppress(FileNotFoundError) if missing_ok else nullcontext():
        retry_if_locked(os.rmdir, path, lock_timeout=lock_timeout, **_given(dir_fd=dir_fd))


def rmtree(
    path: StrPath,
    ignore_errors: bool = False,
    onerror: Callable[[Any, str, Any], object] | None = None,
    *,
    onexc: Callable[[Any, str, OSError], object] | None = None,
    dir_fd: int | None = None,
    missing_ok: bool = False,
    lock_timeout: Duration = LOCK_TIMEOUT,
) -> None:
    """``shutil.rmtree``. It follows no link, clears Windows' read-only flag, and stops between entries."""

    def failed(call: Callable[..., Any], path: str, error: OSError) -> None:
        if ignore_errors:
            return
        if onexc is not None:
            onexc(call, path, error)
        elif onerror is not None:
            onerror(call, path, (type(error), error, error.__traceback__))
        else:
            raise error

    top = _bare(local_path(path))
    try:
        if not is_real_folder(retry_if_locked(os.lstat, top, dir_fd=dir_fd, lock_timeout=lock_timeout)):
            raise NotADirectoryError(errno.ENOTDIR, "This is a file or a link, not a folder; use remove", top)
    except OSError as error:
        if not (missing_ok and isinstance(error, FileNotFoundError)):
            failed(os.lstat, top, error)
    else:
        Removal(lock_timeout, failed=failed).run(top, dir_fd)


def replace(
    src: StrPath,
    dst: StrPath,
    *,
    src_dir_fd: int | None = None,
    dst_dir_fd: int | None = None,
    lock_timeout: Duration = LOCK_TIMEOUT,
) -> None:
    """``os.replace``."""
    _prepare(src, dst, moving=True)
    retry_if_locked(
        os.replace, src, dst, lock_timeout=lock_timeout, **_given(src_dir_fd=src_dir_fd, dst_dir_fd=dst_dir_fd)
    )


def rename(
    src: StrPath,
    dst: StrPath,
    *,
    src_dir_fd: int | None = None,
    dst_dir_fd: int | None = None,
    lock_timeout: Duration = LOCK_TIMEOUT,
) -> None:
    """``os.rename``."""
    _prepare(src, dst, moving=True)
    retry_if_locked(
        os.rename, src, dst, lock_timeout=lock_timeout, **_given(src_dir_fd=src_dir_fd, dst_dir_fd=dst_dir_fd)
    )


def copy(
    src: StrPath,
    dst: _PathT,
    *,
    follow_symlinks: bool = True,
    min_free: MinFree = "auto",
    lock_timeout: Duration = LOCK_TIMEOUT,
) -> _PathT | str:
    """``shutil.copy``, but ``dst`` is the old file or the whole new one. It stops at the next chunk."""
    _prepare(src, dst, moving=False)
    dest = os.path.join(dst, os.path.basename(src)) if os.path.isdir(dst) else dst
    Copier(lock_timeout, min_free).copy(os.fsdecode(src), os.fsdecode(dest), follow_symlinks=follow_symlinks)
    return dest


def move(
    src: StrPath,
    dst: _PathT,
    copy_function: Callable[[str, str], object] | None = None,
    *,
    min_free: MinFree = "auto",
    lock_timeout: Duration = LOCK_TIMEOUT,
) -> _PathT | str:
    """``shutil.move``, but atomic at ``dst``. Across filesystems, ``src`` goes only once its copy is on the disk."""
    _prepare(src, dst, moving=True)
    source = _bare(src)
    dest: _PathT | str = dst
    if os.path.isdir(dst) and not (os.path.isdir(source) and os.path.samefile(source, dst)):
        dest = os.path.join(dst, os.path.basename(source))
        if os.path.lexists(dest):
            raise shutil.Error(f"Destination path {dest!r} already exists")
    Copier(lock_timeout, min_free).move(source, os.fsdecode(dest), copy_function)
    return dest


def makedirs(
    name: StrPath, mode: int = 0o777, exist_ok: bool = False, *, lock_timeout: Duration = LOCK_TIMEOUT
) -> None:
    """``os.makedirs``."""
    local_path(name, "name")
    retry_if_locked(os.makedirs, name, mode, exist_ok, lock_timeout=lock_timeout)


def listdir(path: StrPath | int | None = None, *, lock_timeout: Duration = LOCK_TIMEOUT) -> list[str]:
    """``os.listdir``."""
    if path is not None and not isinstance(path, int):
        local_path(path)
    return retry_if_locked(os.listdir, path, lock_timeout=lock_timeout)


def stat(
    path: StrPath | int,
    *,
    dir_fd: int | None = None,
    follow_symlinks: bool = True,
    lock_timeout: Duration = LOCK_TIMEOUT,
) -> os.stat_result:
    """``os.stat``."""
    if not isinstance(path, int):
        local_path(path)
    return retry_if_locked(os.stat, path, dir_fd=dir_fd, follow_symlinks=follow_symlinks, lock_timeout=lock_timeout)


def wait_for_file(path: StrPath, *, timeout: Duration | None = None) -> None:
    """Wait until ``path`` exists, or raise ``TimeoutError``."""
    local_path(path)
    limit = math.inf if timeout is None else units.seconds(timeout, "timeout")
    end = time.monotonic() + limit
    while not os.path.exists(path):
        if (left := end - time.monotonic()) <= 0:
            raise _never_appeared(path, limit)
        pause(min(left, _POLL_SECONDS))


def _prepare(src: StrPath, dst: StrPath, *, moving: bool) -> None:
    """Refuse URLs, and write out what an open ``temp_file`` at ``src`` still holds in memory."""
    local_path(dst, "dst")
    flush_temp_files(local_path(src, "src"), moving=moving)


def _never_appeared(path: StrPath, limit: float) -> TimeoutError:
    return TimeoutError(f"{os.fsdecode(path)} did not appear in {limit:g} s. Check its writer, or raise timeout.")


def _bare(path: StrPath) -> str:
    """Without a trailing slash, which would make the system follow a link."""
    drive, rest = os.path.splitdrive(os.fsdecode(path))
    return drive + (rest.rstrip("/" + os.sep) or rest)


def _given(**options: int | None) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
