"""The files that a run has finished, so that its quota can credit those that the user deletes."""

from __future__ import annotations

import stat
import time
from collections.abc import Iterator

from ..tree import walk
from .floor import BLOCK

_MANY = 1000
_LONG_SEARCH = 0.05
_REST_AFTER_SEARCH = 10  # times as long as it took


class KeptFiles:
    """Paths, each with the bytes that it is counted for."""

    def __init__(self) -> None:
        self._sizes: dict[str, int] = {}
        self._next_search = 0.0

    def add(self, path: str, size: int) -> None:
        if size:
            self._sizes[path] = self._sizes.get(path, 0) + size

    def deleted(self, wanted: int) -> Iterator[int]:
        """The bytes that have gone from each path, newest first, until they add up to ``wanted``. Blocks."""
        began = time.monotonic()
        if began < self._next_search:
            return
        for path, size in reversed(list(self._sizes.items())):
            if (left := _size_at(path, size)) < size:
                if left:
                    self._sizes[path] = left
                else:
                    del self._sizes[path]
                yield size - left
                wanted -= size - left
                if wanted <= 0:
                    return
        # A large run that is out of quota must not look at every file again for each one that it refuses.
        if len(self._sizes) > _MANY and (took := time.monotonic() - began) > _LONG_SEARCH:
            self._next_search = time.monotonic() + _REST_AFTER_SEARCH * took


def _size_at(path: str, unknown: int) -> int:
    """Counted as when it was written: a file by its length, and each member of a folder as at least a block."""
    try:
        return sum(
            max(info.st_size if stat.S_ISREG(info.st_mode) else 0, 0 if entry == path else BLOCK)
            for entry, info in walk(path)
        )
    except OSError:
        return unknown
