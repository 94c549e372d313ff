"""Requests through libcurl."""

from __future__ import annotations

import re
import socket
import time
from collections.abc import AsyncIterable, Callable
from typing import Any

import pycurl

from ....._core.cancel import stop_if_cancelled
from ....._core.errors import SourceError
from ....._core.recent import Recent
from ....allow import out_of_bounds
from ....base import TransientError
from ... import environment
from ...rules import refusal
from ...url import Origin
from ..base import Engine, Request, Response, untrusted, where
from .multi import DONE, Multi, Transfer
from .options import Route, can_set_authorities, check_usable, find_route, header_lines, set_route, trust_options

# Any interim responses, then the final one's status and fields.
_HEAD = re.compile(rb"(?:HTTP/\S+\s+1\d\d.*\n(?:[^\r\n].*\n)*+\r?\n)*+HTTP/\S+\s+(\d{3}).*\n((?:[^\r\n].*\n)*+)\r?\n")
_FIELD = re.compile(r"^([^:\s]+):[ \t]*(.*)", re.MULTILINE)
_MAX_IDLE = 256  # handles, which hold buffers but no connection
_CONNECTION_ERRORS = (pycurl.E_COULDNT_CONNECT, pycurl.E_SSL_CONNECT_ERROR, pycurl.E_SEND_ERROR, pycurl.E_RECV_ERROR)


class CurlEngine:
    def __init__(self) -> None:
        self._authorities = environment.authorities()
        check_usable()
        self._trust: dict[int, object] = {}
        self._for_tls: Engine | None = None  # in place of libcurl
        self._multi: Multi | None = None
        self._idle: list[Transfer] = []
        self._routes: Recent[Origin, Route] = Recent()

    def prepare(self, *, tls: bool) -> Engine:
        if tls and not can_set_authorities():
            from ..httpcore import HttpxEngine

            self._for_tls = self._for_tls or HttpxEngine()
            return self._for_tls.prepare(tls=True)
        if tls and not self._trust:
            self._trust = trust_options(self._authorities)
        return self

    async def send(self, request: Request) -> Response:
        route = self._routes.get(request.url.origin)
        if route is None or route.expires < time.monotonic():
            route = self._routes.put(request.url.origin, await find_route(request, self._trust, route))
        multi = self._multi = self._multi or Multi()
        is_plain = request.method == "GET"  # only those leave a handle fit for the next request
        if not is_plain:  # a GET that is already cancelled ends at its first wait, and has changed nothing
            await stop_if_cancelled()
        transfer = self._idle.pop() if is_plain and self._idle else Transfer()
        transfer.outcome = None
        transfer.sent = False
        transfer.paused = False
        try:
            transfer.restrict(request.permits)
            if transfer.route is not route:
                set_route(transfer.easy, route)
                transfer.route = route
            if transfer.headers != request.headers:
                transfer.easy.setopt(pycurl.HTTPHEADER, header_lines(request.headers))
                transfer.headers = request.headers
            transfer.easy.setopt(pycurl.URL, request.url.text)
            if not is_plain:
                transfer.easy.setopt(pycurl.CUSTOMREQUEST, request.method)
                transfer.easy.setopt(pycurl.NOBODY, request.method == "HEAD")
            upload = None if request.body is None else _Upload(transfer, request, request.body)
            multi.run(transfer)

            while not (head := transfer.sent and _HEAD.match(b"".join(transfer.lines))):
                if transfer.outcome is not None:
                    self._routes.forget(request.url.origin)  # the host may have moved
                    raise self._no_reply(request, transfer, *transfer.outcome)
                if upload is not None and upload.hungry:
                    await upload.refill(multi)
                else:
                    transfer.waiter = multi.loop.create_future()
                    await transfer.waiter
            transfer.lines.clear()
            status = int(head[1])
            fields = _FIELD.findall(head[2].decode(errors="surrogateescape"))
            if not is_plain or transfer.outcome != DONE:
                return _StreamedResponse(request, status, fields, multi, transfer, self._keep)
            response = Response(request, status, fields, b"".join(transfer.chunks))
        except BaseException:
            multi.discard(transfer)
            raise
        transfer.chunks.clear()
        self._keep(transfer)
        return response

    def _keep(self, transfer: Transfer) -> None:
        self._idle.append(transfer)
        if len(self._idle) > _MAX_IDLE:
            self._idle.pop(0).easy.close()

    def _no_reply(self, request: Request, transfer: Transfer, code: int, message: str) -> Exception:
        if transfer.refused and not transfer.sent:
            return out_of_bounds()
        if not (transfer.sent or transfer.easy.closed):
            status = transfer.easy.getinfo(pycurl.HTTP_CONNECTCODE)
            if status >= 400:
                return refusal(f"{request.label}, at the proxy", status, {})
        if code == pycurl.E_PEER_FAILED_VERIFICATION:
            return untrusted(request, message)
        if code == pycurl.E_SSL_CACERT_BADFILE:
            return self._authorities.unusable(message)
        if code == pycurl.E_URL_MALFORMAT:
            return SourceError(f"{request.label} is not a valid URL, or redirects to one that is not.")
        if code in (pycurl.E_OK, pycurl.E_ABORTED_BY_CALLBACK):
            code = pycurl.E_GOT_NOTHING
        if code == pycurl.E_COULDNT_CONNECT:
            try:
                socket.socket().close()
            except OSError as error:  # out of file handles, which libcurl reports as the server's fault
                message = error.strerror or message
        return _broken(request, "no reply", code, message)

    async def aclose(self) -> None:
        while self._idle:
            self._idle.pop().easy.close()
        multi = self._multi
        self._multi = None
        if multi is not None:
            await multi.aclose()
        if self._for_tls is not None:
            await self._for_tls.aclose()


