"""Read a tar's members in one pass.

``tarfile`` keeps every member, loads extended headers of any size, takes a cut or a damaged header for the archive's
end, and spends longer on a header than a small file takes to write.
"""

from __future__ import annotations

import struct
import sys
from collections.abc import Iterator
from typing import TypeAlias

from ..._core.threads.stop import check_cancelled
from .member import SMALL_MEMBER, BadArchive, Kind, Member, refusal

BLOCK = 512
MAX_HEADER = 1 << 20

_ERRORS = "replace" if sys.platform == "win32" else "surrogateescape"
_HEADER = struct.Struct("100s8s16x12s12s8sc100s8s80x155s12x")
_GNU_MAGIC = b"ustar  \0"
_GNU_FOLDER = b"D"  # with a list of its names, from GNU tar's incremental mode
_GNU_SPARSE = b"S"
_KINDS: dict[bytes, Kind] = {
    b"0": "file",
    b"\0": "file",
    b"7": "file",
    b"1": "hardlink",
    b"2": "symlink",
    b"5": "folder",
    _GNU_FOLDER: "folder",
}
_LONG = {b"L": "path", b"K": "linkpath"}
_PAX = (b"x", b"X")
_NOT_MEMBERS = {*_LONG, *_PAX, b"g", b"V"}  # the last two are about the whole archive

_Header: TypeAlias = tuple[bytes, Member]
"""The type flag, and the fields."""


class _Input:
    """A stream of chunks, read in other sizes."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._chunk = b""
        self._position = 0

    def has_more(self) -> bool:
        if self._position == len(self._chunk):
            check_cancelled()
            self._chunk, self._position = next(self._chunks, b""), 0
        return bool(self._chunk)

    def pieces(self, size: int) -> Iterator[bytes]:
        while size:
            if not self.has_more():
                raise BadArchive("it is cut short, or is no zip or tar archive")
            piece = self._chunk[self._position : self._position + size]
            self._position += len(piece)
            size -= len(piece)
            yield piece

    def read(self, size: int) -> bytes:
        start, end = self._position, self._position + size
        if end > len(self._chunk):
            return b"".join(self.pieces(size))
        self._position = end
        return self._chunk[start:end]

    def read_padding(self) -> bytes:
        """A block, or less at the end: what follows the end marker may have any length."""
        block = b""
        while len(block) < BLOCK and self.has_more():
            block += next(self.pieces(BLOCK - len(block)))
        return block


def _number(field: bytes) -> int:
    if field[0] == 0x80:  # base 256, for what octal cannot hold
        return int.from_bytes(field[1:])
    if field[0] == 0xFF:
        return int.from_bytes(field, signed=True)
    return int(field.partition(b"\0")[0].strip() or b"0", 8)


def _text(field: bytes) -> str:
    return field.partition(b"\0")[0].decode("utf-8", _ERRORS)


def _parse(block: bytes) -> _Header | None:
    """None unless ``block`` is an undamaged header."""
    try:
        name, mode, size, mtime, checksum, flag, target, magic, prefix = _HEADER.unpack(block)
        member = Member(_text(name), _KINDS.get(flag, "file"), _number(mode), _number(mtime), _number(size))
        stated = _number(checksum)
    except (struct.error, ValueError):
        return None
    total = sum(block) - sum(checksum) + 256  # the checksum's own field counts as spaces
    if stated != total and stated != total - 256 * sum(byte > 127 for byte in block):  # some tars add signed bytes
        return None
    if flag == b"\0" and member.name.endswith("/"):  # the oldest format has no flag for a folder
        member.kind = "folder"
    if prefix[0] and magic != _GNU_MAGIC:  # GNU tar keeps times there
        member.name = f"{_text(prefix)}/{member.name}"
    if target[0]:
        member.target = _text(target)
    return (flag, member) if member.size >= 0 else None


def is_header(block: bytes) -> bool:
    return _parse(block) is not None


def members(chunks: Iterator[bytes]) -> Iterator[Member]:
    """Reads on past the end marker, so that a codec's checksum is checked and joined archives lose nothing."""
    source, ended, problem = _Input(chunks), False, "it is no zip or tar archive"
    extended: dict[str, str] = {}
    while block := source.read_padding() if ended else source.read(BLOCK):
        ended = not block[0] and not block.strip(b"\0") and not extended
        if ended:
            continue
        header = _parse(block)
        if header is None:
            raise BadArchive(problem)
        problem = "a tar header in it is damaged"
        flag, member = header
        if flag in _NOT_MEMBERS:
            size = member.size
            extended.update(_extended_header(source, flag, size))
        else:
            if extended or flag not in _KINDS or member.size >> 63:
                _extend_and_check(member, flag, extended)
                extended = {}
            size = member.size if member.kind == "file" or flag == _GNU_FOLDER else 0
            member.chunks = (source.read(size),) if size <= SMALL_MEMBER else source.pieces(size)
            yield member
            for _ in member.chunks:
                pass
        source.read(-size % BLOCK)


def _extended_header(source: _Input, flag: bytes, size: int) -> dict[str, str]:
    """The fields that it sets for the next member."""
    if size > MAX_HEADER:
        raise BadArchive(f"a tar header in it is longer than the limit of {MAX_HEADER >> 20} MiB")
    data = source.read(size)
    if flag in _LONG:
        return {_LONG[flag]: _text(data)}
    return dict(_pax_records(data)) if flag in _PAX else {}


def _pax_records(data: bytes) -> Iterator[tuple[str, str]]:
    """The ones that we use, of records that read ``LENGTH KEY=VALUE\\n``."""
    start = 0
    while start < len(data) and data[start]:
        digits = data[start : start + 12].partition(b" ")[0]
        end = start + int(digits) if digits.isdigit() else start
        record = data[start + len(digits) + 1 : end]
        if end > len(data) or not record.endswith(b"\n"):
            raise BadArchive("a pax header in it is damaged")
        key, _, value = record[:-1].decode("utf-8", _ERRORS).partition("=")
        if key.startswith("GNU.sparse."):
            yield "sparse", key
        elif value and key in ("path", "linkpath", "size", "mtime"):
            yield key, value
        start = end


def _extend_and_check(member: Member, flag: bytes, extended: dict[str, str]) -> None:
    member.name = extended.get("path", member.name)
    member.target = extended.get("linkpath", member.target)
    if "sparse" in extended or flag == _GNU_SPARSE:
        raise refusal(member.name, "it is stored as a sparse file")
    if flag not in _KINDS:
        raise refusal(member.name, "it is a device, a pipe or another special file")
    try:
        member.size = int(extended.get("size", member.size))
        member.mtime = float(extended.get("mtime", member.mtime))
    except ValueError:
        raise refusal(member.name, "its header is damaged") from None
    if not 0 <= member.size < 1 << 63:
        raise refusal(member.name, "its header is damaged")
