"""One run's HTTP requests: redirects, credentials and cookies, the same above every engine."""

from __future__ import annotations

import base64
import io
import re
from collections.abc import AsyncIterable, Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeAlias
from urllib.parse import urljoin

import anyio

from ..._core.cancel import native_task
from ..._core.errors import SourceError, requiring
from ..._core.tasks import call_hook
from ..._core.threads.calls import run_in_thread
from ..base import TransientError
from . import environment
from .engines.base import Engine, Reply, Request
from .rules import MAX_REDIRECTS, REDIRECTS, content_length
from .url import HttpUrl, Origin

if TYPE_CHECKING:
    import ssl
    from http.cookiejar import CookieJar

UserHeaders: TypeAlias = Mapping[str, str] | Callable[[], Mapping[str, str] | Awaitable[Mapping[str, str]]]

_WORTH_READING = 64 << 10  # cheaper than a new connection


def checked_headers(headers: Any) -> dict[str, str]:
    """With lower-case names. No error quotes a value."""
    if not isinstance(headers, Mapping):
        raise TypeError(f"headers must be a mapping, or a function that returns one, not {type(headers).__name__}")
    for name, value in headers.items():
        if not isinstance(name, str) or not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
            raise ValueError("headers has a name that is not valid: it may hold no space or colon")
        if not isinstance(value, str) or re.search(r"[\0-\x08\n-\x1f\x7f\ud800-\udfff]", value.strip()):
            raise ValueError(f"the value of the header {name} must be one line of text")
    return {name.lower(): value.strip() for name, value in headers.items()}


class HttpSession:
    def __init__(self, client: object, engine: str) -> None:
        self._client = client
        self._engine_name = _choose(engine)
        self._engine: Engine | None = None
        self._loading = anyio.Lock()
        self._routes: dict[Origin, str | None] = {}  # the proxy for each origin
        self._tls: ssl.SSLContext | None = None
        self._logins: dict[str, tuple[str, str]] = {}
        self._cookies: CookieJar | None = None

    async def request(
        self,
        method: str,
        url: HttpUrl,
        headers: dict[str, str],
        *,
        label: str,
        home: Origin | None,
        secrets: Sequence[UserHeaders],
        body: Callable[[], AsyncIterable[bytes]] | None = None,
    ) -> Reply:
        """The reply at the end of any redirects. ``secrets`` go to ``home`` only, and are asked again after a 401."""
        first, refused = url, None
        for _ in range(MAX_REDIRECTS + 1):
            trusted = home is not None and url.may_see_secrets_of(home)
            private = await _ask(secrets) if trusted else {}
            while True:
                request = Request(method, url, headers, label, trusted, body and body())
                reply = await self._send(request, private, first)
                if reply.status != 401 or refused is not None or not (trusted and any(map(callable, secrets))):
                    break
                await dismiss(reply)
                refused, private = private, await _ask(secrets)
                if private == refused:
                    return reply
            # Only these two repeat a body; the others would turn an upload into a GET that seems to succeed.
            if reply.status not in (REDIRECTS if method == "GET" else (307, 308)) or "location" not in reply.headers:
                return reply
            await dismiss(reply)
            try:
                url = HttpUrl(urljoin(url.text, reply.headers["location"]))
            except ValueError:
                raise SourceError(
                    f"{label} redirects to something that is no http or https URL.", reply.status
                ) from None
        raise SourceError(f"{label} redirects more than {MAX_REDIRECTS} times. It may need a login.", reply.status)

    async def _send(self, request: Request, private: dict[str, str], first: HttpUrl) -> Reply:
        url = request.url
        if url.origin not in self._routes:
            async with self._loading:
                if url.origin not in self._routes:
                    await run_in_thread(self._load, url.origin)
        assert self._engine is not None
        request.proxy, request.tls = self._routes[url.origin], self._tls
        ours = {} if self._client and request.trusted else {"user-agent": "cleanstop", "accept": "*/*"}
        login = url.credentials or (first.credentials if url.may_see_secrets_of(first.origin) else None)
        login = login or self._logins.get(url.origin[1]) or (self._logins.get("default") if request.trusted else None)
        if login:
            ours["authorization"] = (
                "Basic " + base64.b64encode(":".join(login).encode(errors="surrogateescape")).decode()
            )
        request.headers = ours | private | request.headers
        if self._cookies and (cookie := _cookie_header(self._cookies, url)):
            request.headers["cookie"] = "; ".join(filter(None, [private.get("cookie"), cookie]))
        reply = await self._engine.send(request)
        if reply.cookies and not self._client:
            self._cookies = _remember(self._cookies, url, reply.cookies)
        return reply

    def _load(self, origin: Origin) -> None:
        if self._engine is None:
            self._logins = {} if self._client else environment.netrc_logins()
            self._engine = _make_engine(self._engine_name, self._client)
        if self._tls is None and origin[0] == "https" and not self._client:
            self._tls = environment.tls_context()
        self._routes[origin] = environment.proxy_for(origin)

    async def aclose(self) -> None:
        if self._engine is not None:
            await self._engine.aclose()


def _choose(engine: str) -> str:
    if native_task() is not None:
        return engine
    if engine == "aiohttp":
        raise ValueError('engine="aiohttp" needs asyncio; on trio, use "httpx" or "auto"')
    return "httpx"


def _make_engine(name: str, client: object) -> Engine:
    """Blocks while it imports. Neither library is loaded unless it is used."""
    if client is None and name != "httpx":
        try:
            with requiring("fast"):
                from .engines.aiohttp import AiohttpEngine, is_usable
        except ImportError:
            if name == "aiohttp":
                raise
        else:
            if name == "aiohttp" or is_usable():
                return AiohttpEngine()
    if client is not None:
        from .engines.client import ClientEngine

        return ClientEngine(client)
    from .engines.httpcore import HttpxEngine

    return HttpxEngine()


async def _ask(secrets: Sequence[UserHeaders]) -> dict[str, str]:
    headers: dict[str, str] = {}
    for given in secrets:
        headers |= checked_headers(await call_hook(given) if callable(given) else given)
    return headers


async def dismiss(reply: Reply) -> None:
    """Close a reply whose body we do not want, keeping its connection if that is cheap."""
    try:
        if (length := content_length(reply.headers)) is not None and length <= _WORTH_READING:
            with anyio.move_on_after(0.25), suppress(TransientError):
                while await reply.read():
                    pass
    finally:
        await reply.aclose()


def _cookie_header(jar: CookieJar, url: HttpUrl) -> str | None:
    from urllib.request import Request

    jar.add_cookie_header(request := Request(url.text))
    return request.get_header("Cookie")


def _remember(jar: CookieJar | None, url: HttpUrl, cookies: list[str]) -> CookieJar:
    from http.client import HTTPMessage
    from http.cookiejar import CookieJar, DefaultCookiePolicy
    from urllib.request import Request
    from urllib.response import addinfourl

    if jar is None:  # as in a browser, a cookie that names no domain is not for subdomains
        jar = CookieJar(DefaultCookiePolicy(strict_ns_domain=DefaultCookiePolicy.DomainStrictNonDomain))
    fields = HTTPMessage()
    for cookie in cookies:
        fields["Set-Cookie"] = cookie
    with addinfourl(io.BytesIO(), fields, url.text) as response:
        jar.extract_cookies(response, Request(url.text))  # type: ignore[arg-type]
    return jar
