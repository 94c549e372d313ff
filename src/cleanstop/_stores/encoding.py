"""``Content-Encoding``: is the compression a part of the file, or only how it was stored or sent?

The name decides. ``data.csv`` labelled gzip is decoded, and ``data.csv.gz`` is kept as it is. If the result does not
match the user's checksum or size, these may describe the other form, and the job asks for that.
"""

from __future__ import annotations

import re
import zlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from .._core.errors import SourceError
from .._formats.codecs import DecodeError, decoding
from .base import Body, RestartDownload, TransientError

_MOST_CODINGS = 4
_CODECS = {"gzip": "gzip", "deflate": "deflate", "zstd": "zstd", "br": "brotli", "bzip2": "bz2", "xz": "xz"}
_SUFFIXES = {  # besides the coding's own name
    "gzip": (".gz", ".tgz", ".bgz", ".svgz"),
    "deflate": (".zz", ".zlib"),
    "zstd": (".zst", ".tzst"),
    "br": (".brotli",),
    "bzip2": (".bz2", ".tbz", ".tbz2"),
    "xz": (".txz",),
    "compress": (".z",),
}
_CONTENT_TYPES = {
    "gzip": "application/gzip",
    "deflate": "application/zlib",
    "zstd": "application/zstd",
    "bzip2": "application/x-bzip2",
    "xz": "application/x-xz",
}
# Object stores repeat whatever the uploader put there, which is often a character set.
_NO_CODING = r"|identity|none|null|binary|[78]bit|aws-chunked|utf[-_\w]*|(us-)?ascii|iso-?8859.*|latin-?1|windows-\d+"
_ENOUGH_TO_INFLATE = 1024  # a gzip header and the longest Huffman table


class ContentEncoding:
    """The choice for one file, which holds for all its replies. ``names`` are those that it goes by."""

    _kept: bool | None = None  # the innermost coding is a part of the file; None until a reply has one
    is_second_choice = False

    def __init__(self, label: str, names: Sequence[str]) -> None:
        self._label = label
        self._names = names

    def keeps(self, coding: str) -> bool:
        """Is the file wanted with this, its innermost coding?"""
        if self._kept is None:
            suffixes = (f".{coding}", *_SUFFIXES.get(coding, ()))
            self._kept = any(name.lower().endswith(suffixes) for name in self._names)
        return self._kept

    def switch(self) -> bool:
        """Choose the other form from now on. False if there is none."""
        if self._kept is None:
            return False
        self._kept = not self._kept
        self.is_second_choice = True
        return True

    async def decode(self, body: Body, header: str) -> Body:
        """The file in ``body``, which came with that ``Content-Encoding``. If this raises, it has closed ``body``."""
        try:
            return await self._decode(body, codings(header))
        except BaseException:
            await body.aclose()
            raise

    async def _decode(self, body: Body, listed: list[str]) -> Body:
        if not listed or body.version.size == 0 or body.start == body.end:
            return body
        whole = (body.start, body.end) == (0, body.version.size)
        if self.keeps(listed[0]) and listed == ["gzip"] and whole and not self.is_second_choice:
            body = peeked = _Peeked(body)
            self._kept = not _holds_gzip(await peeked.peek(_ENOUGH_TO_INFLATE))  # the server compressed it once more
        if self._kept:  # the server's type is that of what is inside
            content_type = _CONTENT_TYPES.get(listed[0], "application/octet-stream")
            body.version = replace(body.version, headers={**body.version.headers, "content-type": content_type})
        to_undo = listed[1:] if self._kept else listed
        if not to_undo:
            return body
        if not _can_undo(to_undo):
            raise SourceError(
                f"{self._label}: cannot undo Content-Encoding {', '.join(listed)[:80]!r}, which we did not ask for. "
                "If the label is wrong, correct it where the file is stored."
            )
        if not whole:
            raise RestartDownload(f"{self._label}: the server compressed a part of the file")
        return _Decoded(self._label, body, ",".join(to_undo))


def codings(header: str) -> list[str]:
    """The codings that a header lists, innermost first."""
    words = (part.strip().lower().removeprefix("x-") for part in header.split(","))
    return [word for word in words if not re.fullmatch(_NO_CODING, word)]


def undoing(read: Callable[[], Awaitable[bytes]], header: str) -> Callable[[], Awaitable[bytes]]:
    """``read`` without the codings that a header lists. Raises ``DecodeError`` if we cannot undo them."""
    listed = codings(header)
    if not _can_undo(listed):
        raise DecodeError("its Content-Encoding is not known")
    for coding in reversed(listed):
        read = decoding(read, _CODECS[coding])
    return read


def _can_undo(listed: list[str]) -> bool:
    return len(listed) <= _MOST_CODINGS and _CODECS.keys() >= set(listed)


def _holds_gzip(head: bytes) -> bool:
    try:
        return zlib.decompressobj(31).decompress(head, 3) == b"\x1f\x8b\x08"
    except zlib.error:
        return False


class _Wrapper(Body):
    def __init__(self, body: Body) -> None:
        self._body = body
        vars(self).update((name, value) for name, value in vars(body).items() if not name.startswith("_"))
        self.divisible = body.divisible
        self.content = None

    async def aclose(self) -> None:
        await self._body.aclose()

    async def dismiss(self) -> None:
        await self._body.dismiss()


class _Peeked(_Wrapper):
    _head = b""

    async def peek(self, size: int) -> bytes:
        while len(self._head) < size and (chunk := await self._body.read()):
            self._head += chunk
        return self._head

    async def read(self) -> bytes:
        head = self._head
        self._head = b""
        return head or await self._body.read()


class _Decoded(_Wrapper):
    def __init__(self, label: str, body: Body, header: str) -> None:
        super().__init__(body)
        # Offsets and checksums are of the encoded bytes, which we do not keep.
        self.version = replace(body.version, size=None, proof=None, resumable=False, checksum=None, label=None)
        self.end = None
        self.divisible = False
        self._label = label
        self.encoded_size = body.version.size
        self._read = undoing(body.read, header)

    async def read(self) -> bytes:
        try:
            return await self._read()
        except DecodeError as error:
            damaged = TransientError(f"{self._label}: {error}")
            damaged.outage = False
            raise damaged from None
        except ImportError as error:
            raise SourceError(f"{self._label} comes compressed. {error}") from error
