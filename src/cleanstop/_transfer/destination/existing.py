"""Whether what is already in the destination is the source's current content.

Its provenance record decides. Where it has none, its checksum does, or else its size and modification time.
"""

from __future__ import annotations

import errno
import os
import stat
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..._core.threads import check_cancelled
from ..._core.urls import is_local, local_path
from ..._disk.locks import retry_if_locked
from ..._disk.target import Target, file_target, folder_target
from ..._formats import checksums
from ..._formats.names import Shape
from ..._stores import local
from ..._stores.base import Version
from ..report import Result
from ..source import Source
from . import folder, provenance
from .folder import Destination
from .provenance import Provenance


def in_the_way(path: str) -> FileExistsError:
    return FileExistsError(errno.EEXIST, 'Already there (if_exists="overwrite" replaces it)', path)


@dataclass(slots=True)
class Existing:
    """A file or folder that may be current, though only the source can tell."""

    path: str
    info: os.stat_result
    steps: str
    record: Provenance | None
    origin: str | None  # the source's URL or mirror that the record names

    def cached(self, location: str) -> Version | None:
        """The version to make a request to ``location`` conditional on."""
        record = self.record
        if record is None or (record.tag is None and record.mtime_ns is None):
            return None
        return record.version if location == self.origin else None

    def is_current(self, location: str, version: Version) -> bool:
        """Is it ``version`` of what is at ``location``? With no evidence, it is not."""
        record = self.record
        if record is None or not record.source:
            sizes_agree = bool(self.steps) or version.size == self.info.st_size
            return sizes_agree and version.mtime_ns is not None and _same_time(self.info.st_mtime_ns, version.mtime_ns)
        if self.origin is None or _differ(record.size, version.size):
            return False
        if location == self.origin and record.tag is not None and version.tag is not None:
            redated = version.tag.startswith("W/") and _differ(record.mtime_ns, version.mtime_ns)
            return _bare(record.tag) == _bare(version.tag) and not redated
        return record.mtime_ns is not None and record.mtime_ns == version.mtime_ns  # mirrors share dates, not ETags

    def check_replaceable(self, version: Version) -> None:
        """A folder is never replaced, since the user may have added to it. Its archive may yet prove to be the same."""
        if stat.S_ISDIR(self.info.st_mode) and (self.record is None or _differ(self.record.size, version.size)):
            raise in_the_way(self.path)

    def came_from(self, archive: Provenance) -> bool:
        """Was this folder extracted from the same bytes? If so, note their new source and validators. Blocks."""
        record = self.record
        if record is None or (record.steps, record.checksum) != (archive.steps, archive.checksum):
            return False
        if not folder.is_link(self.path):
            archive.write_on_folder(self.path, record.local_size)
        return True

    def result(self, source: Source, path: Path | None, size: int | None) -> Result:
        if self.record is None:
            return Result(source, path, "skipped", size)
        checksum = self.record.checksum
        return Result(source, path, "skipped", self.record.size, checksum if _comparable(checksum, source) else None)


class Finding(NamedTuple):
    target: Target  # what a commit replaces
    existing: Existing | None = None
    skipped: Result | None = None


def steps_of(shape: Shape, *, extracted: bool) -> str:
    """What is done to a source's bytes, as a record names it."""
    if not (shape.changes_bytes or extracted):
        return ""
    last = "extract" if extracted else shape.compress and f"compress-{shape.compress}"
    steps = [None if extracted else shape.codec, "transform" if shape.transform else None, last]
    return "+".join(filter(None, steps))


def look(destination: Destination, source: Source, shape: Shape, shown: Path) -> Finding:
    """Apply ``if_exists``, as far as that needs no request. Blocks."""
    check_cancelled()
    if_exists = destination.if_exists
    found, target = _find(destination, shape, shown)
    old = found.old
    if old is None or if_exists == "overwrite":
        return Finding(target)
    is_folder = stat.S_ISDIR(old.st_mode)
    entries = len(retry_if_locked(os.listdir, found.path)) if is_folder else 0
    record = provenance.read(found.path)
    if is_folder and not entries and (record is None or record.local_size):
        return Finding(target)
    if if_exists == "error":
        raise in_the_way(str(shown))
    steps = steps_of(shape, extracted=is_folder)
    if if_exists == "skip":
        return Finding(target, skipped=Result(source, shown, "skipped", source.size if steps else old.st_size))

    if shape.sniff and not is_folder:
        from ..._formats.archives.detect import holds_archive

        if holds_archive(found.path, shape.memory):
            return Finding(target)
    outdated = shape.transform is not None  # nothing shows that a function is the one of the last run
    if not steps and source.checksum:
        if source.size in (None, old.st_size) and has_checksum(found, source.checksum, record, target.old is not None):
            return Finding(target, skipped=Result(source, shown, "skipped", old.st_size, source.checksum))
        outdated = True
    elif record is not None and not outdated:
        outdated = not _fits(record, source, steps) or not (
            entries >= record.local_size if is_folder else _is_intact(found, record, target.old is not None)
        )
    if outdated:
        if is_folder:
            raise in_the_way(str(shown))
        return Finding(target)

    origins = (url for url in (source.url, *source.mirrors) if record and record.source == provenance.fingerprint(url))
    existing = Existing(found.path, old, steps, record, next(origins, None))
    if record is not None and source.checksum is not None and source.checksum == record.checksum:
        return Finding(target, skipped=existing.result(source, shown, source.size))
    listed = _listed_version(source)
    if listed is not None and source.size in (None, listed.size) and existing.is_current(source.url, listed):
        return Finding(target, skipped=existing.result(source, shown, listed.size))
    return Finding(target, existing)


