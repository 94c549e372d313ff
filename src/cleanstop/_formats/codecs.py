"""Decompression in bounded steps. Every member of a stream is read, and a cut stream is an error."""

from __future__ import annotations

import importlib
import re
import sys
import zlib
from collections.abc import Awaitable, Callable
from typing import Any

from .._core.errors import requiring
from .._core.sizes import DECODER_MEMORY
from .._core.threads import check_cancelled, on_spare_core, run_io
from .codecs_extra import SNAPPY_MAGIC, Brotli, Deflate64, Refused, Snappy, Unbroken, Zstd, memory_refusal

_OUT = 1 << 20
_IN = 64 << 10  # a member's end copies what follows it, so feed little at a time
_LONGEST_MAGIC = 10

_MAGIC = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh[1-9]",
    "xz": rb"\xfd7zXZ\x00",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # pzstd begins with a skippable frame
    "snappy": SNAPPY_MAGIC,
}


class DecodeError(Exception):
    """The bytes are not a whole stream of their codec."""


class _Zlib:
    """zlib in the shape of the standard library's other decompressors."""

    def __init__(self, wbits: int) -> None:
        self._inner = zlib.decompressobj(wbits)
        self.needs_input, self.eof, self.unused_data = True, False, b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        out = self._inner.decompress(self._inner.unconsumed_tail + data, max_length)
        self.needs_input = not self._inner.unconsumed_tail and len(out) < max_length
        self.eof, self.unused_data = self._inner.eof, self._inner.unused_data
        return out


def optional(module: str) -> Any:
    with requiring("codecs"):
        return importlib.import_module(module)


def codec_of(head: bytes) -> str | None:
    """The codec whose magic number these first bytes have, if any."""
    return next((codec for codec, magic in _MAGIC.items() if re.match(magic, head)), None)


def _member(codec: str, head: bytes, memory: int) -> Any:
    if codec == "gzip":
        return _Zlib(31)
    if codec == "deflate":  # some servers leave out the zlib wrapper (RFC 9110, 8.4.1.2)
        return _Zlib(15 if head[0] & 0x0F == 8 else -15)
    if codec == "raw deflate":
        return _Zlib(-15)
    if codec == "deflate64":
        return Deflate64(optional("inflate64"))
    if codec == "brotli":
        return Brotli(optional("brotli"))
    if codec == "snappy":
        return Snappy(optional("cramjam"))
    if codec == "bz2":
        return importlib.import_module("bz2").BZ2Decompressor()
    if codec == "xz":
        return importlib.import_module("lzma").LZMADecompressor(memlimit=min(memory, sys.maxsize))
    return Zstd(optional("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"), memory)


class Decoder:
    """``feed`` it, then ``read`` until that gives nothing. Blocks.

    With ``lenient``, what follows a whole member and is no other is passed over, and ``trailing`` says so.
    """

    def __init__(self, codec: str, memory: int = DECODER_MEMORY, *, lenient: bool = False) -> None:
        self.codec = codec
        self.members = 0
        self.trailing = False
        self._memory = memory
        self._lenient = lenient
        self._input = memoryview(b"")
        self._left_over = b""
        self._member: Any = None
        self._ended = False

    def feed(self, data: bytes) -> None:
        """Give it the next bytes, or ``b""`` at the end."""
        self._input, self._ended = memoryview(data), not data

    def read(self) -> bytes:
        """Up to about 2 MiB, or 16 MiB of Deflate64."""
        pieces, size = [], 0
        try:
            while size < _OUT and (piece := self._step()) is not None:
                check_cancelled()
                pieces.append(piece)
                size += len(piece)
        except (ImportError, MemoryError):
            raise
        except Refused as error:
            raise DecodeError(str(error)) from None
        except Exception as error:  # each library has its own class
            if self.codec == "xz" and "limit" in str(error):
                raise DecodeError(str(memory_refusal(self._memory))) from None
            raise DecodeError(f"it is not valid {self.codec} data ({error})") from error
        if self._ended and not size and not (self._member and self._member.eof):
            raise DecodeError(f"its {self.codec} data is cut short")
        return b"".join(pieces)

    def _step(self) -> bytes | None:
        if self.trailing:
            return None
        member, data = self._member, b""
        if member is None or member.eof or member.needs_input:
            data, self._left_over = self._left_over, b""
            if not data:
                data, self._input = bytes(self._input[:_IN]), self._input[_IN:]
            if not data:
                if self._ended and isinstance(member, Unbroken) and not member.eof:
                    member.finish()
                    return None if member.needs_input else b""
                return None
            if member is not None and member.eof and not (data := data.lstrip(b"\0")):
                return b""  # padding, as tapes and xz add
            if self._lenient and member is not None and member.eof and codec_of(data) != self.codec:
                if len(data) < _LONGEST_MAGIC and not self._ended:  # too little to tell
                    more, self._input = bytes(self._input[:_IN]), self._input[_IN:]
                    self._left_over = data + more
                    return b"" if more else None
                self.trailing = True
                return None
            if member is None or member.eof:
                member = self._member = _member(self.codec, data, self._memory)
                self.members += 1
        out: bytes = member.decompress(data, _OUT)
        if member.eof:
            self._left_over = member.unused_data
        return out


def decoding(
    read: Callable[[], Awaitable[bytes]], codec: str, memory: int = DECODER_MEMORY
) -> Callable[[], Awaitable[bytes]]:
    """``read`` with ``codec`` undone, in a thread. Both give ``b""`` at the end."""
    decoder = Decoder(codec, memory)
    hungry, ended = True, False

    async def read_decoded() -> bytes:
        nonlocal hungry, ended
        while True:
            if hungry:
                if ended:
                    return b""
                decoder.feed(data := await read())
                ended = not data
            out = await run_io(on_spare_core, decoder.read)
            hungry = len(out) < _OUT and not (ended and out)
            if out:
                return out

    return read_decoded
