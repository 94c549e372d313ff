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

Kind: TypeAlias = Literal["file", "folder", "symlink", "hardlink"]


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
    chunks: Iterable[bytes] = ()
    """A file's bytes, never more than ``size``. Read them to their end before the next member."""
    target: str = ""


def refusal(name: str, why: object) -> BadArchive:
    return BadArchive(f"its member {name[:200]!r} is refused, as {why}")


def check_count(members: int) -> None:
    if members > MAX_MEMBERS:
        raise BadArchive(f"it has more members than the limit of {MAX_MEMBERS:,}")


def decoded(chunks: Iterable[bytes], codec: str) -> Iterator[bytes]:
    decoder = Decoder(codec)
    for chunk in chain(chunks, [b""]):
        decoder.feed(chunk)
        yield from iter(decoder.read, b"")
