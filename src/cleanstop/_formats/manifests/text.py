"""A manifest's bytes as numbered lines, however it was saved. Only its first lines are ever held."""

from __future__ import annotations

import codecs
import io
import re
import warnings
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO, Any, Protocol

from ..._core.errors import ManifestError
from ..._core.redact import scrub
from ..._core.threads import check_cancelled
from ..codecs import codec_of
from .compressed import Decompressed
from .entries import unused_checksum

MAX_LINE = 64 << 10
HEAD = 30  # the lines that tell the form, not counting blank ones
WORD = "[a-zA-Z0-9][a-zA-Z0-9_.~%=+:/?&-]*+"  # a value with no remark, quote, space or delimiter in it

_MAGIC = 10  # bytes
_MAX_WARNINGS = 20
_BLOCK = 16 << 10
_SURELY_SHORT = MAX_LINE // 4  # characters, of up to 4 bytes each
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = {
    (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"): "a workbook or a zip file; save it as CSV",
    (b"\x1f\x8b", b"\xfd7zX", b"\x28\xb5\x2f\xfd"): "compressed twice; unpack it first",
    (b"PAR1\x15", b"ARROW1\0", b"SQLite for"): "a Parquet, Arrow or SQLite table; save its URLs as CSV",
    (b"d8:announc", b"d4:infod", b"d10:create"): "a torrent; use a BitTorrent client",
    (b"{\\rt",): "rich text; save it as plain text",
}
_PADDING = " \n\xa0\ufeff\u200b\x1a"  # the invisible ones are left by joining files, by copying from a page, and by DOS
_FILLER = re.compile(r'(?:[\s,;|]|"")*+')


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class Text:
    """``line`` is the number of the line last handed out. ``name`` is the file's, for errors."""

    def __init__(self, file: Readable, name: str) -> None:
        self.name = name
        self.line = 0
        self.may_be_empty = False
        self.files_are_beside = False  # its format says that a relative entry starts at the manifest's folder
        self._warned: set[str] = set()
        start = file.read(_MAGIC)
        self.codec = codec_of(start)
        if self.codec:
            file = Decompressed(self.codec, start, file.read, self.error)
            start = file.read(_MAGIC)
        for marks, what in _NOT_TEXT.items():
            if start.startswith(marks):
                raise self.error(f"it is {what}", 1)
        encoding = _encoding(start)
        errors = "surrogateescape" if encoding == "utf-8" else "replace"  # judged later, so a comment may hold them
        decoded = io.TextIOWrapper(io.BufferedReader(_Rejoined(start, file)), encoding, errors)
        pieces = chain.from_iterable(self._blocks(decoded))
        held: list[tuple[int, str]] = []
        self.head: list[tuple[int, str]] = []
        for number, piece in islice(pieces, 100 * HEAD):
            held.append((number, piece))
            if not is_blank(line := clean(piece)):
                self.head.append((number, line))
            if len(piece) > MAX_LINE or sum(not is_comment(line) for _, line in self.head[-HEAD:]) == HEAD:
                break
        self._pieces = chain(held, pieces)

    def _blocks(self, file: IO[str]) -> Iterator[Iterator[tuple[int, str]]]:
        """Numbered lines, many at a time."""
        number = 1
        while block := file.read(_BLOCK):
            check_cancelled()
            block, nul, _ = (block + file.readline(MAX_LINE + 1)).partition("\0")
            lines = io.StringIO(block[: block.rfind("\n") + 1] if nul else block).readlines()
            yield enumerate(lines, number)
            number += len(lines) if nul or block.endswith("\n") else len(lines) - 1
            if nul:
                raise self.error("it is not text: it holds a NUL byte", number)

    def pieces(self) -> Iterator[str]:
        """The text as it is, a line at a time. One that is too long comes in several pieces."""
        for self.line, piece in self._pieces:  # noqa: B020
            yield piece

    def lines(self) -> Iterator[str]:
        """Those that say something, without the space around them except for tabs."""
        for self.line, piece in self._pieces:  # noqa: B020
            if len(piece) > _SURELY_SHORT and len(piece.rstrip("\n").encode(errors="replace")) > MAX_LINE:
                raise self.error("the line is longer than 64 KiB")
            line = piece.strip(_PADDING)
            if line and (line[0].isalnum() or not is_blank(line)):
                yield line

    def error(self, cause: object, line: int | None = None) -> ManifestError:
        return ManifestError(f"{self.name}, line {line or self.line or 1}: {_shown(cause)}")

    def warn(self, topic: str, message: str) -> None:
        """Once for each topic, and only for the first few."""
        if topic not in self._warned and len(self._warned) <= _MAX_WARNINGS:
            last = len(self._warned) == _MAX_WARNINGS
            self._warned.add(topic)
            warnings.warn(f"{self.name}: {_shown(message)}{'. No more are shown' if last else ''}", stacklevel=2)

    def warn_of_unused(self, labels: tuple[str, ...]) -> None:
        if (label := unused_checksum(labels)) is not None:
            advice = "If it is the files' checksum, name it sha256, sha1, md5 or checksum"
            self.warn(label, f"{label.strip()[:100]!r} is not used, so the files are not checked against it. {advice}")


def _shown(cause: object) -> str:
    safe = scrub(str(cause))  # before it is shortened, which could cut a URL in two
    return safe if len(safe) < 1000 else f"{safe[:500]}...{safe[-300:]}"


def clean(piece: str) -> str:
    return piece.strip(_PADDING)


def is_blank(line: str) -> bool:
    """A spreadsheet saves an empty row as its delimiters."""
    return _FILLER.fullmatch(line) is not None


def is_comment(line: str) -> bool:
    return line.lstrip().startswith(("#", '"#', "// ", "```"))


def _encoding(start: bytes) -> str:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    zeros = [byte == 0 for byte in start[:2]]
    return "utf-16-le" if zeros == [False, True] else "utf-16-be" if zeros == [True, False] else "utf-8"


class _Rejoined(io.RawIOBase):
    """A file with its first bytes put back, since a pipe cannot seek. Closing it leaves the file open."""

    def __init__(self, start: bytes, file: Readable) -> None:
        self._start = start
        self._file = file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data, self._start = self._start or self._file.read(len(buffer)), b""
        buffer[: len(data)] = data
        return len(data)
