"""The server's sockets: a thread for each client, with waits that end when the server stops.

h11 parses the requests. Replies are written by hand, since many are meant to break the protocol.

A socket never blocks, because no portable call wakes a thread that is inside `recv` or `send`.
"""

import re
import selectors
import socket
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import TypeVar
from urllib.parse import unquote

import h11

from ._faults import Fault, PlannedReply, Request

BAD_REQUEST = b"HTTP/1.1 400 Bad Request\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"

_T = TypeVar("_T")
_READ_SIZE = 256 * 1024
_WRITE_SIZE = 256 * 1024
_ORIGIN = re.compile(r"^https?://[^/?]*")  # in the target, when the client takes this server for a proxy
_LOOK_EVERY = 0.005  # seconds between looks at the client during a pause

# poll() has no ceiling on descriptor numbers and, unlike epoll, costs no descriptor itself.
Selector: type[selectors.BaseSelector] = getattr(selectors, "PollSelector", selectors.SelectSelector)


class Gone(Exception):
    """The client left, or the server is stopping."""


class ClientConnection:
    """One client. Its methods raise `Gone`, and those that read also `h11.RemoteProtocolError`."""

    def __init__(self, sock: socket.socket, stop_signal: socket.socket, stopping: threading.Event) -> None:
        self._sock = sock
        self._stop_signal = stop_signal
        self._stopping = stopping
        self._parser = h11.Connection(h11.SERVER, _READ_SIZE)
        # TLS goes through memory: wrap_socket() can leak its socket when the client has just reset.
        self._tls: ssl.SSLObject | None = None
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()

    def start(self, context: ssl.SSLContext | None) -> None:
        try:
            self._sock.setblocking(False)
            self._sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        except OSError as error:
            raise Gone from error
        if context is not None:
            self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=True)
            self._through_tls(self._tls.do_handshake)

    def read_head(self) -> Request:
        """The next request, without its body."""
        # A new parser for each request: the last one is waiting for a reply that it was never shown.
        unread, _ = self._parser.trailing_data
        self._parser = h11.Connection(h11.SERVER, _READ_SIZE)
        if unread:
            self._parser.receive_data(unread)
        head = self._next_event()
        assert isinstance(head, h11.Request)
        headers: dict[str, str] = {}
        for raw_name, raw_value in head.headers:
            name = raw_name.decode()
            value = raw_value.decode("latin-1")
            headers[name] = f"{headers[name]}, {value}" if name in headers else value
        path, _, query = _ORIGIN.sub("", head.target.decode()).partition("?")
        return Request(method=head.method.decode(), name=unquote(path.removeprefix("/")), query=query, headers=headers)

    def read_body(self, request: Request) -> None:
        """Fill in `request.body`, with as much as came even if this raises."""
        if self._parser.they_are_waiting_for_100_continue:
            self.send(b"HTTP/1.1 100 Continue\r\n\r\n")
        pieces = []
        try:
            while isinstance(event := self._next_event(), h11.Data):
                pieces.append(event.data)
        finally:
            request.body = b"".join(pieces)
        request.complete = True

    def _next_event(self) -> object:
        while (event := self._parser.next_event()) is h11.NEED_DATA:
            self._fill()
        return event

    def send(self, data: bytes | memoryview) -> None:
        if self._tls is None:
            self._send(data)
        elif data:
            self._through_tls(partial(self._tls.write, data))

    def pause(self, seconds: float, until: threading.Event | None = None) -> None:
        """Wait for `seconds` or for `until`, and raise `Gone` if there is no one left to wait for."""
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            woken = (until or self._stopping).wait(min(left, _LOOK_EVERY))
            self._fill(wait=False)
            if woken:
                return

    def finish(self) -> None:
        """Tell a TLS client that the close which follows is not a cut."""
        if self._tls is not None:
            with suppress(ssl.SSLError):  # the client's answer is not worth waiting for
                self._tls.unwrap()
            self._send(self._outgoing.read())

    def close(self) -> None:
        self._sock.close()

    def _fill(self, *, wait: bool = True) -> None:
        with suppress(BlockingIOError):
            if self._tls is None:
                data = self._receive(wait)
            else:
                data = self._through_tls(partial(self._tls.read, _READ_SIZE), wait)
            if not data:
                raise Gone
            self._parser.receive_data(data)

    def _through_tls(self, call: Callable[[], _T], wait: bool = True) -> _T:
        while True:
            try:
                return call()
            except ssl.SSLWantReadError:
                pass
            except ssl.SSLError as error:
                raise Gone from error
            finally:
                self._send(self._outgoing.read())
            self._incoming.write(self._receive(wait))

    def _receive(self, wait: bool) -> bytes:
        data = self._when_ready(partial(self._sock.recv, _READ_SIZE), selectors.EVENT_READ, wait)
        if not data:
            raise Gone
        return data

    def _send(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._when_ready(partial(self._sock.send, rest), selectors.EVENT_WRITE) :]

    def _when_ready(self, call: Callable[[], _T], event: int, wait: bool = True) -> _T:
        while not self._stopping.is_set():
            try:
                return call()
            except BlockingIOError:
                if not wait:
                    raise
            except OSError as error:
                raise Gone from error
            with Selector() as selector:
                selector.register(self._sock, event)
                selector.register(self._stop_signal, selectors.EVENT_READ)
                selector.select()
        raise Gone


