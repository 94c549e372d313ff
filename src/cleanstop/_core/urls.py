"""Tell URLs from paths."""

from __future__ import annotations

import os
import re
from typing import Any
from urllib.parse import unquote, urlsplit

_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+)://")  # one letter is a Windows drive
_USUAL_SCHEMES = {"https", "http", "s3", "gs", "az"}
RANGE = re.compile(r"\{([0-9]+)\.\.([0-9]+)\}")  # as in shard-{000..127}.tar
_URL_CLASSES = {"URL", "Url", "AnyUrl"}  # of httpx, yarl and Starlette; of pydantic-core; of pydantic


def as_text(given: Any) -> Any:
    """A library's URL object as text. Anything else stays as it is."""
    if type(given) is str or _URL_CLASSES.isdisjoint(kind.__name__ for kind in type(given).__mro__):
        return given
    text = str(given)
    # These classes quote a space or an accent, and in our URL of an object a % is a part of its name.
    return unquote(text) if scheme_of(text) in ("s3", "gs", "az") else text


def scheme_of(location: str) -> str:
    """In lower case; empty for a path."""
    scheme, separator, _ = location.partition("://")
    if separator and scheme in _USUAL_SCHEMES:  # it is asked several times for each file
        return scheme
    match = _SCHEME.match(location)
    if match:
        return match[1].lower()
    return location[:4].lower() if location[:6].lower() in ("file:/", "dbfs:/") else ""


def is_local(location: str) -> bool:
    """A path or a ``file:`` URL."""
    return scheme_of(location) in ("", "file")


def local_path(location: str) -> str:
    """The path of a ``file:`` URL; a path stays as it is."""
    if scheme_of(location) != "file":
        return location
    parts = urlsplit(location)
    path = unquote(parts.path, errors="surrogateescape")
    if parts.netloc not in ("", "localhost"):
        if os.name != "nt":
            raise ValueError("a file URL names no host: write file:///absolute/path")
        return parts.netloc + path if parts.netloc.endswith(":") else f"//{parts.netloc}{path}"
    return path[1:] if os.name == "nt" and re.match("/[a-zA-Z]:", path) else path
