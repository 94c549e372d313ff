"""The record of where a file or an extracted folder came from. It is kept in an extended attribute. All of it blocks.

Format 1 is the fields of ``Provenance`` and ``"format": 1``, as JSON. A record that is damaged or of another format
counts as none. It holds no URL, header or path.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import time
from contextlib import suppress
from typing import Any, NamedTuple

from ..._core.urls import is_local
from ..._disk import metadata
from ..._stores.base import Version

ATTRIBUTE = "user.cleanstop"
FORMAT = 1

_TIME_TO_WRITE = 10**6  # nanoseconds; writing the record is itself a change of the file's status
_SMALL = 64 << 10
_RECENT = 250 * 10**6

# The query fields that sign a URL, by the field that shows them to do so: alone, `st` may as well name a state.
_SIGNATURES = {
    "x-amz-signature": r"x-amz-[\w-]+",
    "x-goog-signature": r"x-goog-[\w-]+",
    "signature": r"signature|expires|policy|key-pair-id|keyname|(aws|oss)accesskeyid|googleaccessid|x-amz-[\w-]+",
    "sig": r"sig|s[etvprsi]|sip|spr|srt|sk(oid|tid|[etsv])|jwt",
}
_TOKENS = r"(access_|auth_|private_)?token|api_?key|jwt|expires"
_FILE_NAME = re.compile(r"://[^/]+/.*\.(?!(php\d?|aspx?|ashx|jsp|cgi|pl|py|do|action|html?)$)\w+$", re.IGNORECASE)
_encode = json.JSONEncoder(separators=(",", ":")).encode


class Provenance(NamedTuple):
    source: str  # `fingerprint` of the location that sent the bytes; empty if they were found in place
    steps: str  # what was done to them, such as "gzip" or "extract"; empty for nothing
    checksum: str | None  # this and the next four are of the source's own bytes
    size: int | None
    mtime_ns: int | None = None
    tag: str | None = None
    proof: str | None = None
    local_size: int = 0  # for a folder, how many entries it had
    local_mtime_ns: int = 0
    written_ns: int = 0  # a status change time later than this means that something has touched the file

    @property
    def version(self) -> Version:
        return Version(self.size, self.mtime_ns, self.tag, self.proof, cached=True)

    def write(self, handle: str | int, info: os.stat_result) -> None:
        """Attach the record to a file whose status is ``info``."""
        written = time.time_ns() + _TIME_TO_WRITE
        self._write(handle, info.st_size, info.st_mtime_ns, written)
        if info.st_size > _SMALL:  # a slow call, or a file server's clock, would cost it a reading on each rerun
            with suppress(OSError):
                changed = os.stat(handle).st_ctime_ns
                if changed > written:
                    self._write(handle, info.st_size, info.st_mtime_ns, changed + 50 * _TIME_TO_WRITE)

    def write_on_folder(self, path: str, entries: int) -> None:
        self._write(path, entries, 0, time.time_ns())

    def _write(self, handle: str | int, size: int, mtime_ns: int, written_ns: int) -> None:
        fields = dict(zip(_KEYS, (FORMAT, *self[:-3], size, mtime_ns, written_ns), strict=True))
        metadata.set_attribute(handle, ATTRIBUTE, _encode(fields).encode())


_KEYS = ("format", *Provenance._fields)
_TEXT, _NUMBER = (str, type(None)), (int, type(None))
_TYPES: tuple[Any, ...] = (str, str, _TEXT, _NUMBER, _NUMBER, _TEXT, _TEXT, int, int, int)


def read(path: str) -> Provenance | None:
    if (value := metadata.get_attribute(path, ATTRIBUTE)) is None:
        return None
    try:
        fields = json.loads(value.decode())
        record = Provenance._make(map(fields.__getitem__, Provenance._fields))
        return record if fields["format"] == FORMAT and all(map(isinstance, record, _TYPES)) else None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return None


def is_untouched(record: Provenance, info: os.stat_result) -> bool:
    """Does a file's status show that it is as it was recorded? If not, only its content can tell."""
    if info.st_size != record.local_size or info.st_mtime_ns != record.local_mtime_ns:
        return False
    if record.steps:  # no checksum of the content is known, so a chmod or a copy must not count against it
        return True
    # A program can put the modification time back, but not the status change time. That has coarse ticks, though,
    # which hide an edit that follows the commit at once.
    just_written = info.st_size <= _SMALL and time.time_ns() - record.written_ns < _RECENT
    return info.st_ctime_ns <= record.written_ns and not just_written


def fingerprint(location: str) -> str:
    """The same for every URL of one object, however it is signed. No credential that we know of goes into it."""
    if is_local(location):
        location = location if location.startswith(("file:", "stream:")) else os.path.abspath(location)
    elif ("?" in location or "@" in location) and location[:4].lower() == "http":
        location = _unsigned(location)
    elif "@" in location:
        location = re.sub(r"(://[^/:]*):[^/]*@", r"\1@", location, count=1)  # the user may decide what a path means
    return hashlib.sha256(location.encode(errors="surrogatepass")).hexdigest()[:32]


def _unsigned(url: str) -> str:
    address, _, query = re.sub(r"(?<=://)[^/?]*@", "", url, count=1).partition("?")
    fields = [(field.partition("=")[0].lower(), field) for field in query.split("&") if field]
    patterns = [_SIGNATURES[name] for name, _ in fields if name in _SIGNATURES]
    if _FILE_NAME.search(address):  # in `/download?token=...` the token may be all that names the file
        patterns.append(_TOKENS)
    kept = [field for name, field in fields if not any(re.fullmatch(pattern, name) for pattern in patterns)]
    return f"{address}?{'&'.join(kept)}" if kept else address
