"""What ``stream`` gives: the chunks, and what can be said of them before the first."""

from __future__ import annotations

from collections.abc import AsyncIterator, Mapping
from typing import Self

from .._core.headers import Headers, passed_on
from .._formats.names import Shape
from .._stores.base import Version
from .._stores.encoding import codings


class Reply:
    """What ``stream`` gives. Iterate over it for the chunks. A read that is cancelled loses nothing.

    Attributes:
        headers: The server's headers, in a read-only mapping that ignores case, and fit for a response of your own.
            Cookies, ``Content-Encoding`` and what is about one connection or server are left out. So is what
            ``decompress``, ``transform`` or ``compress`` makes untrue. ``Content-Length`` is there if ``size`` is.
        size: How many bytes the chunks will have in all, or None if that is not known.
    """

    def __init__(self, chunks: AsyncIterator[bytes], version: Version, shape: Shape) -> None:
        received = version.headers
        is_encoded = bool(codings(received.get("content-encoding", "")))
        fields = passed_on(received, verbatim=not (shape.changes_bytes or is_encoded or "content-range" in received))
        if shape.codec or shape.compress:  # these name the other form
            fields.pop("content-type", None)
            fields.pop("content-disposition", None)
        if version.size is not None:
            fields["content-length"] = str(version.size)
        self.headers: Mapping[str, str] = Headers(fields)
        self.size: int | None = version.size
        self._chunks = chunks

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        return await anext(self._chunks)
