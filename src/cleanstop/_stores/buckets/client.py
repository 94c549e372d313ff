"""One signed request to a bucket. A subclass for each store gives the address, the signature and the listing."""

from __future__ import annotations

import math
import os
from collections.abc import AsyncIterable, Callable, Mapping
from functools import cached_property, partial
from typing import ClassVar, NamedTuple, Self
from urllib.parse import quote, urljoin

import anyio

from ..._core.errors import SourceError
from ..base import TransientError, Version
from ..http.ahead import Ahead
from ..http.connections import Connections
from ..http.engines.base import Response
from ..http.rules import MAX_REDIRECTS, REDIRECTS
from ..http.session import checked_headers, dismiss
from ..http.url import HttpUrl
from . import replies
from .credentials import Credential, Credentials, CredentialSource, from_provider
from .settings import StoreSettings

_HARMLESS = ("range", "if-match", "if-none-match", "accept-encoding", "user-agent")  # to another host
_CHUNK_SIZE = 256 << 10
_EXPIRED = ("ExpiredToken", "TokenRefreshRequired")


class Reply(NamedTuple):
    text: str
    etag: str
    headers: Mapping[str, str]


class Page(NamedTuple):
    objects: list[tuple[str, Version]]  # by key; that of a folder ends in a slash
    following: dict[str, str] | None  # what to add to the query for the next page