def _broken(request: Request, doing: str, code: int, message: str) -> TransientError:
    # The other messages may quote what the server sent, which may hold a token.
    reason = message if message and code in _CONNECTION_ERRORS else pycurl.easy_strerror(code)
    return TransientError(f"{where(request)}{doing} ({reason})")


class _Upload:
    """Hands libcurl a request's body, and pauses it while the next chunk is read."""

    def __init__(self, transfer: Transfer, request: Request, body: AsyncIterable[bytes]) -> None:
        self.hungry = False
        self._transfer = transfer
        self._chunks = aiter(body)
        self._left = memoryview(b"")
        self._ended = False
        transfer.easy.setopt(pycurl.UPLOAD, 1)
        transfer.easy.setopt(pycurl.UPLOAD_BUFFERSIZE, 256 << 10)
        transfer.easy.setopt(pycurl.INFILESIZE_LARGE, int(request.headers["content-length"]))
        transfer.easy.setopt(pycurl.READFUNCTION, self._take)

    def _take(self, size: int) -> Any:
        if self._left or self._ended:
            taken = self._left[:size]
            self._left = self._left[size:]
            return bytes(taken)
        self.hungry = True
        if self._transfer.waiter is not None and not self._transfer.waiter.done():
            self._transfer.waiter.set_result(None)
        return pycurl.READFUNC_PAUSE

    async def refill(self, multi: Multi) -> None:
        self._left = memoryview(await anext(self._chunks, b""))
        self.hungry = False
        self._ended = not self._left
        if self._transfer.outcome is None:
            multi.run(self._transfer)


class _StreamedResponse(Response):
    def __init__(
        self,
        request: Request,
        status: int,
        fields: list[tuple[str, str]],
        multi: Multi,
        transfer: Transfer,
        keep: Callable[[Transfer], None],
    ) -> None:
        super().__init__(request, status, fields)
        self._multi = multi
        self._transfer: Transfer | None = transfer
        self._keep = keep

    async def read(self) -> bytes:
        transfer = self._transfer
        if transfer is None:
            raise TransientError(f"{where(self.request)}the response is closed")
        while not transfer.chunks and transfer.outcome is None:
            transfer.lines.clear()  # trailers
            transfer.waiter = self._multi.loop.create_future()
            await transfer.waiter
        if transfer.chunks:
            data = b"".join(transfer.chunks)
            transfer.chunks.clear()
            if transfer.paused and transfer.outcome is None:
                self._multi.run(transfer)
            return data
        if transfer.outcome is not None and transfer.outcome != DONE:
            raise _broken(self.request, "the connection broke", *transfer.outcome)
        return b""

    async def aclose(self) -> None:
        transfer = self._transfer
        self._transfer = None
        if transfer is None:
            return
        if self.request.method == "GET" and transfer.outcome == DONE:
            transfer.lines.clear()
            transfer.chunks.clear()
            self._keep(transfer)
        else:
            self._multi.discard(transfer)
