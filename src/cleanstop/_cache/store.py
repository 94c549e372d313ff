"""The cache's stored format, version 1, which docs/contributing/formats.md describes. Everything here blocks.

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
from .._transfer.destination.provenance import Provenance
from .._transfer.identity import Identity, place_of

FORMAT = 1
FILE_NAME = re.compile(r"(?P<key>[a-z][a-z0-9_-]*-[0-9a-f]{32,}(~\d+)?)(?P<suffix>\.json|\.lock)?")
SOURCE_NAME = re.compile(r"[0-9a-f]{32}\.json")
SMALL = 256 << 10
"""Up to this size, a file is hashed at each use, and copied rather than cloned."""

_WAIT_FOR_A_REMOVAL = 1.0
_SOURCE_FORMAT = 2
_MOST_REPLIES = 8  # for one place, each of another login
_REPLY_FIELDS = {"checksum": str, "size": int, "mtime_ns": int | None, "tag": str | None, "proof": str | None}
_REPLY_TYPES: dict[str, Any] = _REPLY_FIELDS | {"location": str, "fetched_ns": int}


class CacheFolder:
    def __init__(self, folder: str) -> None:
        self.root = os.path.join(folder, f"cleanstop-cache-{FORMAT}")
        self.files = os.path.join(self.root, "files")
        self.sources = os.path.join(self.root, "sources")
        self.listings = os.path.join(self.root, "listings")

    def recall(self, identity: Identity) -> tuple[Provenance | None, str | None]:
        """What this place last gave this login, and its content type. Else another's, which the server may confirm."""
        replies = replies_in(self._source_path(identity))
        own = [reply for reply in replies if reply.get("login", "") == identity.login]
        shared = [reply for reply in replies if not reply.get("private") and reply["tag"] == reply["proof"] is not None]
        for reply in own + shared:
            known: dict[str, Any] = {name: reply.get(name) for name in _REPLY_FIELDS}
            login = str(reply.get("login", ""))
            record = Provenance(reply["location"], "", written_ns=reply["fetched_ns"], login=login, **known)
            content_type = reply.get("content_type")
            return record, content_type if isinstance(content_type, str) else None
        return None, None

    def remember(
        self, identity: Identity, record: Provenance | None, content_type: str | None, *, private: bool = False
    ) -> None:
        """Note what this login was given, or with None that it is not to be kept."""
        path = self._source_path(identity)
        replies = [reply for reply in replies_in(path) if reply.get("login", "") != identity.login]
        if record is not None:
            fields = {name: getattr(record, name) for name in _REPLY_FIELDS}
            fields |= {"location": record.source, "fetched_ns": time.time_ns(), "content_type": content_type}
            replies.insert(0, fields | {"login": identity.login, "private": private})
        _write_replies(path, replies[:_MOST_REPLIES])

    def recall_listing(self, identity: Identity) -> dict[str, Any]:
        return read_record(self._listing_path(identity))

    def remember_listing(self, identity: Identity, reply: object, following: str | None) -> None:
        with suppress(OSError):
            os.makedirs(self.listings, exist_ok=True)
        write_record(self._listing_path(identity), {"reply": reply, "next": following})

    def _source_path(self, identity: Identity) -> str:
        return os.path.join(self.sources, identity.place + ".json")

    def _listing_path(self, identity: Identity) -> str:
        return os.path.join(self.listings, identity.key + ".json")


def replies_in(path: str) -> list[dict[str, Any]]:
    """The sound ones in a place's record, newest first. Format 1 is a single one, with no login."""
    fields = read_record(path, formats=(FORMAT, _SOURCE_FORMAT))
    replies = fields.get("replies", [fields])
    return list(filter(_is_sound, replies)) if isinstance(replies, list) else []


def _is_sound(reply: object) -> bool:
    if not isinstance(reply, dict) or not all(
        isinstance(reply.get(key, ()), kind) for key, kind in _REPLY_TYPES.items()
    ):
        return False
    try:
        return bool(checksums.parse(reply["checksum"]) == reply["checksum"])  # it becomes part of a path
    except ValueError:
        return False


def _write_replies(path: str, replies: list[dict[str, Any]]) -> None:
    if replies:
        return write_record(path, {"format": _SOURCE_FORMAT, "replies": replies})
    with suppress(OSError):
        os.unlink(path)


class HeldFile:
    """One user's hold on one file of the cache. It exists before its lock does, so ``release`` is always safe."""

    path = checksum = ""
    info: os.stat_result
    is_passing = False  # it may not be kept, so it goes when it is released

    def __init__(self, store: CacheFolder) -> None:
        self._store = store
        self._lock: FileLock | None = None
        self._record: dict[str, Any] = {}

    def find(self, checksum: str, url: str) -> bool:
        """Hold the file with this checksum, if the cache has it and it is intact."""
        if os.access(self._path_for(checksum, url), os.R_OK):  # another user's private copy is a miss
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
        file.commit(Target(self.path, None), mode=mode, mtime_ns=mtime_ns, sync_folder=False)
        self.info = os.lstat(self.path)
        self._record = {"checksum": self.checksum, "source": label, "source_record": place_of(url)}
        self._vouch()

    def discard_damaged(self) -> None:
        logger.warning("%s in the cache is damaged, and is fetched again", self.path)
        with suppress(OSError):
            if os.path.samestat(self.info, os.lstat(self.path)):  # or another process has repaired it
                os.unlink(self.path)

    def release(self) -> None:
        if self._lock is not None and self._lock.held:
            self._lock.release()
            if self.is_passing or not os.path.lexists(self.path):
                remove(self._store, self.path, only_if_missing=not self.is_passing)

    def _path_for(self, checksum: str, url: str) -> str:
        algorithm, _, digits = checksum.partition(":")
        if len(digits) < 32:  # so short a checksum does not tell files apart
            digits += place_of(url)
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
            # An editor can put the modification time back, but not the status change time.
            untouched = record.get("ctime_ns") == info.st_ctime_ns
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
                    replies = replies_in(source)
                    _write_replies(source, [each for each in replies if each["checksum"] != record.get("checksum")])
    finally:
        lock.release(remove=gone)
    return gone


def read_record(path: str, *, formats: tuple[int, ...] = (FORMAT,)) -> dict[str, Any]:
    """Empty if it is missing, damaged or of another format."""
    try:
        with open(path, "rb") as file:
            fields = json.loads(file.read())
    except (OSError, ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) and fields.get("format") in formats else {}


def write_record(path: str, fields: dict[str, Any]) -> None:
    target = Target(path, None)
    with suppress(OSError, SpaceError), StagedFile(what=path, durable=False) as file:
        file.lock_timeout = 1
        file.create_for(target)
        file.write_at(0, json.dumps({"format": FORMAT} | fields).encode())
        file.commit(target)
