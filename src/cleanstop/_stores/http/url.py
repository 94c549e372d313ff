"""An HTTP URL as it goes on the wire."""

from __future__ import annotations

import functools
import re
from urllib.parse import quote, unquote, urlsplit

_PLAIN_URL = re.compile(r"(https?://[\w.:-]+)(/[\w./~%=-]*)", re.ASCII)
_AS_IS = "%/:@!$&'()*+,;=[]|^"

Origin = tuple[str, str, int]


def _site(site: str) -> tuple[Origin, tuple[str, str] | None, str]:
    """The origin and credentials of what comes before a URL's path, and that part as it is sent."""
    try:
        parts = urlsplit(site)
        host = parts.hostname or ""
        port = parts.port
        host = host if host.isascii() else host.encode("idna").decode()
    except ValueError:
        raise ValueError("its host or port is not valid") from None
    if port == 0:
        raise ValueError("its host or port is not valid")
    if parts.scheme not in ("http", "https") or not re.fullmatch(r"[\w.:%~-]+", host):
        raise ValueError("it is not an http or https URL with a host")
    user = parts.username
    credentials = (
        None
        if user is None
        else (unquote(user, errors="surrogateescape"), unquote(parts.password or "", errors="surrogateescape"))
    )
    text = f"{parts.scheme}://{f'[{host}]' if ':' in host else host}{f':{port}' if port else ''}"
    return (parts.scheme, host, port or (443 if parts.scheme == "https" else 80)), credentials, text


_plain_site = functools.lru_cache(maxsize=64)(_site)  # a dataset has many files and few sites


class HttpUrl:
    """A URL as it goes on the wire, with its credentials apart. Raises ``ValueError`` without quoting it."""

    __slots__ = ("credentials", "host", "is_plain", "origin", "path", "text")

    def __init__(self, url: str) -> None:
        plain = _PLAIN_URL.fullmatch(url)
        self.is_plain = plain is not None  # it has nothing to quote or to hide
        if plain:
            site = plain[1]
            self.path = plain[2]
            query = ""
        else:
            try:
                parts = urlsplit(url)
            except ValueError:
                raise ValueError("its host or port is not valid") from None
            site = f"{parts.scheme}://{parts.netloc}"
            self.path = quote(parts.path or "/", _AS_IS, errors="surrogateescape")
            query = "?" + quote(parts.query, _AS_IS + "?{}", errors="surrogateescape") if parts.query else ""
        self.origin, self.credentials, start = (_plain_site if plain else _site)(site)
        self.host = f"{self.origin[1]}:{self.origin[2]}"
        self.text = start + self.path + query
