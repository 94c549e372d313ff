"""Requests through httpcore, which is httpx's transport. httpx's own layer would only parse each URL again."""

from __future__ import annotations

import re
import ssl
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self, TypeAlias

import anyio
import httpcore

from ...._core.cancel import native_task, stop_if_cancelled
from .. import environment
from ..rules import refusal
from .base import Request, Response, network_error, proxy_of, unusable_proxy
from .sockets import GuardedTrioSockets, Sockets

Errors: TypeAlias = tuple[type[Exception], ...]
Connection: TypeAlias = httpcore.AsyncHTTPConnection | httpcore.AsyncConnectionPool  # a pool of one, for a proxy

_ERRORS: Errors = (httpcore.NetworkError, httpcore.ProtocolError, httpcore.ProxyError, httpcore.TimeoutException)
_MAX_IDLE = 64


class HttpxEngine:
    """Keeps its own connections, since a shared httpcore pool slows down quadratically."""

    def __init__(self, tls: ssl.SSLContext | None = None) -> None:
        self._idle: list[tuple[object, Connection]] = []
        self._all: set[Connection] = set()
        self._no_tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # trusts nobody, and costs nothing to load
        self._tls = tls

    def prepare(self, *, tls: bool) -> Self:
        if tls and self._tls is None:
            self._tls = environment.authorities().tls_context()
        return self

    async def send(self, request: Request) -> Response:
        await stop_if_cancelled()
        scheme, host, port = key = request.url.origin
        _, _, site, target = request.url.text.split("/", 3)
        url = httpcore.URL(scheme=scheme, host=host, port=port, target="/" + target)
        fields = encoded(request) if "host" in request.headers else [(b"host", site.encode()), *encoded(request)]
        message = httpcore.Request(request.method, url, headers=fields, content=request.body)
        connection = await self._take(key, request)
        try:
            response = await send_through(request, message, connection.handle_async_request, _ERRORS)
        except BaseException:
            await self._close(connection)  # it may be open, though it never got as far as a request
            raise
        return CoreResponse(
            request, response, response.status, response.headers, _ERRORS, lambda: self._idle.append((key, connection))
        )

    async def _take(self, key: object, request: Request) -> Connection:
        while (index := self._newest_idle(key)) is not None:
            connection = self._idle.pop(index)[1]
            if isinstance(connection, httpcore.AsyncConnectionPool):
                return connection
            if connection.is_idle() and not (connection.is_closed() or connection.has_expired()):
                return connection
            await self._close(connection)
        if len(self._idle) > _MAX_IDLE:
            await self._close(self._idle.pop(0)[1])
        options: dict[str, Any] = {
            "ssl_context": self._tls or self._no_tls,
            "keepalive_expiry": 5,
            "network_backend": _backend(request),
        }
        if request.proxy is None:
            scheme, host, port = request.url.origin
            connection = httpcore.AsyncHTTPConnection(httpcore.Origin(scheme.encode(), host.encode(), port), **options)
        else:
            connection = httpcore.AsyncConnectionPool(proxy=_proxy(request, self._tls), **options)
        self._all.add(connection)
        return connection

    def _newest_idle(self, key: object) -> int | None:
        for index in reversed(range(len(self._idle))):
            if self._idle[index][0] == key:
                return index
        return None

    async def _close(self, connection: Connection) -> None:
        self._all.discard(connection)
        with anyio.CancelScope(shield=True):
            await connection.aclose()
            await anyio.lowlevel.checkpoint()  # in which asyncio closes the socket

    async def aclose(self) -> None:
        for connection in list(self._all):
            await self._close(connection)


def _backend(request: Request) -> httpcore.AsyncNetworkBackend | None:
    if native_task() is not None:
        return Sockets(request.permits)
    return None if request.permits is None else GuardedTrioSockets(request.permits)


def _proxy(request: Request, tls: ssl.SSLContext | None) -> httpcore.Proxy | None:
    if request.proxy is None:
        return None
    scheme, host, port, login = proxy_of(request)
    if scheme.startswith("socks") and "socksio" not in sys.modules:  # httpcore loads it if it can
        raise unusable_proxy(request)
    url = httpcore.URL(scheme=scheme, host=host, port=port, target="/")
    return httpcore.Proxy(url, auth=login, ssl_context=tls if scheme == "https" else None)


def encoded(request: Request) -> list[tuple[bytes, bytes]]:
    return [(name.encode(), value.encode(errors="surrogateescape")) for name, value in request.headers.items()]


def decoded(fields: list[tuple[bytes, bytes]]) -> list[tuple[str, str]]:
    return [(name.decode("latin-1"), value.decode(errors="surrogateescape")) for name, value in fields]


async def send_through(request: Request, message: Any, send: Callable[[Any], Any], errors: Errors) -> Any:
    half_made: list[Any] = []

    async def trace(event: str, info: dict[str, Any]) -> None:
        # Cancelled during or just after a handshake, httpcore forgets its socket or leaks a slot in its pool.
        if event.endswith(("connect_tcp.complete", "start_tls.complete")):
            half_made[:] = [info["return_value"]]
            await anyio.lowlevel.checkpoint_if_cancelled()
        elif event.startswith("http2."):  # shared with other requests from here on
            half_made.clear()

    if errors is not _ERRORS or native_task() is None:  # our own sockets on asyncio need none of this
        message.extensions["trace"] = trace
    try:
        return await send(message)
    except BaseException as error:
        with anyio.CancelScope(shield=True):
            for stream in half_made:
                await stream.aclose()
        if type(error).__name__ == "ProxyError" and (status := re.match(r"[45]\d\d\b", str(error))):
            raise refusal(f"{request.label}, at the proxy", int(status[0]), {}) from None
        if isinstance(error, Exception) and isinstance(error, (*errors, ssl.SSLError)):
            raise network_error(request, error, "no reply") from None
        raise


class CoreResponse(Response):
    """A response of httpcore, or of httpx above it."""

    def __init__(
        self, request: Request, response: Any, status: int, fields: Any, errors: Errors, release: Callable[[], None]
    ) -> None:
        super().__init__(request, status, decoded(fields))
        self._response = response
        self._errors: Errors = (*errors, ssl.SSLError)
        self._release: Callable[[], None] | None = release
        self._chunks = aiter(response.stream)  # raw: httpx's gzip decoder accepts a cut stream
        self._started = self._ended = False

    async def read(self) -> bytes:
        self._started = True
        try:
            async for chunk in self._chunks:
                if chunk:
                    return chunk  # type: ignore[no-any-return]
        except self._errors as error:
            raise network_error(self.request, error, "the connection broke") from None
        self._ended = True
        return b""

    async def aclose(self) -> None:
        release = self._release
        self._release = None
        if release is None:
            return
        with anyio.CancelScope(shield=True):
            if self._started and not self._ended:
                # httpx nests async generators and closes only the outermost. A cancellation unwinds them all.
                with anyio.CancelScope() as scope, suppress(Exception):
                    scope.cancel()
                    async for _ in self._chunks:
                        pass
            await self._response.aclose()
        release()
