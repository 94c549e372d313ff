"""Whether what is already in the destination is the source's current content.

Its provenance record decides. Where it has none, its checksum does, or else its size and modification time.
"""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..._core.threads import check_cancelled
from ..._core.urls import is_local, local_path
from ..._disk import access
from ..._disk.locks import retry_if_locked
from ..._disk.target import Target, file_target, folder_target
from ..._formats import checksums
from ..._formats.names import Shape
from ..._stores import local
from ..._stores.base import Version
from ..identity import Identity, place_of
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
    needs_checking: bool = False  # whatever the source's validators say, only its bytes can tell

    def cached(self, identity: Identity) -> Version | None:
        """The version to make a request conditional on."""
        record = self.record
        if record is None or self.needs_checking or identity.location != self.origin:
            return None
        version = identity.trusted(record.version, record.login)
        return None if version.tag is None and version.mtime_ns is None else version

    def is_current(self, identity: Identity, version: Version) -> bool:
        """Is it the ``version`` that this request was given? With no evidence, it is not."""
        record = self.record
        if self.needs_checking:
            return False
        if record is None or not record.source:
            sizes_agree = bool(self.steps) or version.size == self.info.st_size
            return sizes_agree and self._has_date_of(version)
        if self.origin is None or _differ(record.size, version.size):
            return False
        ours = identity.trusted(record.version, record.login)
        if identity.location == self.origin and ours.tag is not None and version.tag is not None:
            redated = version.tag.startswith("W/") and _differ(ours.mtime_ns, version.mtime_ns)
            return _bare(ours.tag) == _bare(version.tag) and not redated
        return ours.mtime_ns is not None and ours.mtime_ns == version.mtime_ns  # mirrors share dates, not ETags

    def check_replaceable(self, version: Version) -> None:
        """A folder that we never made is more likely a wrong destination than an old version."""
        if stat.S_ISDIR(self.info.st_mode) and self.record is None and not self._has_date_of(version):
            raise in_the_way(self.path)

    def _has_date_of(self, version: Version) -> bool:
        return version.mtime_ns is not None and _same_time(self.info.st_mtime_ns, version.mtime_ns)

    def came_from(self, archive: Provenance, checksum_like: Callable[[str], str]) -> bool:
        """Is this folder whole, and from the same bytes? If so, note their new source and validators. Blocks."""
        record = self.record
        if record is None or record.checksum is None or record.steps != archive.steps or "transform" in record.steps:
            return False
        is_comparable = record.checksum.partition(":")[0] == (archive.checksum or "").partition(":")[0]
        if record.checksum != (archive.checksum if is_comparable else checksum_like(record.checksum)):
            return False
        if not _has_its_members(self.path, record, may_write=True):
            return False
        if not folder.is_link(self.path):
            source_fields = ("source", "checksum", "mtime_ns", "tag", "proof", "login", "home", "source_name")
            record._replace(**{name: getattr(archive, name) for name in source_fields}).write_on_folder(self.path)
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
    extract = f"extract-{shape.name_encoding}" if shape.name_encoding else "extract"
    last = extract if extracted else shape.compress and f"compress-{shape.compress}"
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
    may_write = not destination.is_read_only and target.old is not None
    if not steps and source.checksum:
        may_match = source._required_size in (None, old.st_size)
        if may_match and has_checksum(found, source.checksum, record, may_write):
            return Finding(target, skipped=Result(source, shown, "skipped", old.st_size, source.checksum))
        return Finding(target)

    existing = Existing(found.path, old, steps, record, record and origin_of(record, source))
    if record is None:
        # Nothing shows that a function is the one of the last run, or what the bytes were that have this checksum.
        existing.needs_checking = shape.transform is not None or source.checksum is not None
        return Finding(target, existing)
    is_intact = _has_its_members(found.path, record, may_write) if is_folder else _is_intact(found, record, may_write)
    fits = shape.transform is None and record.steps == steps and not _differ(record.size, source._required_size)
    if is_intact and fits and source.checksum is not None and source.checksum == record.checksum:
        return Finding(target, skipped=existing.result(source, shown, source.size))
    existing.needs_checking = not (is_intact and fits) or source.checksum is not None
    if source._stream is None and is_local(source.url):
        with suppress(OSError, ValueError):  # reading it gives the error
            version = local.version_of(os.stat(local_path(source.url)))
            if source.size in (None, version.size) and existing.is_current(Identity(source.url), version):
                return Finding(target, skipped=existing.result(source, shown, version.size))
    return Finding(target, existing)


