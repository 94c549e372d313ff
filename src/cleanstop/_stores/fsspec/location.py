"""From a URL to fsspec's filesystem for it, its settings and its path. All of it blocks, since it imports."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from ..._core.errors import SourceError, missing_extra
from ..._core.redact import redact
from ..._core.urls import scheme_of

# fsspec would cut a path at these, or drop them, and so read another file. It is shown private characters instead.
_SPECIAL = "?#\t\r\n"
_STAND_INS = "\U0010fff0\U0010fff1\U0010fff2\U0010fff3\U0010fff4"
_HIDE = str.maketrans(_SPECIAL, _STAND_INS)
_RESTORE = str.maketrans(_STAND_INS, _SPECIAL)
_SECRET_NAME = re.compile("pass|secret|token|key|credential", re.IGNORECASE)


def filesystem_class(url: str) -> Any:
    """Raises ``SourceError``, which says what to install."""
    scheme = scheme_of(url)[:40]
    problem = f"{redact(url)} cannot be used: {scheme}:// is not supported"
    try:
        import fsspec
    except ImportError:
        raise SourceError(f"{problem} without fsspec. Check the scheme. {missing_extra('fsspec', 'fsspec')}") from None
    try:
        return fsspec.get_filesystem_class(scheme)
    except ImportError as error:
        raise SourceError(f"{problem} until a package is installed. fsspec says: {error}") from None
    except ValueError:
        raise SourceError(
            f"{problem}. The schemes are http, https, file, s3, gs, az, hf and those of fsspec. Check the spelling, "
            "or install the package that has an fsspec filesystem for it."
        ) from None


def server_of(url: str) -> str:
    """The URL up to its path, with any login."""
    return "/".join(_spelled_out(url).split("/", 3)[:3])


class Location:
    """``settings`` are for ``kind``, the filesystem's class. What the URL says wins over ``store_options``."""

    def __init__(self, url: str, store_options: Mapping[str, Any]) -> None:
        self.kind = filesystem_class(url)
        address = _spelled_out(url).translate(_HIDE)
        try:
            self.path: str = self.kind._strip_protocol(address).translate(_RESTORE)
            from_url = dict(self.kind._get_kwargs_from_urls(address))
        except Exception:  # its text may quote a part of the password
            raise SourceError(
                f"{redact(url)} is not a valid URL. Percent-encode the password, or give it in store_options."
            ) from None
        for name in from_url.keys() & {"username", "password"}:
            from_url[name] = unquote(from_url[name].translate(_RESTORE))
        self.settings = {name: _typed(name, value) for name, value in store_options.items()} | from_url

    def without_secrets(self, text: str) -> str:
        """For what a server or a client says, where a bare password cannot be recognised otherwise."""
        for name, value in self.settings.items():
            if value and isinstance(value, str) and _SECRET_NAME.search(name):
                text = text.replace(value, "***")
        return text


def _spelled_out(url: str) -> str:
    scheme, _, rest = url.partition(":")
    return f"{scheme.lower()}:{rest if rest.startswith('//') else '//' + rest}"  # dbfs:/path


def _typed(name: str, value: object) -> object:
    """The command line gives only text."""
    if not isinstance(value, str):
        return value
    if (name == "port" or name.endswith("timeout")) and value.isdecimal():
        return int(value)
    return value if name in ("username", "password") else {"true": True, "false": False}.get(value.lower(), value)
