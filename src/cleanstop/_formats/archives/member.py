"""What the readers of tar and zip share."""

from __future__ import annotations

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


def refusal(name: str, why: object) -> BadArchive:
    return BadArchive(f"its member {name[:200]!r} is refused, as {why}")


def check_count(members: int) -> None:
    if members > MAX_MEMBERS:
        raise BadArchive(f"it has more members than the limit of {MAX_MEMBERS:,}")


def decoded(chunks: Iterable[bytes], decoder: Decoder) -> Iterator[bytes]:
    for chunk in chain(chunks, [b""]):
        decoder.feed(chunk)
        yield from iter(decoder.read, b"")
