"""A run's connections to one kind of store, and to the services that give out its credentials."""

from __future__ import annotations

import os
from collections.abc import AsyncIterable, Mapping
from typing import Self
from urllib.parse import urlencode

import anyio

from ..._core.errors import SourceError
from ..._core.threads import run_io
from ..._retry.backoff import parse_retry_after
from ..._retry.clients import RETRYABLE_STATUSES
from ..base import TransientError
from ..http import environment
from ..http.engines.base import Engine, Request, Response
from ..http.session import _make_engine
from ..http.url import HttpUrl, Origin
from . import replies
from .settings import StoreSettings

_CREDENTIAL_TIMEOUT = 20


class Connections:
    """Apart from the run's ``HttpSession``, since no cookie, ``.netrc`` login or user's client may touch a request."""

    def __init__(self, engine: str, settings: StoreSettings) -> None:
        self._engine_name = engine
        self._settings = settings
        self._engine: Engine | None = None
        self._routes: dict[Origin, tuple[Engine, str | None]] = {}  # the engine and the proxy
        self._answered: set[Origin] = set()
        self._loading = anyio.Lock()

    async def send(
        self,
        method: str,
        url: HttpUrl,
        headers: dict[str, str],
        label: str,
        body: AsyncIterable[bytes] | None = None,
        *,
        direct: bool = False,
    ) -> Response:
        if url.origin not in self._routes:
            async with self._loading:
                if url.origin not in self._routes:
                    await run_io(self._load, url.origin)
        engine, proxy = self._routes[url.origin]
        answered = url.origin in self._answered
        try:
            response = await engine.send(
                Request(method, url, headers, label, True, body, None if direct else proxy, answered)
            )
        except TransientError as error:
            error.outage = answered
            raise
        self._answered.add(url.origin)
        return response

    async def ask(
        self,
        method: str,
        url: str,
        label: str,
        headers: Mapping[str, str] | None = None,
        form: Mapping[str, str] | None = None,
        *,
        timeout: float = _CREDENTIAL_TIMEOUT,
    ) -> str:
        """The reply of a credential service. One without TLS is on this machine or its link, so it gets no proxy."""
        label, target = f"{label}: the credential service", HttpUrl(url)
        sent, body = {"user-agent": "cleanstop", **(headers or {})}, None
        if method != "GET":
            body = Content(urlencode(form or {}).encode())
            sent |= {"content-length": str(body.size), "content-type": "application/x-www-form-urlencoded"}
        with anyio.move_on_after(timeout):
            response = await self.send(method, target, sent, label, body, direct=target.origin[0] == "http")
            text, status = await replies.text_of(response), response.status
            if status < 300:
                return text
            code = replies.error_code(text)
            cause = f"{label} answered HTTP {status} {code}".strip()
            if status in RETRYABLE_STATUSES or status == 410 or code in replies.TRANSIENT_CODES:
                raise TransientError(cause, status, parse_retry_after(response.headers, status))
            raise SourceError(f"{cause}. Check the identity that it was asked for.", status)
        raise TransientError(f"{label} did not answer within {timeout:g} s")

    def _load(self, origin: Origin) -> None:
        settings = self._settings
        if self._engine is None:
            self._engine = self._with_own_trust() or _make_engine(self._engine_name, None)
        proxy = settings.get("proxy_url") or environment.proxy_for(origin)
        excluded = (settings.get("proxy_excludes") or "").lower().replace(",", " ").split()
        if any(environment._covers(entry, *origin[1:]) for entry in excluded):
            proxy = None
        engine = self._engine.prepare(tls=origin[0] == "https" or (proxy or "").lower().startswith("https:"))
        self._routes[origin] = engine, proxy

    def _with_own_trust(self) -> Engine | None:
        """An engine for settings that change which certificates are trusted."""
        extra = list(filter(None, map(self._settings.value, ("root_certificate", "proxy_ca_certificate"))))
        unchecked = self._settings.flag("allow_invalid_certificates")
        if not (extra or unchecked):
            return None
        import ssl

        from ..http.engines.httpcore import HttpxEngine

        context = environment.authorities().tls_context()
        try:
            for pem in map(os.fsdecode, extra):
                if "-----BEGIN" in pem:
                    context.load_verify_locations(cadata=pem)
                else:
                    context.load_verify_locations(pem)
        except OSError as error:
            raise SourceError(f"the store's certificate authority cannot be loaded ({error}). Check it.") from None
        if unchecked:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        engine = HttpxEngine()
        engine._tls = context
        return engine

    async def aclose(self) -> None:
        if self._engine is not None:
            await self._engine.aclose()


class Content:
    """Bytes as a request's body. Not a generator: engines drop a body that they could not send."""

    def __init__(self, content: bytes | bytearray | memoryview) -> None:
        self.size = len(content)
        self._content = content
        self._offset = 0

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        chunk = bytes(self._content[self._offset : self._offset + (256 << 10)])
        if not chunk:
            raise StopAsyncIteration
        self._offset += len(chunk)
        return chunk
