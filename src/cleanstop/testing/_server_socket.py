"""One client's socket, with waits that end when the server stops.

The socket never blocks, because no portable call wakes a thread that is inside `recv` or `send`.
"""

import selectors
import socket
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

_T = TypeVar("_T")
_READ_SIZE = 256 * 1024
_LOOK_EVERY = 0.005  # seconds between looks at the client during a pause

# poll() has no ceiling on descriptor numbers and, unlike epoll, costs no descriptor itself.
Selector: type[selectors.BaseSelector] = getattr(selectors, "PollSelector", selectors.SelectSelector)


class Gone(Exception):
    """The client left, or the server is stopping."""


class Malformed(Exception):
    """The client did not speak HTTP."""


class Connection:
    def __init__(self, sock: socket.socket, stop_signal: socket.socket, stopping: threading.Event) -> None:
        self._sock = sock
        self._stop_signal = stop_signal
        self._stopping = stopping
        self._buffer = bytearray()
        # TLS goes through memory: wrap_socket() can leak its socket when the client has just reset.
        self._tls: ssl.SSLObject | None = None
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()

    def start(self, context: ssl.SSLContext | None) -> None:
        try:
            self._sock.setblocking(False)
            self._sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        except OSError as error:
            raise Gone from error
        if context is not None:
            self._tls = context.wrap_bio(self._incoming, self._outgoing, server_side=True)
            self._through_tls(self._tls.do_handshake)

    def read(self, limit: int) -> bytes:
        """At least one byte, and at most `limit`."""
        if not self._buffer:
            self._fill()
        data = bytes(self._buffer[:limit])
        del self._buffer[:limit]
        return data

    def read_line(self) -> str:
        while (end := self._buffer.find(b"\n")) < 0:
            if len(self._buffer) > _READ_SIZE:
                raise Malformed
            self._fill()
        return self.read(end + 1).decode("latin-1").rstrip("\r\n")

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
                self._buffer += self._receive(wait)
            elif data := self._through_tls(partial(self._tls.read, _READ_SIZE), wait):
                self._buffer += data
            else:
                raise Gone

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
