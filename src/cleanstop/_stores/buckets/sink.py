"""The one writer of objects: whole or not at all, with several parts in flight and each retried alone.

Invariant: a multipart upload whose id arrived is completed or aborted, or a warning names it. So a request that
begins or completes one is not cut off by a cancellation, until its grace has passed.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial

import anyio

from ..._core.errors import SourceError
from ..._core.tasks import REMOTE_GRACE, Changes, Child, despite_cancellation, reraise, wait_out
from ..._core.units import format_size
from ..._guards.slots import Slots
from ..base import Metadata, Reader, Store, Version
from ..retries import Retrier
from ..stall import StallTimer
from ..writing import STEP_GRACE, RemoteSink
from .buckets import split
from .conditions import require_conditions
from .multipart import BlockUpload, MultipartUpload, ObjectRequests, Part, Upload, crc32c_of
from .resumable import ResumableUpload

MIN_PART = 8 << 20
MAX_PARTS = 10_000
_IN_FLIGHT = 32 << 20  # for each object, unless that is fewer than two parts


def part_size(size: int | None) -> int:
    """For an object of at most ``size`` bytes. All its parts but the last are alike, as Cloudflare R2 demands."""
    if size is None:
        return 2 * MIN_PART
    return max(MIN_PART, -(-size // (MAX_PARTS << 20)) << 20)  # whole MiB


class ObjectSink(RemoteSink):
    """An object in a bucket.

    Attributes:
        most_bytes: For a stream, a size that it will not pass. A large one makes for larger parts.
    """

    most_bytes: int | None = None

    def __init__(
        self,
        store: Store,
        retrier: Retrier,
        url: str,
        *,
        connect: Callable[[], Awaitable[ObjectRequests]],
        large: Slots,
        overwrite: bool,
        metadata: Metadata | None,
        content: Reader | None,
    ) -> None:
        super().__init__(store, retrier, split(url)[0], url, metadata)
        self._connect = connect
        self._large = large
        self._overwrite = overwrite
        self._content = content
        self._holds_slot = False
        self._sending: set[Child[None]] = set()
        self._changes = Changes()
        self._clear()

    def _clear(self) -> None:
        self._chunks: deque[memoryview] = deque()
        self._held = 0
        self._parts = 0
        self._failure: BaseException | None = None
        self._may_have_begun = False
        self._has_begun = False

    async def restart(self, version: Version) -> None:
        await self.abort(None)
        await super().restart(version)
        requests = await self._connect()
        if not self._overwrite:
            await require_conditions(requests, partial(self._request, moves_bytes=False))
        self._upload = self._new_upload(requests)
        self._part_size = part_size(self.size)
        if self.size is None and self.most_bytes is not None:
            self._part_size = max(self._part_size, part_size(self.most_bytes))
        # GCS takes no condition on a multipart upload.
        self._needs_one_request = not self._overwrite and requests.bucket.scheme == "gs"
        if self._content is not None and (self.size or 0) > self._part_size:
            if self._needs_one_request:
                return self._end_early()
            await self._large.acquire()  # a file can wait, which a source on the network should not
            self._holds_slot = True

    def _new_upload(self, requests: ObjectRequests) -> Upload:
        bucket = requests.bucket
        if bucket.scheme == "az":
            return BlockUpload(requests, self.metadata, overwrite=self._overwrite)
        if self.resumes is None:
            upload = MultipartUpload(requests, self.metadata, overwrite=self._overwrite)
        else:
            upload = ResumableUpload(requests, self.metadata, self.resumes, overwrite=self._overwrite)
        if self._content is not None and "sha256" in self.metadata:  # our own hash of it, and no source's claim
            upload.sha256 = bytes.fromhex(self.metadata["sha256"])
        return upload

    def write(self, offset: int, data: bytes) -> bool:
        if self.ended_early and self._failure is None:
            return False
        self._chunks.append(memoryview(data))
        self._held += len(data)
        # A full part waits for one more byte, so that the last part is known to be the last.
        return self._held > self._part_size or self._failure is not None

    async def drain(self) -> None:
        await self._wait_for_room()
        while self._held > self._part_size:
            try:
                await self._begin()
            except Exception as error:
                self._fail(error)
                raise
            self._send_part()
            await self._wait_for_room()

    async def commit(self) -> None:
        ended_early, self.ended_early = self.ended_early, False
        self._raise_failure()
        if ended_early:
            assert self._content is not None and isinstance(self._upload, MultipartUpload)
            crc = await crc32c_of(self._content)
            return await self._publish_whole(self._content, partial(self._upload.put_streamed, self.size, crc))
        try:
            if self._parts or self._held > self._part_size:
                await self.drain()
            if not self._parts:
                size = self._held
                return await self._publish(partial(self._upload.put, self._take(size)), size)
            self._send_part()
            await self._changes.until(lambda: not self._sending or self._failure)
            self._raise_failure()
            await self._publish(self._upload.complete, None)
        finally:
            self.ended_early = False

    async def abort(self, after: BaseException | None) -> None:
        try:
            if self._may_have_begun:  # or no part was sent either
                for child in self._sending:
                    child.cancel()
                with anyio.CancelScope(shield=True):
                    await wait_out(self._changes.wait, lambda: not self._sending)
                    await self._upload.clean_up(self.delivery.status == "done", REMOTE_GRACE - STEP_GRACE)
        finally:
            self._clear()
            if self._holds_slot:
                self._holds_slot = False
                self._large.release()

    async def _begin(self) -> None:
        """Before each part but the last, which cannot be the first."""
        if self._needs_one_request:
            raise SourceError(
                f"{self.label} was not written: GCS cannot be told not to overwrite a stream of more than "
                f"{self._part_size >> 20} MiB. Allow overwriting, or write a local file and upload it with "
                'if_exists="error".'
            )
        if self._parts + 1 >= MAX_PARTS:
            raise SourceError(
                f"{self.label} was not written: a stream of unknown size ends at "
                f"{format_size(MAX_PARTS * self._part_size)}. Give its size, or max_bytes to atomic_write."
            )
        if self._has_begun:
            return

        async def begin(timer: StallTimer) -> None:
            await self._upload.begin(timer)
            self._has_begun = True

        self._may_have_begun = True
        await self._request(lambda timer: despite_cancellation(partial(begin, timer), lambda: STEP_GRACE))

    def _send_part(self) -> None:
        self._parts += 1
        send = partial(self._upload.send_part, self._parts, self._take(min(self._held, self._part_size)))
        # A part is the sink's, and outlives the attempt of the source that happened to fill it.
        with anyio.CancelScope(shield=True):
            self._sending.add(Child(partial(self._request, send), on_end=self._part_ended))

    def _part_ended(self, child: Child[None]) -> None:
        self._sending.remove(child)
        error = child.take_error()
        if error is not None and not child.cancelled:
            self._fail(error)
        self._changes.notify()

    def _take(self, size: int) -> Part:
        part = []
        self._held -= size
        while size:
            chunk = self._chunks.popleft()
            if len(chunk) > size:
                self._chunks.appendleft(chunk[size:])
            part.append(chunk[:size])
            size -= len(part[-1])
        return part

    async def _wait_for_room(self) -> None:
        """For the part that is filled next."""
        most = max(2, _IN_FLIGHT // self._part_size)
        await self._changes.until(lambda: len(self._sending) < most or self._failure)
        self._raise_failure()

    def _fail(self, error: BaseException) -> None:
        self._failure = self._failure or error
        self._end_early()

    def _raise_failure(self) -> None:
        if self._failure is not None:
            reraise(self._failure)