def _find(destination: Destination, shape: Shape, shown: Path) -> tuple[Target, Target]:
    """What a reader finds under the final name, and what a commit replaces."""
    path = destination.path(shape.name)
    try:
        info = os.lstat(path)
        if stat.S_ISREG(info.st_mode) and not shape.archive:  # the usual case, in one system call
            return Target(path, info), Target(path, info)
    except OSError:
        pass  # any cause but its absence comes up again below
    # A source whose name does not say so may have turned out to be an archive.
    is_folder = bool(shape.archive) or (shape.sniff and os.path.isdir(path))
    if destination.replaces_link(path):
        old = folder.content_behind(path, folder=is_folder)
        if old is None and destination.if_exists in ("skip", "error"):  # nothing there is worth skipping for
            raise in_the_way(str(shown))
        return Target(path, old), Target(path, None)
    found = (folder_target if is_folder else file_target)(path)
    # Only a link is resolved, so that the destination still sees a linked folder on the way.
    return found, found if folder.is_link(path) else Target(path, found.old)


def _fits(record: Provenance, source: Source, steps: str) -> bool:
    """False if what the user says of the source rules the record out."""
    if record.steps != steps or _differ(record.size, source.size):
        return False
    if source.checksum is None or source.checksum == record.checksum:
        return True
    return steps == "extract" and not _comparable(record.checksum, source)  # a file is fetched, and so checked


def _is_intact(file: Target, record: Provenance, may_write: bool) -> bool:
    assert file.old is not None
    if provenance.is_untouched(record, file.old):
        return True
    if record.steps or record.checksum is None or record.local_size != file.old.st_size:
        return False
    try:
        return has_checksum(file, record.checksum, record, may_write)
    except (ValueError, ImportError, PermissionError):  # an algorithm that is not here, or a file we may only replace
        return False


def has_checksum(file: Target, checksum: str, record: Provenance | None, may_write: bool) -> bool:
    """The file is read only if its record cannot tell. Then the answer is recorded, for the next run."""
    assert file.old is not None
    if record is not None and record.steps:
        record = None
    untouched = record is not None and provenance.is_untouched(record, file.old)
    if record is not None and untouched and record.checksum == checksum:
        return True
    if checksums.of_file(file.path, checksum).checksum != checksum:
        return False
    if record is None or not (untouched or record.checksum == checksum):
        record = Provenance("", "", checksum, file.old.st_size)
    with suppress(OSError):
        now = os.stat(file.path)
        if may_write and os.path.samestat(now, file.old) and now.st_ctime_ns == file.old.st_ctime_ns:
            record._replace(checksum=checksum).write(file.path, now)
    return True


def _listed_version(source: Source) -> Version | None:
    """What is known of the source with no request: from a listing, or from the status of a local file."""
    listed: Version | None = getattr(source, "_listed", None)
    if listed is None and source._stream is None and is_local(source.url):
        with suppress(OSError, ValueError):  # reading it gives the error
            return local.version_of(os.stat(local_path(source.url)))
    return listed


def _comparable(checksum: str | None, source: Source) -> bool:
    return checksum is not None and checksum.partition(":")[0] == (source.checksum or "sha256").partition(":")[0]


def _differ(ours: int | None, theirs: int | None) -> bool:
    return ours is not None and theirs is not None and ours != theirs


def _bare(tag: str) -> str:
    return tag.removeprefix("W/").strip('"')  # Azure's listings leave the quotes out


def _same_time(stored: int, given: int) -> bool:
    # Filesystems round times: NTFS to 100 ns, others to seconds, FAT to two.
    return abs(stored - given) < (2 * 10**9 if stored % 10**9 == 0 and given % 10**9 else 1000)
