"""Requests through httpx: our own transports, or the user's client."""

from __future__ import annotations

import importlib
import re
import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import anyio
import httpcore  # noqa: F401  httpx would load it later, on the loop
import httpx

from .._core.errors import SourceError
from .engine import Reply, Request, network_error, unusable_proxy
from .http_rules import refusal

_MAX_IDLE = 64


class HttpxEngine:
    """A transport for each request under way, since one shared pool slows down quadratically."""

    def __init__(self) -> None:
        self._idle: list[tuple[object, httpx.AsyncHTTPTransport]] = []
        self._all: set[httpx.AsyncHTTPTransport] = set()
        self._no_tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # trusts nobody, and costs nothing to load

    async def send(self, request: Request) -> Reply:
        try:
            message = httpx.Request(request.method, request.url.text, headers=_encoded(request))
        except httpx.InvalidURL:
            raise SourceError(f"{request.label} is not a valid URL.") from None
        key = request.url.origin
        transport = await self._take(key, request)
        try:
            response = await _send(request, message, transport.handle_async_request, httpx)
        except BaseException:
            self._idle.append((key, transport))
            raise
        return _Reply(request, response, httpx, lambda: self._idle.append((key, transport)))

    async def _take(self, key: object, request: Request) -> httpx.AsyncHTTPTransport:
        for index in range(len(self._idle) - 1, -1, -1):
            if self._idle[index][0] == key:
                return self._idle.pop(index)[1]
        if len(self._idle) > _MAX_IDLE:
            await self._close(self._idle.pop(0)[1])
        try:
            transport = httpx.AsyncHTTPTransport(verify=request.tls or self._no_tls, proxy=request.proxy)
        except (ValueError, ImportError, httpx.InvalidURL):  # whose text may quote the proxy's credentials
            raise unusable_proxy(request) from None
        self._all.add(transport)
        return transport

    async def _close(self, transport: httpx.AsyncHTTPTransport) -> None:
        self._all.discard(transport)
        with anyio.CancelScope(shield=True):
            await transport.aclose()

    async def aclose(self) -> None:
        for transport in list(self._all):
            await self._close(transport)


class ClientEngine:
    """The user's ``AsyncClient``, of httpx or httpx2. Its headers, parameters and auth stay with the source."""

    def __init__(self, client: Any) -> None:
        packages = [cls.__module__.partition(".")[0] for cls in type(client).__mro__ if cls.__name__ == "AsyncClient"]
        if not packages or packages[-1] not in ("httpx", "httpx2"):
            raise TypeError(f"client must be an httpx.AsyncClient, not {type(client).__name__}")
        self._library = importlib.import_module(packages[-1])
        self._client = client

    async def send(self, request: Request) -> Reply:
        try:
            return await self._send(request)
        except self._library.InvalidURL:
            raise SourceError(f"{request.label} is not a valid URL, or redirects to one that is not.") from None

    async def _send(self, request: Request) -> Reply:
        client, url = self._client, self._library.URL(request.url.text)
        given = {"headers": _encoded(request)}
        options: dict[str, Any] = {"stream": True, "follow_redirects": False}
        if request.trusted:
            message = client.build_request(request.method, url, **given)
            # httpx would put the client's parameters in place of the URL's own.
            message.url = url.copy_merge_params(client.params) if client.params else url
        else:
            timeout = {"timeout": client.timeout.as_dict()}
            message = self._library.Request(request.method, url, cookies=client.cookies, extensions=timeout, **given)
            options["auth"] = None
        response = await _send(request, message, lambda message: client.send(message, **options), self._library)
        if response.is_stream_consumed:
            return _ReadReply(request, response)
        return _Reply(request, response, self._library, lambda: None)

    async def aclose(self) -> None:
        """The client stays open."""


def _encoded(request: Request) -> list[tuple[bytes, bytes]]:
    return [(name.encode(), value.encode(errors="surrogateescape")) for name, value in request.headers.items()]


async def _send(request: Request, message: Any, send: Callable[[Any], Any], library: Any) -> Any:
    half_made: list[Any] = []

    async def trace(event: str, info: dict[str, Any]) -> None:
        # Cancelled during or just after a handshake, httpcore forgets its socket or leaks a slot in its pool.
        if event.endswith(("connect_tcp.complete", "start_tls.complete")):
            half_made[:] = [info["return_value"]]
            await anyio.lowlevel.checkpoint_if_cancelled()
        elif event.startswith("http2."):  # shared with other requests from here on
            half_made.clear()

    message.extensions["trace"] = trace
    if (body := request.body) is not None:
        # As `content` it would be wrapped in a generator that nobody closes when the connection breaks.
        message.stream = type("Body", (library.AsyncByteStream,), {"__aiter__": lambda _: aiter(body)})()
        vars(message).pop("_content", None)
    try:
        return await send(message)
    except BaseException as error:
        with anyio.CancelScope(shield=True):
            for stream in half_made:
                await stream.aclose()
        if isinstance(error, library.ProxyError) and (status := re.match(r"[45]\d\d\b", str(error))):
            raise refusal(f"{request.label}, at the proxy", int(status[0]), {}) from None
        if isinstance(error, library.TransportError | ssl.SSLError):
            raise network_error(request, error, "no reply") from None
        raise


class _ReadReply(Reply):
    """A reply whose body a hook or an auth flow of the user's client has read already."""

    def __init__(self, request: Request, response: Any) -> None:
        super().__init__(response.status_code, response.headers.raw)
        if self.status < 300 and self.headers.get("content-encoding", "identity").lower() != "identity":
            raise SourceError(
                f"{request.label} comes compressed, and your client has decoded it, which hides a cut. "
                "Use a client whose hooks do not read the body."
            )
        self._content: bytes = response.content

    async def read(self) -> bytes:
        content, self._content = self._content, b""
        return content

    async def aclose(self) -> None:
        self._content = b""


class _Reply(Reply):
    def __init__(self, request: Request, response: Any, library: Any, release: Callable[[], None]) -> None:
        super().__init__(response.status_code, response.headers.raw)
        self._request = request
        self._response = response
        self._errors = (library.TransportError, ssl.SSLError)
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
            raise network_error(self._request, error, "the connection broke") from None
        self._ended = True
        return b""

    async def aclose(self) -> None:
        release, self._release = self._release, None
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
