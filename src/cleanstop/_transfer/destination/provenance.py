"""The record of where a file or an extracted folder came from, and of how we left it. All of it blocks.

It is the fields of ``Provenance`` and ``"format": 2``, as JSON; format 1 lacks those from ``login`` on. A record that
is damaged or of another format counts as none. It holds no URL, header or login.

It is kept in an extended attribute. Where the filesystem has none, it is kept in the user's state folder, so that a
destination still holds only the dataset.
"""

from __future__ import annotations

import hashlib
import json
import os
import random
import stat
import time
from contextlib import suppress
from typing import Any, NamedTuple

from ..._core.state import state_path
from ..._disk import metadata
from ..._disk.staging import CTIME_MARGIN_NS
from ..._disk.tree import walk
from ..._formats import checksums
from ..._stores.base import Version

ATTRIBUTE = "user.cleanstop"
FORMAT = 2

_SMALL = 64 << 10
_RECENT = 250 * 10**6
_KEPT_FOR = 30 * 24 * 3600  # seconds, in the state folder, for a file that is gone: its disk may only be unplugged

_NO_NAME = "-"  # no name has this hash

_encode = json.JSONEncoder(separators=(",", ":")).encode
_random = random.SystemRandom()


class Provenance(NamedTuple):
    source: str  # the place that sent the bytes; empty if they were found where they are
    steps: str  # what was done to them, such as "gzip" or "extract"; empty for nothing
    checksum: str | None  # this and the next four are of the source's own bytes
    size: int | None
    mtime_ns: int | None = None
    tag: str | None = None
    proof: str | None = None
    local_size: int = 0  # for a folder, how many entries it had at its top level
    local_mtime_ns: int = 0  # for a folder, that of its newest file
    written_ns: int = 0  # a status change time later than this means that something has touched the file
    login: str = ""  # the hash of the one that the bytes were fetched with
    name: str = ""  # a hash of the name that we gave it, which a user's copy does not have
    local_checksum: str | None = None  # of what the steps made; for a folder, of the list of its files
    members: int = 0  # how many files a folder had
    members_checksum: str | None = None  # of their names and bytes. A record may lack it
    home: str = ""  # as by ``names.home_of``. A record may lack it, and then no mirror deletes the file
    source_name: str = ""  # the last part of the source's name, if the steps have changed it
    is_attached: bool = True  # it was read from the file itself. Not stored

    @property
    def version(self) -> Version:
        return Version(self.size, self.mtime_ns, self.tag, self.proof, cached=True)

    @property
    def content_checksum(self) -> str | None:
        """Of the file as we left it."""
        return self.local_checksum if self.steps else self.checksum

    def attach(self, handle: str | int, info: os.stat_result) -> bool:
        """Put the record on a file whose status is ``info``. False if the filesystem cannot hold it."""
        written = time.time_ns() + CTIME_MARGIN_NS  # writing the record is itself a change of the file's status
        if not metadata.set_attribute(handle, ATTRIBUTE, self._encoded(info.st_size, info.st_mtime_ns, written)):
            return False
        if info.st_size > _SMALL:  # a slow call, or a file server's clock, would cost it a reading on each rerun
            with suppress(OSError):
                changed = os.stat(handle).st_ctime_ns
                if changed > written:
                    written = changed + 50 * CTIME_MARGIN_NS
                    metadata.set_attribute(handle, ATTRIBUTE, self._encoded(info.st_size, info.st_mtime_ns, written))
        return True

    def keep_apart(self, path: str, info: os.stat_result) -> None:
        """For a file that cannot hold its record. ``path`` is its final one."""
        _write_apart(path, self._encoded(info.st_size, info.st_mtime_ns, max(time.time_ns(), info.st_ctime_ns)))

    def write_on_file(self, path: str) -> None:
        """For a file that has its final name."""
        with suppress(OSError):
            info = os.stat(path)
            if not self.attach(path, info):
                self.keep_apart(path, info)

    def describing(self, folder: str) -> Provenance:
        """With what ``folder`` holds now."""
        found = survey(folder)
        content = content_of(folder)
        return self._replace(
            local_size=len(os.listdir(folder)),
            local_mtime_ns=found.newest_mtime_ns,
            written_ns=max(time.time_ns(), found.newest_ctime_ns),
            local_checksum=found.checksum,
            members=found.members,
            members_checksum=content,
        )

    def attach_to_folder(self, folder: str) -> bool:
        """After ``describing``."""
        return metadata.set_attribute(folder, ATTRIBUTE, self._encoded(*self[7:10]))

    def keep_apart_for_folder(self, path: str) -> None:
        _write_apart(path, self._encoded(*self[7:10]))

    def write_on_folder(self, path: str, *, is_ours: bool = True) -> None:
        """For a folder that has its final name. Without ``is_ours``, it holds more than was extracted."""
        record = self if is_ours else self._replace(name=_NO_NAME)
        if not record.attach_to_folder(path):
            record.keep_apart_for_folder(path)

    def _encoded(self, size: int, mtime_ns: int, written_ns: int) -> bytes:
        values = (FORMAT, *self[:7], size, mtime_ns, written_ns, *self[10:-1])
        return _encode(dict(zip(_KEYS, values, strict=True))).encode()


