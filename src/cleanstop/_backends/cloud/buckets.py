"""The buckets that a run has opened."""

from __future__ import annotations

import asyncio
import os
import re
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import anyio

from ..._core.contexts import contextmanager
from ..._core.errors import SourceError, requiring
from ..._core.redact import scrub
from ..._core.threads.calls import run_in_thread
from ..._retry.classify import RETRYABLE_STATUSES
from ..base import RestartDownload, TransientError
from ..http.session import _choose as choose_engine

if TYPE_CHECKING:
    from .client import Bucket
    from .connections import Connections

SCHEMES = ("s3", "gs", "az")
_NAME = re.compile(r"[\w$][\w.$-]*(@[\w.-]+)?", re.ASCII)

# obstore's default, 30 s for a whole body, would end every large transfer. Reads are watched by min_rate instead.
TIMEOUTS = {"read": timedelta(days=365), "write": timedelta(minutes=15)}
_METADATA = re.compile(r"https?://[^/\s]+/(latest/(?:api/token|meta-data)|computeMetadata/|metadata/identity)")
_ADVICE = {
    401: "Check the credentials.",
    403: "Check the credentials, and what they may do in this bucket.",
    404: "Check the bucket and the name; a prefix must end in /.",
}


def split(url: str) -> tuple[str, str]:
    """The bucket's URL and the key, which is taken literally."""
    scheme, _, rest = url.partition("://")
    bucket, _, key = rest.partition("/")
    return f"{scheme.lower()}://{bucket}", key


class Buckets:
    def __init__(self, options: Mapping[str, Any] | None, engine: str) -> None:
        self._engine = engine
        self._open: dict[str, Bucket] = {}
        self._connections: dict[str, Connections] = {}  # by scheme
        self._options = dict(options or {})
        self._clients: dict[tuple[str, str], Any] = {}
        self._loading = anyio.Lock()

    async def open(self, url: str, label: str) -> Bucket:
        """The bucket at ``url``, which has no key. Nothing is sent yet."""
        if url not in self._open:
            if not _NAME.fullmatch(url.partition("://")[2]):
                raise SourceError(
                    f"{label} cannot be used: a bucket's URL takes a name, and no password or port. Give the "
                    "credentials and the endpoint in the store's usual environment variables, or in store_options."
                )
            async with self._loading:
                if url not in self._open:
                    self._open[url] = await run_in_thread(self._load, url, choose_engine(self._engine), label)
        return self._open[url]

    def _load(self, url: str, engine: str, label: str) -> Bucket:
        from .connections import Connections
        from .settings import StoreSettings
        from .stores import azure, gcs, s3

        scheme, _, name = url.partition("://")
        kind: type[Bucket] = {"s3": s3.S3Bucket, "gs": gcs.GcsBucket, "az": azure.AzureContainer}[scheme]
        try:
            settings = StoreSettings(scheme, self._options)
            return kind(name, settings, self._connections.setdefault(scheme, Connections(engine, settings)))
        except (ValueError, TypeError) as error:
            raise SourceError(f"{label} cannot be used: {error}. Check store_options and the environment.") from None

    async def client(self, bucket: str, purpose: str, label: str) -> Any:
        if (bucket, purpose) not in self._clients:
            if ":" in bucket.partition("://")[2]:  # obstore would ignore it, or quote it in an error
                raise SourceError(
                    f"{label} cannot be used: a bucket's URL takes no password or port. Give the credentials and the "
                    "endpoint in the store's usual environment variables, or in store_options."
                )
            if asyncio._get_running_loop() is None:
                raise SourceError(
                    f"{bucket}: cloud stores need asyncio. On trio, use run_in_thread and cleanstop.sync."
                )
            async with self._loading:
                if (bucket, purpose) not in self._clients:
                    self._clients[bucket, purpose] = await run_in_thread(self._connect, bucket, purpose)
        return self._clients[bucket, purpose]

    def _connect(self, bucket: str, purpose: str) -> Any:
        with requiring("cloud"):
            from obstore.store import from_url
        options = {"retry_config": {"max_retries": 0}, **self._options}  # or its retries would multiply ours
        client = {"timeout": TIMEOUTS[purpose], "allow_http": self._names_http_endpoint()}
        options["client_options"] = client | dict(options.get("client_options") or {})
        try:
            return from_url(bucket, **options)
        except Exception as error:
            raise SourceError(f"{bucket} cannot be used: {_headline(error)}. Check store_options.") from None

    def _names_http_endpoint(self) -> bool:
        """Client options hide the environment's word on this, and an http:// endpoint is word enough."""
        environment = {name: value for name, value in os.environ.items() if re.match("AWS_|GOOGLE_|AZURE_", name)}
        return any(
            (re.search("endpoint|base_url", name, re.IGNORECASE) and str(value).startswith("http://"))
            or (name.endswith("ALLOW_HTTP") and str(value).lower() in ("1", "true", "on", "yes"))
            for name, value in (environment | dict(self._options.get("config") or {}) | self._options).items()
        )

    async def aclose(self) -> None:
        for connections in self._connections.values():
            await connections.aclose()
        self._clients.clear()  # a client closes its connections when its last reference goes


def _headline(error: BaseException | str) -> str:
    return scrub(" ".join(str(error).partition("\n\nDebug source:")[0].split()))[:400]


@contextmanager
def translating(label: str) -> Iterator[None]:
    """Around a call into obstore, whose errors tell their cause only in text."""
    try:
        yield
    except Exception as error:
        raise translate(label, error) from None


def translate(label: str, error: Exception) -> Exception:
    told = str(error).partition("\n\nDebug source:")[0]
    headline, key = _headline(error), split(label)[1]
    # What follows the request's URL, since a key may be long and may hold any word.
    text = re.split(r" in [\d.]+\w?s\b.*? - ", told, maxsplit=1)[-1]
    if (asked := _METADATA.search(told)) and asked[1] not in key:
        return SourceError(
            f"{label}: no credentials were found, and the machine's metadata service gave none. Set the store's "
            "usual environment variables, or store_options; a public bucket needs skip_signature=True."
        )
    if found := re.search(r"status code: (\d{3})", text):
        status, code = int(found[1]), re.search(r"<Code>(\w+)", text)
        cause = f"{label}: HTTP {status}" + (f" {code[1]}" if code else "")
        if status in (412, 416):
            return RestartDownload(f"{label} changed while it was read", changed=True)
        if status in RETRYABLE_STATUSES or (code and code[1] in ("RequestTimeout", "IncompleteBody")):
            return TransientError(cause, status)
        return SourceError(f"{cause}. {_ADVICE.get(status, headline)}", status)
    if isinstance(error, FileNotFoundError):
        return SourceError(f"{label} was not found. {_ADVICE[404]}", 404)
    if "InvalidCertificate(" in str(error):
        return SourceError(f"{label}: the store's certificate is not trusted. Point SSL_CERT_FILE at its authority.")
    if re.search("HTTP error|response body|InternalError|SlowDown", text) and "builder error" not in text:
        return TransientError(f"{label}: the connection failed ({_headline(text)})")
    return SourceError(f"{label}: {headline}")
