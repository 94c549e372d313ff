"""Retries and guards for every request of an httpx or httpx2 client."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from types import ModuleType, TracebackType
from typing import TYPE_CHECKING, Any, Self

import httpx

from .._core.errors import ResultRejected
from .._core.threads import run_io
from .._core.user_code import call_hook
from .._guards.keys import Keyed
from .._retry import loop
from .._retry.block import inherit, is_attempting, open_block
from .._retry.policy import DEFAULT_POLICY, RetryPolicy
from .._retry.schedule import RetryEvent, Schedule
from .._retry.settings import Settings
from ._httpx_exchange import AsyncExchange, BadStatus, Exchange, Guards, SyncExchange, library_of

__all__ = ["RetryTransport", "SyncRetryTransport"]

_IDEMPOTENT = frozenset({"DELETE", "GET", "HEAD", "OPTIONS", "PUT", "TRACE"})

if TYPE_CHECKING:  # so that both libraries' clients accept the transports; at run time neither checks
    import httpx2

    _AsyncInner = httpx.AsyncBaseTransport | httpx2.AsyncBaseTransport
    _SyncInner = httpx.BaseTransport | httpx2.BaseTransport

    class _AsyncBase(httpx.AsyncBaseTransport, httpx2.AsyncBaseTransport): ...  # type: ignore[misc]

    class _SyncBase(httpx.BaseTransport, httpx2.BaseTransport): ...  # type: ignore[misc]
else:
    _AsyncBase = _AsyncInner = httpx.AsyncBaseTransport
    _SyncBase = _SyncInner = httpx.BaseTransport


class RetryTransport(_AsyncBase):
    """A transport that retries the requests of an ``httpx.AsyncClient`` or an ``httpx2.AsyncClient``.

    A request is sent again only if its method is in ``methods``, it has an ``Idempotency-Key``, or it never
    left; and never if its body is a stream that has been read from. When attempts run out on a retryable status,
    that reply is returned. Cancelled, it closes every reply that it holds and sends no more.

    Args:
        transport: Sends each attempt. It must be of the client's library. By default, requests go as a plain
            client's do, through the proxy that the environment names.
        retry: The policy. By default, that of the enclosing ``retrying()`` block, or else ``retrying()``.
        methods: The methods that are safe to send twice.
        guards: Decorators for each attempt, the first outermost. They see a retryable status as an
            ``HTTPStatusError``. One made by ``keyed`` is looked up by ``"host:port"``. Breakers, limits and
            time-outs hold until the reply is closed.

    Raises:
        TypeError: An argument is of the wrong kind.

    Examples:
        ```python
        transport = RetryTransport(guards=[keyed(lambda host: CircuitBreaker(name=host))])
        async with httpx.AsyncClient(transport=transport) as client: ...
        ```
    """

    def __init__(
        self,
        transport: _AsyncInner | None = None,
        *,
        retry: RetryPolicy | None = None,
        methods: Iterable[str] = _IDEMPOTENT,
        guards: Iterable[Callable[[Any], Any] | Keyed[Any, Any]] = (),
    ) -> None:
        if transport is not None and not hasattr(transport, "handle_async_request"):
            raise TypeError(f"transport must be an async httpx transport, not {type(transport).__name__}")
        self._rules = _Rules(retry, methods)
        self._guards = Guards(AsyncExchange.send, guards)
        self._inner = _InnerTransports(transport, client="AsyncClient", transport="AsyncHTTPTransport")

    async def handle_async_request(self, request: Any) -> Any:
        """Send ``request`` until the policy is done, and return the last reply or raise the last error."""
        library = library_of(request)
        if self._inner.lacks(library):
            await run_io(self._inner.add, library)
        exchange = AsyncExchange(self._inner.for_request(request), request, self._rules.repeatable(request))
        settings = self._rules.settings()

        async def before_wait(event: RetryEvent) -> None:
            spared = _may_be_returned(settings, event)
            if settings.on_retry is not None or spared is not None:
                await exchange.park_replies(also=spared)  # the hook may use the same pool
            if settings.on_retry is not None:
                await call_hook(settings.on_retry, event)
            await exchange.close_replies(but=spared)

        schedule = loop.begin(replace(settings, on_retry=before_wait), exchange, _RequestSchedule)
        try:
            try:
                kept = await loop.run(schedule, self._guards.send, [exchange])
            except BadStatus as error:
                kept = error.response
            except ResultRejected as error:
                kept = error.result
            await exchange.close_replies(but=kept)
        except BaseException:
            await exchange.close_replies()
            raise
        return kept

    async def __aenter__(self) -> Self:
        if self._inner.given is not None:
            await self._inner.given.__aenter__()
        return self

    async def __aexit__(
        self,
        exc_type: type[BaseException] | None = None,
        exc_value: BaseException | None = None,
        traceback: TracebackType | None = None,
    ) -> None:
        self._guards.release_all()
        for transport in self._inner.to_close():
            await transport.__aexit__(exc_type, exc_value, traceback)

    async def aclose(self) -> None:
        """Close the inner transport and its connections."""
        self._guards.release_all()
        for transport in self._inner.to_close():
            await transport.aclose()

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            advice = ". For a Client, use SyncRetryTransport" if name in ("__enter__", "handle_request") else ""
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}{advice}")


class SyncRetryTransport(_SyncBase):
    """``RetryTransport`` for an ``httpx.Client`` or an ``httpx2.Client``. Threads may share it.

    Args:
        transport: Sends each attempt. It must be of the client's library. By default, requests go as a plain
            client's do, through the proxy that the environment names.
        retry: The policy. By default, that of the enclosing ``retrying()`` block, or else ``retrying()``.
        methods: The methods that are safe to send twice.
        guards: Decorators for each attempt, the first outermost, as for ``RetryTransport``.

    Raises:
        TypeError: An argument is of the wrong kind, or needs async code: ``timeout``, ``hedge``,
            ``attempt_timeout`` or an async hook. Use the client's own ``timeout`` to limit an attempt.
    """

    def __init__(
        self,
        transport: _SyncInner | None = None,
        *,
        retry: RetryPolicy | None = None,
        methods: Iterable[str] = _IDEMPOTENT,
        guards: Iterable[Callable[[Any], Any] | Keyed[Any, Any]] = (),
    ) -> None:
        if transport is not None and not hasattr(transport, "handle_request"):
            raise TypeError(f"transport must be a blocking httpx transport, not {type(transport).__name__}")
        self._rules = _Rules(retry, methods)
        argument = None if retry is None else retry._settings.async_only
        if argument is not None:
            raise TypeError(f"retry has {argument}, which needs async code. Leave it out, or use RetryTransport")
        self._guards = Guards(SyncExchange.send, guards)
        self._inner = _InnerTransports(transport, client="Client", transport="HTTPTransport")

    def handle_request(self, request: Any) -> Any:
        """Send ``request`` until the policy is done, and return the last reply or raise the last error."""
        library = library_of(request)
        if self._inner.lacks(library):
            self._inner.add(library)
        exchange = SyncExchange(self._inner.for_request(request), request, self._rules.repeatable(request))
        settings = self._rules.settings()

        def before_wait(event: RetryEvent) -> object:
            spared = _may_be_returned(settings, event)
            if settings.on_retry is not None or spared is not None:
                exchange.park_replies(also=spared)
            result = None if settings.on_retry is None else settings.on_retry(event)
            exchange.close_replies(but=spared)
            return result  # the loop refuses a coroutine

        schedule = loop.begin_sync(replace(settings, on_retry=before_wait), exchange, _RequestSchedule)
        kept = None
        try:
            kept = loop.run_sync(schedule, self._guards.send, [exchange])
        except BadStatus as error:
            kept = error.response
        except ResultRejected as error:
            kept = error.result
        finally:
            exchange.close_replies(but=kept)
        return kept

    def __enter__(self) -> Self:
        if self._inner.given is not None:
            self._inner.given.__enter__()
        return self

    def __exit__(
        self,
        exc_type: type[BaseException] | None = None,
        exc_value: BaseException | None = None,
        traceback: TracebackType | None = None,
    ) -> None:
        self._guards.release_all()
        for transport in self._inner.to_close():
            transport.__exit__(exc_type, exc_value, traceback)

    def close(self) -> None:
        """Close the inner transport and its connections."""
        self._guards.release_all()
        for transport in self._inner.to_close():
            transport.close()


class _InnerTransports:
    """The user's transport, or else those of a plain client, for each library that sends a request.

    httpx reads the proxy variables in a client and not in a transport, so a client chooses the route. It sends nothing.
    """

    def __init__(self, given: Any, *, client: str, transport: str) -> None:
        self.given = given
        self._client_class = client
        self._transport_class = transport
        self._clients: dict[ModuleType, Any] = {}
        if given is None:
            self.add(httpx)

    def lacks(self, library: ModuleType) -> bool:
        return self.given is None and library not in self._clients

    def add(self, library: ModuleType) -> None:
        """This blocks, to load certificates."""
        self._clients.setdefault(library, getattr(library, self._client_class)())

    def for_request(self, request: Any) -> Any:
        library = library_of(request)
        if self.given is None:
            return self._clients[library]._transport_for_url(request.url)
        kind = type(self.given)
        owner = kind.__module__.partition(".")[0]
        if kind.__name__ == self._transport_class and owner in {"httpx", "httpx2"} - {library.__name__}:
            wanted = f"{library.__name__}.{self._transport_class}"
            raise TypeError(f"transport is of {owner}, but the client is of {library.__name__}. Use {wanted}")
        return self.given

    def to_close(self) -> list[Any]:
        """A client closes only once, so a request that comes later gets a new one."""
        clients = list(self._clients.values())
        self._clients.clear()
        return clients if self.given is None else [self.given]


class _Rules:
    """Which requests are retried, and by which policy."""

    def __init__(self, retry: RetryPolicy | None, methods: Iterable[str]) -> None:
        if not isinstance(retry, RetryPolicy | None):
            raise TypeError(f"retry must be a policy, such as retrying(attempts=3), not {retry!r}")
        self._retry = retry
        self._methods = {method.upper() for method in ([methods] if isinstance(methods, str) else methods)}

    def repeatable(self, request: Any) -> bool:
        return request.method in self._methods or bool(request.headers.get("idempotency-key"))

    def settings(self) -> Settings:
        if self._retry is not None:
            return self._retry._settings
        block = open_block()
        if block is not None and is_attempting(block):
            # The block decides, so a failure here is no give-up.
            return replace(DEFAULT_POLICY._settings, retryable=lambda error: False)
        return inherit(DEFAULT_POLICY._settings)


def _may_be_returned(settings: Settings, event: RetryEvent) -> Any:
    """The rejected reply, if the policy can still give up during the wait."""
    if settings.stop is None and settings.give_up_after == math.inf:
        return None
    if isinstance(event.error, ResultRejected):
        return event.error.result
    return event.error.response if isinstance(event.error, BadStatus) else None


class _RequestSchedule(Schedule):
    __slots__ = ()
    subject: Exchange

    @property
    def name(self) -> str:
        return self.settings.name or str(self.subject)

    @property
    def operation(self) -> str:
        return self.settings.name or "http"

    def record_call(self, args: Any, kwargs: Any) -> None:
        super().record_call((self.subject.original,), {})

    def explain(self, error: Exception) -> str:
        return str(error) if isinstance(error, BadStatus) else super().explain(error)

    def decide(self, error: Exception, *, retryable: bool) -> RetryEvent | None:
        obstacle = self.subject.obstacle
        if obstacle is None:
            return super().decide(error, retryable=retryable)
        if retryable:
            self.give_up(error, obstacle)
        return None
