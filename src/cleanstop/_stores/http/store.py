"""HTTP servers as a store: ``GET`` to read, ``PUT`` to write."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Sequence
from contextlib import aclosing
from functools import partial

from ..._core.errors import SourceError
from ..._core.redact import redact
from ..._core.threads import run_io
from ..._formats.checksums import Digest
from ..base import AlreadyExists, Found, Metadata, Reader, RestartDownload, Sink, Store, TransientError, Version, Wanted
from ..retries import Retrier
from ..stall import StallTimer
from ..writing import NewBody, RemoteSink
from .read import HttpReader
from .refusals import with_reply
from .rules import refusal
from .session import HttpSession, UserHeaders, dismiss
from .url import HttpUrl


class HttpStore(Store):
    """``headers`` are the session's, for the URLs that it writes to."""

    def __init__(self, session: HttpSession, retrier: Retrier, headers: Sequence[UserHeaders]) -> None:
        self._session = session
        self._retrier = retrier
        self._headers = headers

    def reader(self, url: str, wanted: Wanted) -> Reader:
        address = _parsed(url)
        trust = wanted.trust or self._session.trust.at(address.origin)
        label = url if address.is_plain else redact(url)
        return HttpReader(self._session, address, label, address.host, wanted.name, trust, wanted.headers)

    def check_writable(self, url: str) -> None:
        _parsed(url)

    def create(
        self, url: str, *, overwrite: bool = True, metadata: Metadata | None = None, content: Reader | None = None
    ) -> Sink:
        assert content is not None, "a PUT states its length, so that a server can tell a body that was cut"
        return _PutSink(self, self._retrier, url, metadata, content, overwrite=overwrite)

    async def find(self, url: str, size: int | None = None) -> Found | None:
        reader = self.reader(url, Wanted(headers=self._headers))

        async def look(timer: StallTimer) -> Found | None:
            try:
                body = await reader.open(0, None, None)
            except TransientError:
                raise
            except (SourceError, RestartDownload):  # it is not there, or this URL is signed for PUT only
                return None
            async with aclosing(body):
                if size is None or body.version.size not in (None, size):
                    return Found()
                digest = Digest(None)  # HTTP has no checksum that servers keep, so the bytes must tell
                while digest.size <= size and (chunk := await body.read()):
                    timer.moved(len(chunk))
                    await run_io(digest.update, chunk)
                return Found(digest.checksum)

        host = self._retrier.host(reader.host, writing=True)
        return await self._retrier.request(host, reader.label, look, min_rate=self._retrier.min_rate)

    async def delete(self, url: str) -> None:
        async def send(timer: StallTimer) -> None:
            try:
                await self.send("DELETE", url, {}, None)
            except SourceError as error:
                if error.status not in (404, 410):
                    raise

        await self._retrier.request(self._retrier.host(_parsed(url).host, writing=True), redact(url), send)

    async def send(self, method: str, url: str, headers: dict[str, str], body: NewBody | None) -> int:
        """One attempt at a request that changes something. Returns its status."""
        address = _parsed(url)
        label = redact(url)
        trust = self._session.trust.at(address.origin)
        response = await self._session.request(
            method, address, headers, label=label, trust=trust, secrets=self._headers, body=body
        )
        if not 200 <= response.status < 300:
            error = refusal(label, response.status, response.headers)
            raise await with_reply(self._session.explain(error, address, response, trust, self._headers), response)
        await dismiss(response)
        return response.status


class _PutSink(RemoteSink):
    """It takes no chunks, since a request that is repeated needs them all again. It reads ``content`` instead."""

    def __init__(
        self,
        store: HttpStore,
        retrier: Retrier,
        url: str,
        metadata: Metadata | None,
        content: Reader,
        *,
        overwrite: bool,
    ) -> None:
        super().__init__(store, retrier, _parsed(url).host, url, metadata)
        self._send = partial(store.send, "PUT", url)
        self._content = content
        self._condition = {} if overwrite else {"if-none-match": "*"}

    async def restart(self, version: Version) -> None:
        await super().restart(version)
        self._end_early()

    def write(self, offset: int, data: bytes) -> bool:
        return False

    async def commit(self) -> None:
        self.ended_early = False
        await self._publish_whole(self._content, self._put)

    async def _put(self, body: NewBody) -> None:
        headers = {"content-length": str(self.size)} | self._condition
        if "sha256" in self.metadata:  # RFC 9530. Content-MD5 would break some signed URLs.
            headers["content-digest"] = f"sha-256=:{b64encode(bytes.fromhex(self.metadata['sha256'])).decode()}:"
        try:
            status = await self._send(headers, body)
        except SourceError as error:
            if error.status == 412 and self._condition:
                raise AlreadyExists from None
            raise
        if status == 204 and self._condition:  # a new file gets a 201 (RFC 9110, 9.3.4), or from a bucket a 200
            raise SourceError(
                f"{self.label} was stored, but the server's 204 says that it replaced a file, though it was told not "
                'to. With this server, use if_exists="update".',
                status,
            )


def _parsed(url: str) -> HttpUrl:
    try:
        return HttpUrl(url)
    except ValueError as error:
        raise SourceError(f"{redact(url)} cannot be used: {error}.") from None
