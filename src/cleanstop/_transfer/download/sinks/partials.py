"""``keep_partial``: a writer whose file outlives the run, and the process.

A partial is claimed by renaming it to bear our stamp, which only one process can do. A fresh start makes a new
file, so each file only ever gets the bytes of one version.
"""

from __future__ import annotations

import hashlib
import os
import time
import zlib
from contextlib import suppress
from typing import BinaryIO

from ...._core import sizes
from ...._core.errors import ChecksumError
from ...._core.threads.calls import run_in_thread
from ...._core.threads.stop import cleaning_up
from ...._disk import system
from ...._disk.cleanup import leftovers, owners
from ...._disk.cleanup.partial_names import PARTIAL_NAME, PARTIAL_PREFIX
from ...._disk.counted_file import CountedFile
from ...._disk.locks import CLEANUP_GRACE, retry_if_locked
from ...._disk.space.floor import full_disk_as_space_error
from ...retries import Rewind
from ...source import Source
from ..resume import Resumer
from . import record
from .writer import Writer

_ABANDONED_AFTER = 60  # on another host, a live owner writes or gives up within this


class PartialWriter(Writer):
    source: Source
    _base: str | None = None  # the partial's path when nobody holds it
    _record: BinaryIO | None = None

    async def resume(self, resumer: Resumer) -> None:
        """Take over what an earlier run kept, if it is of this source."""
        self.source = resumer.source
        if held := await run_in_thread(self._adopt):
            resumer.adopt(self.version, held)

    def add(self, offset: int, chunk: bytes) -> bool:
        # Write early on a slow connection, so that a crash loses little.
        idle = self._call is None or self._call.done
        return super().add(offset, chunk) or (idle and offset + len(chunk) != self.version.size)

    def _worth_keeping(self) -> bool:
        proved = self.source.checksum or (self.version.proof and self.source._stream is None)
        return self.version.resumable and bool(proved)

    def _needs_closing(self, after: BaseException | None) -> bool:
        return self._base is not None or bool(self._gathered_size or self._queue) or super()._needs_closing(after)

    # The rest runs in the thread.

    def _key(self) -> str:
        return hashlib.sha256(os.fsencode(os.path.basename(self.target.path))).hexdigest()[:16]

    def _create(self, draft: CountedFile) -> None:
        if not self._worth_keeping():
            return super()._create(draft)
        self._base = _path(self.target.folder, f"{PARTIAL_PREFIX}{self._key()}-{os.urandom(6).hex()}")
        with full_disk_as_space_error(self._what):
            draft.space.create_entry(self.target.folder, self._what, lambda: self._hold(draft, os.O_CREAT | os.O_EXCL))
            self._note(record.header(self.source, self.version))

    def _hold(self, draft: CountedFile, flags: int = 0) -> None:
        draft.path, draft.folder = f"{self._base}-{owners.stamp()}", self.target.folder
        mode = 0o666 if self.target.old is None else 0o600
        draft.fd = retry_if_locked(os.open, draft.path, os.O_RDWR | system.O_BINARY | flags, mode)
        self._record = retry_if_locked(open, f"{self._base}.record", "a+b", buffering=0)  # type: ignore[assignment]

    def _note(self, line: bytes) -> None:
        if self._record is not None:
            with full_disk_as_space_error(self._what):
                self._record.write(line)

    def _write(self, draft: CountedFile, offset: int, data: bytes) -> None:
        super()._write(draft, offset, data)
        if self._record is not None:
            self._note(record.entry(offset, data))

    def _adopt(self) -> list[tuple[int, int]]:
        held: list[tuple[int, int]] = []
        folder = self.target.folder
        for name in self._destination.partials(folder).pop(self._key(), ()):
            match, path = PARTIAL_NAME.fullmatch(name), _path(folder, name)
            assert match is not None
            base = _path(folder, match["base"])
            try:
                if match["record"] or not _is_free(match["owner"], retry_if_locked(os.lstat, path)):
                    continue
                retry_if_locked(os.rename, path, f"{base}-{owners.stamp()}")
            except OSError:
                continue  # another process was quicker
            if held:
                _remove(base, None)
                continue
            self._base, self._draft = base, self._new_draft()
            self._hold(self._draft)
            if not (held := self._check(self._draft)):
                self._close(None)
                self._draft = None
        return held

    def _check(self, draft: CountedFile) -> list[tuple[int, int]]:
        """The ranges that are still what the record says."""
        with retry_if_locked(open, f"{self._base}.record", "rb") as file:
            version = record.read_header(file, self.source)  # type: ignore[arg-type]
            if version is None:
                return []
            self.version, entries = version, sorted(set(record.read_entries(file)))  # type: ignore[arg-type]
        held: list[tuple[int, int]] = []
        for start, length, crc in entries:
            end, reached = start + length, held[-1][1] if held else 0
            fits = end <= version.size if version.size is not None else start <= reached
            if fits and end > reached and _crc(draft, start, end) == crc:
                held[-1:] = [(held[-1][0], end)] if held and start <= reached else [*held[-1:], (start, end)]
        if held:
            self._note(b"\n")  # ends a line that a crash cut short
            draft.truncate(held[-1][1])
            self._unhashed = dict(held)
        return held

    def _close(self, after: BaseException | None) -> None:
        """With no error, the bytes have been used or are not wanted. After any but wrong bytes, they are kept."""
        keep = after is not None and not isinstance(after, ChecksumError | Rewind) and self._worth_keeping()
        with cleaning_up(after, CLEANUP_GRACE):
            try:
                if keep and not (self._draft and self._draft.committed) and (self._gathered_size or self._queue):
                    with suppress(OSError):
                        self._enqueue()
                        self.hashing, self._unhashed = False, {}
                        self._write_queue()
            finally:
                super()._close(after)
                self._let_go(after, keep=keep and not (self._draft and self._draft.committed))

    def _let_go(self, after: BaseException | None, *, keep: bool) -> None:
        base, file, self._base, self._record = self._base, self._record, None, None
        if file is not None:
            with suppress(OSError):
                file.close()
        if base is not None and keep:
            with suppress(OSError):  # then it is free once this process has ended
                retry_if_locked(os.rename, f"{base}-{owners.stamp()}", base, lock_timeout=CLEANUP_GRACE)
        elif base is not None:
            _remove(base, after)


def _path(folder: str, name: str) -> str:
    return system.with_room(os.path.join(folder, name), spare=len(owners.stamp()) + 1)


def _is_free(owner: str | None, info: os.stat_result) -> bool:
    state = "dead" if owner is None else owners.state(owner, info.st_mtime)
    return state == "dead" or (state == "unknown" and info.st_mtime < time.time() - _ABANDONED_AFTER)


def _crc(draft: CountedFile, start: int, end: int) -> int | None:
    crc = 0
    while start < end and (data := draft.read_at(start, min(end - start, sizes.BATCH))):
        crc, start = zlib.crc32(data, crc), start + len(data)
    return crc if start == end else None


def _remove(base: str, after: BaseException | None) -> None:
    for path in (f"{base}-{owners.stamp()}", f"{base}.record"):
        leftovers.discard(leftovers.take_over(path), after)
