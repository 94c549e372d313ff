"""Blocking file operations that wait out locks. ``cleanstop.fs`` has the same ones, async.

Each takes the standard library's arguments, and waits up to ``lock_timeout`` while another process holds the
file. Any other error is raised at once. Under ``run_in_thread`` they notice a cancellation.
``exists``, ``listdir``, ``stat``, ``remove`` and ``rmtree`` also take a cloud URL. Any other URL raises ``ValueError``.
"""

from __future__ import annotations

import builtins
import errno
import math
import os
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from typing import IO, Any, TypeVar, cast

from .._core import units
from .._core.threads import pause
from .._core.units import Duration
from .._disk.copying import Copier
from .._disk.floor import MinFree
from .._disk.locks import LOCK_TIMEOUT, retry_if_locked
from .._disk.open_file import flush_temp_files
from .._disk.target import StrPath, cloud_url, local_path
from .._disk.tree import Removal, is_real_folder

__all__ = [
    "copy",
    "exists",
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
    """The built-in ``open``, which waits if the file is locked. Only the opening waits, not reads or writes.

    Args:
        file: A local path, or a file descriptor.
        mode: Such as ``"r"`` or ``"wb"``.
        buffering: The buffer's size, as in the built-in ``open``.
        encoding: For a text mode. By default the locale's.
        errors: For a text mode, how to handle encoding errors.
        newline: For a text mode, how to translate line endings.
        closefd: If false, closing the file leaves a given descriptor open.
        opener: Called with the path and the flags, to get a descriptor.
        lock_timeout: How many seconds to wait while another process has the file locked.

    Raises:
        ValueError: ``file`` is a URL.
        OSError: It cannot be opened. ``PermissionError`` if the lock outlasted ``lock_timeout``.
    """
    if not isinstance(file, int):
        local_path(file, "file")
    arguments = file, mode, buffering, encoding, errors, newline, closefd, opener
    return retry_if_locked(builtins.open, *arguments, lock_timeout=lock_timeout)


def remove(
    path: StrPath,
    *,
    dir_fd: int | None = None,
    missing_ok: bool = False,
    lock_timeout: Duration = LOCK_TIMEOUT,
    store_options: Mapping[str, Any] | None = None,
) -> None:
    """Remove a file or an object in a bucket, like ``os.remove``. A cancellation ends the wait for a lock.

    Args:
        path: A local path, or an ``s3://``, ``gs://`` or ``az://`` URL.
        dir_fd: The folder that a relative local path starts from.
        missing_ok: Do nothing if it is not there.
        lock_timeout: How long to wait for a local file that another process holds.
        store_options: For a cloud URL, the store's endpoint and credentials, as in ``ingest``.

    Raises:
        FileNotFoundError: It is not there.
        IsADirectoryError: It is a folder.
        SourceError: The store refused, or could not be reached.
    """
    if url := cloud_url(path):
        _in_cloud("remove", url, missing_ok=missing_ok, store_options=store_options)
        return
    local_path(path)
    with suppress(FileNotFoundError) if missing_ok else nullcontext():
        retry_if_locked(os.remove, path, lock_timeout=lock_timeout, **_given(dir_fd=dir_fd))


def rmdir(
    path: StrPath, *, dir_fd: int | None = None, missing_ok: bool = False, lock_timeout: Duration = LOCK_TIMEOUT
) -> None:
    """Remove an empty folder, like ``os.rmdir``.

    A cancellation ends the wait for a lock. The system call itself is never cut short.

    Args:
        path: A local folder.
        dir_fd: The folder that a relative path starts from.
        missing_ok: Do nothing if it does not exist.
        lock_timeout: How many seconds to wait while another process has the file locked.

    Raises:
        FileNotFoundError: It does not exist.
        OSError: It is not empty, or the lock outlasted ``lock_timeout``.
    """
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
    store_options: Mapping[str, Any] | None = None,
    whole_bucket: bool = False,
) -> None:
    """Remove a folder and its contents, like ``shutil.rmtree``. It follows no link, and clears Windows' read-only flag.

    A cancellation stops it between entries, so part of the folder may remain.

    Args:
        path: A local folder, or the URL of one in a bucket. ``s3://b/step-1`` means all beneath ``s3://b/step-1/``.
        ignore_errors: Go on past what cannot be removed.
        onerror: Called for each failure, with a function, the path and ``sys.exc_info()``.
        onexc: The same, with the error itself.
        dir_fd: The folder that a relative local path starts from.
        missing_ok: Do nothing if it is not there.
        lock_timeout: How long to wait for a local file that another process holds.
        store_options: For a cloud URL, the store's endpoint and credentials, as in ``ingest``.
        whole_bucket: Allow the URL of a bucket's root. The bucket is emptied, and stays.

    Raises:
        FileNotFoundError: It is not there.
        NotADirectoryError: It is a file, a link or an object.
        ValueError: It is a bucket's root, and ``whole_bucket`` is false.
        SourceError: The store refused, or could not be reached.
    """
    if url := cloud_url(path):
        options = {"missing_ok": missing_ok, "store_options": store_options, "whole_bucket": whole_bucket}
        _in_cloud("rmtree", url, ignore_errors, onerror, onexc=onexc, **options)
        return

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
    """Rename a file or folder over any existing file, like ``os.replace``.

    A cancellation ends the wait for a lock. The system call itself is never cut short.

    Args:
        src: The present path.
        dst: The new path, on the same filesystem.
        src_dir_fd: The folder that a relative ``src`` starts from.
        dst_dir_fd: The folder that a relative ``dst`` starts from.
        lock_timeout: How many seconds to wait while another process has the file locked.

    Raises:
        FileNotFoundError: ``src`` does not exist.
        PermissionError: Access is denied, or the lock outlasted ``lock_timeout``.
    """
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
    """Rename a file or folder, like ``os.rename``. On Windows ``dst`` must not exist.

    A cancellation ends the wait for a lock. The system call itself is never cut short.

    Args:
        src: The present path.
        dst: The new path, on the same filesystem.
        src_dir_fd: The folder that a relative ``src`` starts from.
        dst_dir_fd: The folder that a relative ``dst`` starts from.
        lock_timeout: How many seconds to wait while another process has the file locked.

    Raises:
        FileNotFoundError: ``src`` does not exist.
        PermissionError: Access is denied, or the lock outlasted ``lock_timeout``.
    """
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
    """Copy a file, like ``shutil.copy``, but atomically: ``dst`` is the old file or the whole new one.

    It gets the mode of ``src``, but never a wider one than a file that it replaces.
    A cancellation stops it at the next chunk, and deletes the partial copy.

    Args:
        src: A local file.
        dst: The new file's path, or a folder to put it in.
        follow_symlinks: If false and ``src`` is a link, copy the link itself.
        min_free: Raise ``SpaceError`` rather than leave less than this free on the disk. ``None`` turns this off.
        lock_timeout: How many seconds to wait while another process has the file locked.

    Returns:
        The path of the copy.

    Raises:
        FileNotFoundError: ``src`` does not exist.
        SpaceError: There is no room for the copy.
        PermissionError: Access is denied, or the lock outlasted ``lock_timeout``.
    """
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
    """Move a file or folder, like ``shutil.move``, but atomically at ``dst``.

    Across filesystems, ``src`` is deleted only once its copy is synced to the disk. After a cancellation, the source
    or the destination is there, whole.

    Args:
        src: A local file or folder.
        dst: The new path, or an existing folder to put it in.
        copy_function: Copies each file when a rename is not possible, as in ``shutil.move``.
        min_free: Raise ``SpaceError`` rather than leave less than this free on the disk. ``None`` turns this off.
        lock_timeout: How many seconds to wait while another process has the file locked.

    Returns:
        The new path.

    Raises:
        shutil.Error: ``dst`` is a folder that already has an entry of that name.
        SpaceError: There is no room on the other filesystem.
        PermissionError: Access is denied, or the lock outlasted ``lock_timeout``.
    """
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
    """Create a folder and any missing parents, like ``os.makedirs``.

    A cancellation ends the wait for a lock. The system call itself is never cut short.

    Args:
        name: A local path.
        mode: The permissions of the last folder, before the umask.
        exist_ok: Do nothing if the folder exists.
        lock_timeout: How many seconds to wait while another process has the file locked.

    Raises:
        FileExistsError: It exists, and ``exist_ok`` is false or it is not a folder.
    """
    local_path(name, "name")
    retry_if_locked(os.makedirs, name, mode, exist_ok, lock_timeout=lock_timeout)


