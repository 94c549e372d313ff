"""The requests that write one object, and the bytes that they carry."""

from __future__ import annotations

from collections.abc import AsyncIterable, Callable, Mapping, Sequence
from functools import partial
from typing import Self, TypeAlias

import anyio

from ...base import TransientError, Watch
from ..client import Bucket, Reply

Part: TypeAlias = Sequence[memoryview]  # in the chunks that were read, since joining them would copy

_TIMEOUT = 15 * 60.0  # S3 can take minutes to complete an upload
_LEAST_PIECE = 64 << 10


def size_of(part: Part) -> int:
    return sum(map(len, part))


class Requests:
    """Each is tried once, within the store's time-out."""

    def __init__(self, bucket: Bucket, key: str, label: str) -> None:
        self.bucket = bucket
        self.key = key
        self.label = label

    async def send(
        self,
        method: str,
        query: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        body: Callable[[], AsyncIterable[bytes]] | None = None,
    ) -> Reply:
        timeout = self.bucket.settings.timeout or _TIMEOUT
        with anyio.move_on_after(timeout):
            return await self.bucket.send(method, self.key, self.label, query=query, headers=headers, body=body)
        raise TransientError(f"{self.label}: a request took longer than {timeout:g} s")

    async def send_bytes(
        self, method: str, query: Mapping[str, str], headers: Mapping[str, str], part: Part, watch: Watch
    ) -> Reply:
        headers = {**headers, "content-length": str(size_of(part))}
        return await self.send(method, query, headers, partial(_Pieces, part, watch))

    def says(self, error: Exception, *codes: str) -> bool:
        """Whether the store's error code is one of these. A key may hold any word, so the label does not count."""
        text = str(error).removeprefix(self.label)
        return any(code in text for code in codes)


class _Pieces:
    """A request's body. Not a generator: engines drop a body that they could not send.

    Large pieces are cheaper, but on a slow link only small ones let ``watch`` see that it moves.
    """

    def __init__(self, part: Part, watch: Watch) -> None:
        self._chunks = iter(part)
        self._left = memoryview(b"")
        self._watch = watch
        self._sent = 0
        self._started = anyio.current_time()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        self._left = self._left or next(self._chunks, self._left)
        if not self._left:
            raise StopAsyncIteration
        most = max(_LEAST_PIECE, int(self._sent / (anyio.current_time() - self._started + 2)))
        piece, self._left = self._left[:most], self._left[most:]
        self._sent += len(piece)
        self._watch(len(piece))
        return bytes(piece)
