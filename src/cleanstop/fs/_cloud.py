"""The operations that take a cloud URL, under the names and arguments that they have in ``fs.sync``."""

from __future__ import annotations

import errno
import os
from collections.abc import Awaitable, Callable, Mapping
from contextlib import nullcontext, suppress
from itertools import groupby
from stat import S_IFDIR, S_IFREG
from typing import Any, TypeAlias, TypeVar

from .._core.errors import SourceError
from .._core.redact import redact
from .._core.run import one_batch, run
from .._core.urls import scheme_of
from .._stores.base import Version
from .._stores.buckets.buckets import split
from .._stores.buckets.store import BucketStore, problem_with
from .._stores.http.rules import version_of
from .._stores.registry import Access, with_stores

T = TypeVar("T")

_DELETES_AT_ONCE = 16

Options: TypeAlias = Mapping[str, Any] | None


async def listdir(path: str, *, store_options: Options = None, **local: object) -> list[str]:
    return await _with_folders(store_options, lambda folders: folders.listdir(path))


async def stat(path: str, *, store_options: Options = None, **local: object) -> os.stat_result:
    return await _with_folders(store_options, lambda folders: folders.stat(path))


async def exists(path: str, *, store_options: Options = None, **local: object) -> bool:
    return await _with_folders(store_options, lambda folders: folders.exists(path))


async def remove(path: str, *, missing_ok: bool = False, store_options: Options = None, **local: object) -> None:
    with suppress(FileNotFoundError) if missing_ok else nullcontext():
        await _with_folders(store_options, lambda folders: folders.remove(path))


async def rmtree(
    path: str,
    ignore_errors: bool = False,
    onerror: Callable[[Any, str, Any], object] | None = None,
    *,
    onexc: Callable[[Any, str, Any], object] | None = None,
    missing_ok: bool = False,
    whole_bucket: bool = False,
    store_options: Options = None,
    **local: object,
) -> None:
    if not (whole_bucket or split(path)[1].strip("/")):
        raise ValueError(f"{redact(path)} is a whole bucket. Name a folder, or pass whole_bucket=True to empty it.")

    def failed(name: str, error: Exception) -> None:
        if ignore_errors:
            return
        if onexc is not None:
            onexc(os.remove, name, error)
        elif onerror is not None:
            onerror(os.remove, name, (type(error), error, error.__traceback__))

    handled, reported = ignore_errors or onexc is not None or onerror is not None, False

    def report(name: str, error: Exception) -> None:
        nonlocal reported
        reported = True  # so what is raised from here on is the handler's own
        failed(name, error)

    try:
        await _with_folders(store_options, lambda folders: folders.rmtree(path, report if handled else None))
    except (OSError, SourceError) as error:
        if missing_ok and isinstance(error, FileNotFoundError):
            return
        if reported or not handled:
            raise
        failed(redact(path), error)


async def _with_folders(options: Options, work: Callable[[BucketFolders], Awaitable[T]]) -> T:
    return await with_stores(Access(store_options=options), lambda stores: work(BucketFolders(stores.bucket_store)))


