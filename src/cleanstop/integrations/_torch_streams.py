"""The files that one rank writes in one save, from any number of torch's threads."""

from __future__ import annotations

import queue
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from .. import sync
from .._core.contexts import contextmanager

if TYPE_CHECKING:
    from .. import MinFree


class Streams:
    """Stands in for a writer's ``fs``. Keeps the first error, which torch would lose or replace with its own."""

    def __init__(self, *, durable: bool, min_free: MinFree) -> None:
        self.errors: list[BaseException] = []
        self._durable, self._min_free = durable, min_free
        self._threads: set[threading.Thread] = set()

    def concat_path(self, path: Path, suffix: str) -> Path:
        return path / suffix

    @contextmanager
    def create_stream(self, path: Path, mode: str) -> Iterator[_Stream]:
        self._threads.add(threading.current_thread())
        try:
            with sync.atomic_write(path, mode, durable=self._durable, min_free=self._min_free) as file:
                yield _Stream(file, self.errors)
        except BaseException as error:
            self.errors.append(error)
            raise queue.Empty from None  # ends torch's loop over the files quietly, and it joins its threads

    def stop(self, error: BaseException) -> None:
        """End every thread at its next write, and wait for that."""
        self.errors.append(error)
        for thread in self._threads - {threading.current_thread()}:
            thread.join()


class _Stream:
    def __init__(self, file: IO[bytes], errors: list[BaseException]) -> None:
        self._file, self._errors = file, errors

    def write(self, data: Any) -> int:
        if self._errors:
            raise OSError("the save has already failed")
        try:
            return self._file.write(data)
        except BaseException as error:
            self._errors.append(error)
            raise

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)
