"""What a URL or a path that the caller gave means: a folder for files, or the place of a lone file."""

from __future__ import annotations

import os
from urllib.parse import quote, unquote

from .._core.urls import is_local, local_path, scheme_of


class Place:
    """Making one blocks. ``folder`` ends in a slash; ``name`` is set if the URL is that of a lone file in it."""

    def __init__(self, url: str, *, for_folder: bool) -> None:
        self.local = is_local(url)
        self.http = scheme_of(url) in ("http", "https")
        self.name: str | None = None
        self._url = url
        self._query = ""
        address = url
        if self.local:
            address = local_path(url).replace(os.sep, "/")
        elif self.http:
            address, mark, query = url.partition("#")[0].partition("?")
            self._query = mark + query
        if for_folder or self._is_folder(address):
            self.folder = address.removesuffix("/") + "/"
        else:
            folder, slash, name = address.rpartition("/")
            self.folder = folder + slash or "./"
            self.name = unquote(name) if self.http else name

    def _is_folder(self, address: str) -> bool:
        """By its slash, or because it is an existing folder, a bare bucket or a bare host."""
        return address.endswith("/") or (os.path.isdir(address) if self.local else address.count("/") < 3)

    def url_of(self, name: str) -> str:
        if name == self.name:
            return self._url  # as it was given, since it may be signed
        return self.folder + (quote(name, errors="surrogateescape") if self.http else name) + self._query
