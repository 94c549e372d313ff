"""A tar's sparse members, in GNU tar's own form and in its pax forms 0.0, 0.1 and 1.0.

Each stores a map of (offset, length) pairs, then the bytes of those regions. The rest of the file is holes.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator

from .blocks import BLOCK, Input, number
from .member import Member, refusal

MAX_REGIONS = 1_000_000
PREFIX = "GNU.sparse."

_LONGEST_NUMBER = 20


def expand(member: Member, source: Input, header: bytes | None, extended: dict[str, str]) -> None:
    """Give ``member`` its real name, size and content. ``header`` is its block, if the map begins there."""
    member.name, stored = extended.get(f"{PREFIX}name", member.name), member.size
    try:
        if header is not None:
            size, regions = number(header[483:495]), _collect(member, _gnu_map(source, header))
        else:
            size = int(extended.get(f"{PREFIX}realsize") or extended.get(f"{PREFIX}size", ""))
            version = extended.get(f"{PREFIX}major", "0"), extended.get(f"{PREFIX}minor", "0")
            if version == ("1", "0"):
                regions = _collect(member, _map_in_data(source, member))
                stored = member.size
            elif version[0] == "0":
                regions = _collect(member, map(int, filter(None, extended.get(f"{PREFIX}map", "").split(","))))
            else:
                raise refusal(member.name, "it is a sparse file of an unknown version")
        end = 0
        for offset, length in _pairs(regions):
            if length < 0 or (length and offset < end):
                raise ValueError
            end = offset + length if length else end
        if not end <= size < 1 << 63 or sum(regions[1::2]) != stored:
            raise ValueError
    except (ValueError, OverflowError):
        raise refusal(member.name, "its sparse map is damaged") from None
    member.size, member.chunks = size, _content(source, regions, size)


def _pairs(regions: array[int]) -> Iterator[tuple[int, int]]:
    return zip(regions[::2], regions[1::2], strict=True)


def _collect(member: Member, numbers: Iterable[int]) -> array[int]:
    regions = array("q")
    for value in numbers:
        regions.append(value)
        if len(regions) > 2 * MAX_REGIONS:
            raise refusal(member.name, f"its sparse map has more regions than the limit of {MAX_REGIONS:,}")
    return regions


def _gnu_map(source: Input, header: bytes) -> Iterator[int]:
    """Four pairs in the header, and 21 in each block that follows it. The byte after them says whether more come."""
    fields, more = header[386:482], header[482]
    while True:
        yield from (number(fields[at : at + 12]) for at in range(0, len(fields), 12) if fields[at])
        if not more:
            return
        block = source.read(BLOCK)
        fields, more = block[:504], block[504]


def _map_in_data(source: Input, member: Member) -> Iterator[int]:
    """A count, then the pairs, one number a line, in whole blocks. Takes those off ``member.size``."""
    left, rest = None, b""
    while left != 0:
        if member.size < BLOCK or len(rest) > _LONGEST_NUMBER:
            raise ValueError
        member.size -= BLOCK
        *lines, rest = (rest + source.read(BLOCK)).split(b"\n")
        for line in lines:
            if left is None:
                left = 2 * int(line)
            elif left:
                left -= 1
                yield int(line)


def _content(source: Input, regions: array[int], size: int) -> Iterator[bytes | int]:
    end = 0
    for offset, length in _pairs(regions):
        if length:
            if offset > end:
                yield offset - end
            yield from source.pieces(length)
            end = offset + length
    if size > end:
        yield size - end
