"""Azure's block blobs."""

from __future__ import annotations

import base64
import os
from collections.abc import Mapping

from ...._core.errors import SourceError
from ...base import AlreadyExists, RestartDownload
from ...stall import StallTimer
from .requests import ObjectRequests, Part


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
        await self._requests.send_bytes("PUT", query, self._requests.bucket.customer_key, part, timer)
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
            await requests.send_bytes("PUT", query, headers, content, timer)
        except SourceError as error:
            if not self._overwrite and error.code in ("BlobAlreadyExists", "ConditionNotMet"):
                raise AlreadyExists from None
            if error.code == "InvalidBlockList":
                raise RestartDownload(f"{requests.label}: another writer's commit dropped our blocks") from None
            raise
