"""One quota for all workers: a file is committed only once the ledger has booked its bytes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import ray

from ..._core.contexts import contextmanager
from ..._core.errors import SpaceError
from ..._disk.quota import Space
from ..._disk.staging import Staged


class Ledger:
    """An actor. It books by path, so a file that is done again after a worker's loss counts once."""

    def __init__(self, quota: int) -> None:
        self._space = Space(limit=quota)
        self._sizes: dict[str, int] = {}

    def book(self, path: str, size: int) -> SpaceError | None:
        """Returns the refusal, which Ray would wrap if it were raised."""
        try:
            self._space.take(size - self._sizes.get(path, 0), path)
        except SpaceError as error:
            return error
        self._sizes[path] = size
        return None


@contextmanager
def booking(ledger: Any, path: str, size: int, staged: Staged) -> Iterator[None]:
    """A worker's commit hook."""
    if refusal := ray.get(ledger.book.remote(path, size)):
        raise refusal
    try:
        yield
    finally:
        if not staged.committed:
            ray.get(ledger.book.remote(path, 0))
