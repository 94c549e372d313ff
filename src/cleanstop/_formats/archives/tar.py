"""Read a tar's members in one pass, with ``tarfile`` parsing all but the plainest headers.

The loop over the members is ours, because ``TarFile.next`` keeps every member, and takes a cut or damaged header for
the archive's end.
"""

from __future__ import annotations

import io
import re
import sys
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ..._core.threads import check_cancelled
from .member import SMALL_MEMBER, BadArchive, Kind, LegacyNames, Member, Notes, refusal

BLOCK = tarfile.BLOCKSIZE
TRAILING = "the bytes after its end are left out"

_MAX_EXTENDED_HEADER = 1 << 20
_MAX_HEADERS = 8 << 20  # all that stands before one member's content, a sparse map included
_CUT_SHORT = "it is cut short, or is no zip or tar archive"
_DAMAGED = "a tar header in it is damaged"
_NEEDS_UNICODE = sys.platform in ("win32", "darwin")  # elsewhere a name may be any bytes

_GNU_FOLDER = b"D"  # with a list of its names as content, from GNU tar's incremental mode
_GNU_CONTINUED = b"M"
_ABOUT_THE_ARCHIVE = (tarfile.XGLTYPE, b"V")  # a global header, and a volume's label
_PAX = (tarfile.XHDTYPE, tarfile.SOLARIS_XHDTYPE)
_EXTENDED = (*_PAX, tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK)
_ORDINARY_HEADER = re.compile(
    rb"(?P<name>.{100})(?P<mode>[0-7]{6}[0-7 ])[ \0].{16}(?P<size>[0-7]{11})[ \0](?P<mtime>[0-7]{11})[ \0]"
    rb"(?P<checksum>[0-7]{6})[ \0]{2}(?P<type>.).{188}\0.{166}",  # that NUL: the name has no prefix
    re.DOTALL,
)
_PAX_TIMES = re.compile(rb"(?:\d+ (?:mtime=(?P<mtime>\d+\.?\d*)|[ac]time=[\d.]+)\n)+")
_KINDS: dict[bytes, Kind] = {  # any other is a file, as POSIX says
    tarfile.LNKTYPE: "hardlink",
    tarfile.SYMTYPE: "symlink",
    tarfile.CHRTYPE: "special",
    tarfile.BLKTYPE: "special",
    tarfile.FIFOTYPE: "special",
    tarfile.DIRTYPE: "folder",
    _GNU_FOLDER: "folder",
}


