"""The resume record of a kept partial: what its bytes are of, and which of them are there.

Format 1 is text, only ever appended to. The first line is JSON: ``format``, ``source`` (a hash, never the URL), and
the version's ``size``, ``mtime_ns``, ``tag`` and ``proof``. Each later line is ``OFFSET LENGTH CRC32`` for one write.
Nothing is synced: after a crash or a power cut, bytes that do not match their line are fetched again.
"""

from __future__ import annotations

import hashlib
import json
import re
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from ..._stores.base import Version
from ..source import Source

FORMAT = 1

# A URL that is signed anew for each run still names the same file.
_SIGNATURE = re.compile(
    r"(x-amz-[\w-]+|x-goog-[\w-]+|awsaccesskeyid|googleaccessid|signature|expires|policy|key-pair-id|sig|se|st|skt|ske)=",
    re.IGNORECASE,
)
_TYPES = {"size": int, "mtime_ns": int, "tag": str, "proof": str}


def identity(source: Source) -> str:
    address, _, query = re.sub(r"(?<=://)[^/?]*@", "", source.url, count=1).partition("?")
    fields = [field for field in query.split("&") if not _SIGNATURE.match(field)]
    text = source.checksum or f"{address}?{'&'.join(fields)}"
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def header(source: Source, version: Version) -> bytes:
    fields = {"format": FORMAT, "source": identity(source)} | {name: getattr(version, name) for name in _TYPES}
    return json.dumps(fields).encode() + b"\n"


def entry(offset: int, data: bytes) -> bytes:
    return b"%d %d %08x\n" % (offset, len(data), zlib.crc32(data))


def read_header(file: BinaryIO, source: Source) -> Version | None:
    """None if the record is damaged, or of another source."""
    try:
        fields = json.loads(file.readline(1 << 20))
        if (fields["format"], fields["source"]) != (FORMAT, identity(source)):
            return None
        known = {name: fields[name] for name, kind in _TYPES.items() if isinstance(fields[name], kind | None)}
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    return Version(**known) if len(known) == len(_TYPES) else None


def read_entries(file: BinaryIO) -> Iterator[tuple[int, int, int]]:
    """The offset, length and CRC of each whole line."""
    while line := file.readline(100):
        if match := re.fullmatch(rb"(\d{1,18}) (\d{1,12}) ([0-9a-f]{8})\n", line):
            yield int(match[1]), int(match[2]), int(match[3], 16)
