"""The requests that write one object, whole or in parts: S3's uploads, which GCS has too, and Azure's block blobs.

Only an upload whose id the store gave to us is ever aborted: nothing in a listing tells ours from another writer's.
"""

from __future__ import annotations

import base64
import math
import os
import re
from collections.abc import AsyncIterable, Callable, Mapping, Sequence
from contextlib import aclosing, suppress
from functools import partial
from typing import Protocol, Self, TypeAlias

import anyio

from ..._core.cancel import now
from ..._core.errors import SourceError
from ..._core.signals import logger, notify
from ..._core.threads import run_io
from ..._disk.leftovers import warn
from ..._formats.checksums import new_hasher
from ..._retry import loop
from ..._retry.backoff import Backoff
from ..._retry.classify import transient
from ..._retry.settings import Settings
from ..base import AlreadyExists, Reader, RestartDownload, TransientError
from ..stall import StallTimer
from ..writing import NewBody
from .client import Bucket, Reply
from .replies import TRANSIENT_CODES, elements, error_code, field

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
        with anyio.CancelScope(deadline=now() + timeout):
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
        self._started = now()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        self._left = self._left or next(self._chunks, self._left)
        if not self._left:
            raise StopAsyncIteration
        most = max(_LEAST_PIECE, int(self._sent / (now() - self._started + 2)))
        piece, self._left = self._left[:most], self._left[most:]
        self._sent += len(piece)
        self._timer.moved(len(piece))
        return piece.obj if isinstance(piece.obj, bytes) and len(piece.obj) == len(piece) else bytes(piece)


_INSIST = Settings(transient, math.inf, Backoff(0.05, cap=0.5), name="cleaning up after an upload")
_HASHED_IN_PLACE = 64 << 10  # quicker than a trip to a thread
_XML_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
_WAY_OUT = "Abort it with the store's own tools, or by a lifecycle rule."
_STATUS_OF = {"PreconditionFailed": 412, "NoSuchUpload": 404, "ConditionalRequestConflict": 409}


