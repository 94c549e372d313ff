"""A file whose end only a closed connection marks, and of which no range can be asked for. No I/O happens here.

Its end is confirmed by a second reply that ends at the same byte. The sink keeps the first one's bytes meanwhile, since
a stream's consumer cannot give them back. A longer reply adds to them only if it has begun with the very same bytes.
"""

from __future__ import annotations

import zlib

from ..._core.errors import SourceError
from ..._stores.base import RestartDownload, TransientError

ADVICE = "Its reply states no length, so the end must be confirmed by a second one. Give its size or its checksum."
_MOST_REPLIES = 5


class OpenEnd:
    """Sees each chunk of each reply, all of which begin at the file's first byte."""

    def __init__(self, label: str) -> None:
        self.closed = 0  # how many replies have ended with a closed connection
        self._label = label
        self._held_crc = 0
        self._reply_crc = 0

    def on_chunk(self, offset: int, chunk: bytes, held: int) -> None:
        if offset == 0:
            self._reply_crc = 0
        known = held - offset
        self._reply_crc = zlib.crc32(chunk[:known], self._reply_crc)
        if known >= len(chunk):
            return
        if self._reply_crc != self._held_crc:
            raise RestartDownload(f"{self._label} differs from one reply to the next. {ADVICE}", changed=True)
        self._reply_crc = self._held_crc = zlib.crc32(chunk[known:], self._reply_crc)

    def on_doubt(self, position: int, held: int) -> None:
        """A reply has ended at ``position``, which confirms nothing. Raises unless the next may follow at once."""
        self.closed += 1
        message = f"{self._label}: no two replies have ended at the same byte. {ADVICE}"
        if self.closed >= _MOST_REPLIES:
            raise SourceError(message)
        if position < held:
            raise TransientError(message)
