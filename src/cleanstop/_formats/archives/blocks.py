"""A tar's bytes as blocks, and the numbers in its headers."""

from __future__ import annotations

from collections.abc import Iterator

from ..._core.threads import check_cancelled
from .member import BadArchive

BLOCK = 512
CUT_SHORT = "it is cut short, or is no zip or tar archive"


class Input:
    """A stream of chunks, read in other sizes."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._chunk = b""
        self._position = 0

    def has_more(self) -> bool:
        if self._position == len(self._chunk):
            check_cancelled()
            self._chunk, self._position = next(self._chunks, b""), 0
        return bool(self._chunk)

    def pieces(self, size: int) -> Iterator[bytes]:
        while size:
            if not self.has_more():
                raise BadArchive(CUT_SHORT)
            piece = self._chunk[self._position : self._position + size]
            self._position += len(piece)
            size -= len(piece)
            yield piece

    def read(self, size: int) -> bytes:
        start, end = self._position, self._position + size
        if end > len(self._chunk):
            return b"".join(self.pieces(size))
        self._position = end
        return self._chunk[start:end]

    def read_block(self, size: int = BLOCK) -> bytes:
        """``size`` bytes, or fewer at the end."""
        start = self._position
        if start + size <= len(self._chunk):
            self._position += size
            return self._chunk[start : start + size]
        block = b""
        while len(block) < size and self.has_more():
            block += next(self.pieces(size - len(block)))
        return block


def number(field: bytes) -> int:
    if field[0] == 0x80:  # base 256, for what octal cannot hold
        return int.from_bytes(field[1:])
    if field[0] == 0xFF:
        return int.from_bytes(field, signed=True)
    return int(field.partition(b"\0")[0].strip() or b"0", 8)