def listdir(
    path: StrPath | int | None = None,
    *,
    lock_timeout: Duration = LOCK_TIMEOUT,
    store_options: Mapping[str, Any] | None = None,
) -> list[str]:
    """List the names in a folder, like ``os.listdir``.

    In a bucket, it gives the sorted names of the objects and folders directly beneath ``path``.

    Args:
        path: A local folder, or an ``s3://``, ``gs://`` or ``az://`` URL.
        lock_timeout: How long to wait for a local file that another process holds.
        store_options: For a cloud URL, the store's endpoint and credentials, as in ``ingest``.

    Raises:
        FileNotFoundError: It is not there. In a bucket, that is any folder with nothing beneath it.
        NotADirectoryError: It is a file or an object.
        SourceError: The store refused, or could not be reached.
    """
    if url := cloud_url(path):
        return list(_in_cloud("listdir", url, store_options=store_options))
    if path is not None and not isinstance(path, int):
        local_path(path)
    return retry_if_locked(os.listdir, path, lock_timeout=lock_timeout)


def stat(
    path: StrPath | int,
    *,
    dir_fd: int | None = None,
    follow_symlinks: bool = True,
    lock_timeout: Duration = LOCK_TIMEOUT,
    store_options: Mapping[str, Any] | None = None,
) -> os.stat_result:
    """Describe a file or folder, like ``os.stat``.

    In a bucket, it gives the size, the time of the last change, and the kind: file or folder.

    Args:
        path: A local path, or an ``s3://``, ``gs://`` or ``az://`` URL.
        dir_fd: The folder that a relative local path starts from.
        follow_symlinks: If false, describe a link itself.
        lock_timeout: How long to wait for a local file that another process holds.
        store_options: For a cloud URL, the store's endpoint and credentials, as in ``ingest``.

    Raises:
        FileNotFoundError: It is not there.
        SourceError: The store refused, or could not be reached.
    """
    if url := cloud_url(path):
        return cast(os.stat_result, _in_cloud("stat", url, store_options=store_options))
    if not isinstance(path, int):
        local_path(path)
    return retry_if_locked(os.stat, path, dir_fd=dir_fd, follow_symlinks=follow_symlinks, lock_timeout=lock_timeout)


