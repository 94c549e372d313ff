"""The cache's stored format, version 1, which docs/cache.md describes. Everything here blocks.

Invariants:
- A file gets its name only when whole and verified, and its name says what it must hash to. Records only spare work.
- Whoever uses or adds a file holds a shared lock on it. Whoever removes one holds that lock alone.
"""

from __future__ import annotations

import json
import os
import re
import stat
import sys
import time
from contextlib import suppress
from typing import Any

from .._core.errors import SpaceError
from .._core.locks import FileLock
from .._core.signals import logger
from .._core.threads import pause
from .._disk.locks import retry_if_locked
from .._disk.staging import StagedFile
from .._disk.target import Target
from .._formats import checksums
from .._transfer.destination.provenance import Provenance, fingerprint

FORMAT = 1
FILE_NAME = re.compile(r"(?P<key>[a-z][a-z0-9_-]*-[0-9a-f]{32,}(~\d+)?)(?P<suffix>\.json|\.lock)?")
SOURCE_NAME = re.compile(r"[0-9a-f]{32}\.json")
SMALL = 256 << 10
"""Up to this size, a file is hashed at each use, and copied rather than linked."""

_WAIT_FOR_A_REMOVAL = 1.0
_SOURCE_FIELDS = {"checksum": str, "size": int, "mtime_ns": int | None, "tag": str | None, "proof": str | None}
_SOURCE_TYPES: dict[str, Any] = _SOURCE_FIELDS | {"location": str, "fetched_ns": int}


class CacheFolder:
    def __init__(self, folder: str) -> None:
        self.root = os.path.join(folder, f"cleanstop-cache-{FORMAT}")
        self.files = os.path.join(self.root, "files")
        self.sources = os.path.join(self.root, "sources")
        self.listings = os.path.join(self.root, "listings")

    def source_path(self, url: str) -> str:
        return os.path.join(self.sources, fingerprint(url) + ".json")

    def recall(self, url: str) -> Provenance | None:
        """What ``url`` gave when it was last fetched."""
        fields = read_record(self.source_path(url))
        if not all(isinstance(fields.get(name), kind) for name, kind in _SOURCE_TYPES.items()):
            return None
        known: dict[str, Any] = {name: fields.get(name) for name in _SOURCE_FIELDS}
        try:
            known["checksum"] = checksums.parse(known["checksum"])  # it becomes part of a path
        except ValueError:
            return None
        return Provenance(fields["location"], "", written_ns=fields["fetched_ns"], **known)

    def remember(self, url: str, record: Provenance) -> None:
        fields = {name: getattr(record, name) for name in _SOURCE_FIELDS}
        write_record(self.source_path(url), fields | {"location": record.source, "fetched_ns": time.time_ns()})

    def recall_listing(self, url: str) -> dict[str, Any]:
        return read_record(os.path.join(self.listings, fingerprint(url) + ".json"))

    def remember_listing(self, url: str, reply: object, following: str | None) -> None:
        with suppress(OSError):
            os.makedirs(self.listings, exist_ok=True)
        write_record(os.path.join(self.listings, fingerprint(url) + ".json"), {"reply": reply, "next": following})


