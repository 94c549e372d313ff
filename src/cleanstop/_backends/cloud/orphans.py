"""Abort a multipart upload that obstore could not: its abort failed, or the reply with the id was lost.

obstore shows an id only in its errors, and has no call that takes one. On S3 we can list and abort uploads
ourselves. Elsewhere we can only warn.
"""

from __future__ import annotations

import html
import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from urllib.parse import quote, unquote

import anyio

from ..._core.contexts import contextmanager
from ..._core.errors import SourceError
from ..._core.signals import notify
from ..._disk.cleanup.leftovers import warn
from ..._retry import loop
from ..._retry.backoff import Backoff
from ..._retry.classify import transient
from ..._retry.settings import Settings
from .s3_requests import S3Requests

_INSIST = Settings(transient, math.inf, Backoff(0.05, cap=0.5), name="aborting a multipart upload")
_ASK = replace(_INSIST, attempts=3, timeout=5, name="listing multipart uploads")


class Orphans:
    def __init__(self, requests: S3Requests, label: str, key: str) -> None:
        self.known: str | None = None  # our upload's id
        self._requests = requests
        self._label = label
        self._key = key
        self._others: set[str] | None = None

    async def note_others(self) -> None:
        """Before ours begins, list the uploads to this key that are not ours. Not all credentials may."""
        with suppress(Exception):
            self._others = await self._uploads(_ASK)

    @contextmanager
    def reading_errors(self, translate: Callable[[Exception], Exception]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if found := re.search(r"[?&]uploadId=([^\s&,]+)", str(error)):
                self.known = unquote(found[1])
            raise translate(error) from None

    async def remove(self, seconds: float) -> None:
        if self._label.lower().startswith("az:"):
            return  # Azure has no uploads to abort: it drops uncommitted blocks by itself
        with anyio.move_on_after(seconds), suppress(Exception):
            if await self._identify():
                if self.known is not None:
                    query = f"/{quote(self._key)}?uploadId={quote(self.known, safe='')}"
                    await self._request(_INSIST, "DELETE", query)
                    notify("cleanup", outcome="removed")
                return
        notify("cleanup", outcome="left")
        which = f"the multipart upload {self.known}" if self.known else "a multipart upload, whose id never arrived,"
        warn(f"could not abort {which} to {self._label}. Abort it with the store's own tools, or by a lifecycle rule.")

    async def _identify(self) -> bool:
        """False if it cannot be told from somebody else's."""
        if self.known is not None:
            return True
        if self._others is None or len(new := await self._uploads(_INSIST) - self._others) > 1:
            return False
        self.known = next(iter(new), None)
        return True

    async def _uploads(self, settings: Settings) -> set[str]:
        text = await self._request(settings, "GET", f"?prefix={quote(self._key, safe='')}&uploads=")
        if "ListMultipartUploadsResult" not in text or "<IsTruncated>true" in text:
            raise ValueError("not a whole listing")
        uploads = (dict(re.findall(r"<(Key|UploadId)>([^<]*)", each)) for each in text.split("<Upload>")[1:])
        return {html.unescape(each["UploadId"]) for each in uploads if html.unescape(each["Key"]) == self._key}

    async def _request(self, settings: Settings, method: str, tail: str) -> str:
        async def attempt() -> str:
            try:
                return (await self._requests.send(method, tail)).text
            except SourceError as error:
                if error.status != 404:
                    raise
                return ""

        return await loop.run(loop.begin(settings, self._label), attempt)  # type: ignore[no-any-return]
