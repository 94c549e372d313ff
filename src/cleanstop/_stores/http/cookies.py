"""The cookies of one run, after RFC 6265.

A request costs the same however many are held. ``http.cookiejar`` looks at them all for each request, which takes
milliseconds once a server has set one for every file.
"""

from __future__ import annotations

import math
import re
import time
from collections import OrderedDict
from typing import NamedTuple

from ..._retry.backoff import parse_http_date
from .url import HttpUrl

MAX_COOKIES = 3000
MAX_PER_PATH = 50
_MAX_LENGTH = 8192
_MAX_PATH = 1024
_CONTROL = re.compile(r"[\0-\x08\n-\x1f\x7f]")


class _Cookie(NamedTuple):
    text: str
    secure: bool
    expires: float


class CookieJar:
    """When it is full, the cookies that were used longest ago go."""

    def __init__(self) -> None:
        # By domain and path, then by name. A domain that begins with a dot covers its subdomains.
        self._scopes: OrderedDict[tuple[str, str], dict[str, _Cookie]] = OrderedDict()
        self._count = 0

    def store(self, url: HttpUrl, line: str) -> None:
        """Take a ``Set-Cookie`` that came from ``url``. One that is malformed, or for another site, is ignored."""
        pair, *rest = line.split(";")
        name, equals, value = (part.strip() for part in pair.partition("="))
        attributes = {key.strip().lower(): text.strip() for key, _, text in (each.partition("=") for each in rest)}
        domain = url.origin[1]
        path = attributes.get("path", "")
        named = attributes.get("domain", "").lstrip(".").lower()
        if named and f".{named}" in _domains(domain):
            domain = f".{named}"
        elif named not in ("", domain):
            return
        if not path.startswith("/"):
            path = url.path.rpartition("/")[0] or "/"
        if not name or len(line) > _MAX_LENGTH or len(path) > _MAX_PATH or _CONTROL.search(line):
            return
        cookies = self._scopes.pop((domain, path), {})
        self._count -= len(cookies)
        cookies[name] = _Cookie(name + equals + value, "secure" in attributes, _expiry(attributes))
        if cookies[name].expires <= time.time():
            del cookies[name]
        if len(cookies) > MAX_PER_PATH:
            del cookies[next(iter(cookies))]
        if cookies:
            self._scopes[domain, path] = cookies
            self._count += len(cookies)
        while self._count > MAX_COOKIES:
            self._count -= len(self._scopes.popitem(last=False)[1])

    def cookies_for(self, url: HttpUrl) -> list[str]:
        """Each as ``name=value``, those with longer paths first."""
        scheme, host, _ = url.origin
        found: list[str] = []
        now = time.time()
        domains = _domains(host)
        for path in _paths(url.path):
            for domain in domains:
                cookies = self._scopes.get((domain, path))
                if cookies:
                    self._scopes.move_to_end((domain, path))
                    live = (cookie for cookie in cookies.values() if cookie.expires > now)
                    found += [cookie.text for cookie in live if scheme == "https" or not cookie.secure]
        return found


def _domains(host: str) -> list[str]:
    """The domains whose cookies ``host`` gets. A top-level domain has none, and an address has no parents."""
    labels = host.split(".")
    if labels[-1].isdigit() or ":" in host or len(host) > 255:
        return [host]
    return [host, *("." + ".".join(labels[start:]) for start in range(len(labels) - 1))]


def _paths(path: str) -> list[str]:
    """The cookie paths that cover ``path``, the longest first."""
    ends = {len(path)}
    for slash in re.finditer("/", path[: _MAX_PATH + 1]):
        ends.update(slash.span())
    return [path[:end] for end in sorted(ends, reverse=True) if end]


def _expiry(attributes: dict[str, str]) -> float:
    age = attributes.get("max-age", "")
    if re.fullmatch("-?[0-9]{1,19}", age):
        return time.time() + int(age)
    date = parse_http_date(attributes.get("expires"))
    return math.inf if date is None else date
