"""List what the cache holds, and remove what was used least recently. Everything here blocks.

There is no index and no lock on the whole cache, so a process that dies or hangs can spoil or block neither.
"""

from __future__ import annotations

import math
import os
import time
from contextlib import suppress
from typing import NamedTuple

from .._core.threads import check_cancelled
from .._transfer.destination.folder import remove_leftovers
from .store import FILE_NAME, SOURCE_NAME, CacheFolder, read_record, remove

_FEW = 100  # files; so few are counted afresh each time
_LOW_WATER = 0.9  # a cache of more is trimmed to this share of its limit, so that the next files need no listing
_WRITERS = 16  # how many processes may use up the room that each of them saw
_REST_AFTER_LISTING = 20  # times as long as it took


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


def remove_debris(store: CacheFolder, before_ns: float) -> None:
    """Remove dead processes' temp files, the records of sources whose content is gone, and old listings."""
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
        key = str(read_record(path).get("checksum")).replace(":", "-")
        if key not in names and not os.path.lexists(os.path.join(store.files, key)):
            with suppress(OSError):
                os.unlink(path)


class SizeLimit:
    """Keeps a store within ``max_size``, without listing a large one for each file."""

    def __init__(self, store: CacheFolder, max_size: int | None) -> None:
        self._store, self._max_size = store, max_size
        self._allowance = 0.0  # what may be added before the next listing
        self._valid_until = 0.0

    def enforce(self, added: int = 0, *, exactly: bool = False) -> None:
        if self._max_size is None:
            return
        self._allowance -= added
        start = time.monotonic()
        if self._allowance >= 0 and start < self._valid_until and not exactly:
            return
        files = scan(self._store, tidy=True)
        many, took = len(files) > _FEW, time.monotonic() - start
        total = sum(file.size for file in files)
        if total > self._max_size:
            fitting = sum(file.size for file in files if file.size <= self._max_size)
            goal = self._max_size * _LOW_WATER if many and fitting > self._max_size else self._max_size
            total -= sum(file.size for file in evict(self._store, files, goal))
        self._allowance = (self._max_size - total) / _WRITERS
        self._valid_until = time.monotonic() + _REST_AFTER_LISTING * took if many else 0


def _names(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except FileNotFoundError:
        return []
