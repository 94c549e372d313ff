"""Requests to S3 that obstore has no call for. It signs any URL that it is given as an endpoint, and we send it."""

from __future__ import annotations

from collections.abc import AsyncIterable, Callable
from datetime import timedelta
from typing import Any, NamedTuple, Self

from ..._core.threads.calls import run_in_thread
from ..http.rules import refusal
from ..http.session import HttpSession
from ..http.url import HttpUrl

_VALID = timedelta(minutes=15)


class S3Reply(NamedTuple):
    text: str
    etag: str


def can_sign(client: Any) -> bool:
    from obstore.store import S3Store

    return isinstance(client, S3Store) and str(client.config.get("skip_signature")).lower() != "true"


class S3Requests:
    def __init__(self, client: Any, http: HttpSession, label: str) -> None:
        self._client = client
        self._http = http
        self._label = label

    async def send(
        self, method: str, tail: str, content: bytes | None = None, headers: dict[str, str] | None = None
    ) -> S3Reply:
        """One request to the bucket's URL plus ``tail``, which has a query. Raises unless the status is 2xx."""
        url = HttpUrl(await run_in_thread(self._sign, method, tail))
        headers = dict(headers or {})
        body: Callable[[], AsyncIterable[bytes]] | None = None
        if content is not None:
            headers["content-length"] = str(len(content))
            body = _Content(content).rewound
        reply = await self._http.request(method, url, headers, label=self._label, home=None, secrets=(), body=body)
        text = b""
        try:
            while len(text) < 1 << 20 and (chunk := await reply.read()):
                text += chunk
        finally:
            await reply.aclose()
        if reply.status >= 300:
            raise refusal(self._label, reply.status, reply.headers)
        return S3Reply(text.decode(errors="replace"), reply.headers.get("etag", ""))

    def _sign(self, method: Any, tail: str) -> str:
        import obstore
        from obstore.store import S3Store

        client = self._client
        if not can_sign(client):
            raise ValueError("only S3 with credentials")
        url = obstore.sign(client, "GET", "x", _VALID).partition("?")[0].removesuffix("/x") + tail
        config: Any = {**client.config, "endpoint": url + "#", "virtual_hosted_style_request": True}
        signer = S3Store(config=config, credential_provider=client.credential_provider)
        signed = obstore.sign(signer, method, "x", _VALID)
        if not signed.startswith(url + "&"):  # never send a DELETE that might mean the object
            raise ValueError("the endpoint was not taken")
        return signed


class _Content:
    """Not a generator: engines drop a body that they could not send."""

    def __init__(self, content: bytes) -> None:
        self._content = content
        self._offset = 0

    def rewound(self) -> Self:
        self._offset = 0
        return self

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        chunk = self._content[self._offset : self._offset + (256 << 10)]
        if not chunk:
            raise StopAsyncIteration
        self._offset += len(chunk)
        return chunk
