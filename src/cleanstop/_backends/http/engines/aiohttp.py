"""Requests through aiohttp, with all that it would do by itself turned off."""

from __future__ import annotations

import asyncio
import socket
import weakref
from collections.abc import AsyncIterable
from contextlib import suppress
from typing import Any, Self

import aiohttp
import anyio
from aiohttp.http_exceptions import HttpProcessingError
from yarl import URL

from ...._core.cancel import stop_if_cancelled
from ...._core.errors import SourceError
from ...._core.threads.calls import run_in_thread
from ..rules import refusal
from ..url import Origin
from .base import Engine, Reply, Request, network_error, unusable_proxy

_ERRORS = (aiohttp.ClientError, HttpProcessingError, OSError)
_LONGEST_HEADER = 100 << 10  # as httpx


def is_usable() -> bool:
    """False for an older aiohttp that something else installed."""
    return hasattr(aiohttp, "SocketFactoryType")


def _httpx_engine() -> Engine:
    from .httpcore import HttpxEngine

    return HttpxEngine()


class AiohttpEngine:
    """Leaves to httpx what aiohttp cannot do: SOCKS proxies, and servers whose replies its parser refuses."""

    def __init__(self) -> None:
        self._odd: set[Origin] = set()
        self._other: Engine | None = None
        self._session: aiohttp.ClientSession | None = None
        self._sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()

    def _open(self) -> aiohttp.ClientSession:
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, socket_factory=self._socket),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=None),
            auto_decompress=False,
            read_bufsize=256 << 10,
            max_line_size=_LONGEST_HEADER,
            max_field_size=_LONGEST_HEADER,
        )
        session._retry_connection = False  # or it would repeat a request behind the policy's back
        return session

    def _socket(self, address: Any) -> socket.socket:
        self._sockets.add(made := socket.socket(*address[:3]))
        return made

    async def send(self, request: Request) -> Reply:
        if request.url.origin in self._odd or not (request.proxy or "http").lower().startswith("http"):
            made = self._other or await run_in_thread(_httpx_engine)
            self._other = self._other or made  # another request may have been quicker
            return await self._other.send(request)
        session = self._session = self._session or self._open()
        await stop_if_cancelled()
        body = None if request.body is None else _Body(request.body)
        try:
            return await self._send(session, request, body)
        finally:
            if body is not None:
                await body.stop()

    async def _send(self, session: aiohttp.ClientSession, request: Request, body: _Body | None) -> Reply:
        try:
            response = await session.request(
                request.method,
                URL(request.url.text, encoded=True),
                headers=request.headers,
                data=body,
                allow_redirects=False,
                proxy=request.proxy,
                ssl=request.tls or True,
                skip_auto_headers=("content-type",) if request.method != "GET" else None,
            )
        except aiohttp.ClientHttpProxyError as error:
            raise refusal(f"{request.label}, at the proxy", error.status, {}) from None
        except aiohttp.ClientResponseError as error:
            self._odd.add(request.url.origin)
            if request.body is None:
                return await self.send(request)
            raise network_error(request, error, "no reply") from None
        except ValueError as error:
            if isinstance(error, aiohttp.ClientConnectionError):  # a bad certificate is both
                raise network_error(request, error, "no reply") from None
            raise (
                unusable_proxy(request) if request.proxy else SourceError(f"{request.label} is not a valid URL.")
            ) from None
        except _ERRORS as error:
            raise network_error(request, error, "no reply") from None
        return _Reply(request, response)

    async def aclose(self) -> None:
        if self._other is not None:
            await self._other.aclose()
        if self._session is None:
            return
        # Over TLS, a connection that was given up lingers until the server has agreed. Do not wait for that.
        for lingering in self._sockets:
            with suppress(OSError):
                lingering.shutdown(socket.SHUT_RDWR)
        await self._session.close()
        for _ in range(100):  # transports close their sockets a few turns of the loop later
            if all(each.fileno() < 0 for each in self._sockets):
                break
            await asyncio.sleep(0)


class _Body:
    """aiohttp reads a body in a task of its own, which it cancels but does not wait for."""

    def __init__(self, chunks: AsyncIterable[bytes]) -> None:
        self._chunks = aiter(chunks)
        self._reader: asyncio.Task[Any] | None = None  # while it is inside a read
        self._stopped = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if self._stopped:
            raise asyncio.CancelledError
        self._reader = asyncio.current_task()
        try:
            return await anext(self._chunks)
        finally:
            self._reader = None

    async def stop(self) -> None:
        self._stopped = True
        if self._reader is not None:
            self._reader.cancel()
            with anyio.CancelScope(shield=True):
                await asyncio.wait([self._reader])


class _Reply(Reply):
    def __init__(self, request: Request, response: aiohttp.ClientResponse) -> None:
        super().__init__(response.status, response.raw_headers)
        self._request = request
        self._response = response

    @property
    def arrived(self) -> bool:
        return self._response.content.is_eof()

    async def read(self) -> bytes:
        content = self._response.content
        try:
            return await content.readany()
        except _ERRORS as error:
            if getattr(content, "_buffer", None):  # aiohttp raises before it hands over what came before the break
                return content._read_nowait(-1)
            raise network_error(self._request, error, "the connection broke") from None

    async def aclose(self) -> None:
        connection = self._response.connection  # None once the whole body has come, and it is back in the pool
        if connection is not None and connection.transport is not None:
            connection.transport.abort()
        self._response.close()
