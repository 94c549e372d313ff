"""A file at an HTTP URL: whole, in ranges, or only if it has changed."""

from __future__ import annotations

import copy
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace

from ..._core.errors import SourceError
from ..._formats import placeholders
from ..._retry.clients import RETRYABLE_STATUSES
from ..base import Body, NotModified, TransientError, Version, compare
from ..encoding import ContentEncoding
from ..trust import Trust
from . import rules
from .ahead import Ahead, AsksAhead
from .engines.base import Response
from .refusals import with_reply
from .session import HttpSession, UserHeaders, ask_headers, dismiss
from .url import HttpUrl


@dataclass(slots=True, eq=False, repr=False)
class HttpReader(AsksAhead):
    """A file at a URL. If that redirects, ranges are asked of the target for as long as it serves them."""

    session: HttpSession
    url: HttpUrl
    label: str
    host: str | None
    name: str  # what the file is saved as
    trust: Trust
    secrets: Sequence[UserHeaders]  # the user's headers, for where ``trust`` allows
    encoding: ContentEncoding | None = field(default=None, init=False)  # once a reply has shown one
    _target: HttpUrl | None = field(default=None, init=False)
    _accept: str = field(default="identity", init=False)
    _asked: dict[str, str] | None = field(default=None, init=False)  # ``secrets``, until a request has taken them

    async def login(self) -> str:
        if any(self.secrets) and self.trust.allows(self.url.origin):
            self._asked = await ask_headers(self.secrets)
        return await self.session.login(self.url, self.trust, self._asked or {})

    async def first_request(self) -> Ahead | None:
        headers = {"accept-encoding": self._accept}
        return await self.session.unsent(self.url, headers, label=self.label, trust=self.trust, secrets=self.secrets)

    async def open(self, start: int, end: int | None, held: Version | None) -> Body:
        headers = {"accept-encoding": self._accept}
        response = None
        if held is not None and held.cached:
            response = await get_if_changed(self._request, headers, held)
            if response is None:
                return NotModified(held)
            held = None
        elif held is not None:
            headers |= rules.range_headers(start, end, held)
            response = await self._ask_target(headers)
        if response is None:
            response = await self._request("GET", headers)
        if "x-goog-stored-content-encoding" in response.headers and self._wants_stored_form(response):
            await dismiss(response)
            if self._accept == "gzip":
                raise SourceError(
                    f"{self.label} is stored as gzip, but arrives decompressed even when gzip is asked for. Bypass "
                    "any proxy, or set Cache-Control: no-transform on the object."
                )
            self._accept = "gzip"
            return await self.open(start, end, held)
        try:
            if response.status == 416 and held is not None and held.size is None:
                await dismiss(response)
                return _past_the_end(response, start, held)
            body = _HttpBody(self.label, response, ranged=held is not None)
            if self._target is not None:
                body.redirected_to = self._target.path
            if "content-encoding" in response.headers and response.status != 416:
                await body.decode(self._content_encoding())
            if body.start == 0 and body.may_be_placeholder:
                await body.look_ahead(self.name)
        except SourceError as error:
            if error.status is None:  # the reply was good, and its body has failed
                await dismiss(response)
                raise
            explained = self.session.explain(error, self.url, response, self.trust, self.secrets)
            explained = rules.for_folder_or_glob(explained, self.url)
            raise await with_reply(explained, response) from error.__cause__
        except Exception:
            await dismiss(response)
            raise
        except BaseException:
            await response.aclose()
            raise
        return body

    def _content_encoding(self) -> ContentEncoding:
        if self.encoding is None:
            self.encoding = ContentEncoding(self.label, (self.name, self.url.path))
        return self.encoding

    def _wants_stored_form(self, response: Response) -> bool:
        """Google Cloud Storage decompresses an object that is stored as gzip, unless the request accepts gzip."""
        headers = response.headers
        if response.status >= 300 or "gzip" in headers.get("content-encoding", "").lower():
            return False
        if headers["x-goog-stored-content-encoding"].lower() != "gzip":
            return False
        encoding = self._content_encoding()
        return encoding.keeps("gzip") and not (encoding.is_second_choice and self._accept == "gzip")

    async def _request(self, method: str, headers: dict[str, str], target: HttpUrl | None = None) -> Response:
        response = await self._send(method, headers, target)
        redirected = response.request.url is not self.url
        self._target = response.request.url if redirected and response.status < 300 else None
        return response

    def _send(self, method: str, headers: dict[str, str], target: HttpUrl | None) -> Awaitable[Response]:
        asked = self._asked
        self._asked = None
        return self.session.request(
            method,
            self.url,
            headers,
            label=self.label,
            trust=self.trust,
            secrets=self.secrets,
            asked=asked,
            target=target,
            ahead=self._take_ahead(),
        )

    async def _ask_target(self, headers: dict[str, str]) -> Response | None:
        """None if there is no target, or it refuses. One that fails in any way is forgotten."""
        target = self._target
        if target is None:
            return None
        healthy = False
        try:
            response = await self._send("GET", headers, target)
            # An expired link may also lead to a login page.
            answered = response.request.url is target and response.status in (200, 203, 412, 416)
            healthy = answered or response.status == 206
        except TransientError:
            raise
        except SourceError:
            return None
        finally:
            if not healthy and self._target is target:
                self._target = None
        if healthy or response.status in RETRYABLE_STATUSES:  # a busy server is owed its wait
            return response
        await dismiss(response)
        return None


