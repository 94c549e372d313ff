"""Tell an archive by its name, the name that its server gives it, and its content."""

from __future__ import annotations

import io
import re
from functools import partial
from typing import IO

from ..._disk.locks import retry_if_locked
from ..codecs import DecodeError, Decoder, codec_of
from ..disposition import stated_name
from ..names import ARCHIVE_SUFFIX, PACKAGE_SUFFIX
from . import tar
from .member import Notes, decoded
from .tar import BLOCK, TarStream

_ZIP = re.compile(rb"PK(\x03\x04|\x05\x06|\x07\x08|00PK)")
_UNREADABLE = {
    "a 7z archive": rb"7z\xbc\xaf\x27\x1c",
    "a RAR archive": rb"Rar!\x1a\x07",
    "a cabinet archive": rb"MSCF\0\0\0\0",
    "a cpio archive": rb"07070[12][0-9a-fA-F]{104}|070707[0-7]{70}[^0-9]",
    "an ar archive": rb"!<arch>\n",
    "a xar archive": rb"xar!\0",
}
_UNREADABLE_CODECS = {
    "compressed with LZ4": rb"\x04\x22\x4d\x18",
    "compressed with lzip": rb"LZIP\x01",
    "compressed with lzop": rb"\x89LZO\0",
    "compressed with compress (.Z)": rb"\x1f\x9d",
}
# How office documents, e-books and PyTorch's checkpoints begin.
_PACKAGE_MEMBER = re.compile(rb"\[Content_Types\]\.xml|_rels/\.rels|mimetype|[^/]+/data\.pkl")


def _match(table: dict[str, bytes], head: bytes) -> str | None:
    return next((kind for kind, magic in table.items() if re.match(magic, head)), None)


def unreadable_kind(head: bytes) -> str | None:
    """What these first bytes are of, if it is an archive or a codec that we know and cannot read."""
    return _match(_UNREADABLE | _UNREADABLE_CODECS, head)


def is_zip(head: bytes) -> bool:
    return _ZIP.match(head) is not None


def tar_codec(head: bytes) -> str | None:
    """The codec that a tar with these first bytes would be compressed with."""
    return "xz" if head.startswith(b"\x5d\0\0") else codec_of(head)  # xz's decoder reads the older .lzma too


def is_archive(file: IO[bytes], disposition: str | None, memory: int, notes: Notes) -> bool:
    """Should ``file``, whose own name does not tell, be extracted? ``disposition`` is its Content-Disposition."""
    if name := stated_name(disposition):
        if ARCHIVE_SUFFIX.search(name):
            return True
        if PACKAGE_SUFFIX.search(name):
            return False
    head = file.read(BLOCK)
    if tar.is_header(head) or _match(_UNREADABLE, head):
        return True
    if is_zip(head):
        if not _PACKAGE_MEMBER.fullmatch(_first_member(head)):
            return True
        notes.add("it is not extracted, as it is a document or a model in zip form")
    elif kind := _match(_UNREADABLE_CODECS, head):
        notes.add(f"it is not extracted, as it is {kind}, which is not supported")
    elif codec := tar_codec(head):
        file.seek(0)
        chunks = decoded(iter(partial(file.read, 4096), b""), Decoder(codec, memory, lenient=True))
        try:
            head = TarStream(chunks).peek(BLOCK)
        except (DecodeError, ImportError) as error:
            if codec_of(head):  # the mark of .lzma is too short to be sure of
                notes.add(f"it is not extracted, as it could not be looked into: {error}")
            return False
        return tar.is_header(head) or is_zip(head) or _match(_UNREADABLE, head) is not None
    return False


def holds_archive(path: str, memory: int) -> bool:
    """Is the file at ``path`` an archive that was saved as it is? Blocks."""
    with io.BufferedReader(retry_if_locked(io.FileIO, path)) as file:
        head = file.read(BLOCK)
        if is_zip(head) and _first_member(head).endswith(b".npy"):
            return False  # its server will have called it .npz
        file.seek(0)
        return is_archive(file, None, memory, Notes())


def _first_member(head: bytes) -> bytes:
    return head[30 : 30 + int.from_bytes(head[26:28], "little")]