class MultipartUpload:
    """On GCS, only ``put`` can refuse to overwrite.

    Attributes:
        sha256: Of all the bytes, if they were hashed before. ``put`` then hashes them no more.
    """

    sha256: bytes | None = None

    def __init__(self, requests: ObjectRequests, metadata: Mapping[str, str], *, overwrite: bool) -> None:
        bucket = requests.bucket
        is_s3 = bucket.scheme == "s3"
        prefix = "x-amz-meta-" if is_s3 else "x-goog-meta-"
        self.id: str | None = None
        self.headers = bucket.create_headers | {prefix + name: text for name, text in metadata.items()}
        if kind := bucket.settings.get("default_content_type"):
            self.headers["content-type"] = kind
        self.condition: dict[str, str] = {}
        if not overwrite:
            self.condition = {"if-none-match": "*"} if is_s3 else {"x-goog-if-generation-match": "0"}
        self._requests = requests
        self._signs_content = is_s3 and bucket.signed and not bucket.settings.flag("unsigned_payload")
        # On S3 the hash for the signature also serves as the checksum. Some of its imitators know only Content-MD5.
        self._keeps_checksums = is_s3 and str(bucket.settings.get("checksum_algorithm")).lower() != "md5"
        self._parts: dict[int, str] = {}  # each as the request to complete must describe it
        self._unanswered = 0  # requests to begin that may have had their effect

    async def put(self, whole: Part, timer: StallTimer) -> None:
        headers = self.headers | self.condition | await self._digests(whole, self.sha256)
        try:
            await self._requests.send_bytes("PUT", {}, headers, whole, timer)
        except SourceError as error:
            raise self.put_error(error) from None

    async def put_streamed(self, size: int | None, crc32c: str, body: NewBody) -> None:
        """``put`` for an object of any size on GCS, whose bytes are read as they go out."""
        requests = self._requests
        headers = self.headers | self.condition | {"content-length": str(size), "x-goog-hash": f"crc32c={crc32c}"}
        try:
            await requests.bucket.send("PUT", requests.key, requests.label, headers=headers, body=body)
        except SourceError as error:
            raise self.put_error(error) from None

    def put_error(self, error: SourceError) -> Exception:
        if error.status == 412 and self.condition:
            return AlreadyExists()
        if error.code in ("ConditionalRequestConflict", "OperationAborted"):  # the other may yet fail
            return TransientError(f"{self._requests.label}: another request to this name was under way", 409)
        return error

    async def begin(self, timer: StallTimer) -> None:
        headers = self.headers | ({"x-amz-checksum-algorithm": "SHA256"} if self._keeps_checksums else {})
        self._unanswered += 1
        try:
            reply = await self._requests.send_bytes("POST", {"uploads": ""}, headers, [], timer)
        except SourceError as error:
            if error.status not in (None, 500, 502, 504):  # a refusal, and not a server's or a gateway's own failure
                self._unanswered -= 1
            raise
        self.id = field(reply.text, "UploadId") or None
        if self.id is None:
            raise TransientError(f"{self._requests.label}: the store gave the upload no id")
        self._unanswered -= 1

    async def send_part(self, number: int, part: Part, timer: StallTimer) -> None:
        digests = await self._digests(part)
        reply = await self._continue("PUT", {"partNumber": str(number)}, digests, part, timer)
        if not reply.etag:
            raise TransientError(f"{self._requests.label}: the store gave part {number:,} no ETag")
        self._note_part(number, reply.etag, digests)

    def _note_part(self, number: int, etag: str, digests: Mapping[str, str]) -> None:
        fields = f"<PartNumber>{number}</PartNumber><ETag>{etag.translate(_XML_ESCAPES)}</ETag>"
        if self._keeps_checksums:
            fields += f"<ChecksumSHA256>{digests['x-amz-checksum-sha256']}</ChecksumSHA256>"
        self._parts[number] = f"<Part>{fields}</Part>"

    async def complete(self, timer: StallTimer) -> None:
        parts = "".join(text for _, text in sorted(self._parts.items()))
        document = memoryview(f"<CompleteMultipartUpload>{parts}</CompleteMultipartUpload>".encode())
        headers = self.condition | {"content-type": "application/xml"}
        text = (await self._continue("POST", {}, headers, [document], timer)).text
        label = self._requests.label
        code = error_code(text) if "<Error" in text else ""  # S3 sends its 200 before it knows the outcome
        if code and code not in {*TRANSIENT_CODES, "ServiceUnavailable"}:
            refusal = f"{label}: the store did not complete the upload ({code}). Run it again."
            raise self._upload_error(SourceError(refusal, _STATUS_OF.get(code)))
        if code or not re.search("</(ETag|CompleteMultipartUploadResult)>", text):
            raise TransientError(f"{label}: the store did not complete the upload")

    async def _continue(
        self, method: str, query: dict[str, str], headers: dict[str, str], content: Part, timer: StallTimer
    ) -> Reply:
        assert self.id is not None
        headers = headers | self._requests.bucket.customer_key
        try:
            return await self._requests.send_bytes(method, query | {"uploadId": self.id}, headers, content, timer)
        except TransientError:
            raise
        except SourceError as error:
            raise self._upload_error(error) from None

    def _upload_error(self, error: SourceError) -> Exception:
        if error.status in (404, 409):  # it was aborted, or another writer's request crossed ours
            return RestartDownload(f"{self._requests.label}: the store no longer accepts this upload")
        return AlreadyExists() if error.status == 412 and self.condition else error

    async def _digests(self, part: Part, sha256: bytes | None = None) -> dict[str, str]:
        """The headers by which the store checks what arrives."""
        if not self._keeps_checksums:
            headers = await _content_md5(part)
            if self._signs_content:
                headers["x-amz-content-sha256"] = (sha256 or await digest_of(part, "sha256")).hex()
            return headers
        digest = sha256 or await digest_of(part, "sha256")
        headers = {"x-amz-sdk-checksum-algorithm": "SHA256", "x-amz-checksum-sha256": base64.b64encode(digest).decode()}
        if self._signs_content:
            headers["x-amz-content-sha256"] = digest.hex()
        return headers

    async def clean_up(self, completed: bool, seconds: float) -> None:
        deadline = anyio.current_time() + seconds
        if self.id is not None and not completed:
            await self._abort(self.id, deadline)
        if self._unanswered:
            await self._report_unknown(deadline)

    async def _abort(self, upload_id: str, deadline: float) -> None:
        if await insist(self._requests, {"uploadId": upload_id}, deadline):
            notify("cleanup", outcome="removed")
            return
        notify("cleanup", outcome="left")
        warn(f"could not abort the multipart upload {upload_id} to {self._requests.label}. {_WAY_OUT}")

    async def _report_unknown(self, deadline: float) -> None:
        """Name the uploads that a lost reply may have left. One of ours holds no parts, so it costs nothing."""
        bucket, key, label = self._requests.bucket, self._requests.key, self._requests.label
        with anyio.CancelScope(deadline=deadline), suppress(Exception):
            reply = await bucket.send("GET", "", label, query={"prefix": key, "uploads": ""})
            ids = {field(each, "UploadId") for each in elements(reply.text, "Upload") if field(each, "Key") == key}
            if unknown := ", ".join(sorted(ids - {self.id or ""})):
                notify("cleanup", outcome="left")
                warn(
                    f"may have left an empty multipart upload to {label}, since the reply with its id was lost. "
                    f"Another writer's cannot be told from it, so none of these was aborted: {unknown}. {_WAY_OUT}"
                )
            return
        logger.warning("%s: if a request that got no reply began a multipart upload, it is left empty", label)


