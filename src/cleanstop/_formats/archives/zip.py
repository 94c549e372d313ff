"""A zip's members. ``zipfile`` reads the directory; we read the content.

It would inflate bz2 and lzma without a bound: hundreds of MiB for a zip of a few hundred bytes.
"""

from __future__ import annotations

import stat
import struct
import time
import zipfile
import zlib
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain
from typing import IO
from zipfile import ZIP_BZIP2, ZIP_DEFLATED, ZIP_LZMA, ZIP_STORED, ZipInfo

from ..._core.threads import check_cancelled
from ..codecs import Decoder
from .member import CHUNK, MAX_NAME, SMALL_MEMBER, BadArchive, LegacyNames, Member, check_count, decoded, refusal

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # mark, the name's length, the extra fields' length
_END = struct.Struct("<4xH4xH4xI")  # disk, entries, the directory's offset
_END64 = struct.Struct("<16xI12xQ8xQ")  # the same
_DIRECTORY_ENTRY_SIZE = 46  # without the name, extra fields and comment

# Systems that a member can be made on.
_UNIX = 3
_MACOS = 19
# Flags.
_ENCRYPTED = 0x1
_LZMA_HAS_END_MARK = 0x2
_UTF8 = 0x800
# Extra fields.
_UNICODE_PATH = 0x7075
_TIMESTAMP = 0x5455

_CODECS = {
    ZIP_DEFLATED: "raw deflate",
    9: "deflate64",
    ZIP_BZIP2: "bz2",
    ZIP_LZMA: "xz",
    20: "zstd",
    93: "zstd",
    95: "xz",
}
_OTHER_METHODS = {1: "Shrink", 6: "Implode", 94: "MP3", 96: "JPEG", 97: "WavPack", 98: "PPMd"}
_OTHER_METHODS |= dict.fromkeys(range(2, 6), "Reduce")
_DAMAGED = "its zip directory is damaged or missing, as when the file is cut short or is one part of several"


class _CountedList(list[ZipInfo]):
    def append(self, info: ZipInfo) -> None:
        check_cancelled()
        check_count(len(self) + 1)
        super().append(info)


class _StoppableZipFile(zipfile.ZipFile):
    """A large directory takes seconds to read, so each entry is a chance to stop."""

    def _RealGetContents(self) -> None:
        self.filelist = _CountedList()
        super()._RealGetContents()  # type: ignore[misc]


def read_directory(file: IO[bytes], *, prefixed: bool = False) -> list[ZipInfo]:
    """With ``prefixed``, something may stand before the zip, as in one that extracts itself."""
    try:
        with _StoppableZipFile(file) as archive:
            directory = archive.infolist()
            start = archive.start_dir
    except UnicodeDecodeError:
        raise BadArchive("a name in it is marked as UTF-8, and is not") from None
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError, struct.error):
        raise BadArchive(_DAMAGED) from None

    # zipfile does not compare what it found with the record that follows the directory.
    size = sum(_DIRECTORY_ENTRY_SIZE + len(_raw_name(info)) + len(info.extra) + len(info.comment) for info in directory)
    record = _END64 if _read(file, start + size, 4) == b"PK\6\6" else _END
    disk, count, stated_start = record.unpack(_read(file, start + size, record.size))
    if disk or (len(directory) - count) % 0x10000:  # some writers let the count wrap
        raise BadArchive(_DAMAGED)
    # A cut archive must not pass for a zip that is stored inside it.
    if stated_start != start and not (prefixed and directory and stated_start < start):
        raise BadArchive(_DAMAGED)

    overlap = sum(info.compress_size for info in directory) > start
    if overlap or any(not 0 <= info.header_offset <= start - info.compress_size for info in directory):
        raise BadArchive("its members overlap, or its zip directory is damaged")
    return directory


def members(file: IO[bytes], directory: list[ZipInfo], legacy_names: LegacyNames, memory: int) -> Iterator[Member]:
    for info in directory:
        raw_name = _raw_name(info)
        extras = _extra_fields(info.extra) if info.extra else {}
        name = _name(info, raw_name, extras, legacy_names)
        start = _content_start(file, info, name, raw_name)
        chunks = _small_content(file, info, start) or _content(file, info, start, name, memory)
        mode = info.external_attr >> 16 if info.create_system == _UNIX else 0
        member = Member(name, "file", mode, _mtime(info, extras), info.file_size, chunks)
        if name.endswith("/") or (not info.file_size and (name.endswith("\\") or stat.S_ISDIR(mode))):
            member.kind = "folder"
        elif stat.S_ISLNK(mode):
            if info.file_size > MAX_NAME:
                raise refusal(name, "the link is too long")
            member.kind = "symlink"
            member.target = b"".join(chunks).decode("utf-8", "surrogateescape")
        elif stat.S_ISCHR(mode) or stat.S_ISBLK(mode):  # not a pipe: that is how zip marks what it read from stdin
            member.kind = "special"
        yield member