def origin_of(record: Provenance, source: Source) -> str | None:
    """Blocks."""
    return next((url for url in (source.url, *source.mirrors) if record.source == place_of(url)), None)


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
        # What a link to another name in the destination shows may change later in the run.
        may_stay = destination.if_exists != "update" or folder.leads_outside(path, destination.root)
        old = folder.content_behind(path, folder=is_folder) if may_stay else None
        if old is None and destination.if_exists in ("skip", "error"):  # nothing there is worth skipping for
            raise in_the_way(str(shown))
        # Those who could not read through the link must not read what takes its place.
        return Target(path, old), Target(path, None, original=access.if_private(path))
    found = (folder_target if is_folder else file_target)(path)
    # Only a link is resolved, so that the destination still sees a linked folder on the way.
    return found, found if folder.is_link(path) else Target(path, found.old)


def _has_its_members(path: str, record: Provenance, may_write: bool) -> bool:
    """A user may add files to an extracted folder. Most are newer than its own, and the rest raise the count."""
    if record.local_checksum is None:  # of format 1
        return len(retry_if_locked(os.listdir, path)) >= record.local_size
    real = os.path.realpath(path)
    found = provenance.survey(real, until_ns=record.local_mtime_ns, since_ns=record.written_ns)
    if found.checksum != record.local_checksum and found.members <= record.members:
        return False
    if found.members - found.touched >= record.members:
        return True
    # An edit can keep a size and a time, and a chmod or a copy is no edit: only the bytes can tell.
    content = provenance.content_of(real, until_ns=record.local_mtime_ns)
    if content is None or content != record.members_checksum:
        return False
    if may_write and not folder.is_link(path):  # that spares the next run the reading
        record._replace(written_ns=found.newest_ctime_ns).write_on_folder(path)
    return True


def _is_intact(file: Target, record: Provenance, may_write: bool) -> bool:
    assert file.old is not None
    if provenance.is_untouched(record, file.old):
        return True
    if record.content_checksum is None or record.local_size != file.old.st_size:
        return False
    try:
        if checksums.of_file(file.path, record.content_checksum).checksum != record.content_checksum:
            return False
    except (ValueError, ImportError, PermissionError):  # an algorithm that is not here, or a file we may only replace
        return False
    if may_write:
        _record_again(file, record)
    return True


def has_checksum(file: Target, checksum: str, record: Provenance | None, may_write: bool) -> bool:
    """The file is read only if its record cannot tell. Then the answer is recorded, for the next run."""
    assert file.old is not None
    if record is not None and record.steps:
        record = None
    untouched = record is not None and record.is_attached and provenance.is_untouched(record, file.old)
    if record is not None and untouched and record.checksum == checksum:
        return True
    if checksums.of_file(file.path, checksum).checksum != checksum:
        return False
    if record is None or not (untouched or record.checksum == checksum):
        record = Provenance("", "", checksum, file.old.st_size)
    if may_write:
        _record_again(file, record._replace(checksum=checksum))
    return True


def _record_again(file: Target, record: Provenance) -> None:
    """The file has been read, and is as ``record`` says. That spares the next run the reading."""
    assert file.old is not None
    with suppress(OSError):
        now = os.stat(file.path)
        is_same = os.path.samestat(now, file.old) and now.st_ctime_ns == file.old.st_ctime_ns
        if is_same and not record.attach(file.path, now) and record.source:
            record.keep_apart(file.path, now)


def _comparable(checksum: str | None, source: Source) -> bool:
    return checksum is not None and checksum.partition(":")[0] == (source.checksum or "sha256").partition(":")[0]


def _differ(ours: int | None, theirs: int | None) -> bool:
    return ours is not None and theirs is not None and ours != theirs


def _bare(tag: str) -> str:
    return tag.removeprefix("W/").strip('"')  # Azure's listings leave the quotes out


def _same_time(stored: int, given: int) -> bool:
    # Filesystems round times: NTFS to 100 ns, others to seconds, FAT to two.
    return abs(stored - given) < (2 * 10**9 if stored % 10**9 == 0 and given % 10**9 else 1000)
