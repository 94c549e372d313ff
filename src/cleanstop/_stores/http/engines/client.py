"""Requests through the user's own httpx client."""

from __future__ import annotations

import importlib
import os
from typing import Any, Self

from ...._core.errors import SourceError
from .base import Request, Response
from .httpcore import CoreResponse, decoded, encoded, send_through


class ClientEngine:
    """The user's ``AsyncClient``, of httpx or httpx2. Its headers, parameters and auth stay with the source."""

    def __init__(self, client: Any) -> None:
        packages = [cls.__module__.partition(".")[0] for cls in type(client).__mro__ if cls.__name__ == "AsyncClient"]
        if not packages or packages[-1] not in ("httpx", "httpx2"):
            raise TypeError(f"client must be an httpx.AsyncClient, not {type(client).__name__}")
        self._library = importlib.import_module(packages[-1])
        self._client = client

    def prepare(self, *, tls: bool) -> Self:
        return self  # the client has its own certificates

    async def send(self, request: Request) -> Response:
        try:
            return await self._send(request)
        except self._library.InvalidURL:
            raise SourceError(f"{request.label} is not a valid URL, or redirects to one that is not.") from None

    async def _send(self, request: Request) -> Response:
        client = self._client
        url = self._library.URL(request.url.text)
        given = {"headers": encoded(request)}
        options: dict[str, Any] = {"stream": True, "follow_redirects": False}
        if request.trusted:
            message = client.build_request(request.method, url, **given)
            # httpx would put the client's parameters in place of the URL's own.
            message.url = url.copy_merge_params(client.params) if client.params else url
        else:
            timeout = {"timeout": client.timeout.as_dict()}
            cookies = self._library.Cookies()
            for cookie in client.cookies.jar:
                if cookie.domain:  # one without would go to every host
                    cookies.jar.set_cookie(cookie)
            message = self._library.Request(request.method, url, cookies=cookies, extensions=timeout, **given)
            options["auth"] = None
        body = request.body
        if body is not None:
            # As `content` it would be wrapped in a generator that nobody closes when the connection breaks.
            message.stream = type("Body", (self._library.AsyncByteStream,), {"__aiter__": lambda _: aiter(body)})()
            vars(message).pop("_content", None)
        errors = (self._library.TransportError,)

        async def send(message: Any) -> Any:
            try:
                return await client.send(message, **options)
            except self._library.RemoteProtocolError as error:
                # It reads a Location that it will not follow, and calls a bad one a fault of the connection.
                if isinstance(error.__context__, self._library.InvalidURL):
                    raise error.__context__ from None
                raise

        response = await send_through(request, message, send, errors)
        if response.is_stream_consumed:
            ours = _already_read(request, response)
        else:
            ours = CoreResponse(request, response, response.status_code, response.headers.raw, errors, lambda: None)
        if not response.http_version.startswith("HTTP/1"):
            ours.is_framed = True
        return ours

    async def aclose(self) -> None:
        """The client stays open."""


def login_of(client: Any, *, trusted: bool) -> dict[str, str]:
    """What a client adds to each request, as if it were all headers."""
    cookies = [f"{each.domain} {each.name}={each.value}" for each in client.cookies.jar if trusted or each.domain]
    added = {"cookies": "; ".join(sorted(cookies))} if cookies else {}
    if not trusted:
        return added | ({"auth": os.urandom(16).hex()} if client.event_hooks["request"] else {})
    added |= client.headers
    if client.params:
        added["params"] = str(client.params)
    if type(client.auth).__name__ == "BasicAuth" and not client.event_hooks["request"]:
        added["auth"] = repr(vars(client.auth))
    elif client.auth is not None or client.event_hooks["request"]:
        # Code may log in as anyone, and as another for each request. So it is like no other login, even its own.
        added["auth"] = os.urandom(16).hex()
    return added


def _already_read(request: Request, theirs: Any) -> Response:
    """A response whose body a hook or an auth flow of the user's client has read."""
    response = Response(request, theirs.status_code, decoded(theirs.headers.raw), theirs.content)
    if response.status < 300 and response.headers.get("content-encoding", "identity").lower() != "identity":
        raise SourceError(
            f"{request.label} comes compressed, and your client has decoded it, which hides a cut. "
            "Use a client whose hooks do not read the body."
        )
    return response