def _read(file: IO[bytes], offset: int, size: int) -> bytes:
    file.seek(offset)
    data = file.read(size)
    if len(data) != size:
        raise BadArchive(_DAMAGED)
    return data


def _raw_name(info: ZipInfo) -> bytes:
    """Undo ``zipfile``'s decoding. Code page 437 has a character for every byte, so nothing was lost."""
    name = info.orig_filename
    return name.encode() if name.isascii() or info.flag_bits & _UTF8 else name.encode("cp437")


def _extra_fields(data: bytes) -> dict[int, bytes]:
    fields = {}
    start = 0
    while start + 4 <= len(data):
        key, size = struct.unpack_from("<HH", data, start)
        start += 4 + size
        fields[key] = data[start - size : start]
    return fields


def _name(info: ZipInfo, raw: bytes, extras: dict[int, bytes], legacy_names: LegacyNames) -> str:
    # Some writers add the name in UTF-8, with a CRC that shows whether the plain name has been changed since.
    unicode_path = extras.get(_UNICODE_PATH, b"")
    if len(unicode_path) > 5 and unicode_path[:5] == struct.pack("<BI", 1, zlib.crc32(raw)):
        return legacy_names.utf8_or_legacy(unicode_path[5:])
    if raw.isascii() or info.flag_bits & _UTF8:
        return info.orig_filename
    if info.create_system in (_UNIX, _MACOS):
        return legacy_names.utf8_or_legacy(raw)
    return legacy_names.decode(raw)


def _mtime(info: ZipInfo, extras: dict[int, bytes]) -> float:
    stamp = extras.get(_TIMESTAMP, b"")
    if len(stamp) >= 5 and stamp[0] & 1:
        return int.from_bytes(stamp[1:5], "little")
    return _local_time(info.date_time) or time.time()


@lru_cache(maxsize=64)  # mktime reads the time zone's file each time
def _local_time(date_time: tuple[int, int, int, int, int, int]) -> float | None:
    try:
        return time.mktime((*date_time, 0, 0, -1))
    except (OverflowError, ValueError):
        return None


def _content_start(file: IO[bytes], info: ZipInfo, name: str, raw_name: bytes) -> int:
    """Where a member's bytes begin. Refuses one that cannot be read, or whose two headers disagree."""
    if info.flag_bits & _ENCRYPTED:
        raise refusal(name, "it is encrypted")
    if info.compress_type != ZIP_STORED and info.compress_type not in _CODECS:
        method = _OTHER_METHODS.get(info.compress_type, f"number {info.compress_type}")
        raise refusal(name, f"its compression method, {method}, is not supported")
    header = _read(file, info.header_offset, _LOCAL_HEADER.size + len(raw_name))
    mark, name_size, extra_size = _LOCAL_HEADER.unpack_from(header)
    local_name = header[_LOCAL_HEADER.size :]
    same_name = local_name == raw_name or local_name.replace(b"\\", b"/") == raw_name.replace(b"\\", b"/")
    if mark != b"PK\3\4" or name_size != len(raw_name) or not same_name or info.file_size >= 1 << 63:
        raise refusal(name, "its header is damaged")
    start: int = info.header_offset + len(header) + extra_size
    return start


def _small_content(file: IO[bytes], info: ZipInfo, start: int) -> tuple[bytes] | None:
    """A small, sound member in one step. None leaves it to ``_content``, which also explains any damage."""
    if info.file_size > SMALL_MEMBER or info.compress_size > SMALL_MEMBER:
        return None
    if info.compress_type not in (ZIP_STORED, ZIP_DEFLATED):
        return None
    data = _read(file, start, info.compress_size)
    if info.compress_type == ZIP_DEFLATED:
        inflater = zlib.decompressobj(-15)
        try:
            data = inflater.decompress(data, info.file_size + 1)
        except zlib.error:
            return None
        if not inflater.eof or inflater.unused_data:
            return None
    return (data,) if len(data) == info.file_size and zlib.crc32(data) == info.CRC else None


def _content(file: IO[bytes], info: ZipInfo, start: int, name: str, memory: int) -> Iterator[bytes]:
    end = start + info.compress_size
    head = []
    if info.compress_type == ZIP_LZMA:  # its header is rewritten as that of a .lzma file, which the decoder reads
        length = b"\xff" * 8 if info.flag_bits & _LZMA_HAS_END_MARK else info.file_size.to_bytes(8, "little")
        head = [_read(file, start + 4, 5) + length]
        start += 9
    chunks: Iterator[bytes] = chain(head, (_read(file, at, min(CHUNK, end - at)) for at in range(start, end, CHUNK)))
    if info.compress_type != ZIP_STORED and info.compress_size:
        chunks = decoded(chunks, Decoder(_CODECS[info.compress_type], memory))
    size = crc = 0
    for chunk in chunks:
        check_cancelled()
        size += len(chunk)
        if size > info.file_size:  # before it is written: only the stated size was counted against the quota
            break
        crc = zlib.crc32(chunk, crc)
        yield chunk
    if size != info.file_size or crc != info.CRC:
        raise refusal(name, "it is damaged: its size or CRC is wrong")