class TarStream:
    """Chunks of bytes as a file that only reads forward."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self.last_read = b""
        self.header_limit = 0  # the position that ``read`` may not pass
        self._chunks = chunks
        self._buffer = b""
        self._buffer_start = 0
        self._offset = 0  # in the buffer

    def tell(self) -> int:
        return self._buffer_start + self._offset

    def peek(self, size: int) -> bytes:
        """The next ``size`` bytes, or fewer at the end."""
        while self._offset + size > len(self._buffer):
            check_cancelled()
            chunk = next(self._chunks, b"")
            if not chunk:
                break
            self._buffer = self._buffer[self._offset :] + chunk
            self._buffer_start += self._offset
            self._offset = 0
        return self._buffer[self._offset : self._offset + size]

    def take(self, size: int) -> bytes:
        """The next ``size`` bytes, or fewer at the end, and move past them."""
        data = self.peek(size)
        self._offset += len(data)
        return data

    def read(self, size: int) -> bytes:
        """Exactly ``size`` bytes of headers. This is what ``tarfile`` calls."""
        self.last_read = self.take(size)
        if len(self.last_read) < size:
            raise BadArchive(_CUT_SHORT)
        if self._buffer_start + self._offset > self.header_limit:
            raise BadArchive(f"a member's headers and sparse map are longer than the limit of {_MAX_HEADERS >> 20} MiB")
        return self.last_read

    def content(self, size: int) -> Iterator[bytes]:
        """Exactly ``size`` bytes, in the pieces in which they come, so that nothing is copied to join them."""
        while size:
            if not self.peek(1):
                raise BadArchive(_CUT_SHORT)
            piece = self.take(min(size, len(self._buffer) - self._offset))
            size -= len(piece)
            yield piece


class _Header(tarfile.TarInfo):
    """Checks each header block before ``tarfile`` acts on it."""

    stored_size: int  # ``size`` becomes that of the whole file, if it is sparse
    block_end: int

    def _proc_member(self, archive: Any) -> tarfile.TarInfo:  # the hook that tarfile's source offers to subclasses
        stream: TarStream = archive.fileobj
        if self.size < 0:
            raise BadArchive(_DAMAGED)
        self.stored_size = self.size
        self.block_end = stream.tell()
        if self.type in _ABOUT_THE_ARCHIVE:
            return self  # or tarfile would gather global headers without a bound
        if self.type in _EXTENDED:
            if self.size > _MAX_EXTENDED_HEADER:
                raise BadArchive(f"a tar header in it is longer than the limit of {_MAX_EXTENDED_HEADER >> 20} MiB")
            if self.type in _PAX:
                _check_pax_records(stream.peek(self.size), self.size)
        block = stream.last_read
        if block[345] and block[257:263] == b"ustar ":  # GNU tar keeps a time where tarfile reads a name's prefix
            self.name = block[:100].partition(b"\0")[0].decode("utf-8", "surrogateescape")
        header: tarfile.TarInfo = super()._proc_member(archive)  # type: ignore[misc]
        return header


def _check_pax_records(data: bytes, size: int) -> None:
    """Each reads ``LENGTH KEY=VALUE\\n``.

    Before Python 3.11.10 and 3.12.6, ``tarfile`` passes over a damaged one, and takes hours over a long run of digits.
    """
    if len(data) < size:
        raise BadArchive(_CUT_SHORT)
    start = 0
    while start < size and data[start]:
        length = int(data[start : start + 12].partition(b" ")[0])
        start += length
        if length <= 0 or data[start - 1 : start] != b"\n":
            raise BadArchive(_DAMAGED)
    if size > BLOCK and re.search(rb"(?<!\d)\d{512}", data):
        raise BadArchive(_DAMAGED)


def is_header(block: bytes) -> bool:
    try:
        tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return False
    return True


def members(
    chunks: Iterator[bytes], is_whole: Callable[[], bool], legacy_names: LegacyNames, notes: Notes
) -> Iterator[Member]:
    """Reads on past the end marker, so that a codec's checksum is checked and joined archives lose nothing.

    ``is_whole`` is asked at the end of the input, if the tar itself does not show that nothing was cut off.
    """
    stream = TarStream(chunks)
    # A TarFile reads its first member as it opens, so it is opened on an empty tar.
    archive: Any = tarfile.TarFile(fileobj=io.BytesIO(bytes(BLOCK)), tarinfo=_Header, encoding="utf-8")
    archive.fileobj = stream
    begun = False
    zeros = 0  # bytes since the last member
    while block := stream.peek(BLOCK):
        if not block[0] and not block.strip(b"\0"):
            zeros += len(stream.take(BLOCK))
            continue
        if (zeros or not begun) and not is_header(block):
            if not begun:
                raise BadArchive("it is no zip or tar archive" if len(block) == BLOCK else _CUT_SHORT)
            if _holds_a_header(stream) or (zeros < 2 * BLOCK and not is_whole()):
                raise BadArchive(_DAMAGED)
            notes.add(TRAILING)
            return
        begun = True
        zeros = 0
        member = _ordinary_file(block, stream)
        if member:
            yield member
        else:
            header = _read_header(archive, stream)
            member = _member(header, stream, legacy_names)
            if header.type not in _ABOUT_THE_ARCHIVE:
                yield member
        for _ in member.chunks:  # whatever the caller had no use for
            pass
        stream.take(-stream.tell() % BLOCK)
    if zeros < BLOCK and not begun:
        raise BadArchive(_CUT_SHORT)
    if zeros < BLOCK and not is_whole():
        raise BadArchive("it has no end marker, so it may be cut short (if it is whole, give its checksum)")


def _holds_a_header(stream: TarStream) -> bool:
    """Read to the end. A header on the way means that this is damage with members behind it, not a trailer."""
    return any(block[257:262] == b"ustar" for block in iter(lambda: stream.take(BLOCK), b""))


def _ordinary_file(block: bytes, stream: TarStream) -> Member | None:
    """The next member, if it is a file with a short ASCII name. None leaves it to ``tarfile``, as does any damage.

    Most members are such, and ``tarfile`` would double the time that an archive of small files takes.
    """
    header = _ordinary_header(block)
    header_size = BLOCK
    times = None
    if header and header["type"] == b"x" and int(header["size"], 8) <= BLOCK:  # pax, perhaps only for exact times
        header_size = 3 * BLOCK
        blocks = stream.peek(header_size)
        times = _PAX_TIMES.fullmatch(blocks, BLOCK, BLOCK + int(header["size"], 8))
        header = _ordinary_header(blocks[2 * BLOCK :]) if times else None
    if not header or header["type"] != b"0":
        return None
    stream.take(header_size)
    name = header["name"].partition(b"\0")[0].decode()
    size = int(header["size"], 8)
    mtime = float(times["mtime"]) if times and times["mtime"] else int(header["mtime"], 8)
    return Member(name, "file", int(header["mode"], 8), mtime, size, _content(stream, size))


def _ordinary_header(block: bytes) -> re.Match[bytes] | None:
    header = _ORDINARY_HEADER.fullmatch(block) if block.isascii() else None
    # The checksum is the sum of the bytes, its own counted as spaces. Adler-32's low half is 1 more than such a sum.
    total = (zlib.adler32(block) & 0xFFFF) - 1 - sum(block[148:156]) + 8 * ord(" ")
    return header if header and int(header["checksum"], 8) == total else None


def _read_header(archive: tarfile.TarFile, stream: TarStream) -> _Header:
    stream.header_limit = stream.tell() + _MAX_HEADERS
    try:
        header = _Header.fromtarfile(archive)
        if "size" in header.pax_headers:  # tarfile reads a damaged one as 0
            header.stored_size = int(header.pax_headers["size"])
    except (tarfile.HeaderError, ValueError, RecursionError):  # it recurses for each extended header in a row
        raise BadArchive(_DAMAGED) from None
    if not 0 <= header.stored_size < 1 << 63:
        raise BadArchive(_DAMAGED)
    return header


def _member(header: _Header, stream: TarStream, legacy_names: LegacyNames) -> Member:
    name = header.pax_headers.get("GNU.sparse.name", header.name)  # tarfile may prefer the stand-in for a long name
    member = Member(name, _KINDS.get(header.type, "file"), header.mode, header.mtime, target=header.linkname)
    if _NEEDS_UNICODE or legacy_names.encoding:
        member.name = _as_unicode(member.name, legacy_names)
        member.target = _as_unicode(member.target, legacy_names)
    if member.kind == "folder":
        member.name += "/"  # tarfile took it off; it shows that a backslash before it is part of the name
    if header.type == _GNU_CONTINUED:
        raise refusal(name, "it continues a file from another volume")
    if member.kind != "file" and header.type != _GNU_FOLDER:
        return member  # no content follows, whatever size it states
    if header.sparse is not None:
        member.size, member.chunks = _sparse_file(header, stream)
    elif "GNU.sparse.major" in header.pax_headers:
        raise refusal(name, "it is a sparse file of an unknown version")
    else:
        member.size = header.stored_size
        member.chunks = _content(stream, member.size)
    return member


def _content(stream: TarStream, size: int) -> Iterable[bytes]:
    if size > SMALL_MEMBER:
        return stream.content(size)
    data = stream.take(size)
    if len(data) < size:
        raise BadArchive(_CUT_SHORT)
    return (data,)


def _as_unicode(name: str, legacy_names: LegacyNames) -> str:
    return name if name.isascii() else legacy_names.utf8_or_legacy(name.encode("utf-8", "surrogateescape"))


def _sparse_file(header: _Header, stream: TarStream) -> tuple[int, Iterator[bytes | int]]:
    """Its full size and its chunks. Only the regions in its map are stored; the rest is holes."""
    damaged = refusal(header.name, "its sparse map is damaged")
    sparse_map: Any = header.sparse
    regions = [(offset, length) for offset, length in sparse_map if length]
    stored = header.stored_size
    if header.type != tarfile.GNUTYPE_SPARSE:
        stored -= stream.tell() - header.block_end  # in pax form 1.0, the map counts as content
    pax = header.pax_headers
    try:
        size = int(pax.get("GNU.sparse.realsize", pax.get("GNU.sparse.size", header.size)))
    except ValueError:
        raise damaged from None
    end = 0
    for offset, length in regions:
        if length < 0 or offset < end:
            raise damaged
        end = offset + length
    if not end <= size < 1 << 63 or sum(length for _, length in regions) != stored:
        raise damaged
    return size, _regions_and_holes(stream, regions, size)


def _regions_and_holes(stream: TarStream, regions: list[tuple[int, int]], size: int) -> Iterator[bytes | int]:
    end = 0
    for offset, length in regions:
        if offset > end:
            yield offset - end
        yield from stream.content(length)
        end = offset + length
    if size > end:
        yield size - end
