"""Decompression in bounded steps. Every member of a stream is read, and a cut stream is an error."""

from __future__ import annotations

import importlib
import re
import sys
import zlib
from collections.abc import Awaitable, Callable
from typing import Any

from .._core.cores import spare_cores
from .._core.errors import missing_extra, requiring
from .._core.sizes import DECODER_MEMORY
from .._core.threads import check_cancelled, run_io
from .._core.units import format_size

SNAPPY_MAGIC = b"\xff\x06\x00\x00sNaPpY"  # no valid raw block begins so
RAW_SNAPPY_LIMIT = 256 << 20
_LONGEST_FRAME = 128 << 10  # of snappy; it holds 64 KiB at most
_OUTPUT_STEP = 1 << 20
_INPUT_STEP = 64 << 10  # a member's end copies what follows it, so feed little at a time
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


class _Refused(Exception):
    """The data may be valid, but is past a limit."""


def _memory_refusal(limit: int, needed: int | None = None) -> _Refused:
    enough = f"{-(-needed >> 20)}MiB" if needed else "2GiB"
    return _Refused(
        f"decoding it needs {format_size(needed) + ' of' if needed else 'more'} memory, and the limit is "
        f'{format_size(limit)}; raise it with decoder_memory="{enough}"'
    )


def optional(module: str) -> Any:
    with requiring("codecs"):
        return importlib.import_module(module)


def codec_of(head: bytes) -> str | None:
    """The codec whose magic number these first bytes have, if any."""
    return next((codec for codec, magic in _MAGIC.items() if re.match(magic, head)), None)


def _decompressor(codec: str, head: bytes, memory: int) -> Any:
    if codec == "gzip":
        return _Zlib(31)
    if codec == "deflate":  # some servers leave out the zlib wrapper (RFC 9110, 8.4.1.2)
        return _Zlib(15 if head[0] & 0x0F == 8 else -15)
    if codec == "raw deflate":
        return _Zlib(-15)
    if codec == "deflate64":
        return _Deflate64(optional("inflate64"))
    if codec == "brotli":
        return _Brotli(optional("brotli"))
    if codec == "snappy":
        return _Snappy(optional("cramjam"))
    if codec == "bz2":
        return importlib.import_module("bz2").BZ2Decompressor()
    if codec == "xz":
        return importlib.import_module("lzma").LZMADecompressor(memlimit=min(memory, sys.maxsize))
    return _Zstd(optional("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"), memory)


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
        self._input = memoryview(data)
        self._ended = not data

    def read(self) -> bytes:
        """Up to about 2 MiB, or 16 MiB of Deflate64."""
        pieces = []
        size = 0
        try:
            while size < _OUTPUT_STEP and (piece := self._step()) is not None:
                check_cancelled()
                pieces.append(piece)
                size += len(piece)
        except (ImportError, MemoryError):
            raise
        except _Refused as error:
            raise DecodeError(str(error)) from None
        except Exception as error:  # each library has its own class
            if self.codec == "xz" and "limit" in str(error):
                raise DecodeError(str(_memory_refusal(self._memory))) from None
            raise DecodeError(f"it is not valid {self.codec} data ({error})") from error
        if self._ended and not size and not (self._member and self._member.eof):
            raise DecodeError(f"its {self.codec} data is cut short")
        return b"".join(pieces)

    def _step(self) -> bytes | None:
        """Some output, which may be empty. None when nothing more can be done without input."""
        if self.trailing:
            return None
        member = self._member
        if member is not None and not member.eof and not member.needs_input:
            return self._decompress(b"")  # it still holds output
        data = self._left_over or self._take_input()
        self._left_over = b""
        if not data:
            if self._ended and isinstance(member, _Unbroken) and not member.eof:
                member.finish()
                return None if member.needs_input else b""
            return None
        if member is None:
            return self._start_member(data)
        return self._after_member(data) if member.eof else self._decompress(data)

    def _after_member(self, data: bytes) -> bytes | None:
        data = data.lstrip(b"\0")  # padding, as tapes and xz add
        if not data:
            return b""
        if not self._lenient or codec_of(data) == self.codec:
            return self._start_member(data)
        if len(data) < _LONGEST_MAGIC and not self._ended:  # too little to tell
            more = self._take_input()
            self._left_over = data + more
            return b"" if more else None
        self.trailing = True
        return None

    def _start_member(self, data: bytes) -> bytes:
        self._member = _decompressor(self.codec, data, self._memory)
        self.members += 1
        return self._decompress(data)

    def _decompress(self, data: bytes) -> bytes:
        out: bytes = self._member.decompress(data, _OUTPUT_STEP)
        if self._member.eof:
            self._left_over = self._member.unused_data
        return out

    def _take_input(self) -> bytes:
        data = bytes(self._input[:_INPUT_STEP])
        self._input = self._input[_INPUT_STEP:]
        return data


def decoding(
    read: Callable[[], Awaitable[bytes]], codec: str, memory: int = DECODER_MEMORY
) -> Callable[[], Awaitable[bytes]]:
    """``read`` with ``codec`` undone, in a thread. Both give ``b""`` at the end."""
    decoder = Decoder(codec, memory)
    hungry = True
    ended = False

    async def read_decoded() -> bytes:
        nonlocal hungry, ended
        while True:
            if hungry:
                if ended:
                    return b""
                data = await read()
                decoder.feed(data)
                ended = not data
            out = await run_io(spare_cores.run, decoder.read)
            hungry = len(out) < _OUTPUT_STEP and not (ended and out)
            if out:
                return out

    return read_decoded


