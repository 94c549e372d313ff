"""What the readers of tar and zip share."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Literal, TypeAlias

from ..codecs import Decoder

CHUNK = 1 << 20
SMALL_MEMBER = 64 << 10
"""A member up to this size is read and counted in one piece."""
MAX_MEMBERS = 10_000_000
MAX_NAME = 4096
MAX_NOTES = 20
_ENCODING_ADVICE = 'give the encoding of its names, such as name_encoding="cp932"'

Kind: TypeAlias = Literal["file", "folder", "symlink", "hardlink", "special"]


class BadArchive(Exception):
    """The archive is damaged, unsafe or past a limit. The message is a clause that says how."""


@dataclass(slots=True)
class Member:
    """One file, folder or link of an archive."""

    name: str
    kind: Kind
    mode: int
    mtime: float
    size: int = 0
    chunks: Iterable[bytes | int] = ()
    """A file's bytes and the lengths of its holes, never more than ``size``. Read them all before the next member."""
    target: str = ""


class Notes:
    """What the user should know of an archive, as clauses. Past the first few they are only counted."""

    def __init__(self) -> None:
        self._first: list[str] = []
        self._more = 0

    def add(self, note: str) -> None:
        if len(self._first) < MAX_NOTES:
            self._first.append(note)
        else:
            self._more += 1

    def all(self) -> tuple[str, ...]:
        return (*self._first, f"{self._more:,} more parts of it are left out") if self._more else tuple(self._first)


class LegacyNames:
    """Reads the names of one archive that are not UTF-8. An archive does not say which code page they are in.

    ``encoding`` is the user's ``name_encoding``. Without it they are read in code page 437, as zip's format says.
    """

    def __init__(self, encoding: str | None, notes: Notes) -> None:
        self.encoding = encoding
        self._notes = notes
        self._noted = False

    def utf8_or_legacy(self, raw: bytes) -> str:
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return self.decode(raw)

    def decode(self, raw: bytes) -> str:
        name = raw.decode("cp437")
        if self.encoding:
            try:
                return raw.decode(self.encoding)
            except UnicodeError:
                raise refusal(name, f"its name is not valid {self.encoding}; give another name_encoding") from None
        # In Shift-JIS, Big5 and GBK this is one character, and in code page 437 the end of a folder's name.
        if re.search(rb"[\x80-\xff]\\", raw):
            raise refusal(name, f"its backslash may be half of a character; {_ENCODING_ADVICE}")
        if not self._noted:
            self._noted = True
            self._notes.add(
                f"names such as {name[:200]!r} are read in code page 437; if that is wrong, {_ENCODING_ADVICE}"
            )
        return name


def refusal(name: str, why: object) -> BadArchive:
    return BadArchive(f"its member {name[:200]!r} is refused, as {why}")


def check_count(members: int) -> None:
    if members > MAX_MEMBERS:
        raise BadArchive(f"it has more members than the limit of {MAX_MEMBERS:,}")


def decoded(chunks: Iterable[bytes], decoder: Decoder) -> Iterator[bytes]:
    for chunk in chain(chunks, [b""]):
        decoder.feed(chunk)
        yield from iter(decoder.read, b"")
