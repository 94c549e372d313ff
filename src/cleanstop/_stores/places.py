"""Pick the store for a location, and hold what a run's stores share."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from .._core.errors import SourceError
from .base import Store
from .http import HttpStore
from .http_session import HttpSession, UserHeaders
from .local import LocalStore
from .urls import HttpUrl, local_path, redact, scheme_of


class Places:
    def __init__(self, client: object, engine: str) -> None:
        self.http = HttpSession(client, engine)

    def store(self, location: str, name: str, home: str, secrets: Sequence[UserHeaders]) -> Store:
        """The store at ``location``, which is the source ``home`` or a mirror of it."""
        scheme, label = scheme_of(location), redact(location)
        try:
            if scheme in ("", "file"):
                return LocalStore(local_path(location))
            if scheme in ("http", "https"):
                url, origin = HttpUrl(location), None
                with suppress(ValueError):
                    origin = (url if location is home else HttpUrl(home)).origin
                return HttpStore(self.http, url, label, name, origin, secrets)
        except ValueError as error:
            raise SourceError(f"{label} cannot be used: {error}.") from None
        raise SourceError(f"{label} cannot be used: the schemes are http, https and file.")

    async def aclose(self) -> None:
        await self.http.aclose()
