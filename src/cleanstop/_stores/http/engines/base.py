"""What the HTTP rules need from a client library: one request, one raw response, and nothing clever."""

from __future__ import annotations

import re
from collections.abc import AsyncIterable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, Protocol
from urllib.parse import unquote_to_bytes, urlsplit

from ...._core.cancel import causes
from ...._core.errors import SourceError, describe
from ...._core.redact import redact
from ...base import TransientError
from ..url import HttpUrl

_PROXY_PORTS = {"http": 80, "https": 443, "socks5": 1080, "socks5h": 1080}
# What a library quotes from the wire may hold a token.
_QUOTED_BYTES = re.compile(r""":? *(bytearray\()?\bb['"].*""", re.DOTALL)


@dataclass(slots=True)
class Request:
    method: str
    url: HttpUrl
    headers: dict[str, str]
    label: str
    trusted: bool  # it goes to the source's own origin
    body: AsyncIterable[bytes] | None = None
    proxy: str | None = None
    answered: bool = False  # its origin has, earlier in this run
    permits: Callable[[str], bool] | None = None  # asked of each address before a socket connects to it


class Response:
    """A status, and headers with lower-case names. Subclasses stream the body; this class holds it, as ``content``."""

    def __init__(
        self, request: Request, status: int, fields: Sequence[tuple[str, str]], content: bytes | None = None
    ) -> None:
        self.request = request
        self.status = status
        self.content = content  # what is still unread; None if it is streamed
        self.cookies: list[str] = []
        self.headers: dict[str, str] = {}
        headers = self.headers
        for raw_name, value in fields:
            name = raw_name.lower()
            if name in headers or name == "set-cookie":
                self._add_repeated(name, value.strip(" \t\r"))
            else:
                headers[name] = value.strip(" \t\r")
        length = "" if "transfer-encoding" in headers else headers.get("content-length", "")
        if "," in length:  # a proxy may repeat it, which is harmless if the values agree
            values = {value.strip() for value in length.split(",")}
            if len(values) == 1:
                length = values.pop()
        self.length = int(length) if length.isascii() and length.isdigit() and len(length) < 20 else None
        # Otherwise only a closed connection marks its end, and a cut looks the same.
        self.is_framed = self.length is not None or "chunked" in headers.get("transfer-encoding", "").lower()

    def _add_repeated(self, name: str, value: str) -> None:
        if name == "set-cookie":
            self.cookies.append(value)
        elif name == "content-encoding" or self.headers[name] != value:
            self.headers[name] += f", {value}"

    async def read(self) -> bytes:
        """The next bytes as they were sent, or ``b""`` at the end."""
        content = self.content
        self.content = b""
        return content or b""

    async def aclose(self) -> None:
        """Give the connection back, or close it if the body was not read, even when cancelled."""


class Engine(Protocol):
    """Follows no redirect, decodes nothing, and raises ``TransientError`` or ``SourceError``.

    Only cancel scopes and our time-outs may cancel it: a bare ``task.cancel()`` makes libraries lose connections.
    """

    def prepare(self, *, tls: bool) -> Engine:
        """Load what a new origin needs, and return the engine that serves it. It runs in a thread."""

    async def send(self, request: Request) -> Response: ...

    async def aclose(self) -> None: ...


class Proxy(NamedTuple):
    scheme: str
    host: str
    port: int
    login: tuple[bytes, bytes] | None


def proxy_of(request: Request) -> Proxy:
    with suppress(ValueError):
        parts = urlsplit(request.proxy or "")
        if parts.scheme in _PROXY_PORTS and parts.hostname and parts.hostname.isascii():
            user = parts.username
            password = parts.password or ""
            login = None if user is None else (unquote_to_bytes(user), unquote_to_bytes(password))
            return Proxy(parts.scheme, parts.hostname, parts.port or _PROXY_PORTS[parts.scheme], login)
    raise unusable_proxy(request)


def unusable_proxy(request: Request) -> SourceError:
    return SourceError(
        f"{request.label}: the proxy {redact(request.proxy or '')} cannot be used. Check HTTPS_PROXY, HTTP_PROXY and "
        "ALL_PROXY; a SOCKS proxy needs the fast engine, or `pip install httpx[socks]`."
    )


def where(request: Request) -> str:
    """How an error about ``request`` begins."""
    return f"{request.label}: " + ("" if request.trusted else f"at {request.url.origin[1]}, ")


def untrusted(request: Request, reason: object) -> SourceError:
    return SourceError(
        f"{where(request)}the server's certificate is not trusted ({reason}). "
        "If your organisation has its own authority, point SSL_CERT_FILE at its certificate."
    )


def network_error(request: Request, error: Exception, doing: str) -> Exception:
    """A library's error as ours. Raise it ``from None``: the original may quote a signed URL."""
    import socket
    import ssl

    links = [leaf for link in causes(error) for leaf in getattr(link, "exceptions", [link])]
    for link in links:
        if isinstance(link, ssl.SSLCertVerificationError):
            return untrusted(request, getattr(link, "verify_message", link))
        # macOS and Windows say the same of every name while they are offline.
        if isinstance(link, socket.gaierror) and link.errno == socket.EAI_NONAME and not request.answered:
            return SourceError(
                f"{where(request)}the host name is not known. Check the URL, and HTTPS_PROXY if you need one."
            )
    root = next((link for link in reversed(links) if isinstance(link, OSError) and link.errno), error)
    return TransientError(f"{where(request)}{doing} ({_QUOTED_BYTES.sub('', describe(root))})")
