"""One httpx request across its attempts: whether it may be sent again, and which replies are still open."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import anyio
import httpx

from .._core.errors import Refusal
from .._core.redact import redact
from .._core.tasks import REMOTE_GRACE, task_group
from .._retry.classify import RETRYABLE_STATUSES

_NEVER_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout)
_PARK_BYTES, _PARK_SECONDS = 2**20, 1.0


class BadStatus(httpx.HTTPStatusError):
    pass


class _Body(httpx.AsyncByteStream):
    def __init__(self, stream: Any) -> None:
        self._stream: httpx.AsyncByteStream = stream
        self.touched = False

    def __aiter__(self) -> AsyncIterator[bytes]:
        self.touched = True
        return aiter(self._stream)


class _Parked(httpx.AsyncByteStream):
    """A rejected reply's body, moved to memory if it is small and prompt."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._content: bytes | None = None
        self._filled = anyio.Event()

    async def fill(self) -> None:
        content = bytearray()
        try:
            with anyio.move_on_after(_PARK_SECONDS) as scope, suppress(httpx.HTTPError):
                async for chunk in self._stream:
                    content += chunk
                    if len(content) > _PARK_BYTES:
                        scope.cancel()  # unlike a break, this unwinds httpcore's nested generators
                self._content = bytes(content)
        finally:
            self._filled.set()
            await _close([self._stream])

    async def __aiter__(self) -> AsyncIterator[bytes]:
        await self._filled.wait()
        if self._content is None:
            raise httpx.ReadError("the body of this rejected reply was too long, slow or broken to keep")
        yield self._content


class Exchange:
    """One request, and the replies to it that are still open."""

    def __init__(self, transport: httpx.AsyncBaseTransport, request: httpx.Request, repeatable: bool) -> None:
        self._transport = transport
        self._repeatable = repeatable
        self._body = None if isinstance(request.stream, httpx.ByteStream) else _Body(request.stream)
        self._request = request
        if self._body is not None:
            known = {"headers": request.headers, "extensions": request.extensions}
            self._request = httpx.Request(request.method, request.url, stream=self._body, **known)  # type: ignore[arg-type]
        self._replies: list[httpx.Response] = []
        self._in_flight = 0
        self._may_have_arrived = False

    def __str__(self) -> str:
        return f"{self._request.method} {redact(str(self._request.url))}"

    @property
    def obstacle(self) -> str | None:
        """Why it cannot be sent again, if it cannot."""
        if self._body is not None and (self._body.touched or self._in_flight):
            return "its body is a stream that has been read from"
        if not self._repeatable and (self._may_have_arrived or self._in_flight):
            return "it may have arrived, and has no Idempotency-Key"
        return None

    async def send(self) -> httpx.Response:
        if self.obstacle is None:
            await self.park_replies()  # those of a guard that calls again
        if (obstacle := self.obstacle) is not None:  # only a guard, such as a hedge, gets this far
            raise Refusal(f"{self} is not sent again: {obstacle}")
        self._in_flight += 1
        arrived = True
        try:
            reply = await self._transport.handle_async_request(self._request)
        except _NEVER_SENT:
            arrived = False
            raise
        finally:
            self._in_flight -= 1
            self._may_have_arrived |= arrived
        self._replies.append(reply)
        if reply.status_code in RETRYABLE_STATUSES:
            reply.request = self._request
            if self._in_flight:  # a hedge's other copy may be waiting for this connection
                await self.park_replies()
            raise BadStatus(f"HTTP {reply.status_code}", request=self._request, response=reply)
        return reply

    async def park_replies(self) -> None:
        """Free the connections of rejected replies that a guard or a hook may still want to read."""
        for reply in list(self._replies):
            if reply.status_code in RETRYABLE_STATUSES and not isinstance(reply.stream, httpx.ByteStream | _Parked):
                reply.stream = parked = _Parked(reply.stream)
                await parked.fill()

    async def close_replies(self, but: httpx.Response | None = None) -> None:
        """The reply that is spared stays listed, so that a later call can still close it."""
        closing = [reply for reply in self._replies if reply is not but]
        self._replies = [reply for reply in self._replies if reply is but]
        await _close(closing)


async def _close(things: list[Any]) -> None:
    async def close(thing: Any) -> None:
        with anyio.move_on_after(REMOTE_GRACE, shield=True):
            await thing.aclose()

    if things:
        async with task_group() as group:  # children, because task.cancel() ignores a shield
            for thing in things:
                group.start_soon(close, thing)
