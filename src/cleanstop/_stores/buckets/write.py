"""An object as the target of an upload."""

from __future__ import annotations

import re
from contextlib import AsyncExitStack, aclosing
from functools import partial

from ..._core.errors import SourceError
from ..._core.redact import redact
from ..._guards.slots import Slots
from ..base import Body, Payload, Retry, Watch
from ..http.write import put_streamed
from .buckets import Buckets, split
from .multipart.azure import BlockUpload
from .multipart.requests import Requests
from .multipart.resumable import ResumableUpload
from .multipart.s3 import MultipartUpload
from .multipart.writer import ObjectWriter, part_size

LARGE_AT_ONCE = 3
_MAX_KEY = 1024  # bytes; on Azure, characters
_CHECKSUM_HEADERS = ("x-amz-meta-sha256", "x-goog-meta-sha256", "x-ms-meta-sha256")


class CloudUploadBackend:
    """``large`` limits the multipart uploads of a run, each of which holds several parts in memory."""

    retries_requests = True
    resumes: str | None = None  # the local file whose unfinished upload is kept for the next run

    def __init__(self, buckets: Buckets, url: str, large: Slots) -> None:
        self.label, self.stored = redact(url), False
        self.host, self._key = split(url)
        self._buckets = buckets
        self._large = large
        if problem := _problem_with(self._key, self.host):
            raise SourceError(f"{self.label!r} cannot be an object's name: {problem}. Rename it.")

    async def _requests(self) -> Requests:
        return Requests(await self._buckets.open(self.host, self.label), self._key, self.label)

    async def look(self, size: int, watch: Watch) -> tuple[bool, str | None]:
        requests = await self._requests()
        try:
            headers = (await requests.send("HEAD", headers=requests.bucket.customer_key)).headers
        except SourceError as error:
            if error.status in (403, 404):  # credentials may allow writing only
                return False, None
            raise
        if headers.get("content-length", str(size)) != str(size):
            return True, None
        return True, next((f"sha256:{headers[name]}" for name in _CHECKSUM_HEADERS if name in headers), None)

    async def remove(self) -> None:
        requests = await self._requests()
        try:
            await requests.send("DELETE")
        except SourceError as error:
            if error.status != 404:
                raise

    async def metadata(self) -> dict[str, str] | None:
        """None if the object is not there, or may not be read."""
        requests = await self._requests()
        try:
            headers = (await requests.send("HEAD", headers=requests.bucket.customer_key)).headers
        except SourceError as error:
            if error.status in (403, 404):
                return None
            raise
        return {name.partition("-meta-")[2]: text for name, text in headers.items() if "-meta-" in name}

    def _upload(self, requests: Requests, metadata: dict[str, str], overwrite: bool) -> BlockUpload | MultipartUpload:
        bucket = requests.bucket
        if not overwrite and bucket.settings.get("conditional_put") == "disabled":
            raise SourceError(
                f"{self.label} was not sent: with conditional_put disabled, this store cannot be told not to "
                'overwrite. Use if_exists="update" or "overwrite".'
            )
        if self.resumes is not None and requests.bucket.scheme != "az":
            return ResumableUpload(requests, metadata, self.resumes, overwrite=overwrite)
        return (BlockUpload if bucket.scheme == "az" else MultipartUpload)(requests, metadata, overwrite=overwrite)

    async def put_stream(
        self, body: Body, size: int | None, metadata: dict[str, str], retry: Retry, *, overwrite: bool
    ) -> None:
        """Store bytes that can be read only once. If ``body`` raises, nothing is stored."""
        writer = ObjectWriter(self._upload(await self._requests(), metadata, overwrite), retry)
        try:
            await writer.write(body, size)
        finally:
            self.stored = writer.stored

    async def put(self, payload: Payload, *, overwrite: bool) -> None:
        requests = await self._requests()
        bucket = requests.bucket
        metadata = {"sha256": payload.checksum.partition(":")[2]}  # how a rerun knows it
        upload = self._upload(requests, metadata, overwrite)
        is_large = payload.size > part_size(payload.size)
        if is_large and not overwrite and bucket.scheme == "gs":
            assert isinstance(upload, MultipartUpload)
            return await payload.retry(partial(self._put_whole, requests, upload, payload))
        writer = ObjectWriter(upload, payload.retry)
        async with AsyncExitStack() as stack:
            if is_large:
                await self._large.acquire()
                stack.callback(self._large.release)
            body = await stack.enter_async_context(aclosing(await payload.open()))
            try:
                await writer.write(body, payload.size)
            finally:
                self.stored = writer.stored

    async def _put_whole(self, requests: Requests, upload: MultipartUpload, payload: Payload, watch: Watch) -> None:
        """One request, straight from the file: GCS takes no condition on a multipart upload."""
        headers = upload.headers | upload.condition | {"content-length": str(payload.size)}
        send = partial(requests.bucket.send, "PUT", self._key, self.label, headers=headers)
        try:
            await put_streamed(lambda body: send(body=body), payload, self.label, watch)
        except SourceError as error:
            raise upload.put_error(error) from None
        self.stored = True


def _problem_with(key: str, bucket: str) -> str | None:
    if re.search("[\ud800-\udfff]", key):
        return "it is not valid UTF-8"
    if not {".", ".."}.isdisjoint(key.split("/")):
        return 'a server may take "." or ".." in it for another folder'
    if len(key if bucket.startswith("az:") else key.encode()) > _MAX_KEY:
        return f"it is longer than the store's limit of {_MAX_KEY:,}"
    return None
