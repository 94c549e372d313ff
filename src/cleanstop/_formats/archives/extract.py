"""Unpack a zip or tar archive into a staging folder, in flat memory."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import IO

from ..._core.errors import SourceError
from ..._core.threads.stop import check_cancelled
from ..._disk.space.floor import full_disk_as_space_error
from ..._disk.space.quota import Space
from ..codecs import DecodeError, codec_of
from . import tar, zip
from .folder import Folder
from .member import CHUNK, BadArchive, Member, check_count, decoded


def unpack(file: IO[bytes], folder: str, space: Space, what: str) -> None:
    """Unpack ``file`` into the empty ``folder``, counting against ``space``. Blocks; stops between chunks.

    Raises ``SourceError`` for a damaged or unsafe archive. After any error the caller must remove ``folder``
    without following links, and release ``space``.
    """
    tree = Folder(folder, space, what)
    try:
        with full_disk_as_space_error(what):
            for count, member in enumerate(_members(file), 1):
                check_cancelled()
                check_count(count)
                tree.add(member)
            tree.finish()
    except (BadArchive, DecodeError) as error:
        raise SourceError(f"{what} cannot be extracted: {error}. To keep it as it is, leave out extract.") from error


def _members(file: IO[bytes]) -> Iterator[Member]:
    head = file.read(tar.BLOCK)
    file.seek(0)
    chunks = iter(partial(file.read, CHUNK), b"")
    if not tar.is_header(head):  # asked first: a tar begins with a name, which may look like a magic number
        if head.startswith(b"PK"):
            return zip.members(file)
        if codec := codec_of(head):
            return tar.members(decoded(chunks, codec))
    return tar.members(chunks)
