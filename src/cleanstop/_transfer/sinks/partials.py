"""``keep_partial``: a sink whose file outlives the run, and the process.

A partial is claimed by renaming it to bear our stamp, which only one process can do. A fresh start makes a new
file, so each file only ever gets the bytes of one version.

Its resume record says what the bytes are of, and which of them are there. It is text, only ever appended to.
The first line is JSON: ``format``, ``source`` (its checksum, or else its place; then any scope of ``allow``),
``login``, and the version's ``size``, ``mtime_ns``, ``tag``, ``proof``, and any ``checksum`` and ``label``.
Each later line is ``OFFSET LENGTH CRC32`` for one write.
Nothing is synced: after a crash or a power cut, bytes that do not match their line are fetched again.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO

from ..._core import sizes
from ..._core.errors import ChecksumError
from ..._core.threads import cleaning_up, run_io
from ..._disk import leftovers, system
from ..._disk.floor import full_disk_as_space_error
from ..._disk.leftovers import PARTIAL_NAME, PARTIAL_PREFIX, partial_key
from ..._disk.locks import CLEANUP_GRACE, retry_if_locked
from ..._disk.staging import StagedFile
from ..._disk.workers import DiskWorkers
from ..._formats.names import ARCHIVE_SUFFIX
from ..._stores.base import Arrival, Kept, Sink, Version, writing
from ..._stores.http import digests
from ..identity import Identity, place_of
from ..source import Source
from .commit import Commit
from .file import FileSink

_ABANDONED_AFTER = 60  # on another host, a live owner writes or gives up within this


class PartialSink(FileSink):
    _keeps_partial = True
    _base: str | None = None  # the partial's path when nobody holds it
    _record: BinaryIO | None = None
    _kept_under = ""  # the login in the record that was taken over

    def __init__(self, commit: Commit, workers: DiskWorkers | None, scope: str, then: Sink | None = None) -> None:
        """Only the source's own bytes can be resumed, so any stages come in ``then``, once those are all in."""
        super().__init__(commit, workers)
        self._scope = scope
        self._then = then

    async def open(self, arrival: Arrival) -> Kept | None:
        """Take over what an earlier run kept, if it is of this source."""
        await super().open(arrival)
        held = await run_io(self._adopt)
        return Kept(self.version, self._kept_under, held) if held else None

    async def commit(self) -> None:
        await super().commit()
        if self._then is None:
            return
        assert self._file is not None
        await self._then.open(self._arrival)
        async with writing(self._then) as then:
            offset = 0
            while not then.ended_early and (chunk := await run_io(self._file.read_at, offset, sizes.BATCH)):
                if then.write(offset, chunk):
                    await then.drain()
                offset += len(chunk)

    def write(self, offset: int, data: bytes) -> bool:
        # Write early on a slow connection, so that a crash loses little.
        idle = self._call is None or self._call.done
        return super().write(offset, data) or (idle and offset + len(data) != self.version.size)

    def _worth_keeping(self) -> bool:
        proved = self._commit.source.checksum or (self.version.proof and self._commit.source._stream is None)
        return self.version.resumable and bool(proved)

    # The rest runs in the thread.

    def _publish(self, file: StagedFile) -> Iterator[bool]:
        if self._then is None:
            yield from super()._publish(file)

    def _key(self, path: str | None = None) -> str:
        return partial_key(path or self._commit.target.path)

    def _kept_by_extract(self, folder: str) -> Iterator[str]:
        """This source's partials under its folder's name, from a run that could not extract it."""
        path = self._commit.target.path
        if not (suffix := ARCHIVE_SUFFIX.search(path)):
            return
        for name in self._destination.partials(folder).get(self._key(path[: suffix.start()]), ()):
            match = PARTIAL_NAME.fullmatch(name)
            assert match is not None
            with suppress(OSError), open(_path(folder, f"{match['base']}.record"), "rb") as lines:
                if read_header(lines, self._commit.source, self._scope) is not None:
                    yield name

    def _create(self) -> StagedFile:
        # Without keep_partial, a run only carries on with what an earlier one kept.
        if not (self._destination.keep_partial and self._worth_keeping()):
            return super()._create()
        file = self._new_file()
        folder = self._commit.target.folder
        what = self._commit.display_name
        self._base = _path(folder, f"{PARTIAL_PREFIX}{self._key()}-{os.urandom(6).hex()}")
        with full_disk_as_space_error(what):
            hold = partial(self._hold, file, os.O_CREAT | os.O_EXCL)
            self._destination.in_folder(folder, partial(file.space.create_entry, folder, what, hold))
            self._note(header(self._commit.source, self.version, self._arrival.login or "", self._scope))
        return file

    def _hold(self, file: StagedFile, flags: int = 0) -> None:
        file.path, file.folder = f"{self._base}-{leftovers.stamp()}", self._commit.target.folder
        mode = 0o600 if self._commit.limited_target().limits_access else 0o666
        file.fd = retry_if_locked(os.open, file.path, os.O_RDWR | system.O_BINARY | flags, mode)
        self._record = retry_if_locked(open, f"{self._base}.record", "a+b", buffering=0)  # type: ignore[assignment]

    def _note(self, line: bytes) -> None:
        if self._record is not None:
            with full_disk_as_space_error(self._commit.display_name):
                self._record.write(line)

    def _write(self, file: StagedFile, offset: int, data: bytes) -> None:
        super()._write(file, offset, data)
        if self._record is not None:
            self._note(entry(offset, data))

    def _adopt(self) -> list[tuple[int, int]]:
        held: list[tuple[int, int]] = []
        folder = self._commit.target.folder
        for name in (*self._destination.partials(folder).pop(self._key(), ()), *self._kept_by_extract(folder)):
            match, path = PARTIAL_NAME.fullmatch(name), _path(folder, name)
            assert match is not None
            base = _path(folder, match["base"])
            try:
                if match["record"] or not _is_free(match["owner"], retry_if_locked(os.lstat, path)):
                    continue
                retry_if_locked(os.rename, path, f"{base}-{leftovers.stamp()}")
            except OSError:
                continue  # another process was quicker
            if held:
                _remove(base, None)
                continue
            self._base, self._file = base, self._new_file()
            self._hold(self._file)
            if not (held := self._check(self._file)):
                self._close(None)
                self._file = None
        return held

    def _check(self, file: StagedFile) -> list[tuple[int, int]]:
        """The ranges that are still what the record says."""
        with retry_if_locked(open, f"{self._base}.record", "rb") as lines:
            found = read_header(lines, self._commit.source, self._scope)  # type: ignore[arg-type]
            if found is None:
                return []
            entries = sorted(set(read_entries(lines)))  # type: ignore[arg-type]
        version, self._kept_under = found
        self.version = version
        held: list[tuple[int, int]] = []
        for start, length, crc in entries:
            end, reached = start + length, held[-1][1] if held else 0
            fits = end <= version.size if version.size is not None else start <= reached
            if fits and end > reached and _crc(file, start, end) == crc:
                held[-1:] = [(held[-1][0], end)] if held and start <= reached else [*held[-1:], (start, end)]
        if held:
            self._note(b"\n")  # ends a line that a crash cut short
            file.truncate(held[-1][1])
            self._unhashed = dict(held)
        return held

    def _close(self, after: BaseException | None) -> None:
        """With no error, the bytes have been used or are not wanted. After any but wrong bytes, they are kept."""
        keep = after is not None and not isinstance(after, ChecksumError) and self._worth_keeping()
        with cleaning_up(after, CLEANUP_GRACE):
            try:
                if keep and not (self._file and self._file.committed) and (self._gathered_size or self._queue):
                    with suppress(OSError):
                        self._enqueue()
                        self._write_queue(catch_up=0)
            finally:
                super()._close(after)
                self._let_go(after, keep=keep and not (self._file and self._file.committed))

    def _let_go(self, after: BaseException | None, *, keep: bool) -> None:
        base, file, self._base, self._record = self._base, self._record, None, None
        if file is not None:
            with suppress(OSError):
                file.close()
        if base is not None and keep:
            with suppress(OSError):  # then it is free once this process has ended
                retry_if_locked(os.rename, f"{base}-{leftovers.stamp()}", base, lock_timeout=CLEANUP_GRACE)
        elif base is not None:
            _remove(base, after)


