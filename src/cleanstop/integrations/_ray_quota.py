"""One quota for all workers: a file is committed only once the ledger has booked its bytes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import ray

from .._core.contexts import contextmanager
from .._core.errors import SpaceError
from .._disk.counted_file import CountedFile
from .._disk.space.quota import Space
from .._disk.staging import StagedFolder
from .._disk.target import Target
from .._disk.tree import tree_size
from .._formats.checksums import Digest
from .._transfer.destination.folder import Destination
from .._transfer.download.sinks.writer import Writer
from .._transfer.download.transfer import Transfer
from .._transfer.options import Options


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


class SharedFolder(Destination):
    """A worker's view of the destination."""

    def __init__(self, root: str, options: Options, ledger: Any) -> None:
        super().__init__(root, options)
        self._ledger = ledger

    @contextmanager
    def booking(self, path: str, size: int, staged: CountedFile | StagedFolder) -> Iterator[None]:
        """Around the commit of ``staged``."""
        if self._ledger is None:
            yield
            return
        if refusal := ray.get(self._ledger.book.remote(path, size)):
            raise refusal
        try:
            yield
        finally:
            if not staged.committed:
                ray.get(self._ledger.book.remote(path, 0))

    def commit_folder(self, staged: StagedFolder, target: Target, mtime_ns: int | None = None) -> None:
        assert staged.path is not None
        with self.booking(target.path, 0 if self._ledger is None else tree_size(staged.path), staged):
            super().commit_folder(staged, target, mtime_ns)


class BookedTransfer(Transfer):
    destination: SharedFolder

    def _commit(self, writer: Writer, draft: CountedFile, digest: Digest | None) -> None:
        if self.shape.archive:  # booked as a folder, once it is unpacked
            return super()._commit(writer, draft, digest)
        with self.destination.booking(self.target.path, draft.space.used, draft):
            super()._commit(writer, draft, digest)