class Bucket:
    """Making one may read files, and raises ``ValueError`` if its settings cannot be used."""

    scheme: ClassVar[str]
    accept_encoding = "identity"  # what makes the store send an object as it is stored
    connections: Connections  # set by whoever opens it

    def __init__(self, name: str, settings: StoreSettings) -> None:
        self.name = name
        self.settings = settings
        self.signed = not settings.flag("skip_signature")
        self.create_headers: dict[str, str] = {}  # for a request that creates an object
        self.customer_key: dict[str, str] = {}  # for the other requests that touch its content
        self.heeds_conditions: bool | None = True  # does it refuse to overwrite if told so? None until it is tested
        self._region = ""  # where the bucket is thought to be, in a store that has regions
        self._base = ""  # the bucket's URL, with no final slash
        own = {key: os.fsdecode(value) for key, value in dict(settings.value("default_headers") or {}).items()}
        self._headers = checked_headers({"user-agent": settings.get("user_agent") or "cleanstop"} | own)
        self._read_timeout = settings.seconds("read_timeout") or settings.timeout or math.inf
        self._configure()
        if HttpUrl(self._base).origin[0] == "http" and settings.get("allow_http") and not settings.flag("allow_http"):
            raise ValueError("its endpoint is http://, and allow_http is off")
        self._credentials = self._open_credentials() if self.signed else None
        self._first_base = self._base

    @cached_property
    def probing(self) -> anyio.Lock:
        """Held for the test that sets ``heeds_conditions``."""
        return anyio.Lock()

    async def login(self, label: str) -> str:
        """As a reader's. One name is another bucket at another endpoint."""
        who = await self._credentials.login(label) if self._credentials else ""
        return repr((self._first_base, who, self._headers, self.customer_key))

    async def send(
        self,
        method: str,
        key: str,
        label: str,
        *,
        query: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
        content: bytes | bytearray | memoryview | None = None,
        body: Callable[[], AsyncIterable[bytes]] | None = None,
    ) -> Reply:
        """``request``, with the reply read whole. A ``body`` needs a content-length header."""
        if content is not None:
            headers = {**(headers or {}), "content-length": str(len(content))}
        factory = body if content is None else lambda: _Content(content)
        response = await self.request(method, key, label, query or {}, headers or {}, factory)
        return Reply(await replies.text_of(response), response.headers.get("etag", ""), response.headers)

    async def request(
        self,
        method: str,
        key: str,
        label: str,
        query: Mapping[str, str],
        headers: Mapping[str, str],
        body: Callable[[], AsyncIterable[bytes]] | None = None,
        *,
        ahead: Ahead | None = None,
    ) -> Response:
        """A response with a 2xx status, which the caller closes. An empty ``key`` is the bucket itself.

        It is repeated only for another region or for fresh credentials. Any other failure raises ``TransientError``
        or ``SourceError``, with the status. ``ahead`` is from ``unsent``, with the same arguments, and has been sent.
        """
        credentials = self._credentials
        may_move = True
        may_renew = True
        while True:
            credential = await credentials.get(label) if credentials else None
            region = self._region  # another request may change it while this one is under way
            if ahead is None:
                url, sent = self._signed(method, key, label, query, headers, credential)
            else:
                url, sent = ahead.request.url, ahead.request.headers
            response = await self._exchange(method, url, sent, label, body, ahead)
            ahead = None
            if response.status < 300:
                return response

            try:
                text = await replies.text_of(response)
            except TransientError:
                text = ""  # the status says enough
            if may_move and await self._moved(region, response, text):
                may_move = False
                continue
            error = replies.refusal(label, response.status, response.headers, text, signed=self.signed)
            expired = error.status == 401 or error.code in _EXPIRED
            if not (expired and may_renew and credentials and credential and credentials.reject(credential)):
                raise error
            may_renew = False

    async def unsent(self, key: str, label: str, headers: Mapping[str, str]) -> Ahead | None:
        """The first request of a GET, which no time-out of the store's watches."""
        if self._read_timeout != math.inf:
            return None
        credential = await self._credentials.get(label) if self._credentials else None
        return self.connections.unsent(*self._signed("GET", key, label, {}, headers, credential), label)

    def _signed(
        self,
        method: str,
        key: str,
        label: str,
        query: Mapping[str, str],
        headers: Mapping[str, str],
        credential: Credential | None,
    ) -> tuple[HttpUrl, dict[str, str]]:
        """The URL to ask for, and the headers to send."""
        sent = {**self._headers, **headers}
        try:
            url = self._url(key, query)
            return url if credential is None else self._sign(method, url, query, sent, credential), sent
        except (KeyError, ValueError):
            raise SourceError(f"{label}: the name or the credentials are not valid for this store.") from None

    async def _exchange(
        self,
        method: str,
        url: HttpUrl,
        headers: dict[str, str],
        label: str,
        body: Callable[[], AsyncIterable[bytes]] | None,
        ahead: Ahead | None,
    ) -> Response:
        if method not in ("GET", "HEAD"):
            return await self.connections.send(method, url, headers, label, body and body())
        for _ in range(MAX_REDIRECTS):  # gateways send readers on to a signed URL
            response = await self._in_time(method, url, headers, label, ahead)
            ahead = None
            found = response.headers
            if response.status not in REDIRECTS or "location" not in found or "x-amz-bucket-region" in found:
                return response
            await dismiss(response)
            try:
                target = HttpUrl(urljoin(url.text, found["location"]))
            except ValueError:
                break
            if target.origin != url.origin:
                headers = {name: headers[name] for name in _HARMLESS if name in headers}
            url = target
        raise SourceError(f"{label}: the store's redirects lead nowhere. Check the endpoint.")

    async def _in_time(
        self, method: str, url: HttpUrl, headers: dict[str, str], label: str, ahead: Ahead | None = None
    ) -> Response:
        if self._read_timeout == math.inf:  # as it mostly is, and a scope costs as much as a signature
            return await self.connections.send(method, url, headers, label, ahead=ahead)
        with anyio.move_on_after(self._read_timeout):
            return await self.connections.send(method, url, headers, label)
        raise TransientError(f"{label}: no reply within {self._read_timeout:g} s")

    def _url(self, key: str, query: Mapping[str, str]) -> HttpUrl:
        path = "/" + quote(key, errors="surrogateescape") if key else ""
        return HttpUrl(self._base + path + (f"?{query_string(query)}" if query else ""))

    def _open_credentials(self) -> Credentials:
        provider = self.settings.value("credential_provider")
        return Credentials(self._credential_source() if provider is None else partial(from_provider, provider))

    async def page(self, prefix: str, position: Mapping[str, str], label: str) -> Page:
        """The objects beneath ``prefix``, from the ``position`` that the page before gave."""
        raise NotImplementedError

    def _configure(self) -> None:
        """Set ``_base`` and the headers from the settings."""
        raise NotImplementedError

    def _credential_source(self) -> CredentialSource:
        """Where the settings say that credentials come from."""
        raise NotImplementedError

    def _sign(
        self, method: str, url: HttpUrl, query: Mapping[str, str], headers: dict[str, str], credential: Credential
    ) -> HttpUrl:
        """Add to ``headers``, and return the URL to ask for."""
        raise NotImplementedError

    async def _moved(self, asked: str, response: Response, text: str) -> bool:
        """Learn from the refusal of a request to the region ``asked``. True if the bucket is elsewhere."""
        return False


class _Content:
    """Bytes as a request's body. Not a generator: engines drop a body that they could not send."""

    def __init__(self, content: bytes | bytearray | memoryview) -> None:
        self._content = content
        self._offset = 0

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        chunk = bytes(self._content[self._offset : self._offset + _CHUNK_SIZE])
        if not chunk:
            raise StopAsyncIteration
        self._offset += len(chunk)
        return chunk


def query_string(query: Mapping[str, str]) -> str:
    """In the canonical form of AWS signatures, which suits every store."""
    if not query:
        return ""
    return "&".join(f"{name}={quote(value, '', errors='surrogateescape')}" for name, value in sorted(query.items()))


def whole(text: str, root: str, label: str) -> str:
    """``text``, if it is a whole listing. A part of one must never pass for the last page."""
    if f"</{root}>" in text or (f"<{root}" in text and text.rstrip().endswith("/>") and text.count("<") <= 2):
        return text
    if f"<{root}" in text or not text.strip() or replies.error_code(text) in replies.TRANSIENT_CODES:
        raise TransientError(f"{label}: a page of the listing was cut short")
    raise SourceError(f"{label}: the reply is not a listing. Check the endpoint.")