def exists(
    path: StrPath, *, lock_timeout: Duration = LOCK_TIMEOUT, store_options: Mapping[str, Any] | None = None
) -> bool:
    """Whether a file or folder is there. Unlike ``os.path.exists``, it raises if it cannot tell.

    A broken link does not exist. In a bucket, a folder exists while an object is beneath it.

    Args:
        path: A local path, or an ``s3://``, ``gs://`` or ``az://`` URL.
        lock_timeout: How long to wait for a local file that another process holds.
        store_options: For a cloud URL, the store's endpoint and credentials, as in ``ingest``.

    Raises:
        OSError: It cannot be looked for, such as in a folder that may not be entered.
        SourceError: The store refused, or could not be reached.
    """
    if url := cloud_url(path):
        return cast(bool, _in_cloud("exists", url, store_options=store_options))
    try:
        stat(path, lock_timeout=lock_timeout)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def wait_for_file(path: StrPath, *, timeout: Duration | None = None) -> None:
    """Wait until ``path`` exists. Ctrl-C ends the wait.

    Args:
        path: A local file or folder.
        timeout: How many seconds to wait. By default there is no limit.

    Raises:
        TimeoutError: It did not appear in time.
    """
    local_path(path)
    limit = math.inf if timeout is None else units.seconds(timeout, "timeout")
    end = time.monotonic() + limit
    while not os.path.exists(path):
        left = end - time.monotonic()
        if left <= 0:
            raise _never_appeared(path, limit)
        pause(min(left, _POLL_SECONDS))


def _in_cloud(operation: str, *args: object, **kwargs: object) -> Any:
    from .._core.portal import run_blocking
    from . import _cloud

    return run_blocking(lambda: getattr(_cloud, operation)(*args, **kwargs))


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
