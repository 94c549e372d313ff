"""One run's HTTP requests: redirects, credentials and cookies, the same above every engine."""

from __future__ import annotations

import base64
import copy
import re
from collections.abc import AsyncIterable, Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias
from urllib.parse import urljoin

import anyio

from ..._core.errors import NotAllowed, SourceError
from ..._core.units import plural
from ..._core.user_code import call_hook
from ..._retry.backoff import parse_retry_after
from ..._retry.clients import THROTTLING_STATUSES
from ..allow import Allow, scope_of
from ..base import TransientError
from ..trust import Trust
from .ahead import Ahead
from .connections import Connections
from .cookies import CookieJar
from .engines.base import Response
from .environment import Netrc
from .rules import MAX_REDIRECTS, REDIRECTS
from .url import HttpUrl

UserHeaders: TypeAlias = Mapping[str, str] | Callable[[], Mapping[str, str] | Awaitable[Mapping[str, str]]]

_WORTH_READING = 64 << 10  # cheaper than a new connection
_NO_LOGIN = {"user-agent", "accept-encoding", "connection"}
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
    """Requests as a browser would make them. Buckets go around this, since no cookie or login may touch theirs."""

    def __init__(self, connections: Connections, netrc: Netrc, client: Any, trusted_hosts: tuple[str, ...]) -> None:
        self.trust = Trust(hosts=trusted_hosts)  # bound to no origin yet
        self.scope = scope_of(connections.allows)
        self._connections = connections
        self._client = client
        self._has_client = client is not None  # which has its own cookies, logins and default headers
        self._sends_client_login = self._has_client
        self._netrc: dict[str, tuple[str, str]] | None = {} if self._has_client or self.scope else None
        self._netrc_file = netrc
        self._cookies: CookieJar | None = None
        self._has_quota = False  # a reply has told of a rate limit
        self._quota_listeners: list[Callable[[str, float], None]] = []

    def without_client_login(self) -> HttpSession:
        """The same connections, for a store that has a login of its own and may not see the client's."""
        other = copy.copy(self)
        other._sends_client_login = False
        return other

    def on_quota_spent(self, listener: Callable[[str, float], None]) -> None:
        """Call ``listener(host, seconds)`` when a reply says that a rate limit allows no more for that long."""
        self._quota_listeners.append(listener)

    async def request(
        self,
        method: str,
        url: HttpUrl,
        headers: dict[str, str],
        *,
        label: str,
        trust: Trust,
        secrets: Sequence[UserHeaders],
        body: Callable[[], AsyncIterable[bytes]] | None = None,
        asked: dict[str, str] | None = None,
        target: HttpUrl | None = None,
        ahead: Ahead | None = None,
    ) -> Response:
        """The response at the end of any redirects, which start at ``target`` if ``url`` is known to lead there.

        ``secrets`` go where ``trust`` allows, and are asked again after a 401. ``asked`` is what they gave just now.
        ``ahead`` is from ``unsent``, with the same arguments, and has been sent.
        """
        if self._netrc is None:
            self._netrc = await self._netrc_file.logins()
        first = url
        url = target or url
        redirects = 0 if url is first else 1
        may_renew = any(map(callable, secrets))
        renewed = asked
        # Only 307 and 308 repeat a body; the others would turn an upload into a GET that seems to succeed.
        followed = REDIRECTS if method == "GET" else (307, 308)
        # A stranger may not choose what is asked for with the login, which is no part of that file's identity either.
        starts_trusted = trust.allows(first.origin)
        while True:
            trusted = starts_trusted and trust.allows(url.origin)
            as_client = trusted and self._sends_client_login
            private = renewed if trusted else None
            if private is None:
                private = await ask_headers(secrets) if trusted and any(secrets) else {}
            if ahead is not None:
                sent = ahead.request.headers
            else:
                sent = self._default_headers(url, first, trust, as_client) | private | headers
                if cookies := self._cookies and self._cookies.cookies_for(url):
                    sent["cookie"] = "; ".join(filter(None, [private.get("cookie"), *cookies]))

            response = await self._connections.send(
                method, url, sent, label, body and body(), trusted=as_client, ahead=ahead
            )
            ahead = None
            self._learn_from(response, url)

            if response.status == 401 and may_renew and trusted:
                await dismiss(response)
                may_renew = False
                renewed = await ask_headers(secrets)
                if renewed == private:
                    return response
            elif response.status in followed and "location" in response.headers:
                await dismiss(response)
                redirects += 1
                url = _redirected(response, redirects, self._connections.allows, self._client)
                renewed = None
            else:
                return response

    async def unsent(
        self, url: HttpUrl, headers: dict[str, str], *, label: str, trust: Trust, secrets: Sequence[UserHeaders]
    ) -> Ahead | None:
        """The first request of a GET. None if that may yet change, or have to wait, because of another's reply."""
        if self._has_client or self._netrc is None or self._cookies or self._has_quota or any(map(callable, secrets)):
            return None
        private = await ask_headers(secrets) if any(secrets) and trust.allows(url.origin) else {}
        sent = self._default_headers(url, url, trust, as_client=False) | private | headers
        return self._connections.unsent(url, sent, label, trusted=False)

    async def login(self, url: HttpUrl, trust: Trust, private: dict[str, str]) -> str:
        """What a request for ``url`` with the user's ``private`` headers may tell any server of who is asking."""
        if self._netrc is None:
            self._netrc = await self._netrc_file.logins()
        if not (private or self._netrc or self._has_client):
            return self.scope
        as_client = self._sends_client_login and trust.allows(url.origin)
        sent = self._default_headers(url, url, trust, as_client) | private
        if self._has_client:
            from .engines.client import login_of

            sent = login_of(self._client, trusted=as_client) | sent
        lines = [f"{name}: {value}" for name, value in sorted(sent.items()) if name not in _NO_LOGIN]
        # Where a redirect leads is known only afterwards, so every login that one could pick up counts.
        if self._netrc:
            lines.append(f"netrc {sorted(self._netrc.items())}")
        if trust.hosts and (private or as_client):
            lines.append(f"also for {sorted(trust.hosts)}")
        return "\n".join(line for line in lines if line != "accept: */*") + self.scope

    def explain(
        self, error: SourceError, first: HttpUrl, response: Response, trust: Trust, secrets: Sequence[UserHeaders]
    ) -> SourceError:
        """``error``, which ``response`` to a request for ``first`` has caused, with any secrets' part in it."""
        denied = [url.origin for url in (first, response.request.url) if not trust.allows(url.origin)]
        return trust.explain(error, denied[0]) if denied and (any(secrets) or self._has_client) else error

    def _default_headers(self, url: HttpUrl, first: HttpUrl, trust: Trust, as_client: bool) -> dict[str, str]:
        """With the login from the URL, from the ``first`` URL that led to it, or from ``.netrc``."""
        headers = {} if as_client else {"user-agent": "cleanstop", "accept": "*/*"}
        login = url.credentials
        if not login and first.credentials and Trust((first.origin,)).allows(url.origin):
            login = first.credentials
        if not login and self._netrc and not trust.is_downgrade(url.origin):
            login = self._netrc.get(url.origin[1])
        if login:
            pair = ":".join(login).encode(errors="surrogateescape")
            headers["authorization"] = "Basic " + base64.b64encode(pair).decode()
        return headers

    def _learn_from(self, response: Response, url: HttpUrl) -> None:
        """Take a reply's cookies, and pass on what it says of a rate limit."""
        has_quota = response.status < 400 and not _QUOTA_HEADERS.isdisjoint(response.headers)
        self._has_quota |= has_quota
        if has_quota or response.status in THROTTLING_STATUSES:  # now, since the body of a refusal may be slow
            for listener in self._quota_listeners:
                listener(url.host, parse_retry_after(response.headers, response.status))
        if response.cookies and not self._has_client:
            self._cookies = self._cookies or CookieJar()
            for line in response.cookies:
                self._cookies.store(url, line)


def _redirected(response: Response, count: int, allows: tuple[Allow, ...], client: Any) -> HttpUrl:
    label = response.request.label
    status = response.status
    for allow in allows:
        if count > allow.redirects:
            raise NotAllowed(f"The URL is not allowed: it may redirect at most {plural(allow.redirects, 'time')}.")
    if client is not None and count > client.max_redirects:
        limit = f"{plural(client.max_redirects, 'time')}, which is the client's max_redirects"
        raise SourceError(f"{label} redirects more than {limit}. It may need a login.", status)
    if client is None and not allows and count > MAX_REDIRECTS:
        raise SourceError(f"{label} redirects more than {MAX_REDIRECTS} times. It may need a login.", status)
    try:
        return HttpUrl(urljoin(response.request.url.text, response.headers["location"]))
    except ValueError:
        problem = "redirects to something that is no http or https URL"
        if allows:
            raise NotAllowed(f"The URL is not allowed: it {problem}.") from None
        raise SourceError(f"{label} {problem}.", status) from None


async def ask_headers(secrets: Sequence[UserHeaders]) -> dict[str, str]:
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
