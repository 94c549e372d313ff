"""``RetryTransport``: retries and guards for every request of an ``httpx.AsyncClient``."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from types import TracebackType
from typing import Any, Self

import httpx

from .._core.errors import ResultRejected
from .._core.tasks import call_hook
from .._retry import loop
from .._retry.block import inherit, is_attempting, open_block
from .._retry.callables import require_function
from .._retry.policy import DEFAULT_POLICY, RetryPolicy
from .._retry.schedule import RetryEvent, Schedule
from .._retry.settings import Settings
from ._exchange import BadStatus, Exchange

__all__ = ["RetryTransport"]

_IDEMPOTENT = frozenset({"DELETE", "GET", "HEAD", "OPTIONS", "PUT", "TRACE"})


class RetryTransport(httpx.AsyncBaseTransport):
    """Retry requests through ``transport`` with ``retry``; without one, as the enclosing block or the default says.

    A request is sent again only if its method is in ``methods``, it has an ``Idempotency-Key``, or it never
    left; and never if its body is a stream that has been read from. When attempts run out on a retryable status,
    that reply is returned. ``guards`` are decorators for each attempt, the first outermost; they see such a status
    as an ``httpx.HTTPStatusError``. Cancelled, it closes every reply that it holds and sends no more.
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
        self._send: Callable[[Exchange], Awaitable[httpx.Response]] = Exchange.send
        for guard in reversed(list(guards)):
            require_function(guard, "each of guards")
            self._send = guard(self._send)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        repeatable = request.method in self._methods or bool(request.headers.get("idempotency-key"))
        exchange, settings = Exchange(self._transport, request, repeatable), self._settings()

        async def before_wait(event: RetryEvent) -> None:
            if settings.on_retry is not None:
                await exchange.park_replies()  # the hook may use the same pool
                await call_hook(settings.on_retry, event)
            await exchange.close_replies()

        schedule = loop.begin(replace(settings, on_retry=before_wait), exchange, _RequestSchedule)
        try:
            try:
                kept: httpx.Response = await loop.run(schedule, self._send, [exchange])
            except BadStatus as error:
                kept = error.response
            except ResultRejected as error:
                kept = error.result
            await exchange.close_replies(but=kept)
        except BaseException:
            await exchange.close_replies()
            raise
        return kept

    def _settings(self) -> Settings:
        if self._retry is not None:
            return self._retry._settings
        if (block := open_block()) is not None and is_attempting(block):
            # The block decides, so a failure here is no give-up.
            return replace(DEFAULT_POLICY._settings, retryable=lambda error: False)
        return inherit(DEFAULT_POLICY._settings)

    async def __aenter__(self) -> Self:
        await self._transport.__aenter__()
        return self

    async def __aexit__(
        self,
        exc_type: type[BaseException] | None = None,
        exc_value: BaseException | None = None,
        traceback: TracebackType | None = None,
    ) -> None:
        await self._transport.__aexit__(exc_type, exc_value, traceback)

    async def aclose(self) -> None:
        await self._transport.aclose()


class _RequestSchedule(Schedule):
    __slots__ = ()
    subject: Exchange

    @property
    def name(self) -> str:
        return self.settings.name or str(self.subject)

    @property
    def operation(self) -> str:
        return self.settings.name or "http"

    def explain(self, error: Exception) -> str:
        return str(error) if isinstance(error, BadStatus) else super().explain(error)

    def decide(self, error: Exception, *, always: bool = False) -> RetryEvent | None:
        if (obstacle := self.subject.obstacle) is None:
            return super().decide(error, always=always)
        if always or self.retryable(error):
            self.give_up(error, obstacle)
        return None
