"""``lines``: chunks of bytes, cut into lines."""

from __future__ import annotations

import codecs
import io
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from typing import Any, Self, overload

import anyio

from .._core import units
from .._core.threads import check_cancelled
from .._core.units import Size
from .chunks import checked_chunk, checked_chunks

_AT_A_TIME = 16 << 10
_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_MAKER = "the argument of lines"


@overload
def lines(chunks: AsyncIterable[bytes], *, encoding: None = None, max_length: Size = ...) -> AsyncIterator[bytes]: ...
@overload
def lines(chunks: Iterable[bytes], *, encoding: None = None, max_length: Size = ...) -> Iterator[bytes]: ...
@overload
def lines(chunks: AsyncIterable[bytes], *, encoding: str, max_length: Size = ...) -> AsyncIterator[str]: ...
@overload
def lines(chunks: Iterable[bytes], *, encoding: str, max_length: Size = ...) -> Iterator[str]: ...
def lines(
    chunks: AsyncIterable[bytes] | Iterable[bytes], *, encoding: str | None = None, max_length: Size = "16MiB"
) -> AsyncIterator[Any] | Iterator[Any]:
    """Cut chunks of bytes into lines, each with its ``\\n`` or ``\\r\\n``. The last may have none.

    A cancelled read loses nothing.

    Args:
        chunks: An async iterable, such as ``stream`` gives, for use with ``async for``; or a plain one, such as
            ``sync.stream`` gives, for use with ``for``.
        encoding: Decode the bytes, and give text. A byte order mark is left out.
        max_length: The longest line that is allowed.

    Raises:
        TypeError: ``chunks`` is not an iterable of bytes.
        ValueError: A line is longer than ``max_length``, the bytes are not in ``encoding``, or they are UTF-16 and
            none was given.
    """
    limit = units.size(max_length, "max_length")
    if isinstance(chunks, str | bytes | bytearray | memoryview):
        raise TypeError(f"lines takes an iterable of chunks, not {type(chunks).__name__}; for one, use splitlines()")
    if isinstance(chunks, Iterable) and not isinstance(chunks, AsyncIterable):
        return _BlockingLines(iter(chunks), encoding, limit)
    return _AsyncLines(checked_chunks(chunks, _MAKER), encoding, limit)


class _Lines:
    """Not a generator, so that leaving the loop early leaves nothing for the collector."""

    def __init__(self, encoding: str | None, max_length: int) -> None:
        self._decoder = None if encoding is None else codecs.getincrementaldecoder(encoding)()
        self._max_length = max_length
        self._chunk = io.BytesIO()
        self._ready: list[bytes] = []  # last first
        self._unfinished = bytearray()
        self._count = 0
        self._undecodable: UnicodeError | None = None

    def _take(self) -> Any:
        self._count += 1
        if len(self._ready[-1]) > self._max_length:
            raise self._too_long(self._count)
        if self._decoder is not None:
            text = self._ready.pop().decode(errors="surrogatepass")
            return text.removeprefix("\ufeff") if self._count == 1 else text
        if self._count == 1 and self._ready[-1].startswith(_WIDE_MARKS):
            self._count = 0  # so that it is raised again
            raise ValueError('this is UTF-16 or UTF-32 text, which cannot be cut as bytes: pass encoding="utf-16"')
        return self._ready.pop()

    def _cut(self) -> bool:
        """Cut some more of the current chunk. False if it is used up."""
        if self._undecodable is not None:  # to go on would drop the lines of that chunk
            raise self._undecodable
        if len(self._unfinished) > self._max_length:
            raise self._too_long(self._count + 1)
        found = self._chunk.readlines(_AT_A_TIME)
        if not found:
            return False
        tail = b"" if found[-1].endswith(b"\n") else found.pop()
        if found and self._unfinished:
            found[0] = bytes(self._unfinished) + found[0]
            self._unfinished = bytearray()
        self._unfinished += tail
        self._ready = found[::-1]
        return True

    def _feed(self, chunk: bytes) -> bool:
        """Take the next chunk, or ``b""`` at the end. False if no line is left."""
        data = chunk if self._decoder is None else self._as_utf8(self._decoder, chunk)
        if chunk:
            self._chunk = io.BytesIO(data)
        else:
            self._unfinished += data
        if not chunk and self._unfinished:
            self._ready = [bytes(self._unfinished)]
            self._unfinished = bytearray()
        return bool(chunk or self._ready)

    def _as_utf8(self, decoder: codecs.IncrementalDecoder, chunk: bytes) -> bytes:
        """So that any text can be cut at the byte of a newline."""
        try:
            return decoder.decode(chunk, final=not chunk).encode(errors="surrogatepass")
        except UnicodeError as error:
            self._undecodable = error
            raise

    def _too_long(self, number: int) -> ValueError:
        return ValueError(
            f"line {number:,} is longer than max_length ({units.format_size(self._max_length)}). Check that the "
            "data is decompressed text whose lines end in \\n, or raise max_length."
        )


class _AsyncLines(_Lines):
    def __init__(self, chunks: AsyncIterable[object], encoding: str | None, max_length: int) -> None:
        super().__init__(encoding, max_length)
        self._chunks = aiter(chunks)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        while not self._ready:
            await anyio.lowlevel.checkpoint()
            while not self._ready and not self._cut():
                if not self._feed(await self._read()):
                    raise StopAsyncIteration
        return self._take()

    async def _read(self) -> bytes:
        async for chunk in self._chunks:
            if data := checked_chunk(chunk, _MAKER):
                return data
            await anyio.lowlevel.checkpoint()
        return b""


class _BlockingLines(_Lines):
    def __init__(self, chunks: Iterator[bytes], encoding: str | None, max_length: int) -> None:
        super().__init__(encoding, max_length)
        self._chunks = chunks

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        while not self._ready:
            check_cancelled()
            if not self._cut() and not self._feed(self._read()):
                raise StopIteration
        return self._take()

    def _read(self) -> bytes:
        for chunk in self._chunks:
            if not isinstance(chunk, bytes | bytearray | memoryview):
                raise TypeError(f"{_MAKER} must yield bytes, not {type(chunk).__name__}; encode text first")
            if chunk:
                return bytes(chunk)
        return b""
