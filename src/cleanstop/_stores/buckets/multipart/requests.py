"""The requests that write one object, and the bytes that they carry."""

from __future__ import annotations

from collections.abc import AsyncIterable, Callable, Mapping, Sequence
from functools import partial
from typing import Protocol, Self, TypeAlias

import anyio

from ...base import TransientError
from ...stall import StallTimer
from ..client import Bucket, Reply

Part: TypeAlias = Sequence[memoryview]  # in the chunks that were read, since joining them would copy

_TIMEOUT = 15 * 60.0  # S3 can take minutes to complete an upload
_LEAST_PIECE = 64 << 10


def size_of(part: Part) -> int:
    return sum(map(len, part))


class ObjectRequests:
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
        self, method: str, query: Mapping[str, str], headers: Mapping[str, str], part: Part, timer: StallTimer
    ) -> Reply:
        headers = {**headers, "content-length": str(size_of(part))}
        return await self.send(method, query, headers, partial(_Pieces, part, timer))


class Upload(Protocol):
    """One store's requests for one object. Any may be repeated after a failure.

    They raise ``AlreadyExists`` if the object was not to be replaced, and ``RestartDownload`` if the parts are gone.
    """

    async def put(self, whole: Part, timer: StallTimer) -> None:
        """Store an object of a single part. No other method is called then."""

    async def begin(self, timer: StallTimer) -> None: ...

    async def send_part(self, number: int, part: Part, timer: StallTimer) -> None:
        """Parts count from 1, and may arrive in any order."""

    async def complete(self, timer: StallTimer) -> None: ...

    async def clean_up(self, completed: bool, seconds: float) -> None:
        """Remove what ``begin`` and the parts have left, or warn. Raises nothing."""


class _Pieces:
    """A request's body. Not a generator: engines drop a body that they could not send.

    Large pieces are cheaper, but on a slow link only small ones let the timer see that it moves.
    """

    def __init__(self, part: Part, timer: StallTimer) -> None:
        self._chunks = iter(part)
        self._left = memoryview(b"")
        self._timer = timer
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
        self._timer.moved(len(piece))
        return bytes(piece)