def _path(folder: str, name: str) -> str:
    return system.with_room(os.path.join(folder, name), spare=len(leftovers.stamp()) + 1)


def _is_free(owner: str | None, info: os.stat_result) -> bool:
    state = "dead" if owner is None else leftovers.state(owner, info.st_mtime)
    return state == "dead" or (state == "unknown" and info.st_mtime < time.time() - _ABANDONED_AFTER)


def _crc(file: StagedFile, start: int, end: int) -> int | None:
    crc = 0
    while start < end and (data := file.read_at(start, min(end - start, sizes.BATCH))):
        crc, start = zlib.crc32(data, crc), start + len(data)
    return crc if start == end else None


def _remove(base: str, after: BaseException | None) -> None:
    for path in (f"{base}-{leftovers.stamp()}", f"{base}.record"):
        leftovers.discard(leftovers.take_over(path), after)


FORMAT = 2
_TYPES = {"size": int, "mtime_ns": int, "tag": str, "proof": str}
_CHECKSUMS = ("checksum", "label")  # the reply to a range request may not repeat them
# What format 1 left out of a URL.
_UNSIGNED_IN_1 = re.compile(
    r"(x-amz-[\w-]+|x-goog-[\w-]+|awsaccesskeyid|googleaccessid|signature|expires|policy|key-pair-id|sig|se|st|skt|ske)=",
    re.IGNORECASE,
)