def send_reply(
    connection: ClientConnection, request: Request, reply: PlannedReply, fault: Fault, stall: Callable[[], None]
) -> bool:
    """Send as much of `reply` as `fault` allows, and return whether the connection stays open."""
    size = len(reply.body)
    end = size if fault.cut_after is None else min(size, fault.cut_after)
    start = 0
    connection.send(reply.head)
    if fault.stall_after is not None and fault.stall_after <= end and fault.stall_after < size:
        start = fault.stall_after
        _send_body(connection, request, reply.body[:start], reply.chunked, fault.rate)
        stall()
    _send_body(connection, request, reply.body[start:end], reply.chunked, fault.rate)
    if end < size:
        return False
    if reply.chunked:
        connection.send(b"0\r\n\r\n")
    if reply.close:
        connection.finish()
    return not reply.close


def _send_body(
    connection: ClientConnection, request: Request, body: memoryview, chunked: bool, rate: float | None
) -> None:
    step = _WRITE_SIZE if rate is None else max(1, int(min(_WRITE_SIZE, rate / 50)))
    began = time.monotonic()
    for offset in range(0, len(body), step):
        piece = body[offset : offset + step]
        if rate is not None:
            connection.pause(began + (offset + len(piece)) / rate - time.monotonic())
        # Counted first, so that a client which has read these bytes never sees a stale count.
        request.sent += len(piece)
        if chunked:
            connection.send(b"%x\r\n" % len(piece))
        connection.send(piece)
        if chunked:
            connection.send(b"\r\n")


class Listener:
    """Listens on loopback until `close()`, calling `serve` in a new thread for each client."""

    def __init__(self, serve: Callable[[ClientConnection], None]) -> None:
        self._serve = serve
        self._stopping = threading.Event()
        self._clients: list[threading.Thread] = []
        with ExitStack() as sockets:
            self._sock = sockets.enter_context(socket.create_server(("127.0.0.1", 0), backlog=4096))
            self._sock.setblocking(False)
            self.port: int = self._sock.getsockname()[1]
            # Closing the trigger leaves the signal readable for good, which wakes every thread.
            self._signal, self._trigger = map(sockets.enter_context, socket.socketpair())
            self._thread = threading.Thread(target=self._accept, name="FlakyServer", daemon=True)
            self._thread.start()
            self._sockets = sockets.pop_all()

    def close(self) -> None:
        """Return once every thread has ended and every socket is closed."""
        with self._sockets:
            self._stopping.set()
            self._trigger.close()
            self._thread.join()
            for thread in self._clients:
                thread.join()

    def _accept(self) -> None:
        with Selector() as selector:
            selector.register(self._sock, selectors.EVENT_READ)
            selector.register(self._signal, selectors.EVENT_READ)
            while selector.select() and not self._stopping.is_set():
                try:
                    sock, _ = self._sock.accept()
                except OSError:  # the client has left already, or descriptors have run out for now
                    self._stopping.wait(0.001)
                    continue
                connection = ClientConnection(sock, self._signal, self._stopping)
                thread = threading.Thread(
                    target=self._serve, args=(connection,), name="FlakyServer client", daemon=True
                )
                thread.start()
                self._clients = [*filter(threading.Thread.is_alive, self._clients), thread]
