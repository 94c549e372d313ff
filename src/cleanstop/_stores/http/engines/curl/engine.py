"""Requests through libcurl."""

from __future__ import annotations

import re
import socket
import time
from contextlib import suppress

import pycurl

from ....._core.cancel import stop_if_cancelled
from ....._core.errors import SourceError
from ....._core.recent import Recent
from ....allow import out_of_bounds
from ....base import TransientError
from ... import environment
from ...ahead import ENCODING_HEADERS, Ahead, QueuingEngine
from ...rules import refusal
from ...url import Origin
from ..base import Engine, Request, Response, untrusted, where
from .options import Route, can_set_authorities, check_usable, find_route, trust_options
from .queue import CurlQueue, Queued
from .thread import CurlThread
from .transfer import DONE, Transfer

# Any interim responses, then the final one's status and fields.
_HEAD = re.compile(rb"(?:HTTP/\S+\s+1\d\d.*\n(?:[^\r\n].*\n)*+\r?\n)*+HTTP/\S+\s+(\d{3}).*\n((?:[^\r\n].*\n)*+)\r?\n")
_FIELD = re.compile(r"^([^:\s]+):[ \t]*(.*)", re.MULTILINE)
_CONNECTION_ERRORS = (pycurl.E_COULDNT_CONNECT, pycurl.E_SSL_CONNECT_ERROR, pycurl.E_SEND_ERROR, pycurl.E_RECV_ERROR)


class CurlEngine(QueuingEngine):
    def __init__(self) -> None:
        self._authorities = environment.authorities()
        check_usable()
        self._trust: dict[int, object] = {}
        self._stand_in: Engine | None = None  # where libcurl cannot serve
        self._thread: CurlThread | None = None
        self._routes: Recent[Origin, Route] = Recent()

    def prepare(self, *, tls: bool) -> Engine:
        if not tls or can_set_authorities():
            if tls and not self._trust:
                self._trust = trust_options(self._authorities)
            with suppress(RuntimeError):  # no thread can start, as in an exit hook on Python 3.12
                self._thread = self._thread or CurlThread()
                return self
        from ..httpcore import HttpxEngine

        self._stand_in = self._stand_in or HttpxEngine()
        return self._stand_in.prepare(tls=tls)

    async def send(self, request: Request) -> Response:
        route = self._routes.get(request.url.origin)
        if route is None or route.expires < time.monotonic():
            route = self._routes.put(request.url.origin, await find_route(request, self._trust, route))
        if request.method != "GET":  # a GET that is already cancelled ends at its first wait, and has changed nothing
            await stop_if_cancelled()
        transfer = Transfer(request, route)
        return await self.receive(transfer, start=True)

    def unsent(self, request: Request) -> Ahead | None:
        route = self._routes.get(request.url.origin)
        if self._thread is None or route is None or route.expires < time.monotonic():
            return None
        return _Ahead(self, self._thread, request, route)

    async def receive(self, transfer: Transfer, *, start: bool) -> Response:
        thread = self._thread
        assert thread is not None
        try:
            if start:
                thread.start(transfer)
            return _response(thread, transfer, await self._head(thread, transfer))
        except GeneratorExit:
            thread.abandon(transfer)
            raise
        except BaseException:
            await thread.discard(transfer)
            raise

    async def _head(self, thread: CurlThread, transfer: Transfer) -> re.Match[bytes]:
        """Feed libcurl the request's body until the head of the reply is there."""
        request = transfer.request
        upload = transfer.upload
        pieces = None if request.body is None else aiter(request.body)
        seen = 0

        def has_changed() -> bool:
            if transfer.outcome is not None or (transfer.sent and len(transfer.lines) != seen):
                return True
            return upload is not None and upload.has_room()

        while True:
            await thread.wait(transfer, has_changed)
            outcome = transfer.outcome  # first, since the lines are complete only once there is one
            lines = transfer.lines[:] if transfer.sent else []
            seen = len(lines)
            if head := _HEAD.match(b"".join(lines)):
                return head
            if outcome is not None:
                self._routes.forget(request.url.origin)  # the host may have moved
                raise transfer.error or self._no_reply(request, transfer, *outcome)
            if upload is not None and pieces is not None and upload.has_room():
                upload.give(await anext(pieces, b""))
                if upload.starved:
                    upload.starved = False
                    thread.resume(transfer)

    def _no_reply(self, request: Request, transfer: Transfer, code: int, message: str) -> Exception:
        if transfer.refused and not transfer.sent:
            return out_of_bounds()
        if transfer.proxy_status >= 400:
            return refusal(f"{request.label}, at the proxy", transfer.proxy_status, {})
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
        try:
            if self._thread is not None:
                await self._thread.aclose()
        finally:
            if self._stand_in is not None:
                await self._stand_in.aclose()


def _response(thread: CurlThread, transfer: Transfer, head: re.Match[bytes]) -> Response:
    transfer.answered = True
    status = int(head[1])
    fields = _FIELD.findall(head[2].decode(errors="surrogateescape"))
    if transfer.request.method != "GET" or transfer.outcome != DONE:
        return _StreamedResponse(status, fields, thread, transfer)
    content = b"".join(transfer.chunks)
    transfer.chunks.clear()  # the idle handle still has this list
    transfer.chunks = [content]
    return Response(transfer.request, status, fields, content)


class _Ahead(Queued):
    _parsed: Response | None = None

    def __init__(self, engine: CurlEngine, thread: CurlThread, request: Request, route: Route) -> None:
        super().__init__(request, route)
        self.engine = engine
        self._thread = thread

    def new_queue(self) -> CurlQueue:
        return CurlQueue(self.engine, self._thread.serve)

    def is_plain(self) -> bool:
        head = _HEAD.match(b"".join(self.lines))
        if head is None:
            return False
        self._parsed = response = _response(self._thread, self, head)
        return not response.cookies and ENCODING_HEADERS.isdisjoint(response.headers)

    async def response(self) -> Response:
        parsed = self._parsed
        self._parsed = None
        return parsed or await self.engine.receive(self, start=False)

    async def aclose(self) -> None:
        await self._thread.discard(self)


def _broken(request: Request, doing: str, code: int, message: str) -> TransientError:
    # The other messages may quote what the server sent, which may hold a token.
    reason = message if message and code in _CONNECTION_ERRORS else pycurl.easy_strerror(code)
    return TransientError(f"{where(request)}{doing} ({reason})")


class _StreamedResponse(Response):
    def __init__(self, status: int, fields: list[tuple[str, str]], thread: CurlThread, transfer: Transfer) -> None:
        super().__init__(transfer.request, status, fields)
        self._thread = thread
        self._transfer = transfer
        self._closed = False

    async def read(self) -> bytes:
        transfer = self._transfer
        while not self._closed:
            if transfer.outcome is None:
                await self._thread.wait(transfer, transfer.has_news)
            outcome = transfer.outcome  # first, since the chunks are complete only once there is one
            data = transfer.take_chunks()
            if transfer.paused and outcome is None and not transfer.is_ahead():
                self._thread.resume(transfer)
            if data or outcome == DONE:
                return data
            if outcome is not None:
                raise _broken(self.request, "the connection broke", *outcome)
        raise TransientError(f"{where(self.request)}the response is closed")

    async def aclose(self) -> None:
        self._closed = True
        await self._thread.discard(self._transfer)
        self._transfer.chunks.clear()
