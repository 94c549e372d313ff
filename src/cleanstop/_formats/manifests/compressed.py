"""A compressed manifest as a plain one. It expands only as it is read, and only so far."""

from __future__ import annotations

from collections.abc import Callable

from ..codecs import DecodeError, Decoder

_ALWAYS_ALLOWED = 16 << 20
_MAX_RATIO = 500
_MAX_SIZE = 2 << 30


class Decompressed:
    """``start`` is what has been taken from ``read`` already. ``fail`` makes the error for a cause."""

    def __init__(
        self, codec: str, start: bytes, read: Callable[[int], bytes], fail: Callable[[str], Exception]
    ) -> None:
        self._decoder = Decoder(codec)
        self._decoder.feed(start)
        self._read, self._fail = read, fail
        self._ready = memoryview(b"")
        self._taken, self._given, self._ended = len(start), 0, False

    def read(self, size: int, /) -> bytes:
        self._ready = self._ready or memoryview(self._next())
        data, self._ready = self._ready[:size], self._ready[size:]
        return bytes(data)

    def _next(self) -> bytes:
        try:
            while not (out := self._decoder.read()) and not self._ended:
                self._decoder.feed(data := self._read(64 << 10))
                self._taken, self._ended = self._taken + len(data), not data
        except (DecodeError, ImportError) as error:
            raise self._fail(str(error)) from None
        self._given += len(out)
        if self._given > min(_MAX_SIZE, _ALWAYS_ALLOWED + _MAX_RATIO * self._taken):
            raise self._fail(
                f"it expands more than {_MAX_RATIO} times, or past 2 GiB; if you trust it, unpack it first"
            )
        return out
