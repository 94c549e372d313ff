"""A manifest's bytes as numbered lines, however it was saved. Only its first lines are ever held."""

from __future__ import annotations

import io
import json
import re
import warnings
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import IO, Any, Protocol

from ..._core.errors import ManifestError
from ..._core.redact import scrub
from ..._core.threads import check_cancelled
from ..codecs import DecodeError, Decoder, codec_of
from .entries import unused_checksum

MAX_LINE = 64 << 10
HEAD = 30  # the lines that tell the form, not counting blank ones
WORD = "[a-zA-Z0-9][a-zA-Z0-9_.~%=+:/?&-]*+"  # a value with no remark, quote, space or delimiter in it

_LONGEST_MAGIC = 10
_MAX_WARNINGS = 20
_BLOCK = 16 << 10
_SURELY_SHORT = MAX_LINE // 4  # characters, of up to 4 bytes each
_ALWAYS_ALLOWED = 16 << 20  # what a compressed manifest may expand to, whatever its own size
_MAX_RATIO = 500
_MAX_EXPANDED = 2 << 30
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
        self.keeps_going = False  # a line that cannot be read fails alone
        self.files_are_beside = False  # its format says that a relative entry starts at the manifest's folder
        self._warned: set[str] = set()
        start = file.read(_LONGEST_MAGIC)
        self.codec = codec_of(start)
        if self.codec:
            file = _Decompressed(self.codec, start, file.read, self.error)
            start = file.read(_LONGEST_MAGIC)
        for marks, kind in _NOT_TEXT.items():
            if start.startswith(marks):
                raise self.error(f"it is {kind}", 1)
        # This tells UTF-8, UTF-16 and UTF-32 apart for any text that has a BOM or begins in ASCII, not only for JSON.
        encoding = json.detect_encoding(start)
        # Bytes that are not UTF-8 are judged later, so that a comment may hold them.
        decoded = io.TextIOWrapper(io.BufferedReader(_Rejoined(start, file)), encoding, "surrogateescape")
        self._pieces = chain.from_iterable(self._blocks(decoded))
        self.head = self._look_ahead()

    def _look_ahead(self) -> list[tuple[int, str]]:
        """The first lines that are not blank, with their numbers. They are handed out again later."""
        held = []
        head = []
        for number, piece in islice(self._pieces, 100 * HEAD):
            held.append((number, piece))
            line = clean(piece)
            if not is_blank(line):
                head.append((number, line))
            if len(piece) > MAX_LINE or sum(not is_comment(line) for _, line in head[-HEAD:]) == HEAD:
                break
        self._pieces = chain(held, self._pieces)
        return head

    def _blocks(self, file: IO[str]) -> Iterator[Iterator[tuple[int, str]]]:
        """Numbered lines, many at a time."""
        number = 1
        while True:
            check_cancelled()
            try:
                block = file.read(_BLOCK) + file.readline(MAX_LINE + 1)
            except UnicodeDecodeError as error:
                raise self.error(
                    f"from about here it is not valid {error.encoding}; save it as UTF-8", number
                ) from None
            if not block:
                return
            block, nul, _ = block.partition("\0")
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


class _Rejoined(io.RawIOBase):
    """A file with its first bytes put back, since a pipe cannot seek. Closing it leaves the file open."""

    def __init__(self, start: bytes, file: Readable) -> None:
        self._start = start
        self._file = file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._start or self._file.read(len(buffer))
        self._start = b""
        buffer[: len(data)] = data
        return len(data)


class _Decompressed:
    """A compressed manifest as a plain one. It expands only as it is read, and only so far.

    ``start`` is what has been taken from ``read`` already. ``fail`` makes the error for a cause.
    """

    def __init__(
        self, codec: str, start: bytes, read: Callable[[int], bytes], fail: Callable[[str], Exception]
    ) -> None:
        self._decoder = Decoder(codec)
        self._decoder.feed(start)
        self._read = read
        self._fail = fail
        self._ready = memoryview(b"")
        self._taken = len(start)
        self._given = 0
        self._ended = False

    def read(self, size: int, /) -> bytes:
        self._ready = self._ready or memoryview(self._next())
        data = self._ready[:size]
        self._ready = self._ready[size:]
        return bytes(data)

    def _next(self) -> bytes:
        try:
            while not (out := self._decoder.read()) and not self._ended:
                data = self._read(64 << 10)
                self._decoder.feed(data)
                self._taken += len(data)
                self._ended = not data
        except (DecodeError, ImportError) as error:
            raise self._fail(str(error)) from None
        self._given += len(out)
        if self._given > min(_MAX_EXPANDED, _ALWAYS_ALLOWED + _MAX_RATIO * self._taken):
            raise self._fail(
                f"it expands more than {_MAX_RATIO} times, or past 2 GiB; if you trust it, unpack it first"
            )
        return out