def _past_the_end(response: Response, start: int, held: Version) -> Body:
    """A 416 for a file of unknown size. It need name neither the size nor the version (RFC 9110, 15.5.17)."""
    body = Body()
    total = rules.unsatisfied_size(response.headers)
    body.version = replace(held, size=total)
    body.final = False
    body.start = body.end = start if total is None else total
    return body


class _HttpBody(Body):
    def __init__(self, label: str, response: Response, *, ranged: bool) -> None:
        headers = response.headers
        self.may_be_placeholder = True
        self._response = response
        self._head = b""  # read from the response, and not yet from us
        self._read: Callable[[], Awaitable[bytes]] | None = None if response.status == 416 else response.read
        self.start, self.end, total = rules.place(label, response.status, headers, response.length, ranged=ranged)
        self.version = rules.version_of(headers, total)
        self.partial = "content-range" in headers and (ranged or self.end != total)
        self.divisible = response.status == 206 or "bytes" in headers.get("accept-ranges", "").lower()
        self.final = rules.is_final(self.end, total, framed=response.is_framed)
        if self._read is None:
            return
        if response.content is not None:
            self.content = response.content
            self._head = response.content
            self._read = None
            self.may_be_placeholder = len(self._head) < 64 or placeholders.FIRST_BYTE.match(self._head) is not None

    async def decode(self, encoding: ContentEncoding) -> None:
        """Give the file from now on, in place of the bytes as they were sent."""
        sent = copy.copy(self)
        file = await encoding.decode(sent, self._response.headers["content-encoding"])
        self.version = file.version
        if file is not sent:
            self._head = b""
            self._read = file.read
            self.content = None
            self.may_be_placeholder = True
            self.end = file.end
            self.encoded_size = file.encoded_size
            self.final = file.final
            self.divisible = file.divisible

    async def look_ahead(self, name: str) -> None:
        head = b""
        whole = False
        while not whole and placeholders.needs_more(head):
            chunk = await self.read()
            if not chunk and self.end is not None:
                break  # it is empty or cut, which the next read shows
            head += chunk
            whole = not chunk or len(head) == self.version.size
        self._head = head
        self.placeholder = placeholders.identify(head, name, self._response.headers, whole=whole)
        if self.placeholder:
            self.placeholder_text = head

    async def read(self) -> bytes:
        if self._head or self._read is None:
            head = self._head
            self._head = b""
            return head
        return await self._read()

    async def aclose(self) -> None:
        await self._response.aclose()

    async def dismiss(self) -> None:
        await dismiss(self._response)


_CONDITION_REFUSED = (400, 412, 501)


async def get_if_changed(
    request: Callable[..., Awaitable[Response]], headers: dict[str, str], cached: Version
) -> Response | None:
    """The reply to a GET, or None if the file is still ``cached``. ``request`` takes a method and headers."""
    condition = _condition(cached)
    if condition:
        response = await request("GET", headers | condition)
        if response.status != 304 and response.status not in _CONDITION_REFUSED:
            return response
        await dismiss(response)
        if response.status == 304 and await _confirmed(request, headers, cached, response):
            return None
    return await request("GET", headers)


def _condition(cached: Version) -> dict[str, str]:
    # Never both: a server that knows only dates would hide a change that the ETag shows.
    if cached.tag is not None:
        return {"if-none-match": cached.tag} if cached.tag.isascii() and cached.tag.isprintable() else {}
    if cached.mtime_ns is None or not 0 < cached.mtime_ns < 10**9 << 33:
        return {}
    from email.utils import formatdate

    return {"if-modified-since": formatdate(cached.mtime_ns // 10**9, usegmt=True)}


async def _confirmed(
    request: Callable[..., Awaitable[Response]], headers: dict[str, str], cached: Version, reply: Response
) -> bool:
    """Does a 304 mean ``cached``? By date it may also mean an older file put back, or a change within the second."""
    seen = rules.version_of(reply.headers, None)
    if compare(Version(None, None if cached.tag else cached.mtime_ns, cached.tag), seen) == "changed":
        return False
    if cached.tag is not None or (cached.proof is not None and seen.mtime_ns is not None):
        return True
    try:
        head = await request("HEAD", headers, target=reply.request.url)
    except TransientError:  # some servers hang up on a HEAD
        return False
    await head.aclose()
    if head.status != 200:  # as for a URL that is signed for GET
        return cached.proof is not None
    length = head.headers.get("content-length", "") if "content-encoding" not in head.headers else ""
    same_size = not length or cached.size is None or length == str(cached.size)
    return same_size and rules.version_of(head.headers, None).mtime_ns == cached.mtime_ns
