"""``RetryTransport``: retries and guards for every request of an ``httpx.AsyncClient``."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from dataclasses import replace
from typing import Any

import anyio
import httpx

from .._core.errors import Refusal, ResultRejected
from .._core.tasks import REMOTE_GRACE, call_hook
from .._policies import loop
from .._policies.block import inherit, is_attempting, open_block
from .._policies.callables import require_function
from .._policies.classify import RETRYABLE_STATUSES
from .._policies.retry import DEFAULT_POLICY, RetryPolicy
from .._policies.schedule import RetryEvent, Schedule
from .._policies.settings import Settings
from .._stores.urls import redact

__all__ = ["RetryTransport"]

_IDEMPOTENT = frozenset({"DELETE", "GET", "HEAD", "OPTIONS", "PUT", "TRACE"})
_NEVER_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout)


class RetryTransport(httpx.AsyncBaseTransport):
    """Retry requests through ``transport`` with ``retry``; without one, as the enclosing block or the default says.

    A request is sent again only if its method is in ``methods``, it has an ``Idempotency-Key``, or it never
    left; and never if its body is a stream that has been read from. When attempts run out on a retryable status,
    that reply is returned. ``guards`` are decorators for each attempt, the first outermost; they see such a status
    as an ``httpx.HTTPStatusError``.
    """

    def __init__(
        self,
        transport: httpx.AsyncBaseTransport | None = None,
        *,
        retry: RetryPolicy | None = None,
        methods: Iterable[str] = _IDEMPOTENT,
        guards: Iterable[Callable[[Any], Any]] = (),
    ) -> None:
        if transport is not None and not hasattr(transport, "handle_async_request"):
            raise TypeError(f"transport must be an async httpx transport, not {type(transport).__name__}")
        if not isinstance(retry, RetryPolicy | None):
            raise TypeError(f"retry must be a policy, such as retrying(attempts=3), not {retry!r}")
        self._transport = httpx.AsyncHTTPTransport() if transport is None else transport
        self._retry = retry
        self._methods = {method.upper() for method in ([methods] if isinstance(methods, str) else methods)}
        self._send: Callable[[_Exchange], Awaitable[httpx.Response]] = _Exchange.send
        for guard in reversed(list(guards)):
            require_function(guard, "each of guards")
            self._send = guard(self._send)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        repeatable = request.method in self._methods or "idempotency-key" in request.headers
        exchange, settings, kept = _Exchange(self._transport, request, repeatable), self._settings(), None

        async def before_wait(event: RetryEvent) -> None:
            if settings.on_retry is not None:
                await call_hook(settings.on_retry, event)
            await exchange.close_replies()

        schedule = loop.begin(replace(settings, on_retry=before_wait), exchange, _RequestSchedule)
        try:
            try:
                kept = await loop.run(schedule, self._send, [exchange])
            except _BadStatus as error:
                kept = error.response
            except ResultRejected as error:
                kept = error.result
            return kept
        finally:
            await exchange.close_replies(but=kept)

    def _settings(self) -> Settings:
        if self._retry is not None:
            return self._retry._settings
        if (block := open_block()) is not None and is_attempting(block):
            return replace(DEFAULT_POLICY._settings, attempts=1)
        return inherit(DEFAULT_POLICY._settings)

    async def aclose(self) -> None:
        await self._transport.aclose()


class _BadStatus(httpx.HTTPStatusError):
    pass


class _Body(httpx.AsyncByteStream):
    def __init__(self, stream: Any) -> None:
        self._stream: httpx.AsyncByteStream = stream
        self.touched = False

    def __aiter__(self) -> AsyncIterator[bytes]:
        self.touched = True
        return aiter(self._stream)


class _Exchange:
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
            raise _BadStatus(f"HTTP {reply.status_code}", request=self._request, response=reply)
        return reply

    async def close_replies(self, but: httpx.Response | None = None) -> None:
        while self._replies:
            if (reply := self._replies.pop()) is not but:
                with anyio.move_on_after(REMOTE_GRACE, shield=True):
                    await reply.aclose()


class _RequestSchedule(Schedule):
    __slots__ = ()
    subject: _Exchange

    @property
    def name(self) -> str:
        return self.settings.name or str(self.subject)

    @property
    def operation(self) -> str:
        return self.settings.name or "http"

    def explain(self, error: Exception) -> str:
        return str(error) if isinstance(error, _BadStatus) else super().explain(error)

    def decide(self, error: Exception, *, always: bool = False) -> RetryEvent | None:
        if (obstacle := self.subject.obstacle) is None:
            return super().decide(error, always=always)
        if always or self.retryable(error):
            self.give_up(error, obstacle)
        return None
