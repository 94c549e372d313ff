"""What the HTTP rules need from a client library: one request, one raw reply, and nothing clever."""

from __future__ import annotations

import re
from collections.abc import AsyncIterable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from ...._core.cancel import causes
from ...._core.errors import SourceError, describe
from ...._core.redact import redact
from ...base import TransientError
from ..url import HttpUrl

if TYPE_CHECKING:
    import ssl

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
    tls: ssl.SSLContext | None = None


class Reply:
    def __init__(self, status: int, fields: Iterable[tuple[bytes, bytes]]) -> None:
        self.status = status
        self.headers: dict[str, str] = {}
        self.cookies: list[str] = []
        for raw_name, raw_value in fields:
            name, value = raw_name.decode("latin-1").lower(), raw_value.decode("utf-8", "surrogateescape")
            if name == "set-cookie":
                self.cookies.append(value)
            elif name in self.headers and (name == "content-encoding" or self.headers[name] != value):
                self.headers[name] += f", {value}"
            else:
                self.headers[name] = value

    @property
    def arrived(self) -> bool:
        """The whole body is in memory."""
        return False

    async def read(self) -> bytes:
        """The next bytes as they were sent, or ``b""`` at the end."""
        raise NotImplementedError

    async def aclose(self) -> None:
        """Give the connection back, or close it if the body was not read, even when cancelled."""
        raise NotImplementedError


class Engine(Protocol):
    """Follows no redirect, decodes nothing, and raises ``TransientError`` or ``SourceError``.

    It may be cancelled by cancel scopes only: ``task.cancel()`` makes client libraries lose connections.
    """

    async def send(self, request: Request) -> Reply: ...

    async def aclose(self) -> None: ...


def unusable_proxy(request: Request) -> SourceError:
    return SourceError(
        f"{request.label}: the proxy {redact(request.proxy or '')} cannot be used. Check HTTPS_PROXY, HTTP_PROXY and "
        "ALL_PROXY; a SOCKS proxy needs `pip install httpx[socks]`."
    )


def network_error(request: Request, error: Exception, doing: str) -> Exception:
    """A library's error as ours. Raise it ``from None``: the original may quote a signed URL."""
    import socket
    import ssl

    links = [leaf for link in causes(error) for leaf in getattr(link, "exceptions", [link])]
    where = f"{request.label}: " + ("" if request.trusted else f"at {request.url.origin[1]}, ")
    for link in links:
        if isinstance(link, ssl.SSLCertVerificationError):
            return SourceError(
                f"{where}the server's certificate is not trusted ({getattr(link, 'verify_message', link)}). "
                "If your organisation has its own authority, point SSL_CERT_FILE at its certificate."
            )
        if isinstance(link, socket.gaierror) and link.errno == socket.EAI_NONAME:
            return SourceError(f"{where}the host name is not known. Check the URL, and HTTPS_PROXY if you need one.")
    root = next((link for link in reversed(links) if isinstance(link, OSError) and link.errno), error)
    return TransientError(f"{where}{doing} ({_QUOTED_BYTES.sub('', describe(root))})")
