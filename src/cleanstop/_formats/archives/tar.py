"""A tar's members, in one pass.

``tarfile`` parses single headers only. Its reader keeps every member, loads extended headers of any size, and
takes a cut or a damaged header for the archive's end.
"""

from __future__ import annotations

import sys
import tarfile
from collections.abc import Iterator

from ..._core.threads.stop import check_cancelled
from .member import BadArchive, Kind, Member, refusal

BLOCK = 512
MAX_HEADER = 1 << 20

_ERRORS = "replace" if sys.platform == "win32" else "surrogateescape"
_KINDS: dict[bytes, Kind] = {
    tarfile.REGTYPE: "file",
    tarfile.AREGTYPE: "file",
    tarfile.CONTTYPE: "file",
    tarfile.DIRTYPE: "folder",
    b"D": "folder",  # with a list of its names, from GNU tar's incremental mode
    tarfile.SYMTYPE: "symlink",
    tarfile.LNKTYPE: "hardlink",
}
_LONG = {tarfile.GNUTYPE_LONGNAME: "path", tarfile.GNUTYPE_LONGLINK: "linkpath"}
_PAX = (tarfile.XHDTYPE, tarfile.SOLARIS_XHDTYPE)
_ABOUT_THE_ARCHIVE = (tarfile.XGLTYPE, b"V")


class _Input:
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._held = memoryview(b"")

    def more(self) -> bool:
        check_cancelled()
        self._held = self._held or memoryview(next(self._chunks, b""))
        return bool(self._held)

    def pieces(self, size: int) -> Iterator[memoryview]:
        while size:
            if not self.more():
                raise BadArchive("it is cut short, or is no zip or tar archive")
            piece, self._held = self._held[:size], self._held[size:]
            size -= len(piece)
            yield piece

    def read(self, size: int) -> bytes:
        return b"".join(self.pieces(size))


def _parse(block: bytes) -> tarfile.TarInfo | None:
    try:
        info = tarfile.TarInfo.frombuf(block, "utf-8", _ERRORS)
    except tarfile.HeaderError:
        return None
    if block[257:265] == tarfile.GNU_MAGIC:  # it may hold times where tarfile looks for the start of the name
        info.name = block[:100].partition(b"\0")[0].decode("utf-8", _ERRORS)
    return info if info.size >= 0 else None


def is_header(block: bytes) -> bool:
    return _parse(block) is not None


def members(chunks: Iterator[bytes]) -> Iterator[Member]:
    """Reads on past the end marker, so that a codec's checksum is checked and joined archives lose nothing."""
    source, ended, problem = _Input(chunks), False, "it is no zip or tar archive"
    extended: dict[str, str] = {}
    while not ended or source.more():
        block = b""
        while len(block) < BLOCK and (not ended or source.more()):  # the padding may have any length
            block += next(source.pieces(BLOCK - len(block)))
        if ended := block.count(0) == len(block) and not extended:
            continue
        if (info := _parse(block)) is None:
            raise BadArchive(problem)
        size, problem = info.size, "a tar header in it is damaged"
        if info.type in (*_LONG, *_PAX, *_ABOUT_THE_ARCHIVE):
            if size > MAX_HEADER:
                raise BadArchive(f"a tar header in it is longer than the limit of {MAX_HEADER >> 20} MiB")
            data = source.read(size)
            if info.type in _LONG:
                extended[_LONG[info.type]] = data.partition(b"\0")[0].decode("utf-8", _ERRORS)
            elif info.type in _PAX:
                extended.update(_pax_records(data))
        else:
            member, extended = _member(info, extended), {}
            size = member.size if member.kind == "file" or info.type == b"D" else 0
            member.chunks = source.pieces(size)
            yield member
            for _ in member.chunks:
                pass
        source.read(-size % BLOCK)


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


def _member(info: tarfile.TarInfo, extended: dict[str, str]) -> Member:
    name = extended.get("path", info.name)
    if "sparse" in extended or info.type == tarfile.GNUTYPE_SPARSE:
        raise refusal(name, "it is stored as a sparse file")
    if (kind := _KINDS.get(info.type)) is None:
        raise refusal(name, "it is a device, a pipe or another special file")
    try:
        size, mtime = int(extended.get("size", info.size)), float(extended.get("mtime", info.mtime))
    except ValueError:
        size, mtime = -1, 0
    if not 0 <= size < 1 << 63:
        raise refusal(name, "its header is damaged")
    return Member(name, kind, info.mode, mtime, size, target=extended.get("linkpath", info.linkname))
