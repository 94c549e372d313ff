"""Verify -> decode -> transform. Each stage is a task with a bounded channel behind it.

Invariant: the last channel ends without an error only if the source's bytes, as far as anything is known
about them, were right.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING

from ...._backends.stream import IteratorBody
from ...._core.contexts import asynccontextmanager
from ...._core.errors import SourceError
from ...._core.tasks import reraise, task_group
from ...._core.threads.calls import run_in_thread
from ...._core.threads.cores import on_spare_core
from ...._formats.checksums import Digest
from ...._formats.codecs import DecodeError, decoding
from ...options import Transform
from ..fetch import Fetch
from .channel import Channel, Read

if TYPE_CHECKING:
    from anyio.abc import TaskGroup

_HASH_ON_LOOP = 32 << 10  # quicker than a thread call


class Pipeline:
    def __init__(self, group: TaskGroup, fetch: Fetch) -> None:
        self.digest: Digest | None = None  # set once all of the source has passed
        self._group = group
        self._fetch = fetch
        self._provable = (fetch.source.checksum, fetch.source.size) != (None, None)

    def stage(self, work: Callable[[Channel], Awaitable[None]]) -> Channel:
        channel = Channel()
        self._group.start_soon(channel.fill, partial(work, channel))
        return channel

    async def fetching(self, channel: Channel) -> None:
        self._fetch.into(channel)
        await self._fetch.run()

    def verified(self, read: Read) -> Read:
        digest = Digest(self._fetch.source.checksum)

        async def read_verified() -> bytes:
            data = await read()
            if len(data) > _HASH_ON_LOOP:
                await run_in_thread(on_spare_core, digest.update, data)
            elif data:
                digest.update(data)
            else:
                self._fetch.verify(digest)
                self.digest = digest
            return data

        return read_verified

    def output(self, read: Read, codec: str | None, transform: Transform | None) -> Channel:
        decoded = self.stage(partial(self._decode, read, codec))
        return decoded if transform is None else self.stage(partial(self._transform, decoded, transform))

    async def _decode(self, read: Read, codec: str | None, out: Channel) -> None:
        try:
            await out.copy(read if codec is None else decoding(read, codec))
        except DecodeError as error:
            await self._prove(read)  # damage on the way deserves another try; a bad file does not
            raise SourceError(f"{self._fetch.source} cannot be decompressed: {error}.") from error

    async def _transform(self, given: Channel, transform: Transform, out: Channel) -> None:
        body = IteratorBody(transform(given), "transform")
        try:
            await out.copy(body.read)
        except Exception:
            if given.error is None:  # else that is the cause, whatever the transform made of it
                raise
        finally:
            await body.aclose()
        if given.error is not None:
            reraise(given.error)
        await self._prove(given.read)  # in case the transform stopped early

    async def _prove(self, read: Read) -> None:
        while self._provable and await read():
            pass


@asynccontextmanager
async def pipeline(fetch: Fetch) -> AsyncIterator[Pipeline]:
    async with task_group() as group:
        try:
            yield Pipeline(group, fetch)
        finally:
            group.cancel_scope.cancel()