class BucketFolders:
    """A folder is a prefix that ends in a slash. It exists while an object is beneath it."""

    def __init__(self, store: BucketStore) -> None:
        self._store = store

    async def listdir(self, url: str) -> list[str]:
        names = await self._names(url, shallow=True)
        if not names and split(url)[1]:
            raise await self._not_a_folder(url)
        return sorted({name.partition("/")[0] for name in names} - {""})

    async def stat(self, url: str) -> os.stat_result:
        if (headers := await self._file(url)) is not None:
            return _stat_result(S_IFREG | 0o644, version_of(headers, int(headers.get("content-length", 0))))
        if await self._is_folder(url):
            return _stat_result(S_IFDIR | 0o755, Version())
        raise _missing(url)

    async def exists(self, url: str) -> bool:
        try:
            return await self._file(url) is not None or await self._is_folder(url)
        except FileNotFoundError as error:
            if not isinstance(error.__cause__, SourceError):  # not the bucket, but a file such as a login's
                raise
            return False

    async def remove(self, url: str) -> None:
        if await self._file(url) is not None:  # S3 reports success for what was never there
            return await self._store.delete(url)
        if await self._is_folder(url):
            raise IsADirectoryError(errno.EISDIR, "This is a folder, not an object; use rmtree", redact(url))
        raise _missing(url)

    async def rmtree(self, url: str, failed: Callable[[str, Exception], object] | None) -> None:
        """Delete all beneath ``url``, even a bucket's root. With ``failed``, go on past what cannot be deleted."""
        top = url.removesuffix("/") + "/"
        is_root = not split(url)[1]
        names = await self._names(url)
        if not (names or is_root or await self._is_folder_blob(top)):
            raise await self._not_a_folder(url)

        async def delete(target: str) -> None:
            try:
                _check(target)
                await self._store.delete(target)
            except (SourceError, ValueError) as error:
                if failed is None:
                    raise
                failed(redact(target), error)

        async def delete_folder(name: str) -> None:
            # SeaweedFS has real folders, and goes on listing an empty one.
            if name in listed or scheme_of(url) == "s3":
                await delete(top + name)
            if await self._is_folder_blob(top + name):
                await delete((top + name).removesuffix("/"))

        listed = set(names)
        files = [top + name for name in names if name and not name.endswith("/")]
        await run(one_batch(files), delete, concurrency=_DELETES_AT_ONCE)
        folders = {name[: at + 1] for name in names for at, letter in enumerate(name) if letter == "/"}
        if not is_root:
            folders.add("")
        # From the deepest, since some stores keep a folder that is not empty.
        for _, level in groupby(sorted(folders, key=_depth, reverse=True), _depth):
            await run(one_batch(level), delete_folder, concurrency=_DELETES_AT_ONCE)

    async def _is_folder_blob(self, folder: str) -> bool:
        """Azure's hierarchical namespace, blobfuse and Hadoop keep a folder as a blob, whose name has no slash."""
        if scheme_of(folder) != "az" or problem_with(folder):
            return False
        return _marks_folder(await self._store.head(folder.removesuffix("/")) or {})

    async def _file(self, url: str) -> Mapping[str, str] | None:
        """The headers of the object, unless there is none or it only marks a folder."""
        _check(url)
        key = split(url)[1]
        if not key or key.endswith("/"):
            return None
        headers = await self._store.head(url)
        return None if headers is None or _marks_folder(headers) else headers

    async def _names(self, url: str, *, shallow: bool = False, until_found: bool = False) -> list[str]:
        _check(url)
        try:
            listing = await self._store.listing(url.removesuffix("/") + "/", shallow=shallow, until_found=until_found)
        except SourceError as error:
            if error.status == 404:
                raise FileNotFoundError(errno.ENOENT, "No such bucket", redact(url)) from error
            raise
        return listing.names()

    async def _is_folder(self, url: str) -> bool:
        return bool(await self._names(url, shallow=True, until_found=True)) or not split(url)[1]

    async def _not_a_folder(self, url: str) -> OSError:
        if await self._file(url) is None:
            return _missing(url)
        return NotADirectoryError(errno.ENOTDIR, "This is an object, not a folder", redact(url))


def _depth(name: str) -> int:
    return name.count("/")


def _marks_folder(headers: Mapping[str, str]) -> bool:
    return headers.get("x-ms-meta-hdi_isfolder") == "true" or headers.get("content-type", "").endswith("-directory")


def _check(url: str) -> None:
    if problem := problem_with(url):
        raise ValueError(f"{redact(url)!r} cannot be an object's name: {problem}")


def _missing(url: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, "No such object or folder", redact(url))


def _stat_result(mode: int, version: Version) -> os.stat_result:
    nanoseconds, times = version.mtime_ns or 0, ("st_atime", "st_mtime", "st_ctime")
    exact = dict.fromkeys(times, nanoseconds / 1e9) | {f"{name}_ns": nanoseconds for name in times}
    return os.stat_result((mode, 0, 0, 1, 0, 0, version.size or 0, *[nanoseconds // 10**9] * 3), exact)
