"""A file at an HTTP URL. Every request starts from that URL, since redirects expire, and none is a HEAD."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from ..._core.errors import SourceError
from ..._formats.codecs import DecodeError, decoding
from ..base import Body, RestartDownload, TransientError, Version
from . import rules
from .engines.base import Reply
from .session import HttpSession, UserHeaders, dismiss
from .url import HttpUrl, Origin

_ENOUGH_TO_TELL = 512


class HttpBackend:
    """``name`` is what the file is saved as. ``secrets`` are the user's headers, for the origin ``home``."""

    def __init__(
        self,
        session: HttpSession,
        url: HttpUrl,
        label: str,
        name: str,
        home: Origin | None,
        secrets: Sequence[UserHeaders],
    ) -> None:
        self.label = label
        self.host: str | None = f"{url.origin[1]}:{url.origin[2]}"
        self._session = session
        self._url = url
        self._name = name
        self._home = home
        self._secrets = secrets

    async def open(self, start: int, end: int | None, held: Version | None) -> Body:
        headers = {"accept-encoding": "identity", **rules.range_headers(start, end, held)}
        reply = await self._session.request(
            "GET", self._url, headers, label=self.label, home=self._home, secrets=self._secrets
        )
        try:
            if reply.status == 416 and held is not None and held.size is None:
                await dismiss(reply)
                return _past_the_end(reply, start, held)
            body = _HttpBody(self.label, reply, (self._name, self._url.path), ranged=held is not None)
            if body.start == 0 and rules.could_be_wrong_page(self._name, reply.headers):
                await body.look_ahead()
        except Exception:
            await dismiss(reply)
            raise
        except BaseException:
            await reply.aclose()
            raise
        return body


def _past_the_end(reply: Reply, start: int, held: Version) -> Body:
    """A 416 for a file of unknown size. It need name neither the size nor the version (RFC 9110, 15.5.17)."""
    body, total = Body(), rules.unsatisfied_size(reply.headers)
    body.version, body.final = replace(held, size=total), False
    body.start = body.end = start if total is None else total
    return body


class _HttpBody(Body):
    def __init__(self, label: str, reply: Reply, names: tuple[str, ...], *, ranged: bool) -> None:
        headers = reply.headers
        self._label = label
        self._reply = reply
        self._head = b""
        self._read: Callable[[], Awaitable[bytes]] = super().read if reply.status == 416 else reply.read
        self.start, self.end, total = rules.place(label, reply.status, headers, ranged=ranged)
        self.version = rules.version_of(headers, total)
        self.partial = "content-range" in headers and (ranged or self.end != total)
        self.divisible = reply.status == 206 or "bytes" in headers.get("accept-ranges", "").lower()
        if total is None and self.end is not None:
            self.final = False  # a part of a file of unknown size
        elif total is None and "transfer-encoding" not in headers:
            self.final = not (self.divisible and self.version.proof)  # else we can ask whether it was cut
        if reply.status != 416 and total != 0 and (codecs := rules.codings(label, headers, names)):
            if (self.start, self.end) != (0, total):
                raise RestartDownload(f"{label}: the server compressed a part of the file")
            for codec in codecs:
                self._read = decoding(self._read, codec)
            # Offsets count the encoded bytes, which we do not keep.
            self.version = replace(self.version, size=None, proof=None, resumable=False)
            self.end, self.final, self.divisible = None, True, False

    @property
    def arrived(self) -> bool:
        return self._reply.arrived

    async def look_ahead(self) -> None:
        head = b""
        while chunk := await self.read():
            head += chunk
            if len(head) >= _ENOUGH_TO_TELL or head.lstrip(b"\xef\xbb\xbf \t\r\n")[:1] not in (b"", b"<"):
                break
        self._head = head
        self.web_page = rules.is_page(head, self._reply.headers)

    async def read(self) -> bytes:
        if head := self._head:
            self._head = b""
            return head
        try:
            return await self._read()
        except DecodeError as error:
            raise TransientError(f"{self._label}: {error}") from None
        except ImportError as error:
            raise SourceError(f"{self._label} comes compressed. {error}") from error

    async def aclose(self) -> None:
        await self._reply.aclose()

    async def dismiss(self) -> None:
        await dismiss(self._reply)
