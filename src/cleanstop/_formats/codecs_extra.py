"""The codecs of the ``codecs`` extra, in the shape of the standard library's decompressors.

Brotli and snappy have no members, so each takes the whole input and is at ``eof`` only after ``finish``.
"""

from __future__ import annotations

from typing import Any

from .._core.errors import missing_extra
from .._core.units import format_size

SNAPPY_MAGIC = b"\xff\x06\x00\x00sNaPpY"  # no valid raw block begins so
RAW_SNAPPY_LIMIT = 256 << 20

_LONGEST_FRAME = 128 << 10  # it holds 64 KiB at most


class Refused(Exception):
    """The data may be valid, but is past a limit."""


def memory_refusal(limit: int, needed: int | None = None) -> Refused:
    enough = f"{-(-needed >> 20)}MiB" if needed else "2GiB"
    return Refused(
        f"decoding it needs {format_size(needed) + ' of' if needed else 'more'} memory, and the limit is "
        f'{format_size(limit)}; raise it with decoder_memory="{enough}"'
    )


class Zstd:
    """One frame. Its window takes memory only as it fills, so a long one is refused only once ``limit`` has."""

    needs_input, eof, unused_data = True, False, b""

    def __init__(self, zstd: Any, limit: int) -> None:
        longest = zstd.DecompressionParameter.window_log_max
        self._inner = zstd.ZstdDecompressor(options={longest: longest.bounds()[1]})
        self._limit, self._size, self._head = limit, 0, b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        self._head += data[: 18 - len(self._head)]  # the longest frame header
        inner = self._inner
        out: bytes = inner.decompress(data, max_length)
        self._size += len(out)
        if self._size > self._limit and (window := self._window()) > self._limit:
            raise memory_refusal(self._limit, window)
        self.needs_input, self.eof, self.unused_data = inner.needs_input, inner.eof, inner.unused_data
        return out

    def _window(self) -> int:
        """RFC 8878, 3.1.1.1."""
        flags, window = self._head[4:6]
        if not flags & 0x20:
            return (8 + (window & 7)) << (7 + (window >> 3))
        start, length = 5 + (0, 1, 2, 4)[flags & 3], 1 << (flags >> 6)  # one segment: the window is the content
        return int.from_bytes(self._head[start : start + length], "little") + (256 if length == 2 else 0)


class Deflate64:
    """inflate64 cannot bound its output, so it is fed little at a time: a byte can become 29 kB."""

    needs_input, eof, unused_data = True, False, b""

    def __init__(self, inflate64: Any) -> None:
        self._inner = inflate64.Inflater()
        self._held = memoryview(b"")

    def decompress(self, data: bytes, max_length: int) -> bytes:
        held = memoryview(data) if data else self._held
        out: bytes = self._inner.inflate(bytes(held[:512]))
        self._held = held[512:]
        self.needs_input, self.eof = not self._held, self._inner.eof
        return out


class Unbroken:
    needs_input, eof, unused_data = True, False, b""

    def finish(self) -> None:
        """No more input comes. Sets ``eof`` if the stream is whole, or clears ``needs_input`` if output is left."""
        raise NotImplementedError


class Brotli(Unbroken):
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


class Snappy(Unbroken):
    """The framed format if the input begins with its magic number, else one raw block."""

    def __init__(self, cramjam: Any) -> None:
        self._snappy = cramjam.snappy
        self._held = bytearray()
        self._framed = False
        self._block: memoryview | None = None

    def decompress(self, data: bytes, max_length: int) -> bytes:
        if self._block is not None:
            out, self._block = bytes(self._block[:max_length]), self._block[max_length:]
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
            raise Refused(
                f"it would be a raw snappy block of {format_size(size)}, which cannot be streamed, and the limit is "
                f"{format_size(RAW_SNAPPY_LIMIT)}; compress it in snappy's framed format"
            )
        return size

    def finish(self) -> None:
        if self._framed:
            self.eof = not self._held
        elif not SNAPPY_MAGIC.startswith(self._held) and self._raw_size() <= 22 * len(self._held):  # its best ratio
            self._block = memoryview(self._snappy.decompress_raw(self._held))
            self._held, self.needs_input = bytearray(), False
