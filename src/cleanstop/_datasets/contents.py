"""What a fetched file or extracted folder holds, in a form that is the same on every machine. All of it blocks."""

from __future__ import annotations

import hashlib
import os
import stat
import unicodedata
from pathlib import Path

from .._core.threads import check_cancelled
from .._disk.leftovers import PREFIX
from .._disk.tree import walk
from .._formats import checksums
from .._formats.codecs import Decoder
from .._formats.manifests.entries import Content
from .._formats.names import Shape
from .._transfer.destination import ownership, provenance


def of_file(path: str, like: str | None = None, codec: str | None = None) -> Content:
    """In the algorithm of ``like``. ``codec`` is undone first: two versions of one compress to different bytes."""
    if codec is None:
        digest = checksums.of_file(path, like)
        return Content(digest.checksum, digest.size)
    digest = checksums.Digest(like)
    decoder = Decoder(codec)
    with open(path, "rb") as file:
        while True:
            packed = file.read(1 << 20)
            decoder.feed(packed)
            while plain := decoder.read():
                check_cancelled()
                digest.update(plain)
            if not packed:
                return Content(digest.checksum, digest.size)


def of_folder(folder: str) -> Content:
    """One checksum of the names and bytes of its files, and the targets of its links. Manifests store it."""
    lines = []
    for path, info in walk(folder + os.sep):  # the separator follows a link to the folder itself
        parts = Path(path).relative_to(folder).parts
        if stat.S_ISDIR(info.st_mode) or any(part.startswith(PREFIX) for part in parts):
            continue
        if stat.S_ISLNK(info.st_mode):
            held = "link:" + os.readlink(path).replace(os.sep, "/")
        else:
            held = checksums.of_file(path).checksum if stat.S_ISREG(info.st_mode) else "special"
        line = unicodedata.normalize("NFC", f"{'/'.join(parts)}\0{held}\0")  # macOS may decompose a name
        lines.append(line.encode(errors="surrogateescape"))
    return Content("sha256:" + hashlib.sha256(b"".join(sorted(lines))).hexdigest(), len(lines))


def made_from(source_checksums: set[str | None], path: str, shape: Shape) -> Content | None:
    """What was decompressed or extracted to ``path``. None unless it is from that source, and still as we left it."""
    record = provenance.read(path)
    if record is None or record.checksum is None or record.checksum not in source_checksums:
        return None
    if not ownership.is_ours(path, shape.name):
        return None
    if shape.archive:
        return of_folder(path)
    if shape.compress is None and (record.local_checksum or "").startswith("sha256:"):
        return Content(record.local_checksum, record.local_size)
    return of_file(path, codec=shape.compress)


def as_recorded(source_checksum: str | None, path: str) -> Content | None:
    """The bytes that a run on this machine made of that source, by the file's own record."""
    record = provenance.read(path)
    if record is None or source_checksum is None or record.checksum != source_checksum:
        return None
    return Content(record.local_checksum, record.local_size) if record.steps and record.local_checksum else None


def is_as_extracted(source_checksum: str | None, folder: str) -> bool | None:
    """Does ``folder`` hold what was extracted from that source? None if its record cannot tell."""
    record = provenance.read(folder)
    if record is None or source_checksum is None or record.checksum != source_checksum or not record.members_checksum:
        return None
    return provenance.content_of(folder) == record.members_checksum