_KEYS = ("format", *Provenance._fields[:-1])
_FIELDS_BY_FORMAT = {1: _KEYS[1:11], 2: _KEYS[1:]}
_TEXT = (str, type(None))
_NUMBER = (int, type(None))
_TYPES_OF_FORMAT_1 = (str, str, _TEXT, _NUMBER, _NUMBER, _TEXT, _TEXT, int, int, int)
_TYPES: tuple[Any, ...] = (*_TYPES_OF_FORMAT_1, str, str, _TEXT, int, _TEXT, str, str)
_OPTIONAL = {"members_checksum": None, "home": "", "source_name": ""}


def read(path: str) -> Provenance | None:
    attached = metadata.get_attribute(path, ATTRIBUTE)
    value = _read_apart(_apart(path))[0] if attached is None else attached
    try:
        fields = _OPTIONAL | json.loads(value.decode())
        values = [fields[name] for name in _FIELDS_BY_FORMAT[fields["format"]]]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return None
    if not all(map(isinstance, values, _TYPES)):
        return None
    record = Provenance(*values)
    return record._replace(is_attached=False) if attached is None else record


def name_hash(name: str) -> str:
    return hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:12]


def is_untouched(record: Provenance, info: os.stat_result) -> bool:
    """Does a file's status show that it is as it was recorded? If not, only its content can tell."""
    if info.st_size != record.local_size or info.st_mtime_ns != record.local_mtime_ns:
        return False
    if record.content_checksum is None:  # its content cannot tell, so a chmod or a copy must not count against it
        return True
    # A program can put the modification time back, but not the status change time. That has coarse ticks, though,
    # which hide an edit that follows the commit at once.
    just_written = info.st_size <= _SMALL and time.time_ns() - record.written_ns < _RECENT
    return info.st_ctime_ns <= record.written_ns and not just_written


class Survey(NamedTuple):
    """Of the files and links beneath a folder."""

    members: int
    checksum: str  # of their names, sizes and times, in any order
    newest_mtime_ns: int
    newest_ctime_ns: int
    touched: int  # how many have had their status changed since a given time


def survey(folder: str, *, until_ns: int | None = None, since_ns: int = 0) -> Survey:
    """``until_ns`` leaves out the files that were modified later. ``since_ns`` is for ``touched``."""
    members = touched = total = mtime_ns = ctime_ns = 0
    for path, info in walk(folder):
        if stat.S_ISDIR(info.st_mode):
            continue
        # Copies do not keep a link's time, and FAT keeps two seconds.
        modified = 0 if stat.S_ISLNK(info.st_mode) else info.st_mtime_ns
        if until_ns is not None and modified > until_ns:
            continue
        total += _hash_of_member(path[len(folder) :], f"{info.st_size} {modified // (2 * 10**9)}")
        members += 1
        touched += info.st_ctime_ns > since_ns
        mtime_ns = max(mtime_ns, modified)
        ctime_ns = max(ctime_ns, info.st_ctime_ns)
    return Survey(members, f"{total % (1 << 128):032x}", mtime_ns, ctime_ns, touched)


def content_of(folder: str, *, until_ns: int | None = None) -> str | None:
    """One hash of the names and bytes of what ``survey`` counts. None if any of it cannot be read."""
    total = 0
    try:
        for path, info in walk(folder):
            if stat.S_ISLNK(info.st_mode):
                held = os.readlink(path)
            elif stat.S_ISREG(info.st_mode) and (until_ns is None or info.st_mtime_ns <= until_ns):
                held = checksums.of_file(path).checksum
            else:
                continue
            total += _hash_of_member(path[len(folder) :], held)
    except OSError:
        return None
    return f"{total % (1 << 128):032x}"


def _hash_of_member(name: str, facts: str) -> int:
    line = f"{name.replace(os.sep, '/')} {facts}"
    return int.from_bytes(hashlib.sha256(line.encode(errors="surrogatepass")).digest()[:16])


# In the state folder, a record's file is named by the hash of the path that it is for. Its second line is that path.


def _apart(path: str) -> str:
    key = hashlib.sha256(os.fsencode(os.path.normcase(os.path.realpath(path)))).hexdigest()
    return state_path("records-1", key[:3], key[3:32])


def _read_apart(place: str) -> tuple[bytes, bytes]:
    try:
        with open(place, "rb") as file:
            record, _, path = file.read().partition(b"\n")
    except OSError:
        return b"", b""
    return record, path


def _write_apart(path: str, record: bytes) -> None:
    """Neither atomic nor synced: a record that is cut or lost counts as none, which is safe."""
    place = _apart(path)
    folder = os.path.dirname(place)
    with suppress(OSError):
        if not os.path.isdir(folder):
            os.makedirs(os.path.dirname(folder), 0o700, exist_ok=True)
            os.makedirs(folder, exist_ok=True)
        with open(place, "wb") as file:
            file.write(record + b"\n" + os.fsencode(path))
        _remove_some_orphans(folder)


def _remove_some_orphans(folder: str) -> None:
    """Each new record looks at two others, so those of files that are gone never come to outnumber the rest."""
    for name in _random.choices(os.listdir(folder), k=2):
        place = os.path.join(folder, name)
        if os.path.getmtime(place) < time.time() - _KEPT_FOR and not os.path.lexists(_read_apart(place)[1]):
            os.unlink(place)
