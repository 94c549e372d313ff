"""The last step of a download: give the temp file its name, or unpack it into a folder that gets the name. Blocks."""

from __future__ import annotations

import errno
import io
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

from ..._core import sizes
from ..._core.threads import check_cancelled
from ..._core.urls import is_local, local_path
from ..._disk import access
from ..._disk.batch import sync_with_others
from ..._disk.quota import Space
from ..._disk.staging import StagedFile, StagedFolder
from ..._disk.target import Target, folder_target
from ..._formats.checksums import Digest
from ..._formats.names import Shape
from ..._stores.base import Arrival, Delivery, Version
from ..destination import existing
from ..destination.existing import Existing
from ..destination.folder import Destination
from ..destination.provenance import Provenance, name_hash
from ..identity import place_of
from ..planning.names import home_of
from ..source import Source


class Commit:
    """Gives one verified file its place in ``destination``, with a record of where it came from."""

    joins_batches = True  # `publish` commits the file as `steps` has prepared it

    def __init__(
        self, destination: Destination, target: Target, source: Source, shape: Shape, held: Existing | None = None
    ) -> None:
        self.destination = destination
        self.target = target
        self.source = source
        self.shape = shape
        self.display_name = destination.label + shape.name  # as the user would write it
        self.delivery = Delivery()
        self._held = held
        self._unseen_original: str | None = None
        if source._stream is None and is_local(source.url):
            with suppress(ValueError):  # reading it gives the error
                self._unseen_original = local_path(source.url)
                destination.folders.note_copy(self._unseen_original, destination.root, shape.name)

    def limited_target(self) -> Target:
        """``target``, which from now on knows who can read a local source."""
        if self._unseen_original is not None:
            original = access.if_private_behind(self._unseen_original, self._folders_left(self._unseen_original))
            self.target = self.target._replace(original=original or self.target.original)
            self._unseen_original = None
        return self.target

    def _folders_left(self, original: str) -> list[str]:
        """The folders that guard a local source, and will not guard its copy."""
        shared = Path(os.path.realpath(self.target.path)).parents
        return [str(folder) for folder in self._guards(original) if folder.resolve() not in shared]

    def _guards(self, original: str) -> list[Path]:
        """As many as the copy has in the destination, but for those whose counterpart there is as closed."""
        destination = self.destination
        destination.in_folder(self.target.folder, lambda: None)  # the counterparts must be there
        levels = self.shape.name.count("/") + 1
        twins = Path(self.target.path).parents[: levels - destination.all_or_nothing]  # that root is not final yet
        guards = []
        for path in {os.path.abspath(original), os.path.realpath(original)}:
            for level, folder in enumerate(Path(path).parents[:levels]):
                if level >= len(twins) or not access.keeps_out_as(str(twins[level]), str(folder)):
                    guards.append(folder)
        return guards

    def steps(self, file: StagedFile, arrival: Arrival, local_checksum: str | None, turn: int | None) -> Iterator[bool]:
        """``local_checksum`` is that of ``file``, if stages made it. With a ``turn``, it is synced with others."""
        version = arrival.version or Version()
        extracts = bool(self.shape.archive) or (self.shape.sniff and self._is_archive(file, version))
        record = Provenance(
            source=place_of(arrival.location),
            steps=existing.steps_of(self.shape, extracted=extracts),
            checksum=arrival.checksum,
            size=arrival.received,
            mtime_ns=version.mtime_ns,
            tag=version.tag,
            proof=version.proof,
            login=arrival.login or "",
            local_checksum=local_checksum,
            **self._place(),
        )
        if turn is not None and file.durable and self.joins_batches and not extracts:
            yield False
            file.prepare(self.limited_target(), mtime_ns=record.mtime_ns, annotate=record.attach)
            yield from sync_with_others(file, turn)
        self._finish(file, record, version, extracts=extracts)

    def finish(self, file: StagedFile, record: Provenance, version: Version) -> None:
        """For a file that has the bytes of another, and its ``record``."""
        self._finish(file, record._replace(**self._place()), version, extracts=False)

    def _place(self) -> dict[str, Any]:
        """The fields of a record that say what the file is here."""
        shape = self.shape
        home = home_of(self.source, shape.source_name)
        return {"name": name_hash(shape.name), "home": home, "source_name": shape.former_name}

    def _finish(self, file: StagedFile, record: Provenance, version: Version, *, extracts: bool) -> None:
        try:
            if extracts:
                self._extract(file, record)
            else:
                self.publish(file, record, version)
        except FileExistsError:
            if self.destination.if_exists != "skip":
                raise
            self.delivery.status = "skipped"  # another process was quicker
        finally:
            if file.committed:  # set here, in the thread, since a cancellation may follow at once
                self.delivery.status = "done"

    def publish(self, file: StagedFile, record: Provenance, version: Version) -> None:
        self.destination.commit_file(file, self.limited_target(), self.shape.name, record, self._note)

    def _note(self, note: str) -> None:
        self.delivery.notes += (note,)

    def _is_archive(self, file: StagedFile, version: Version) -> bool:
        from ..._formats.archives.detect import is_archive
        from ..._formats.archives.member import Notes

        notes = Notes()
        with _reader(file) as content:
            found = is_archive(content, version.headers.get("content-disposition"), self.shape.memory, notes)
        self.delivery.notes = notes.all()
        if found and self.target.old is not None and not os.path.isdir(self.target.path):
            problem = "A file is where this archive's folder goes (move it)"
            raise NotADirectoryError(errno.ENOTDIR, problem, self.display_name)
        return found

    def _extract(self, file: StagedFile, record: Provenance) -> None:
        destination = self.destination
        if self._held is not None and self._held.came_from(record, partial(_checksum_like, file)):
            self.delivery.status = "skipped"
            return
        target = self.target if destination.replaces_link(self.target.path) else folder_target(self.target.path)
        target = target._replace(original=self.limited_target().original)
        staged = StagedFolder()
        limit = self.shape.max_bytes
        space = Space(destination.space, limit=None if limit is None else limit.given, name="max_bytes")
        try:
            with staged:
                folder = destination.stage(staged, target)
                self._unpack(file, folder, space)
                staged.keep_private(target)
                destination.commit_extracted(staged, target, self.shape.name, record.describing(folder), self._note)
        except FileExistsError:
            raise existing.in_the_way(self.display_name) from None
        finally:
            space.settle(destination.space if staged.committed else None, path=target.path)
            if staged.committed:
                self.delivery.status = "done"
        self.delivery.status = "done" if staged.committed else "skipped"

    def _unpack(self, file: StagedFile, folder: str, space: Space) -> None:
        from ..._formats.archives.extract import unpack

        with _reader(file) as archive:
            self.delivery.notes = unpack(
                archive,
                folder,
                space,
                str(self.source),
                memory=self.shape.memory,
                verified=self.source.checksum is not None and self.shape.transform is None,
                name_encoding=self.shape.name_encoding,
            )


def _checksum_like(file: StagedFile, like: str) -> str:
    digest = Digest(like, os.fstat(file.fd).st_size)
    while chunk := file.read_at(digest.size, sizes.BATCH):
        check_cancelled()
        digest.update(chunk)
    return digest.checksum


def _reader(file: StagedFile) -> IO[bytes]:
    reader = io.BufferedReader(io.FileIO(file.fd, closefd=False))
    reader.seek(0)
    return reader
