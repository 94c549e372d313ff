"""A cached file's ways into a destination: as a clone, as a hard link, or read like any source."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial

from .._disk import leftovers
from .._disk.quota import Space
from .._disk.staging import StagedFile
from .._disk.target import Target
from .._stores.base import Body, Version
from .._stores.local import LocalBackend
from .._transfer.destination.folder import Destination
from .._transfer.destination.provenance import Provenance
from .store import Entry

_FICLONE = 0x40049409


class SharedCopy:
    """Puts a cached file at ``target`` without copying its bytes. ``file.committed`` says if that could be done."""

    def __init__(self, entry: Entry, record: Provenance, destination: Destination, target: Target, what: str) -> None:
        self._entry, self._record, self._destination, self._target = entry, record, destination, target
        space = destination.space
        self.file = StagedFile(Space(space), what, durable=destination.durable, keeper=space)

    def make(self) -> None:
        """Blocks."""
        if sys.platform == "win32":  # there a read-only link could be neither replaced nor deleted
            return
        destination, file, target = self._destination, self.file, self._target
        with file:
            destination.in_folder(target.folder, partial(file.create_for, target))
            file.grow(self._entry.info.st_size)
            if self._clone():
                destination.commit_file(file, target, self._record.mtime_ns, self._record)
            else:
                self._link()

    def _clone(self) -> bool:
        if sys.platform == "linux":
            import fcntl

            with suppress(OSError), open(self._entry.path, "rb", buffering=0) as cached:
                fcntl.ioctl(self.file.fd, _FICLONE, cached.fileno())
                return True
        return False

    def _link(self) -> None:
        file, target = self.file, self._target
        file.close()
        if file.path is not None:
            leftovers.discard(file.path, None)
        file.path = path = leftovers.new_path(target.folder)
        try:
            os.link(self._entry.path, path)
            file.fd = os.open(path, os.O_RDONLY)
        except OSError:  # another filesystem, one with no links, or another user's file
            return
        if os.fstat(file.fd).st_mode & 0o222:  # the filesystem has no modes, so an edit would reach the cache
            return
        # As if it replaced nothing, since the old file's mode and owner must not pass to the cache's.
        overwrite = self._destination.if_exists in ("update", "overwrite")
        file.commit(Target(target.path, None), overwrite=overwrite, sync_folder=False)
        with suppress(FileNotFoundError):  # a rename onto another link to the same file does nothing
            os.unlink(path)
        self._entry.note_link()


class CachedBackend(LocalBackend):
    """Reads a cached file, under the version that its source gave it."""

    def __init__(self, path: str, version: Version) -> None:
        super().__init__(path)
        self._version = version

    async def open(self, start: int, end: int | None, held: Version | None) -> Body:
        return _CachedBody(await super().open(start, end, None), self._version)


class _CachedBody(Body):
    def __init__(self, body: Body, version: Version) -> None:
        self._body = body
        self.start, self.end, self.version = body.start, body.end, replace(version, size=body.end, cached=False)

    async def read(self) -> bytes:
        return await self._body.read()

    async def aclose(self) -> None:
        await self._body.aclose()
