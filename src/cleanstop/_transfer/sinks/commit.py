"""The last step of a download: give the temp file its name, or unpack it into a folder that gets the name. Blocks."""

from __future__ import annotations

import errno
import io
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Literal

from ..._disk.quota import Space
from ..._disk.staging import StagedFile, StagedFolder
from ..._disk.target import Target, folder_target
from ..._disk.tree import same_content
from ..._formats.names import Shape
from ..._stores.base import Version
from ..destination import existing
from ..destination.folder import Destination
from ..destination.provenance import Provenance
from ..source import Source


@dataclass(slots=True)
class Commit:
    destination: Destination
    target: Target
    what: str  # the final name, as the user would write it
    shape: Shape
    source: Source
    describe: Callable[[bool], Provenance]  # given whether the source is extracted
    old: existing.Existing | None
    status: Literal["done", "skipped"] | None = None  # set in the thread, since a cancellation may follow at once
    notes: tuple[str, ...] = ()

    def __call__(self, file: StagedFile, version: Version) -> None:
        mtime_ns = version.mtime_ns
        try:
            if self.shape.archive or (self.shape.sniff and self._sniff(file, version)):
                self._extract(file, mtime_ns)
            else:
                self.destination.commit_file(file, self.target, mtime_ns, self.describe(False))
        except FileExistsError:
            if self.destination.if_exists != "skip":
                raise
            self.status = "skipped"  # another process was quicker
        finally:
            if file.committed:
                self.status = "done"

    def _sniff(self, file: StagedFile, version: Version) -> bool:
        from ..._formats.archives.detect import is_archive
        from ..._formats.archives.member import Notes

        with _reader(file) as content:
            found = is_archive(content, version.disposition, self.shape.memory, notes := Notes())
        self.notes = notes.all()
        if found and self.target.old is not None and not os.path.isdir(self.target.path):
            raise NotADirectoryError(errno.ENOTDIR, "A file is where this archive's folder goes (move it)", self.what)
        return found

    def _extract(self, file: StagedFile, mtime_ns: int | None) -> None:
        from ..._formats.archives.extract import unpack

        record = self.describe(True)
        if self.old is not None and self.old.came_from(record):
            self.status = "skipped"
            return
        destination, staged, space = self.destination, StagedFolder(), Space(self.destination.space)
        target = self.target if destination.replaces_link(self.target.path) else folder_target(self.target.path)
        try:
            with staged, _reader(file) as archive:
                unpacked = destination.stage(staged, target)
                what, verified = str(self.source), self.source.checksum is not None and "transform" not in record.steps
                self.notes = unpack(archive, unpacked, space, what, memory=self.shape.memory, verified=verified)
                record.write_on_folder(unpacked, len(os.listdir(unpacked)))
                try:
                    destination.commit_folder(staged, target, mtime_ns)
                except FileExistsError:
                    if destination.if_exists == "error" or not same_content(unpacked, target.path):
                        raise existing.in_the_way(self.what) from None
                    self.status = "skipped"  # another run has extracted it meanwhile
        finally:
            space.settle(destination.space if staged.committed else None, path=target.path)
            if staged.committed:
                self.status = "done"


def _reader(file: StagedFile) -> IO[bytes]:
    reader = io.BufferedReader(io.FileIO(file.fd, closefd=False))
    reader.seek(0)
    return reader
