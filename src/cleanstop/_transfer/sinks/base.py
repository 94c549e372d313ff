"""What a download needs of the place where its bytes go."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from ..._formats.checksums import Digest
from ..._stores.base import Version

Verify: TypeAlias = Callable[[Digest], None]
"""Raises ``ChecksumError`` unless these are the source's bytes."""


class Sink:
    can_restart = True  # False if bytes that it has taken cannot be taken back
    busy_seconds = 0.0  # spent writing and hashing so far

    async def restart(self, version: Version) -> None:
        """Drop all that was added; ``version`` follows."""

    def add(self, offset: int, chunk: bytes) -> bool:
        """Take a chunk. True asks for ``make_room`` before the next."""
        raise NotImplementedError

    async def make_room(self) -> None:
        raise NotImplementedError

    async def takes_segments(self) -> bool:
        """May chunks come out of order?"""
        return False

    async def finish(self) -> None:
        """All bytes were added: verify them, and commit."""

    async def aclose(self, after: BaseException | None) -> None:
        """Remove what was not committed, even when cancelled."""
