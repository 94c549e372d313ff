"""Unpack a zip or tar archive into a staging folder."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import IO

from ..._core.errors import SourceError
from ..._core.sizes import DECODER_MEMORY
from ..._core.threads import check_cancelled
from ..._disk.floor import full_disk_as_space_error
from ..._disk.quota import Space
from ..codecs import DecodeError, Decoder
from . import tar, zip
from .detect import is_zip, tar_codec, unreadable_kind
from .folder import ExtractionFolder
from .member import CHUNK, BadArchive, LegacyNames, Member, Notes, check_count, decoded
from .tar import BLOCK, TarStream

_PROGRAMS = (b"MZ", b"\x7fELF", b"#!")  # how a zip that extracts itself begins


def unpack(
    file: IO[bytes],
    folder: str,
    space: Space,
    what: str,
    *,
    memory: int = DECODER_MEMORY,
    verified: bool = False,
    name_encoding: str | None = None,
) -> tuple[str, ...]:
    """Unpack ``file`` into the empty ``folder``, counting against ``space``. Blocks; stops between chunks.

    ``verified`` says that it matched the user's checksum. ``name_encoding`` is that of names that are not
    UTF-8. Returns notes on what was left out or may be misread.

    Raises ``SourceError`` for a damaged or unsafe archive. After any error the caller must remove ``folder``
    without following links, and release ``space``.
    """
    notes = Notes()
    legacy_names = LegacyNames(name_encoding, notes)
    tree = ExtractionFolder(folder, space, what, notes)
    try:
        with full_disk_as_space_error(what):
            for count, member in enumerate(_members(file, memory, verified, legacy_names, notes), 1):
                check_cancelled()
                check_count(count)
                tree.add(member)
            tree.finish()
    except (BadArchive, DecodeError) as error:
        raise SourceError(f"{what} cannot be extracted: {error}. To keep it as it is, leave out extract.") from error
    return notes.all()


def _members(file: IO[bytes], memory: int, verified: bool, legacy_names: LegacyNames, notes: Notes) -> Iterator[Member]:
    head = file.read(BLOCK)
    if not tar.is_header(head):  # asked first: a tar begins with a name, which may look like a magic number
        if head.startswith(b"PK"):
            return zip.members(file, zip.read_directory(file), legacy_names, memory)
        if codec := tar_codec(head):
            return _compressed_tar(file, Decoder(codec, memory, lenient=True), verified, legacy_names, notes)
        if kind := unreadable_kind(head):
            raise BadArchive(f"it is {kind}, which is not supported")
        if head.startswith(_PROGRAMS):
            with suppress(BadArchive):
                return zip.members(file, zip.read_directory(file, prefixed=True), legacy_names, memory)
        elif _is_brotli_tar(file):
            return _compressed_tar(file, Decoder("brotli"), verified, legacy_names, notes)
    return tar.members(_chunks(file), lambda: verified, legacy_names, notes)


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    file.seek(0)
    return iter(partial(file.read, CHUNK), b"")


def _is_brotli_tar(file: IO[bytes]) -> bool:
    """Brotli has no magic number, so this tries it."""
    with suppress(BadArchive, DecodeError, ImportError):
        return tar.is_header(TarStream(decoded(_chunks(file), Decoder("brotli"))).peek(BLOCK))
    return False


def _compressed_tar(
    file: IO[bytes], decoder: Decoder, verified: bool, legacy_names: LegacyNames, notes: Notes
) -> Iterator[Member]:
    def is_whole() -> bool:
        # A cut between two members, or between snappy's frames, would not show.
        return verified or (decoder.members == 1 and not decoder.trailing and decoder.codec != "snappy")

    chunks = decoded(_chunks(file), decoder)
    first = next(chunks, b"")
    if not tar.is_header(first[:BLOCK]):
        if is_zip(first):
            raise BadArchive(f"it is a zip inside {decoder.codec}, which needs decompress and a name with its suffix")
        if kind := unreadable_kind(first):
            raise BadArchive(f"it is {kind}, which is not supported")
    yield from tar.members(chain([first], chunks), is_whole, legacy_names, notes)
    if decoder.trailing:
        notes.add(tar.TRAILING)
