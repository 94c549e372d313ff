"""Compression in bounded steps. No name or time is stored, so the same input gives the same output."""

from __future__ import annotations

import importlib
import sys
import zlib
from collections.abc import Awaitable, Callable

from .._core.cores import spare_cores
from .._core.threads import run_io
from .codecs import SNAPPY_MAGIC, optional

BATCH_BYTES = 512 << 10
"""How much is worth a thread call."""

_STEP = 64 << 10  # between looks for a cancellation


class Compressor:
    """One stream of ``codec``. Raises ``ImportError`` if its library is missing."""

    _compress: Callable[[memoryview], bytes]
    _finish: Callable[[], bytes]

    def __init__(self, codec: str) -> None:
        if codec == "snappy":  # framed streams may follow one another, and the magic number alone is an empty one
            snappy = optional("cramjam").snappy
            self._compress = lambda data: bytes(snappy.compress(data))
            self._finish = lambda: SNAPPY_MAGIC
            return
        if codec == "brotli":
            inner = optional("brotli").Compressor(quality=5)  # its default makes under 1 MB a second
            self._compress = inner.process
            self._finish = inner.finish
            return
        if codec == "gzip":
            inner = zlib.compressobj(wbits=31)
        elif codec == "bz2":
            inner = importlib.import_module("bz2").BZ2Compressor()
        elif codec == "xz":
            inner = importlib.import_module("lzma").LZMACompressor()
        else:
            zstd = optional("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
            inner = zstd.ZstdCompressor(options={zstd.CompressionParameter.checksum_flag: 1})
        self._compress = inner.compress
        self._finish = inner.flush

    def compress(self, data: bytes, *, last: bool) -> bytes:
        """The output that is ready, which may be none; with ``last``, all the rest. Blocks."""
        view = memoryview(data)
        pieces = [spare_cores.run(self._compress, view[start : start + _STEP]) for start in range(0, len(view), _STEP)]
        if last:
            pieces.append(spare_cores.run(self._finish))
        return b"".join(pieces)


def compressing(read: Callable[[], Awaitable[bytes]], codec: str) -> Callable[[], Awaitable[bytes]]:
    """``read`` with ``codec`` applied, in a thread. Both give ``b""`` at the end."""
    compressor = Compressor(codec)
    ended = False

    async def read_compressed() -> bytes:
        nonlocal ended
        while not ended:
            batch = bytearray()
            while len(batch) < BATCH_BYTES and not ended:
                data = await read()
                batch += data
                ended = not data
            if out := await run_io(compressor.compress, bytes(batch), last=ended):
                return out
        return b""

    return read_compressed
