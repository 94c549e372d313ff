"""Store a stream as one object, whole or not at all, with several parts in flight and each retried alone.

Invariant: a multipart upload whose id arrived is completed or aborted, or a warning names it. So a request that
begins or completes one is not cut off by a cancellation, until its grace has passed.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Protocol

import anyio

from ...._core.tasks import REMOTE_GRACE, TaskGroup, despite_cancellation
from ...._guards.slots import Slots
from ...base import Body, Retry, Watch
from .requests import Part

MIN_PART = 8 << 20
_MAX_PART = 4000 << 20  # Azure's; the others allow 5 GiB
_MAX_PARTS = 10_000
_IN_FLIGHT = 32 << 20  # for each object, unless that is fewer than two parts
STEP_GRACE = REMOTE_GRACE * 0.3  # for the request under way; the rest is for the abort


class Upload(Protocol):
    """One store's requests for one object. Any may be repeated after a failure.

    They raise ``AlreadyExists`` if the object was not to be replaced, and ``RestartDownload`` if the parts are gone.
    """

    async def put(self, whole: Part, watch: Watch) -> None:
        """Store an object of a single part. No other method is called then."""

    async def begin(self, watch: Watch) -> None: ...

    async def send_part(self, number: int, part: Part, watch: Watch) -> None:
        """Parts count from 1, and may arrive in any order."""

    async def complete(self, watch: Watch) -> None: ...

    async def clean_up(self, completed: bool, seconds: float) -> None:
        """Remove what ``begin`` and the parts have left, or warn. Raises nothing."""


def part_size(size: int | None, number: int = 1) -> int:
    """Whole MiB, and few enough for any store. Without a ``size`` they double every 1,000, which reaches past 5 TiB."""
    if size is None:
        return min(MIN_PART << (number - 1) // 1000, _MAX_PART)
    return max(MIN_PART, -(-size // (_MAX_PARTS << 20)) << 20)


class ObjectWriter:
    """``stored`` is set as soon as the store has accepted the object, since a cancellation may follow."""

    def __init__(self, upload: Upload, retry: Retry) -> None:
        self.stored = False
        self._upload = upload
        self._retry = retry

    async def write(self, body: Body, size: int | None) -> None:
        """Store all that ``body`` gives. It is read once, and its ``size`` need not be known."""
        parts = _PartReader(body, size)
        await parts.fill()
        if parts.ended:
            return await self._retry(partial(self._store, partial(self._upload.put, parts.take())))
        try:
            await self._retry(self._begin)
            await self._send(parts)
            await self._retry(partial(self._store, self._upload.complete), watched=False)
        finally:
            with anyio.CancelScope(shield=True):
                await self._upload.clean_up(self.stored, REMOTE_GRACE - STEP_GRACE)

    async def _begin(self, watch: Watch) -> None:
        await despite_cancellation(partial(self._upload.begin, watch), STEP_GRACE)

    async def _send(self, parts: _PartReader) -> None:
        slots = Slots(2)  # a part has one from before it is read until it has arrived
        arrived = 0

        async def send(number: int, part: list[memoryview]) -> None:
            nonlocal arrived
            await self._retry(partial(self._upload.send_part, number, part))
            part.clear()  # the finished task may be kept for a while
            arrived += 1
            slots.release()

        async with TaskGroup() as group:
            while not parts.ended:
                slots.resize(max(2, _IN_FLIGHT // parts.size))
                await slots.acquire()
                await parts.fill()
                group.start_soon(send, parts.number, parts.take())
        await anyio.lowlevel.checkpoint()
        if not parts.ended or arrived != parts.number - 1:  # a task group ends quietly on a stray cancellation
            raise RuntimeError(f"the upload was interrupted after {arrived:,} parts")

    async def _store(self, request: Callable[[Watch], Awaitable[None]], watch: Watch) -> None:
        async def store() -> None:
            await request(watch)
            self.stored = True

        await despite_cancellation(store, STEP_GRACE)


class _PartReader:
    """Cuts a stream into parts. It reads one chunk ahead, so that the last part is known to be the last."""

    def __init__(self, body: Body, total: int | None) -> None:
        self.number = 1
        self.ended = False
        self._body = body
        self._total = total
        self._part: list[memoryview] = []
        self._held = 0
        self._ahead = memoryview(b"")

    @property
    def size(self) -> int:
        return part_size(self._total, self.number)

    async def fill(self) -> None:
        while not self.ended:
            self._ahead = self._ahead or memoryview(await self._body.read())
            self.ended = not self._ahead
            room = self.size - self._held
            if self.ended or not room:
                return
            self._part.append(self._ahead[:room])
            self._held += len(self._part[-1])
            self._ahead = self._ahead[room:]

    def take(self) -> list[memoryview]:
        part, self._part, self._held = self._part, [], 0
        self.number += 1
        return part