def header(source: Source, version: Version, login: str, scope: str) -> bytes:
    fields = {"format": FORMAT, "source": (source.checksum or place_of(source.url)) + scope, "login": login}
    fields |= {name: checksum for name in _CHECKSUMS if (checksum := getattr(version, name))}
    return json.dumps(fields | {name: getattr(version, name) for name in _TYPES}).encode() + b"\n"


def entry(offset: int, data: bytes) -> bytes:
    return b"%d %d %08x\n" % (offset, len(data), zlib.crc32(data))


def read_header(file: BinaryIO, source: Source, scope: str) -> tuple[Version, str] | None:
    """The version, and the login that it was seen under. None if the record is damaged, or of another source."""
    try:
        fields = json.loads(file.readline(1 << 20))
        expected = {1: _source_in_format_1(source), FORMAT: source.checksum or place_of(source.url)}
        if fields["source"] != expected[fields["format"]] + scope:
            return None
        known = {name: fields[name] for name, kind in _TYPES.items() if isinstance(fields[name], kind | None)}
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    stated: dict[str, Any] = {name: fields[name] for name in _CHECKSUMS if digests.is_known(fields.get(name))}
    return (Version(**known, **stated), str(fields.get("login", ""))) if len(known) == len(_TYPES) else None


def _source_in_format_1(source: Source) -> str:
    address, _, query = re.sub(r"(?<=://)[^/?]*@", "", source.url, count=1).partition("?")
    is_signed = Identity(source.url).is_signed  # without a signature, those fields may tell two files apart
    fields = [field for field in query.split("&") if not (is_signed and _UNSIGNED_IN_1.match(field))]
    text = source.checksum or f"{address}?{'&'.join(fields)}"
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def read_entries(file: BinaryIO) -> Iterator[tuple[int, int, int]]:
    """The offset, length and CRC of each whole line."""
    while line := file.readline(100):
        if match := re.fullmatch(rb"(\d{1,18}) (\d{1,12}) ([0-9a-f]{8})\n", line):
            yield int(match[1]), int(match[2]), int(match[3], 16)
