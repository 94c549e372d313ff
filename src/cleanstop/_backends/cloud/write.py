"""Upload an object, whole or not at all.

Invariant: a multipart upload that was begun is completed or aborted, or a warning names it. So a request that
begins or completes one is not cut off by a cancellation, until its grace has passed.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import anyio

from ..._core.errors import SourceError
from ..._core.redact import redact
from ..._core.tasks import REMOTE_GRACE, despite_cancellation
from ..._core.units import format_size
from ..._guards.slots import Slots
from ..base import AlreadyExists, Body, Payload, TransientError, Watch
from ..http.session import HttpSession
from . import s3_multipart
from .buckets import TIMEOUTS, Buckets, split, translate, translating
from .orphans import Orphans
from .s3_requests import S3Requests

MIN_PART = 8 << 20
_MAX_PARTS = 10_000
_IN_FLIGHT = 32 << 20  # for each file, unless that is fewer than two parts
LARGE_AT_ONCE = 3
MAX_SINGLE_PUT = 1 << 30  # it is held in memory
_STEP_GRACE = REMOTE_GRACE * 0.3  # for the request under way, for the abort, and for a second try at it


def part_size(size: int) -> int:
    """Whole MiB, and few enough for any store."""
    return max(MIN_PART, -(-size // (_MAX_PARTS << 20)) << 20)


class CloudUploadBackend:
    """``large`` limits the multipart uploads of a run, each of which holds several parts in memory."""

    watchable = False

    def __init__(self, buckets: Buckets, http: HttpSession, url: str, large: Slots) -> None:
        self.label, self.stored = redact(url), False
        self.host, self._key = split(url)
        self._buckets = buckets
        self._http = http
        self._large = large
        self._sent: dict[str | None, str] = {}  # SHA-256 by ETag, since some servers drop a signed URL's metadata

    async def look(self, size: int, watch: Watch) -> tuple[bool, str | None]:
        client = await self._buckets.client(self.host, "write", self.label)
        try:
            with translating(self.label):
                found = await client.get_async(self._key, options={"head": True})
        except SourceError as error:
            if error.status in (403, 404):  # credentials may allow writing only
                return False, None
            raise
        if found.meta["size"] != size:
            return True, None
        digits = found.attributes.get("sha256") or self._sent.get((found.meta["e_tag"] or "").strip('"'))
        return True, digits and f"sha256:{digits}"

    async def remove(self) -> None:
        client = await self._buckets.client(self.host, "write", self.label)
        with translating(self.label), suppress(FileNotFoundError):
            await client.delete_async(self._key)

    async def put(self, payload: Payload, *, overwrite: bool) -> None:
        client = await self._buckets.client(self.host, "write", self.label)
        attributes = {"sha256": payload.checksum.partition(":")[2]}  # how a rerun knows it
        part = part_size(payload.size)
        in_parts = payload.size > part and (overwrite or s3_multipart.is_possible(client))
        if not in_parts and payload.size > MAX_SINGLE_PUT:
            raise SourceError(
                f"{self.label} was not sent: this store, as it is set up, can be told not to overwrite only for files "
                f'of up to {format_size(MAX_SINGLE_PUT)}. Use if_exists="update" or "overwrite".'
            )
        if large := payload.size > part:
            await self._large.acquire()
        try:
            body = await payload.open()
            try:
                if not in_parts:
                    await self._at_once(client, body, attributes, "overwrite" if overwrite else "create")
                elif overwrite:
                    await self._in_parts(client, body, attributes, part)
                else:
                    await self._create_in_parts(client, body, attributes, part)
            finally:
                await body.aclose()
        finally:
            if large:
                self._large.release()

    async def _at_once(self, client: Any, body: Body, attributes: dict[str, str], mode: str) -> None:
        from obstore.exceptions import AlreadyExistsError, PreconditionError

        content = bytearray()
        while chunk := await body.read():
            content += chunk
        try:
            await self._store(
                lambda: client.put_async(self._key, content, attributes=attributes, mode=mode, use_multipart=False)
            )
        except Exception as error:
            if "ConditionalRequestConflict" in str(error):  # the other writer may yet fail
                raise TransientError(f"{self.label}: another request to this name was under way", 409) from None
            if mode == "create" and isinstance(error, AlreadyExistsError | PreconditionError):
                raise AlreadyExists from None
            raise translate(self.label, error) from None

    async def _store(self, request: Callable[[], Awaitable[object]]) -> None:
        async def store() -> None:
            await request()
            self.stored = True

        await despite_cancellation(store, _STEP_GRACE)

    async def _in_parts(self, client: Any, body: Body, attributes: dict[str, str], part: int) -> None:
        import obstore

        orphans = Orphans(S3Requests(client, self._http, self.label), self.label, self._key)
        await orphans.note_others()
        writer = obstore.open_writer_async(
            client, self._key, attributes=attributes, buffer_size=part, max_concurrency=max(2, _IN_FLIGHT // part)
        )
        written, asked, abortable = 0, False, False

        async def begin(chunk: bytes) -> None:
            nonlocal asked, abortable
            asked = True
            await writer.write(chunk)
            abortable = True

        async def complete() -> None:
            nonlocal abortable
            abortable = False  # from here obstore aborts by itself, and cannot be asked to
            await writer.close()

        try:
            while chunk := await body.read():
                written += len(chunk)
                with orphans.reading_errors(self._translate):
                    if written >= part and not asked:
                        await despite_cancellation(partial(begin, chunk), _STEP_GRACE)
                    else:
                        await writer.write(chunk)
            with orphans.reading_errors(self._translate):
                await self._store(complete)
        except BaseException as error:
            refused = _is_refusal(error) and not orphans.known and not abortable  # so none was begun
            if asked and not self.stored and not refused:
                with anyio.CancelScope(shield=True):
                    if not (abortable and await _abort(writer, orphans)):
                        await orphans.remove(REMOTE_GRACE - 2 * _STEP_GRACE)
            raise

    async def _create_in_parts(self, client: Any, body: Body, attributes: dict[str, str], part: int) -> None:
        requests = S3Requests(client, self._http, self.label)
        orphans = Orphans(requests, self.label, self._key)
        upload = s3_multipart.ConditionalMultipart(requests, self.label, self._key, TIMEOUTS["write"].total_seconds())
        await orphans.note_others()
        asked = False

        async def begin() -> None:
            nonlocal asked
            asked = True
            await upload.begin(attributes)

        try:
            await despite_cancellation(begin, _STEP_GRACE)
            await upload.send_parts(body, part, max(2, _IN_FLIGHT // part))
            self._sent[upload.expected_etag()] = attributes["sha256"]
            await self._store(upload.complete)
        except BaseException as error:
            orphans.known = upload.id
            if asked and not self.stored and not (upload.id is None and _is_refusal(error)):
                with anyio.CancelScope(shield=True):
                    await orphans.remove(REMOTE_GRACE - _STEP_GRACE)
            raise

    def _translate(self, error: Exception) -> Exception:
        ours = translate(self.label, error)
        if isinstance(ours, SourceError) and ours.status == 404 and "uploadId=" in str(error):
            return TransientError(f"{self.label}: the store no longer knows this upload")  # or its last reply was lost
        return ours


def _is_refusal(error: BaseException) -> bool:
    """After a server's or a gateway's own failure, the request may have had its effect."""
    return isinstance(error, SourceError | TransientError) and error.status not in (None, 500, 502, 504)


async def _abort(writer: Any, orphans: Orphans) -> bool:
    with anyio.move_on_after(_STEP_GRACE), suppress(Exception), orphans.reading_errors(lambda error: error):
        await writer.__aexit__(Exception, Exception(), None)  # the only way to its abort
        return True
    return False
