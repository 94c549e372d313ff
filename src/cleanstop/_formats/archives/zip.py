"""A zip's members, one directory entry at a time.

``zipfile`` loads the whole directory, and inflates bz2 and lzma without a bound.
"""

from __future__ import annotations

import os
import stat
import struct
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, lru_cache
from itertools import chain
from typing import IO, NamedTuple

from ..._core.threads import check_cancelled
from ..codecs import Decoder
from .code_pages import decode_name, guess_encoding
from .member import CHUNK, MAX_NAME, SMALL_MEMBER, BadArchive, Member, check_count, decoded, refusal

_END = struct.Struct("<4sH4xHIIH")  # mark, disk, entries, the directory's size and offset, the comment's size
_LOCATOR = struct.Struct("<4s4xQ4x")
_END64 = struct.Struct("<4s12xI12xQQQ")
_ENTRY = struct.Struct("<4sxB2xHHHHIIIHHH4xII")
_LOCAL = struct.Struct("<4s22xHH")

_STORED, _DEFLATED, _LZMA = 0, 8, 14
_UNIX = 3
_TYPE_BITS = 0o170000
_ZIP64, _UNICODE_PATH, _TIMESTAMP = 0x1, 0x7075, 0x5455  # extra fields
_LONGEST_ENTRY = _ENTRY.size + 2 * 0xFFFF  # without its comment
_CODECS = {_DEFLATED: "raw deflate", 9: "deflate64", 12: "bz2", _LZMA: "xz", 20: "zstd", 93: "zstd", 95: "xz"}
_OTHER_METHODS = {1: "Shrink", 6: "Implode", 94: "MP3", 96: "JPEG", 97: "WavPack", 98: "PPMd"}
_OTHER_METHODS |= dict.fromkeys(range(2, 6), "Reduce")
_ENCRYPTED, _HAS_END_MARK, _UTF8 = 0x1, 0x2, 0x800
_ENOUGH_NAMES = 256 << 10  # bytes, to guess their encoding from
_DAMAGED = "its zip directory is damaged or missing, as when the file is cut short or is one part of several"


class _Entry(NamedTuple):
    mark: bytes
    system: int
    flags: int
    method: int
    time: int
    date: int
    crc: int
    packed: int
    size: int
    name_size: int
    extra_size: int
    comment_size: int
    attributes: int
    offset: int


def _read(file: IO[bytes], offset: int, size: int) -> bytes:
    file.seek(offset)
    if len(data := file.read(size)) != size:
        raise BadArchive(_DAMAGED)
    return data


class Directory(NamedTuple):
    start: int
    end: int
    claimed: int  # entries
    shift: int  # bytes before the zip that its offsets do not count


def find_directory(file: IO[bytes], *, prefixed: bool = False) -> Directory:
    """With ``prefixed``, something may stand before the zip, as in one that extracts itself."""
    length = file.seek(0, os.SEEK_END)
    base = max(0, length - _END.size - 0xFFFF)
    tail = _read(file, base, length - base)
    found = max(0, len(tail) - _END.size + 4)
    while (found := tail.rfind(b"PK\5\6", 0, found)) >= 0:
        _, disk, count, size, start, _ = _END.unpack_from(tail, found)
        if (end := base + found) >= _LOCATOR.size + _END64.size:
            mark, end64 = _LOCATOR.unpack(_read(file, end - _LOCATOR.size, _LOCATOR.size))
            if mark == b"PK\6\7" and end64 + _END64.size <= end:
                _, disk, count, size, start = _END64.unpack(_read(file, end := end64, _END64.size))
        # Exactly, or a cut archive would pass for a zip that is stored inside it.
        if not disk and (start + size == end or (prefixed and size and start + size < end)):
            return Directory(end - size, end, count, end - size - start)
    raise BadArchive(_DAMAGED)


def members(file: IO[bytes], directory: Directory, memory: int) -> Iterator[Member]:
    encoding = cache(lambda: guess_encoding(_unmarked_names(file, directory)))
    for entry, raw_name, extras in _entries(file, directory):
        plain = raw_name.isascii() and _UNICODE_PATH not in extras
        name = raw_name.decode() if plain else _name(entry, raw_name, extras, encoding)
        yield _member(file, entry, name, raw_name, extras, memory)


def _unmarked_names(file: IO[bytes], directory: Directory) -> Iterator[bytes]:
    size = 0
    for entry, name, _ in _entries(file, directory):
        check_cancelled()
        if not (name.isascii() or entry.flags & _UTF8):
            yield name
            size += len(name)
            if size > _ENOUGH_NAMES:
                return


def _entries(file: IO[bytes], directory: Directory) -> Iterator[tuple[_Entry, bytes, dict[int, bytes]]]:
    """Each with its name and its extra fields."""
    start, end, claimed, shift = directory
    check_count(claimed)
    position, count, packed = start, 0, 0
    window, window_start, refill_at = b"", start, start  # a part of the directory
    while position < end:
        if position >= refill_at:
            window, window_start = _read(file, position, min(end - position, CHUNK + _LONGEST_ENTRY)), position
            refill_at = position + CHUNK
        name_at = position - window_start + _ENTRY.size
        if name_at > len(window):
            raise BadArchive(_DAMAGED)
        entry = _Entry._make(_ENTRY.unpack_from(window, position - window_start))
        position += _ENTRY.size + entry.name_size + entry.extra_size + entry.comment_size
        if entry.mark != b"PK\1\2" or position > end:
            raise BadArchive(_DAMAGED)
        extra_at = name_at + entry.name_size
        name = window[name_at:extra_at]
        extras = _extras(window[extra_at : extra_at + entry.extra_size]) if entry.extra_size else {}
        if _ZIP64 in extras:
            entry = _widened(entry, extras[_ZIP64])
        if shift:
            entry = entry._replace(offset=entry.offset + shift)
        count, packed = count + 1, packed + entry.packed
        if packed > start or entry.offset + entry.packed > start or entry.size >> 63:
            raise BadArchive("its members overlap, or its zip directory is damaged")
        yield entry, name, extras
    if (count - claimed) % 0x10000:  # some writers let the count wrap
        raise BadArchive(_DAMAGED)


