"""A multipart upload to S3 that only creates. obstore cannot put a condition on the request that completes one."""

from __future__ import annotations

import hashlib
import html
import os
import re
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import quote

import anyio

from ..._core.errors import SourceError
from ..._core.tasks import task_group
from ..base import AlreadyExists, Body, TransientError
from .s3_requests import S3Reply, S3Requests, can_sign

# These settings become headers, which a signed URL cannot carry. An object must not lose its encryption unnoticed.
_NEEDS_HEADERS = re.compile(r"encryption|sse_|request_payer|checksum|s3_express", re.IGNORECASE)


def is_possible(client: Any) -> bool:
    if not can_sign(client) or client.config.get("conditional_put") == "disabled":
        return False
    settings = [*client.config, *(name for name in os.environ if name.startswith("AWS_"))]
    # The AWS SDKs' own AWS_REQUEST_CHECKSUM_CALCULATION and its kin mean nothing to obstore.
    return not any(_NEEDS_HEADERS.search(name) and "_CHECKSUM_" not in name for name in settings)


class ConditionalMultipart:
    """Call ``begin``, ``send_parts`` and ``complete``. Unless all succeed, the caller aborts the upload ``id``."""

    def __init__(self, requests: S3Requests, label: str, key: str, timeout: float) -> None:
        self.id: str | None = None
        self._requests = requests
        self._label = label
        self._path = f"/{quote(key)}"
        self._timeout = timeout
        self._etags: dict[int, str] = {}

    async def begin(self, metadata: dict[str, str]) -> None:
        fields = "".join(f"&x-amz-meta-{name}={quote(value, safe='')}" for name, value in metadata.items())
        reply = await self._in_time(lambda: self._requests.send("POST", f"{self._path}?uploads={fields}", b""))
        found = re.search(r"<UploadId>([^<]+)</", reply.text)
        if found is None:
            raise TransientError(f"{self._label}: the store gave the upload no id")
        self.id = html.unescape(found[1])

    async def send_parts(self, body: Body, part: int, at_once: int) -> None:
        slots = anyio.Semaphore(at_once)

        async def send(number: int, content: bytes) -> None:
            reply = await self._request("PUT", f"partNumber={number}&", content)
            self._etags[number] = reply.etag
            slots.release()

        count, pending, ended = 0, bytearray(), False
        async with task_group() as group:
            while pending or not ended:
                await slots.acquire()
                while len(pending) < part and not ended:
                    chunk = await body.read()
                    pending += chunk
                    ended = not chunk
                if pending:
                    count += 1
                    group.start_soon(send, count, bytes(pending[:part]))
                    del pending[:part]
        await anyio.lowlevel.checkpoint()
        if not ended or pending or len(self._etags) != count:
            raise TransientError(f"{self._label}: only {len(self._etags):,} parts arrived")

    def expected_etag(self) -> str | None:
        """What S3 derives from the parts' ETags for the whole object, without quotes."""
        try:
            digests = b"".join(bytes.fromhex(etag.strip('"')) for _, etag in sorted(self._etags.items()))
        except ValueError:
            return None
        return f"{hashlib.md5(digests, usedforsecurity=False).hexdigest()}-{len(self._etags)}"

    async def complete(self) -> None:
        parts = "".join(
            f"<Part><PartNumber>{number}</PartNumber><ETag>{html.escape(etag, quote=False)}</ETag></Part>"
            for number, etag in sorted(self._etags.items())
        )
        document = f"<CompleteMultipartUpload>{parts}</CompleteMultipartUpload>".encode()
        reply = await self._request("POST", "", document, {"if-none-match": "*"})
        if "<Code>PreconditionFailed" in reply.text:  # S3 sends its 200 before it knows the outcome
            raise AlreadyExists
        if "</CompleteMultipartUploadResult>" not in reply.text:
            raise TransientError(f"{self._label}: the store did not complete the upload")

    async def _request(self, method: str, query: str, content: bytes, headers: dict[str, str] | None = None) -> S3Reply:
        tail = f"{self._path}?{query}uploadId={quote(self.id or '', safe='')}"
        try:
            return await self._in_time(lambda: self._requests.send(method, tail, content, headers))
        except SourceError as error:
            if error.status == 412:
                raise AlreadyExists from None
            if error.status in (404, 409):  # another writer's request crossed ours, and S3 says to begin again
                raise TransientError(f"{self._label}: the store no longer accepts this upload") from None
            raise

    async def _in_time(self, request: Callable[[], Awaitable[S3Reply]]) -> S3Reply:
        with anyio.move_on_after(self._timeout):
            return await request()
        raise TransientError(f"{self._label}: a request took longer than {self._timeout:g} s")