async def insist(requests: ObjectRequests, query: Mapping[str, str], deadline: float) -> bool:
    """Repeat a DELETE while it fails in a way that may pass. False if what it names may still be there."""

    async def attempt() -> None:
        try:
            await requests.send("DELETE", query)
        except SourceError as error:
            if error.status != 404:
                raise

    with anyio.CancelScope(deadline=deadline), suppress(Exception):
        await loop.run(loop.begin(_INSIST, requests.label), attempt)
        return True
    return False


async def digest_of(part: Part, algorithm: str) -> bytes:
    def digest() -> bytes:
        hasher = new_hasher(algorithm)
        for chunk in part:
            hasher.update(chunk)
        return bytes(hasher.digest())

    return digest() if size_of(part) <= _HASHED_IN_PLACE else await run_io(digest)


async def _content_md5(part: Part) -> dict[str, str]:
    return {"content-md5": base64.b64encode(await digest_of(part, "md5")).decode()}


async def crc32c_of(content: Reader) -> str:
    """In Base64. It costs one more reading, since a header goes out before the body."""
    hasher = await run_io(new_hasher, "crc32c")
    async with aclosing(await content.open(0, None, None)) as body:
        while chunk := await body.read():
            await run_io(hasher.update, chunk)
    return base64.b64encode(hasher.digest()).decode()


class BlockUpload:
    def __init__(self, requests: ObjectRequests, metadata: Mapping[str, str], *, overwrite: bool) -> None:
        self._requests = requests
        self._overwrite = overwrite
        self._headers = requests.bucket.create_headers | {f"x-ms-meta-{name}": text for name, text in metadata.items()}
        if kind := requests.bucket.settings.get("default_content_type"):
            self._headers["x-ms-blob-content-type"] = kind
        if not overwrite:
            self._headers["if-none-match"] = "*"
        self._token = os.urandom(12)  # all writers of a blob share one set of block ids
        self._count = 0

    async def put(self, whole: Part, timer: StallTimer) -> None:
        await self._store({}, self._headers | {"x-ms-blob-type": "BlockBlob"}, whole, timer)

    async def begin(self, timer: StallTimer) -> None:
        """Blocks need no request before them."""

    async def send_part(self, number: int, part: Part, timer: StallTimer) -> None:
        query = {"comp": "block", "blockid": self._id(number)}
        headers = self._requests.bucket.customer_key | await _content_md5(part)
        await self._requests.send_bytes("PUT", query, headers, part, timer)
        self._count = max(self._count, number)

    async def complete(self, timer: StallTimer) -> None:
        blocks = "".join(f"<Latest>{self._id(number)}</Latest>" for number in range(1, self._count + 1))
        document = f'<?xml version="1.0" encoding="utf-8"?><BlockList>{blocks}</BlockList>'
        await self._store({"comp": "blocklist"}, self._headers, [memoryview(document.encode())], timer)

    async def clean_up(self, completed: bool, seconds: float) -> None:
        """There is nothing to abort: Azure drops uncommitted blocks by itself."""

    def _id(self, number: int) -> str:
        """16 bytes, as earlier releases left them: all ids of a blob's uncommitted blocks must have one length."""
        return base64.b64encode(self._token + number.to_bytes(4)).decode()

    async def _store(self, query: dict[str, str], headers: dict[str, str], content: Part, timer: StallTimer) -> None:
        requests = self._requests
        try:
            await requests.send_bytes("PUT", query, headers | await _content_md5(content), content, timer)
        except SourceError as error:
            if not self._overwrite and error.code in ("BlobAlreadyExists", "ConditionNotMet"):
                raise AlreadyExists from None
            if error.code == "InvalidBlockList":
                raise RestartDownload(f"{requests.label}: another writer's commit dropped our blocks") from None
            raise
