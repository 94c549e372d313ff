"""Read a tar's members in one pass.

``tarfile`` keeps every member, loads extended headers of any size, takes a cut or a damaged header for the archive's
end, and spends longer on a header than a small file takes to write.
"""

from __future__ import annotations

import struct
import sys
from collections.abc import Callable, Iterator
from typing import TypeAlias
from zlib import adler32

from . import sparse
from .blocks import BLOCK, CUT_SHORT, Input, number
from .code_pages import decode_name, guess_encoding
from .member import SMALL_MEMBER, BadArchive, Kind, Member, Notes, refusal

TRAILING = "the bytes after its end are left out"
MAX_HEADER = 1 << 20

_NEEDS_UNICODE = sys.platform in ("win32", "darwin")  # elsewhere a name may be any bytes
_HEADER = struct.Struct("100s8s16x12s12s8sc100s8s80x155s12x")
_GNU_MAGIC = b"ustar  \0"
_GNU_FOLDER = b"D"  # with a list of its names, from GNU tar's incremental mode
_GNU_SPARSE = b"S"
_GNU_CONTINUED = b"M"
_KINDS: dict[bytes, Kind] = {  # any other is a file, as POSIX says
    b"0": "file",
    b"\0": "file",
    b"7": "file",
    b"1": "hardlink",
    b"2": "symlink",
    b"3": "special",
    b"4": "special",
    b"5": "folder",
    b"6": "special",
    _GNU_FOLDER: "folder",
}
_LONG = {b"L": "path", b"K": "linkpath"}
_PAX = (b"x", b"X")
_SPARSE_PAIR = (f"{sparse.PREFIX}offset", f"{sparse.PREFIX}numbytes")
_KEYS = {"path", "linkpath", "size", "mtime"}
_KEYS |= {sparse.PREFIX + key for key in ("major", "minor", "name", "size", "realsize", "map")}
_NOT_MEMBERS = {*_LONG, *_PAX, b"g", b"V"}  # the last two are about the whole archive

_Header: TypeAlias = tuple[bytes, Member]
"""The type flag, and the fields."""


def _text(field: bytes) -> str:
    raw = field.partition(b"\0")[0]
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return decode_name(raw, guess_encoding([raw])) if _NEEDS_UNICODE else raw.decode("utf-8", "surrogateescape")


def _parse(block: bytes) -> _Header | None:
    """None unless ``block`` is an undamaged header."""
    try:
        name, mode, size, mtime, checksum, flag, target, magic, prefix = _HEADER.unpack(block)
        member = Member(_text(name), _KINDS.get(flag, "file"), number(mode), number(mtime), number(size))
        stated = number(checksum)
    except (struct.error, ValueError):
        return None
    # Adler-32's low half is 1 more than the sum of up to 256 bytes, and far quicker than sum().
    total = (adler32(block[:256]) & 0xFFFF) + (adler32(block[256:]) & 0xFFFF) - 2
    total += 256 - sum(checksum)  # the checksum's own field counts as spaces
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


def members(chunks: Iterator[bytes], is_whole: Callable[[], bool], notes: Notes) -> Iterator[Member]:
    """Reads on past the end marker, so that a codec's checksum is checked and joined archives lose nothing.

    ``is_whole`` is asked at the end of the input, if the tar itself does not show that nothing was cut off.
    """
    source, problem = Input(chunks), "it is no zip or tar archive"
    extended: dict[str, str] = {}
    blank, begun = 0, False  # the zero bytes since the last member, and whether there was one
    while block := source.read_block():
        if not block[0] and not block.strip(b"\0") and not extended:
            blank += len(block)
            continue
        header = _parse(block)
        if header is None:
            if begun and blank and _skip_trailing(source, block) and (blank >= 2 * BLOCK or is_whole()):
                notes.add(TRAILING)
                return
            raise BadArchive(problem if len(block) == BLOCK or blank else CUT_SHORT)
        blank, begun, problem = 0, True, "a tar header in it is damaged"
        flag, member = header
        if flag in _NOT_MEMBERS:
            size = member.size
            extended.update(_extended_header(source, flag, size))
        else:
            if extended or flag not in _KINDS or member.size >> 63:
                _extend_and_check(member, flag, extended)
            size = member.size if member.kind == "file" or flag == _GNU_FOLDER else 0
            if flag == _GNU_SPARSE or ("sparse" in extended and member.kind == "file"):
                sparse.expand(member, source, block if flag == _GNU_SPARSE else None, extended)
            else:
                member.chunks = (source.read(size),) if size <= SMALL_MEMBER else source.pieces(size)
            extended = {}
            yield member
            for _ in member.chunks:
                pass
        source.read_block(-size % BLOCK)
    if blank < BLOCK and (extended or not begun):
        raise BadArchive(CUT_SHORT)
    if blank < BLOCK and not is_whole():
        raise BadArchive("it has no end marker, so it may be cut short (if it is whole, give its checksum)")


def _skip_trailing(source: Input, block: bytes) -> bool:
    """Read to the end. False if there is a header on the way: then this is damage, with members behind it."""
    while block:
        if block[257:262] == b"ustar":
            return False
        block = source.read_block()
    return True


def _extended_header(source: Input, flag: bytes, size: int) -> dict[str, str]:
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
    pairs: list[str] = []
    while start < len(data) and data[start]:
        digits = data[start : start + 12].partition(b" ")[0]
        end = start + int(digits) if digits.isdigit() else start
        record = data[start + len(digits) + 1 : end]
        if end > len(data) or not record.endswith(b"\n"):
            raise BadArchive("a pax header in it is damaged")
        raw_key, _, raw_value = record[:-1].partition(b"=")
        key = raw_key.decode("ascii", "replace")
        if key in _SPARSE_PAIR:  # form 0.0 repeats these, where 0.1 has one list
            pairs.append(_text(raw_value))
        elif raw_value and key in _KEYS:
            yield key, _text(raw_value)
            if key.startswith(sparse.PREFIX):
                yield "sparse", key
        start = end
    if pairs:
        yield f"{sparse.PREFIX}map", ",".join(pairs)


def _extend_and_check(member: Member, flag: bytes, extended: dict[str, str]) -> None:
    member.name = extended.get("path", member.name)
    member.target = extended.get("linkpath", member.target)
    if flag == _GNU_CONTINUED:
        raise refusal(member.name, "it continues a file from another volume")
    try:
        member.size = int(extended.get("size", member.size))
        member.mtime = float(extended.get("mtime", member.mtime))
    except ValueError:
        raise refusal(member.name, "its header is damaged") from None
    if not 0 <= member.size < 1 << 63:
        raise refusal(member.name, "its header is damaged")