# Each class below gives one library the interface of bz2's and lzma's decompressors, which `Decoder` drives.


class _Decompressor:
    needs_input = True
    eof = False
    unused_data = b""


class _Zlib(_Decompressor):
    def __init__(self, wbits: int) -> None:
        self._inner = zlib.decompressobj(wbits)

    def decompress(self, data: bytes, max_length: int) -> bytes:
        out = self._inner.decompress(self._inner.unconsumed_tail + data, max_length)
        self.needs_input = not self._inner.unconsumed_tail and len(out) < max_length
        self.eof = self._inner.eof
        self.unused_data = self._inner.unused_data
        return out


class _Zstd(_Decompressor):
    """One frame. Its window takes memory only as it fills, so a long one is refused only once ``limit`` has."""

    def __init__(self, zstd: Any, limit: int) -> None:
        longest = zstd.DecompressionParameter.window_log_max
        self._inner = zstd.ZstdDecompressor(options={longest: longest.bounds()[1]})
        self._limit = limit
        self._size = 0
        self._head = b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        self._head += data[: 18 - len(self._head)]  # the longest frame header
        inner = self._inner
        out: bytes = inner.decompress(data, max_length)
        self._size += len(out)
        if self._size > self._limit and (window := self._window()) > self._limit:
            raise _memory_refusal(self._limit, window)
        self.needs_input = inner.needs_input
        self.eof = inner.eof
        self.unused_data = inner.unused_data
        return out

    def _window(self) -> int:
        """RFC 8878, 3.1.1.1."""
        flags, window = self._head[4:6]
        if not flags & 0x20:
            return (8 + (window & 7)) << (7 + (window >> 3))
        # A frame of one segment has no window of its own: it is as long as the content.
        start = 5 + (0, 1, 2, 4)[flags & 3]
        length = 1 << (flags >> 6)
        return int.from_bytes(self._head[start : start + length], "little") + (256 if length == 2 else 0)


class _Deflate64(_Decompressor):
    """inflate64 cannot bound its output, so it is fed little at a time: a byte can become 29 kB."""

    def __init__(self, inflate64: Any) -> None:
        self._inner = inflate64.Inflater()
        self._held = memoryview(b"")

    def decompress(self, data: bytes, max_length: int) -> bytes:
        held = memoryview(data) if data else self._held
        out: bytes = self._inner.inflate(bytes(held[:512]))
        self._held = held[512:]
        self.needs_input = not self._held
        self.eof = self._inner.eof
        return out


class _Unbroken(_Decompressor):
    """For a codec without members. It takes the whole input, and is at ``eof`` only after ``finish``."""

    def finish(self) -> None:
        """No more input comes. Sets ``eof`` if the stream is whole, or clears ``needs_input`` if output is left."""
        raise NotImplementedError


class _Brotli(_Unbroken):
    def __init__(self, brotli: Any) -> None:
        self._inner = brotli.Decompressor()
        if not hasattr(self._inner, "can_accept_more_data"):  # older ones cannot bound their output
            raise ImportError(missing_extra("brotli 1.2 or later", "codecs"), name="brotli")

    def decompress(self, data: bytes, max_length: int) -> bytes:
        if self._inner.is_finished():
            raise ValueError("more follows its end")
        out: bytes = self._inner.process(data, output_buffer_limit=max_length // 2)  # which it may pass, up to twice
        self.needs_input = self._inner.is_finished() or (not out and self._inner.can_accept_more_data())
        return out

    def finish(self) -> None:
        self.eof = self._inner.is_finished()


class _Snappy(_Unbroken):
    """The framed format if the input begins with its magic number, else one raw block."""

    def __init__(self, cramjam: Any) -> None:
        self._snappy = cramjam.snappy
        self._held = bytearray()
        self._framed = False
        self._block: memoryview | None = None

    def decompress(self, data: bytes, max_length: int) -> bytes:
        if self._block is not None:
            out = bytes(self._block[:max_length])
            self._block = self._block[max_length:]
            self.eof = not self._block
            return out
        self._held += data
        self._framed = self._framed or self._held.startswith(SNAPPY_MAGIC)
        if self._framed:
            return self._next_frame()
        if len(self._held) >= len(SNAPPY_MAGIC) and len(self._held) > 32 + self._raw_size() * 6 // 5:
            raise ValueError("it is neither framed nor one raw block; Hadoop's and snappy-java's forms are not read")
        return b""

    def _next_frame(self) -> bytes:
        held = self._held
        size = 4 + int.from_bytes(held[1:4], "little")
        skippable = bool(held) and 0x80 <= held[0] < 0xFF
        if size > _LONGEST_FRAME and not skippable:
            raise ValueError("a frame is too long")
        self.needs_input = len(held) < size
        if self.needs_input:
            return b""
        out = b"" if skippable else bytes(self._snappy.decompress(SNAPPY_MAGIC + held[:size]))
        del held[:size]
        return out

    def _raw_size(self) -> int:
        size: int = self._snappy.decompress_raw_len(bytes(self._held[:5]))
        if size > RAW_SNAPPY_LIMIT:
            raise _Refused(
                f"it would be a raw snappy block of {format_size(size)}, which cannot be streamed, and the limit is "
                f"{format_size(RAW_SNAPPY_LIMIT)}; compress it in snappy's framed format"
            )
        return size

    def finish(self) -> None:
        if self._framed:
            self.eof = not self._held
        elif not SNAPPY_MAGIC.startswith(self._held) and self._raw_size() <= 22 * len(self._held):  # its best ratio
            self._block = memoryview(self._snappy.decompress_raw(self._held))
            self._held = bytearray()
            self.needs_input = False