def _extras(data: bytes) -> dict[int, bytes]:
    fields, start = {}, 0
    while start + 4 <= len(data):
        key, size = struct.unpack_from("<HH", data, start)
        start += 4 + size
        fields[key] = data[start - size : start]
    return fields


def _widened(entry: _Entry, zip64: bytes) -> _Entry:
    values = iter(struct.unpack_from(f"<{len(zip64) // 8}Q", zip64))
    size, packed, offset = (
        next(values, value) if value == 0xFFFFFFFF else value for value in (entry.size, entry.packed, entry.offset)
    )
    return entry._replace(size=size, packed=packed, offset=offset)


def _name(entry: _Entry, raw: bytes, extras: dict[int, bytes], encoding: Callable[[], str | None]) -> str:
    unicode_path = extras.get(_UNICODE_PATH, b"")
    if len(unicode_path) > 5 and unicode_path[:5] == struct.pack("<BI", 1, zlib.crc32(raw)):
        return decode_name(unicode_path[5:], None)
    return decode_name(raw, None if entry.flags & _UTF8 else encoding())


@lru_cache(maxsize=64)  # mktime reads the time zone's file each time
def _local_time(day: int, clock: int) -> float | None:
    with suppress(OverflowError, ValueError):
        return time.mktime(
            (1980 + (day >> 9), day >> 5 & 15, day & 31, clock >> 11, clock >> 5 & 63, clock % 32 * 2, 0, 0, -1)
        )
    return None


def _mtime(entry: _Entry, stamp: bytes) -> float:
    if len(stamp) >= 5 and stamp[0] & 1:
        return int.from_bytes(stamp[1:5], "little")
    return _local_time(entry.date, entry.time) or time.time()


def _member(
    file: IO[bytes], entry: _Entry, name: str, raw_name: bytes, extras: dict[int, bytes], memory: int
) -> Member:
    if entry.flags & _ENCRYPTED:
        raise refusal(name, "it is encrypted")
    if entry.method != _STORED and entry.method not in _CODECS:
        method = _OTHER_METHODS.get(entry.method, f"number {entry.method}")
        raise refusal(name, f"its compression method, {method}, is not supported")
    header = _read(file, entry.offset, _LOCAL.size + len(raw_name))
    mark, name_size, extra_size = _LOCAL.unpack_from(header)
    local_name = header[_LOCAL.size :]
    same_name = local_name == raw_name or local_name.replace(b"\\", b"/") == raw_name.replace(b"\\", b"/")
    if mark != b"PK\3\4" or name_size != len(raw_name) or not same_name:
        raise refusal(name, "its header is damaged")
    start = entry.offset + len(header) + extra_size
    chunks = _small_content(file, entry, start) or _content(file, entry, start, name, memory)
    mode = entry.attributes >> 16 if entry.system == _UNIX else 0
    member = Member(name, "file", mode, _mtime(entry, extras.get(_TIMESTAMP, b"")), entry.size, chunks)
    if name.endswith("/") or (not entry.size and (name.endswith("\\") or stat.S_ISDIR(mode))):
        member.kind = "folder"
    elif mode & _TYPE_BITS in (0, stat.S_IFREG):
        return member
    elif stat.S_ISLNK(mode):
        if entry.size > MAX_NAME:
            raise refusal(name, "the link is too long")
        member.kind, member.target = "symlink", b"".join(chunks).decode("utf-8", "surrogateescape")
    elif stat.S_ISCHR(mode) or stat.S_ISBLK(mode):  # not a pipe: that is how zip marks what it read from stdin
        member.kind = "special"
    return member


def _small_content(file: IO[bytes], entry: _Entry, start: int) -> tuple[bytes] | None:
    """A small, sound member in one step. None leaves it to ``_content``, which also explains any damage."""
    if entry.size > SMALL_MEMBER or entry.packed > SMALL_MEMBER or entry.method not in (_STORED, _DEFLATED):
        return None
    data = _read(file, start, entry.packed)
    if entry.method == _DEFLATED:
        inflater = zlib.decompressobj(-15)
        try:
            data = inflater.decompress(data, entry.size + 1)
        except zlib.error:
            return None
        if not inflater.eof or inflater.unused_data:
            return None
    return (data,) if len(data) == entry.size and zlib.crc32(data) == entry.crc else None


def _content(file: IO[bytes], entry: _Entry, start: int, name: str, memory: int) -> Iterator[bytes]:
    end, head = start + entry.packed, []
    if entry.method == _LZMA:  # rewritten as the header of a .lzma file
        length = b"\xff" * 8 if entry.flags & _HAS_END_MARK else entry.size.to_bytes(8, "little")
        head, start = [_read(file, start + 4, 5) + length], start + 9
    chunks: Iterator[bytes] = chain(head, (_read(file, at, min(CHUNK, end - at)) for at in range(start, end, CHUNK)))
    if entry.method != _STORED and entry.packed:
        chunks = decoded(chunks, Decoder(_CODECS[entry.method], memory))
    size = crc = 0
    for chunk in chunks:
        check_cancelled()
        size, crc = size + len(chunk), zlib.crc32(chunk, crc)
        if size > entry.size:
            break
        yield chunk
    if (size, crc) != (entry.size, entry.crc):
        raise refusal(name, "it is damaged: its size or CRC is wrong")