class HeldFile:
    """One user's hold on one file of the cache. It exists before its lock does, so ``release`` is always safe."""

    path = checksum = ""
    info: os.stat_result

    def __init__(self, store: CacheFolder) -> None:
        self._store = store
        self._lock: FileLock | None = None
        self._record: dict[str, Any] = {}

    def find(self, checksum: str, url: str) -> bool:
        """Hold the file with this checksum, if the cache has it and it is intact."""
        if os.path.lexists(self._path_for(checksum, url)):
            self._hold(checksum, url)
            if self._is_intact():
                self._touch()
                return True
        self.release()
        return False

    def add(self, file: StagedFile, record: Provenance, url: str, label: str) -> None:
        """Commit a verified download, and hold it."""
        assert record.checksum is not None
        self._hold(record.checksum, url)
        self._touch()
        info = os.fstat(file.fd)
        file.durable = file.durable or info.st_size > SMALL  # its record must not outlive it in a power cut
        # Without a date from the source, an edit in this very tick of the clock would leave the time as it is.
        mtime_ns = info.st_mtime_ns - 10**9 if record.mtime_ns is None else record.mtime_ns
        mode = stat.S_IMODE(info.st_mode) & ~0o222
        file.commit(Target(self.path, None), mode=mode, mtime_ns=mtime_ns, sync_folder=False, annotate=record.write)
        self.info = os.lstat(self.path)
        self._record = {"checksum": self.checksum, "source": label, "source_record": fingerprint(url)}
        self._vouch()

    def note_link(self) -> None:
        """We have linked the file, which changed its status."""
        with suppress(OSError):
            now = os.lstat(self.path)
            if _content_status(now) == _content_status(self.info):
                self.info = now
                self._vouch()

    def discard_damaged(self) -> None:
        logger.warning("%s in the cache is damaged, and is fetched again", self.path)
        with suppress(OSError):
            if os.path.samestat(self.info, os.lstat(self.path)):  # or another process has repaired it
                os.unlink(self.path)

    def release(self) -> None:
        if self._lock is not None and self._lock.held:
            self._lock.release()
            if not os.path.lexists(self.path):
                remove(self._store, self.path, only_if_missing=True)

    def _path_for(self, checksum: str, url: str) -> str:
        algorithm, _, digits = checksum.partition(":")
        if len(digits) < 32:  # so short a checksum does not tell files apart
            digits += fingerprint(url)
        return os.path.join(self._store.files, f"{algorithm}-{digits}")

    def _hold(self, checksum: str, url: str) -> None:
        self.release()
        self.checksum = checksum
        self.path = first = self._path_for(checksum, url)
        tries = 1
        while True:
            self._lock = lock = FileLock(self.path + ".lock", shared=True)
            if not retry_if_locked(lock.try_acquire):
                pause(_WAIT_FOR_A_REMOVAL, until=lambda: retry_if_locked(lock.try_acquire))  # noqa: B023
            if lock.held:
                return
            tries += 1  # a process hangs in the middle of removing it, and will finish that when it wakes
            self.path = f"{first}~{tries}"

    def _touch(self) -> None:
        now = time.time_ns()  # finer than the filesystem's own clock
        for times in ({"ns": (now, now)}, {}):  # only its owner may choose the time
            with suppress(OSError):
                return os.utime(self.path + ".lock", **times)  # type: ignore[arg-type]

    def _is_intact(self) -> bool:
        try:
            self.info = info = os.lstat(self.path)
            self._record = record = read_record(self.path + ".json")
            # An editor can put the modification time back, but not the status change time. Links change that too.
            untouched = record.get("ctime_ns") == info.st_ctime_ns or record.get("links") != info.st_nlink
            vouched = untouched and (record.get("size"), record.get("mtime_ns")) == (info.st_size, info.st_mtime_ns)
            if vouched and info.st_size > SMALL:
                return True
            if stat.S_ISREG(info.st_mode) and checksums.of_file(self.path, self.checksum).checksum == self.checksum:
                if info.st_mode & 0o222 and sys.platform != "win32":
                    with suppress(OSError):
                        os.chmod(self.path, stat.S_IMODE(info.st_mode) & ~0o222)
                if not vouched:
                    self._vouch()
                return True
        except OSError:
            return False
        self.discard_damaged()
        return False

    def _vouch(self) -> None:
        info = self.info
        status = {"size": info.st_size, "mtime_ns": info.st_mtime_ns, "ctime_ns": info.st_ctime_ns}
        write_record(self.path + ".json", self._record | status | {"checksum": self.checksum, "links": info.st_nlink})


def remove(store: CacheFolder, path: str, *, dry_run: bool = False, only_if_missing: bool = False) -> bool:
    """Remove a file with its records, unless it is in use. True if it is gone."""
    lock = FileLock(path + ".lock")
    gone = False
    try:
        with suppress(OSError):
            if lock.try_acquire() and not (only_if_missing and os.path.lexists(path)):
                if dry_run:
                    return True
                record = read_record(path + ".json")
                with suppress(FileNotFoundError):
                    os.unlink(path)
                gone = True
                os.unlink(path + ".json")
                if SOURCE_NAME.fullmatch(name := f"{record.get('source_record')}.json"):
                    source = os.path.join(store.sources, name)
                    if read_record(source).get("checksum") == record.get("checksum"):
                        os.unlink(source)
    finally:
        lock.release(remove=gone)
    return gone


def read_record(path: str) -> dict[str, Any]:
    """Empty if it is missing, damaged or of another format."""
    try:
        with open(path, "rb") as file:
            fields = json.loads(file.read())
    except (OSError, ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) and fields.get("format") == FORMAT else {}


def write_record(path: str, fields: dict[str, Any]) -> None:
    target = Target(path, None)
    with suppress(OSError, SpaceError), StagedFile(what=path, durable=False) as file:
        file.lock_timeout = 1
        file.create_for(target)
        file.write_at(0, json.dumps({"format": FORMAT} | fields).encode())
        file.commit(target)


def _content_status(info: os.stat_result) -> tuple[int, int, int]:
    return info.st_ino, info.st_size, info.st_mtime_ns
