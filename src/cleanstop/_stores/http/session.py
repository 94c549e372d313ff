"""One run's HTTP requests: redirects, credentials and cookies, the same above every engine."""

from __future__ import annotations

import base64
import re
from collections.abc import AsyncIterable, Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias
from urllib.parse import urljoin

import anyio

from ..._core.cancel import native_task
from ..._core.errors import SourceError, requiring
from ..._core.threads import run_io
from ..._core.user_code import call_hook
from ..._retry.backoff import parse_retry_after
from ..base import TransientError
from . import environment
from .cookies import CookieJar
from .engines.base import Engine, Request, Response
from .rules import MAX_REDIRECTS, REDIRECTS
from .url import HttpUrl, Origin

UserHeaders: TypeAlias = Mapping[str, str] | Callable[[], Mapping[str, str] | Awaitable[Mapping[str, str]]]

_WORTH_READING = 64 << 10  # cheaper than a new connection
_QUOTA_HEADERS = {"ratelimit", "ratelimit-remaining", "x-ratelimit-remaining", "x-rate-limit-remaining"}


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
        self._routes: dict[Origin, tuple[Engine, str | None]] = {}  # the engine and the proxy
        self._logins: dict[str, tuple[str, str]] = {}
        self._cookies: CookieJar | None = None
        self._answered: set[Origin] = set()
        self._quota_listeners: list[Callable[[str, float], None]] = []

    def on_quota_spent(self, listener: Callable[[str, float], None]) -> None:
        """Call ``listener(host, seconds)`` when a good reply says that a rate limit allows no more for that long."""
        self._quota_listeners.append(listener)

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
        target: HttpUrl | None = None,
    ) -> Response:
        """The response at the end of any redirects, which start at ``target`` if ``url`` is known to lead there.

        ``secrets`` go to ``home`` only, and are asked again after a 401.
        """
        first, url = url, target or url
        redirects, may_renew = 0, True
        renewed: dict[str, str] | None = None
        while True:
            if url.origin not in self._routes:
                await self._prepare(url.origin)
            engine, proxy = self._routes[url.origin]
            trusted = url.origin == home or (home is not None and url.may_see_secrets_of(home))
            private = renewed
            if private is None:
                private = await _ask(secrets) if trusted and any(secrets) else {}
            sent = {} if self._client and trusted else {"user-agent": "cleanstop", "accept": "*/*"}
            if url.credentials or first.credentials or self._logins:
                sent |= self._login(url, first, trusted)
            sent |= private | headers
            if self._cookies and (cookies := self._cookies.cookies_for(url)):
                sent["cookie"] = "; ".join(filter(None, [private.get("cookie"), *cookies]))
            request = Request(method, url, sent, label, trusted, body and body(), proxy, url.origin in self._answered)
            try:
                response = await engine.send(request)
            except TransientError as error:
                error.outage = request.answered  # after a redirect, this is not the source's host
                raise
            self._answered.add(url.origin)
            if not _QUOTA_HEADERS.isdisjoint(response.headers) and response.status < 400:
                for listener in self._quota_listeners:
                    listener(url.host, parse_retry_after(response.headers, response.status))

            for line in () if self._client else response.cookies:
                self._cookies = self._cookies or CookieJar()
                self._cookies.store(url, line)
            if response.status == 401 and may_renew and trusted and any(map(callable, secrets)):
                await dismiss(response)
                renewed, may_renew = await _ask(secrets), False
                if renewed == private:
                    return response
            # Only 307 and 308 repeat a body; the others would turn an upload into a GET that seems to succeed.
            elif response.status in (REDIRECTS if method == "GET" else (307, 308)) and "location" in response.headers:
                await dismiss(response)
                redirects += 1
                url, renewed = _redirected(response, redirects), None
            else:
                return response

    def _login(self, url: HttpUrl, first: HttpUrl, trusted: bool) -> dict[str, str]:
        login = url.credentials or (first.credentials if url.may_see_secrets_of(first.origin) else None)
        login = login or self._logins.get(url.origin[1]) or (self._logins.get("default") if trusted else None)
        if not login:
            return {}
        return {"authorization": "Basic " + base64.b64encode(":".join(login).encode(errors="surrogateescape")).decode()}

    async def _prepare(self, origin: Origin) -> None:
        async with self._loading:
            if origin not in self._routes:
                await run_io(self._load, origin)

    def _load(self, origin: Origin) -> None:
        if self._engine is None:
            self._logins = {} if self._client else environment.netrc_logins()
            self._engine = _make_engine(self._engine_name, self._client)
        proxy = environment.proxy_for(origin)
        engine = self._engine.prepare(tls=origin[0] == "https" or (proxy or "").lower().startswith("https:"))
        self._routes[origin] = engine, proxy

    async def aclose(self) -> None:
        if self._engine is not None:
            await self._engine.aclose()


def _choose(engine: str) -> str:
    if native_task() is not None:
        return engine
    if engine in ("fast", "aiohttp"):
        raise ValueError(f'engine="{engine}" needs asyncio; on trio, use "httpx" or "auto"')
    return "httpx"


def _make_engine(name: str, client: object) -> Engine:
    """Blocks while it imports. Neither library is loaded unless it is used."""
    if client is not None:
        from .engines.client import ClientEngine

        return ClientEngine(client)
    if name != "httpx":
        try:
            with requiring("fast"):
                from .engines.curl.engine import CurlEngine
            return CurlEngine()
        except ImportError:
            if name == "fast":  # not by its older name, "aiohttp": whoever gives that may have only aiohttp
                raise
    from .engines.httpcore import HttpxEngine

    return HttpxEngine()


def _redirected(response: Response, count: int) -> HttpUrl:
    label, status = response.request.label, response.status
    if count > MAX_REDIRECTS:
        raise SourceError(f"{label} redirects more than {MAX_REDIRECTS} times. It may need a login.", status)
    try:
        return HttpUrl(urljoin(response.request.url.text, response.headers["location"]))
    except ValueError:
        raise SourceError(f"{label} redirects to something that is no http or https URL.", status) from None


async def _ask(secrets: Sequence[UserHeaders]) -> dict[str, str]:
    headers: dict[str, str] = {}
    for given in secrets:
        headers |= checked_headers(await call_hook(given) if callable(given) else given)
    return headers


async def dismiss(response: Response) -> None:
    """Close a response whose body we do not want, keeping its connection if that is cheap."""
    try:
        if response.content is None and response.length is not None and response.length <= _WORTH_READING:
            with anyio.move_on_after(0.25), suppress(TransientError):
                while await response.read():
                    pass
    finally:
        await response.aclose()
