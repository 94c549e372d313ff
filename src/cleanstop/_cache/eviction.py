"""List what the cache holds, and remove what was used least recently. Everything here blocks.

There is no index that a process could spoil by dying, and no lock on the whole cache that it could block by hanging.
"""

from __future__ import annotations

import math
import os
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from .._core.threads import check_cancelled
from .._disk.leftovers import PARTIAL_NAME
from .._disk.sweep import sweep_folder
from .._transfer.destination.folder import remove_leftovers
from .store import FILE_NAME, SOURCE_NAME, CacheFolder, remove, replies_in
from .total import Total, is_recent

_FEW = 100  # files
_LOW_WATER = 0.9  # a cache of more is trimmed to this share of its limit, so that the next files need no listing


class Stored(NamedTuple):
    used_ns: int
    size: int
    path: str


def scan(store: CacheFolder, *, tidy: bool = False) -> list[Stored]:
    """The files, least recently used first. With ``tidy``, remove records whose file is gone."""
    found, names = [], _names(store.files)
    for key in {match["key"] for match in map(FILE_NAME.fullmatch, names) if match}:
        check_cancelled()
        path = os.path.join(store.files, key)
        try:
            size = os.lstat(path).st_size
        except OSError:
            if tidy:
                remove(store, path, only_if_missing=True)
            continue
        used_ns = 0
        with suppress(OSError):
            used_ns = os.lstat(path + ".lock").st_mtime_ns
        found.append(Stored(used_ns, size, path))
    return sorted(found)


def evict(
    store: CacheFolder, files: list[Stored], max_size: float, *, before_ns: float = -math.inf, dry_run: bool = False
) -> list[Stored]:
    """Remove ``files`` in turn until the rest fit, and all last used ``before_ns``. Returns those that went."""
    # One that can never fit must not push the others out.
    removed = [file for file in files if file.size > max_size and remove(store, file.path, dry_run=dry_run)]
    files = [file for file in files if file.size <= max_size]
    total = sum(file.size for file in files)
    for file in files:
        if total <= max_size and max_size and file.used_ns >= before_ns:
            break
        check_cancelled()
        if remove(store, file.path, dry_run=dry_run):
            removed.append(file)
            total -= file.size
    return removed


def trim_partials(store: CacheFolder, room: float, *, before_ns: float = -math.inf) -> int:
    """Remove kept partials, oldest first, until the rest fit in ``room``, and all older than ``before_ns``.

    Returns the size of the rest. One that is being written stays.
    """
    partials = []
    for match in filter(None, map(PARTIAL_NAME.fullmatch, _names(store.files))):
        with suppress(OSError):
            info = os.lstat(os.path.join(store.files, match[0]))
            if not match["record"]:
                partials.append(Stored(info.st_mtime_ns, info.st_size, match["base"]))
    total = sum(each.size for each in partials)
    for each in sorted(partials):
        if total <= room and each.used_ns >= before_ns:
            break
        only = partial(_is_part_of, each.path)
        if sweep_folder(store.files, recursive=False, age=math.inf, partials=True, dry_run=False, only=only):
            total -= each.size
    return total


def _is_part_of(base: str, name: str) -> bool:
    return name.startswith(base)


def remove_debris(store: CacheFolder, before_ns: float) -> None:
    """Remove dead processes' temp files, the records of sources whose content is gone, old listings, and the total."""
    Total(store).forget()
    for folder in (store.files, store.sources, store.listings):
        remove_leftovers(folder)
    names = set(_names(store.files))
    is_empty = not any(map(FILE_NAME.fullmatch, names))
    for name in filter(SOURCE_NAME.fullmatch, _names(store.listings)):
        path = os.path.join(store.listings, name)
        with suppress(OSError):
            if is_empty or os.lstat(path).st_mtime_ns < before_ns:
                os.unlink(path)
    for name in filter(SOURCE_NAME.fullmatch, _names(store.sources)):
        check_cancelled()
        path = os.path.join(store.sources, name)
        keys = [reply["checksum"].replace(":", "-") for reply in replies_in(path)]
        if not any(key in names or os.path.lexists(os.path.join(store.files, key)) for key in keys):
            with suppress(OSError):
                os.unlink(path)


class SizeLimit:
    """Keeps a store within ``max_size``. It lists the files only when their recorded total is too high, or too old."""

    def __init__(self, store: CacheFolder, max_size: int | None) -> None:
        self._total = Total(store)
        self._store = store
        self._max_size = max_size
        # Where no total can be stored, as on a read-only disk, hits must not list the files one after another.
        self._fits_unrecorded = False

    def count(self, size: int) -> None:
        """Call this for each new file, with or without a limit: another process may have one."""
        self._fits_unrecorded = False
        self._total.add(size)

    def recount(self) -> None:
        """Call this when a partial may have come or gone."""
        self._fits_unrecorded = False
        self._total.forget()

    def enforce(self) -> None:
        if self._max_size is None or self._fits_unrecorded:
            return
        count = self._total.read()
        if count is not None and is_recent(count) and count.size <= self._max_size:
            return
        files = scan(self._store, tidy=True)
        size = sum(file.size for file in files)
        # A partial serves nobody yet, so it goes before any whole file does.
        size += trim_partials(self._store, self._max_size - size)
        if size > self._max_size:
            fitting = sum(file.size for file in files if file.size <= self._max_size)
            goal = self._max_size * _LOW_WATER if len(files) > _FEW and fitting > self._max_size else self._max_size
            size -= sum(file.size for file in evict(self._store, files, goal))
        is_recorded = count is not None and self._total.correct(count, size)
        self._fits_unrecorded = not is_recorded and size <= self._max_size


def _names(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except FileNotFoundError:
        return []
