"""Pick the store for a location, and hold what a run's stores share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from .._core.errors import SourceError
from .._core.redact import redact
from .._core.urls import local_path, scheme_of
from .._guards.slots import Slots
from .base import Backend
from .buckets import buckets as cloud
from .http.read import HttpBackend
from .http.session import HttpSession, UserHeaders
from .http.url import HttpUrl, Origin
from .local import LocalBackend

if TYPE_CHECKING:
    from .base import UploadBackend
    from .fsspec.connections import Filesystems
    from .hub.client import Hub


class BackendRegistry:
    def __init__(self, client: object, engine: str, store_options: Mapping[str, Any] | None) -> None:
        self.http = HttpSession(client, engine)
        self.buckets = cloud.Buckets(store_options, engine)
        self._store_options = store_options
        self._large_uploads: Slots | None = None

    @cached_property
    def hub(self) -> Hub:
        from .hub.client import Hub

        return Hub(self.http)

    @cached_property
    def filesystems(self) -> Filesystems:
        from .fsspec.connections import Filesystems

        return Filesystems(self._store_options)

    def store(
        self, location: str, name: str, home: str, secrets: Sequence[UserHeaders], size: int | None = None
    ) -> Backend:
        """The store at ``location``, which is the source ``home`` or a mirror of it, and is listed with ``size``."""
        scheme = "http" if location.startswith(("https://", "http://")) else scheme_of(location)
        try:
            if scheme in ("", "file"):
                return LocalBackend(local_path(location))
            if scheme in cloud.SCHEMES:
                from .buckets.read import CloudBackend

                return CloudBackend(self.buckets, location, name)
            if scheme in ("http", "https"):
                url = HttpUrl(location)
                origin = url.origin if location == home else _origin_of(home)
                label = location if url.is_plain else redact(location)
                return HttpBackend(self.http, url, label, url.host, name, origin, secrets)
            if scheme == "hf":
                from .hub.read import HubBackend

                return HubBackend(self.hub, location, name, secrets if scheme_of(home) == "hf" else (), size)
        except ValueError as error:
            raise SourceError(f"{redact(location)} cannot be used: {error}.") from None
        from .fsspec.read import FilesystemBackend

        return FilesystemBackend(self.filesystems, location)

    def outlet(self, url: str, secrets: Sequence[UserHeaders]) -> UploadBackend:
        from .buckets.write import LARGE_AT_ONCE, CloudUploadBackend
        from .http.write import HttpUploadBackend

        if scheme_of(url) in cloud.SCHEMES:
            self._large_uploads = self._large_uploads or Slots(LARGE_AT_ONCE)
            return CloudUploadBackend(self.buckets, url, self._large_uploads)
        if scheme_of(url) == "hf":
            raise SourceError(f"{redact(url)} cannot be written: the Hub is only read. Upload to it with `hf upload`.")
        if scheme_of(url) not in ("http", "https"):
            raise SourceError(f"{redact(url)} cannot be written: the schemes are http, https, file, s3, gs and az.")
        try:
            return HttpUploadBackend(self.http, HttpUrl(url), redact(url), secrets)
        except ValueError as error:
            raise SourceError(f"{redact(url)} cannot be used: {error}.") from None

    async def aclose(self) -> None:
        await self.buckets.aclose()
        await self.http.aclose()
        if "filesystems" in vars(self):
            await self.filesystems.aclose()


def _origin_of(location: str) -> Origin | None:
    try:
        return HttpUrl(location).origin
    except ValueError:
        return None
