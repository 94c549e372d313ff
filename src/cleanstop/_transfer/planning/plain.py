"""The fast path for ordinary HTTP URLs and names. It gives what ``names.resolve`` and ``names.name_of`` would."""

from __future__ import annotations

import re

from ..._formats.names import PLAIN_NAME, PLAIN_PART

# No login, fragment, range or space, and nothing but ASCII.
_ORIGIN = r"https?://[a-zA-Z0-9.-]++(?::(?:[1-5][0-9]{4}|6[0-4][0-9]{3}|[1-9][0-9]{0,3}))?"
_PATH = r"[a-zA-Z0-9_.~%=+,:/-]*"
_QUERY = r"\?[a-zA-Z0-9_.~%=+,:/&;*-]*+"
_URL = re.compile(rf"{_ORIGIN}(?=/){_PATH}/({PLAIN_PART})(?:{_QUERY})?")
_BASE = re.compile(rf"({_ORIGIN}(?:/{_PATH})?)({_QUERY})?")


class PlainUrls:
    """Resolves and names the sources that are plainly one file on an HTTP server."""

    def __init__(self, base_url: str | None) -> None:
        base = _BASE.fullmatch(base_url or "")
        self._has_base = base_url is not None
        self._folder = base[1].removesuffix("/") + "/" if base else None
        self._query = (base[2] or "") if base else ""

    def locate(self, url: str, path: str | None) -> tuple[str, str] | None:
        """The absolute URL and the safe name, or None if the source needs a closer look."""
        if path is not None and not PLAIN_NAME.fullmatch(path):
            return None
        folder = self._folder
        if folder and ":" not in url:
            return (f"{folder}{url}{self._query}", path or url) if PLAIN_NAME.fullmatch(url) else None
        match = _URL.fullmatch(url)
        if match is None:
            return None
        if path or not self._has_base:
            return url, path or match[1]
        if not (folder and url.startswith(folder)):
            return None
        below = url[len(folder) : match.end(1)]
        return (url, below) if PLAIN_NAME.fullmatch(below) else None
