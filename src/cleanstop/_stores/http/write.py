"""Uploads by HTTP ``PUT``."""

from __future__ import annotations

import hashlib
from collections.abc import AsyncIterable, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from typing import Self, TypeAlias

from ..._core.errors import SourceError
from ..._core.threads import run_io
from ..base import AlreadyExists, Body, Payload, RestartDownload, TransientError, Watch
from .read import HttpBackend
from .rules import refusal
from .session import HttpSession, UserHeaders, dismiss
from .url import HttpUrl

_NewBody: TypeAlias = Callable[[], AsyncIterable[bytes]]


class HttpUploadBackend:
    """``PUT``, with the length stated, so that a server can tell a body that was cut."""

    retries_requests = False

    def __init__(self, session: HttpSession, url: HttpUrl, label: str, secrets: Sequence[UserHeaders]) -> None:
        self.label, self.host, self.stored = label, url.host, False
        self._store = HttpBackend(session, url, label, url.host, "", url.origin, secrets)
        self._session = session
        self._url = url
        self._secrets = secrets

    async def look(self, size: int, watch: Watch) -> tuple[bool, str | None]:
        try:
            body = await self._store.open(0, None, None)
        except TransientError:
            raise
        except (SourceError, RestartDownload):  # it is not there, or this URL is signed for PUT only
            return False, None
        try:
            if body.version.size not in (None, size):
                return True, None
            digest = hashlib.sha256()  # HTTP has no checksum that servers keep, so the bytes must tell
            while size >= 0 and (chunk := await body.read()):
                watch(len(chunk))
                size -= len(chunk)
                await run_io(digest.update, chunk)
            return True, f"sha256:{digest.hexdigest()}"
        finally:
            await body.aclose()

    async def put(self, payload: Payload, *, overwrite: bool) -> None:
        headers = {"content-length": str(payload.size)} | ({} if overwrite else {"if-none-match": "*"})
        try:
            await put_streamed(lambda body: self._request("PUT", headers, body), payload, self.label)
        except SourceError as error:
            if error.status == 412 and not overwrite:
                raise AlreadyExists from None
            raise
        self.stored = True

    async def remove(self) -> None:
        try:
            await self._request("DELETE", {}, None)
        except SourceError as error:
            if error.status not in (404, 410):
                raise

    async def _request(self, method: str, headers: dict[str, str], body: _NewBody | None) -> None:
        response = await self._session.request(
            method, self._url, headers, label=self.label, home=self._url.origin, secrets=self._secrets, body=body
        )
        await dismiss(response)
        if not 200 <= response.status < 300:
            raise refusal(self.label, response.status, response.headers)


async def put_streamed(
    request: Callable[[_NewBody], Awaitable[object]], payload: Payload, label: str, watch: Watch | None = None
) -> None:
    """Make a request whose body is read from ``payload`` as it goes out, anew after each redirect."""
    async with AsyncExitStack() as bodies:
        sendings: list[_Sending] = []

        def sending() -> _Sending:
            sendings.append(_Sending(payload, bodies, watch))
            return sendings[-1]

        try:
            await request(sending)
        except TransientError:
            if sendings and sendings[-1].error is not None:  # an engine takes it for a broken connection
                raise sendings[-1].error from None
            raise
        if sendings[-1].sent < payload.size:
            raise TransientError(f"{label}: the server answered before it had the whole file")


class _Sending:
    """Not a generator: engines drop a body that they could not send."""

    def __init__(self, payload: Payload, bodies: AsyncExitStack, watch: Watch | None) -> None:
        self.sent = 0
        self.error: Exception | None = None
        self._payload = payload
        self._bodies = bodies
        self._watch = watch
        self._body: Body | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        try:
            if self._body is None:
                self._body = await self._payload.open()
                self._bodies.push_async_callback(self._body.aclose)
            chunk = await self._body.read()
        except Exception as error:
            self.error = error
            raise
        if not chunk:
            raise StopAsyncIteration
        self.sent += len(chunk)
        if self._watch is not None:
            self._watch(len(chunk))
        return chunk
