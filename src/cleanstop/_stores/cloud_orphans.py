"""Abort a multipart upload that obstore could not: its abort failed, or the reply with the id was lost.

obstore shows an id only in its errors, and has no call that takes one. But it signs any URL that it is given as an
endpoint, so on S3 we can list and abort uploads ourselves. Elsewhere we can only warn.
"""

from __future__ import annotations

import html
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any
from urllib.parse import quote, unquote

import anyio

from .._core.signals import notify
from .._core.threads import run_in_thread
from .._policies import loop
from .._policies.backoff import Backoff
from .._policies.classify import transient
from .._policies.settings import Settings
from ..fs._leftovers import warn
from .http_rules import refusal
from .http_session import HttpSession
from .urls import HttpUrl

_INSIST = Settings(transient, math.inf, Backoff(0.05, cap=0.5), name="aborting a multipart upload")
_ASK = replace(_INSIST, attempts=3, timeout=5, name="listing multipart uploads")
_VALID = timedelta(minutes=15)


class Orphans:
    def __init__(self, client: Any, http: HttpSession, label: str, key: str) -> None:
        self.known: str | None = None  # our upload's id
        self._client = client
        self._http = http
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
        url = HttpUrl(await run_in_thread(self._sign, method, tail))

        async def attempt() -> str:
            reply, text = await self._http.request(method, url, {}, label=self._label, home=None, secrets=()), b""
            try:
                while len(text) < 1 << 20 and (chunk := await reply.read()):
                    text += chunk
            finally:
                await reply.aclose()
            if reply.status >= 300 and reply.status != 404:
                raise refusal(self._label, reply.status, reply.headers)
            return text.decode(errors="replace")

        return await loop.run(loop.begin(settings, self._label), attempt)  # type: ignore[no-any-return]

    def _sign(self, method: Any, tail: str) -> str:
        """A signed URL for the bucket's own plus ``tail``."""
        import obstore
        from obstore.store import S3Store

        client = self._client
        if not isinstance(client, S3Store) or str(client.config.get("skip_signature")).lower() == "true":
            raise ValueError("only S3 with credentials")
        url = obstore.sign(client, "GET", "x", _VALID).partition("?")[0].removesuffix("/x") + tail
        config: Any = {**client.config, "endpoint": url + "#", "virtual_hosted_style_request": True}
        signer = S3Store(config=config, credential_provider=client.credential_provider)
        signed = obstore.sign(signer, method, "x", _VALID)
        if not signed.startswith(url + "&"):  # never send a DELETE that might mean the object
            raise ValueError("the endpoint was not taken")
        return signed
