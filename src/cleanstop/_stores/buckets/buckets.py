"""The buckets that a call or a session has opened."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import anyio

from ..._core.errors import SourceError
from ..._core.recent import Recent
from ..._core.threads import run_io
from ..http.connections import Connections

if TYPE_CHECKING:
    from .client import Bucket

SCHEMES = ("s3", "gs", "az")
_NAME = re.compile(r"[\w$][\w.$-]*(@[\w.-]+)?", re.ASCII)


def split(url: str) -> tuple[str, str]:
    """The bucket's URL and the key, which is taken literally."""
    scheme, _, rest = url.partition("://")
    bucket, _, key = rest.partition("/")
    return f"{scheme.lower()}://{bucket}", key


def _kind(scheme: str) -> type[Bucket]:
    """Blocks, to import it."""
    if scheme == "az":
        from .azure import AzureContainer

        return AzureContainer
    if scheme == "gs":
        from .gcs import GcsBucket

        return GcsBucket
    from .s3 import S3Bucket

    return S3Bucket


def _unusable(label: str, error: Exception) -> SourceError:
    return SourceError(f"{label} cannot be used: {error}. Check store_options and the environment.")


class Buckets:
    """Those of one store share their connections."""

    def __init__(self, options: Mapping[str, Any] | None, engine: str) -> None:
        self._engine = engine
        self._open: Recent[str, Bucket] = Recent()
        self._connections: dict[str, Connections] = {}  # by scheme
        self._options = dict(options or {})
        self._loading = anyio.Lock()

    async def open(self, url: str, label: str) -> Bucket:
        """The bucket at ``url``, which has no key. Nothing is sent yet."""
        bucket = self._open.get(url)
        if bucket is None:
            if not _NAME.fullmatch(url.partition("://")[2]):
                raise SourceError(
                    f"{label} cannot be used: a bucket's URL takes a name, and no password or port. Give the "
                    "credentials and the endpoint in the store's usual environment variables, or in store_options."
                )
            async with self._loading:
                bucket = self._open.get(url)
                if bucket is None:
                    bucket = self._open.put(url, await run_io(self._load, url, label))
        return bucket

    def check_options(self, scheme: str, label: str) -> None:
        """Raise what ``open`` would for an unknown or malformed option, without looking for credentials."""
        from .settings import StoreSettings

        try:
            StoreSettings(scheme, self._options)
        except (ValueError, TypeError) as error:
            raise _unusable(label, error) from None

    def _load(self, url: str, label: str) -> Bucket:
        """Blocks, to import and to read the settings' files."""
        from .settings import StoreSettings

        scheme, _, name = url.partition("://")
        kind = _kind(scheme)
        try:
            settings = StoreSettings(scheme, self._options)
            bucket = kind(name, settings)
            if scheme not in self._connections:
                tls = settings.tls_context()  # only now, since a profile may name an authority
                self._connections[scheme] = Connections(self._engine, tls=tls, proxy_for=settings.proxy_for)
            bucket.connections = self._connections[scheme]
            return bucket
        except (ValueError, TypeError) as error:
            raise _unusable(label, error) from None

    async def aclose(self) -> None:
        for connections in self._connections.values():
            await connections.aclose()
