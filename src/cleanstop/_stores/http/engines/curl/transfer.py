"""One request, as the event loop and libcurl's thread share it.

There is no lock. Each side changes what it has to say first, and only then looks whether the other waits for that.
"""

from __future__ import annotations

import socket
import time
from bisect import bisect_left
from collections import deque
from itertools import accumulate
from typing import Any

import pycurl

from ....._core.tasks import Changes
from ..base import Request
from .options import Route, header_lines, set_route

DONE = (pycurl.E_OK, "")

_END_OF_HEAD = (b"\r\n", b"\n")
_MAX_CHUNKS = 32  # of at most 16 KiB
_MAX_READ = 512 << 10
_MAX_AHEAD = 2 << 20
_AHEAD_SECONDS = 0.1


class Upload:
    """The pieces of a request's body, on their way from the loop to libcurl."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.starved = False  # libcurl has paused for want of a piece
        self._pieces: deque[memoryview] = deque()
        self._given = 0
        self._taken = 0
        self._ended = False
        self._first_asked: float | None = None

    def has_room(self) -> bool:
        """The time-out and the progress count what is queued as sent, so that is only a moment's worth."""
        if self._first_asked is None or self._ended or self._given >= self.size:
            return False
        rate = self._taken / (time.monotonic() - self._first_asked + 1)
        return self._given - self._taken <= min(_MAX_AHEAD, rate * _AHEAD_SECONDS)

    def give(self, piece: bytes) -> None:
        """On the loop. An empty piece is the end."""
        self._given += len(piece)
        self._ended = not piece
        self._pieces.append(memoryview(piece))

    def take(self, most: int) -> Any:
        """In the thread."""
        if self._first_asked is None:
            self._first_asked = time.monotonic()
        if self._taken >= self.size:
            return b""
        if not self._pieces:
            self.starved = True
            if not self._pieces:
                return pycurl.READFUNC_PAUSE
        piece = self._pieces.popleft()
        if len(piece) > most or not piece:  # the end stays
            self._pieces.appendleft(piece[most:])
        self._taken += min(len(piece), most)
        return bytes(piece[:most])


class Transfer:
    """A request, and what has come of it. ``outcome`` is set last, once the thread has let go of it."""

    def __init__(self, request: Request, route: Route) -> None:
        self.request = request
        self.route = route
        self.upload = None if request.body is None else Upload(int(request.headers["content-length"]))
        self.lines: list[bytes] = []  # of the head
        self.chunks: list[bytes] = []
        self.outcome: tuple[int, str] | None = None  # libcurl's code and message
        self.error: Exception | None = None  # what kept it from starting
        self.proxy_status = 0
        self.sent = False
        self.refused = False  # libcurl chose an address that is not permitted
        self.paused = False
        self.answered = False  # the loop has taken the head
        self.news = Changes()
        self.waiters = 0  # the tasks that wait for that
        self.handle: Handle | None = None  # only for the thread

    def has_news(self) -> bool:
        if self.outcome is not None or self.chunks:
            return True
        if self.answered:
            return False
        if self.lines and self.lines[-1] in _END_OF_HEAD:
            return True
        return self.upload is not None and self.upload.has_room()

    def take_chunks(self) -> bytes:
        """Not all at once: libcurl empties a socket of megabytes in one call, and joining those would hold the loop."""
        chunks = self.chunks[:]  # more may come
        count = min(len(chunks), bisect_left(list(accumulate(map(len, chunks))), _MAX_READ) + 1)
        del self.chunks[:count]
        return b"".join(chunks[:count])

    def is_ahead(self) -> bool:
        """Of its reader, and so far that it should be paused."""
        return len(self.chunks) >= _MAX_CHUNKS

    def on_progress(self) -> None:
        """In the thread, while the reply has begun and not ended."""

    def on_end(self, status: int) -> None:
        """In the thread, after ``outcome`` is set. ``status`` is 0 unless the reply is complete."""

    def open_socket(self, purpose: int, address: Any) -> Any:
        """Have the last word on each address, since libcurl reads a host by rules of its own."""
        permits = self.request.permits
        if permits is not None and not permits(address.addr[0]):
            self.refused = True
            return pycurl.SOCKET_BAD
        try:
            return _SocketToCopy(address.family, address.socktype, address.protocol)
        except OSError:
            return pycurl.SOCKET_BAD

    def before_request(self, *addresses: object) -> Any:
        self.lines.clear()  # a proxy's answer to CONNECT
        # When a reused connection closes with no reply, libcurl would repeat the request behind the policy's back.
        repeated = self.sent
        self.sent = True
        return pycurl.PREREQFUNC_ABORT if repeated else pycurl.PREREQFUNC_OK


class _SocketToCopy(socket.socket):
    """pycurl takes a duplicate, and drops this one without closing it."""

    def __del__(self) -> None:
        self.close()


class Handle:
    """An easy handle, and what it is set up for. Only the thread touches it."""

    def __init__(self) -> None:
        self.easy = pycurl.Curl()
        self._route: Route | None = None
        self._headers: dict[str, str] | None = None
        self._is_restricted = False

    def set_up(self, transfer: Transfer) -> None:
        easy = self.easy
        request = transfer.request
        # Headers and bodies go straight into lists, so no Python runs for each piece.
        easy.setopt(pycurl.HEADERFUNCTION, transfer.lines.append)
        easy.setopt(pycurl.WRITEFUNCTION, transfer.chunks.append)
        easy.setopt(pycurl.PREREQFUNCTION, transfer.before_request)
        if request.permits is not None or self._is_restricted:
            easy.setopt(pycurl.OPENSOCKETFUNCTION, transfer.open_socket)
            self._is_restricted = True
        if self._route is not transfer.route:
            set_route(easy, transfer.route)
            self._route = transfer.route
        if self._headers != request.headers:
            easy.setopt(pycurl.HTTPHEADER, header_lines(request.headers))
            self._headers = request.headers
        easy.setopt(pycurl.URL, request.url.text)
        if request.method != "GET":
            easy.setopt(pycurl.CUSTOMREQUEST, request.method)
            easy.setopt(pycurl.NOBODY, request.method == "HEAD")
        if transfer.upload is not None:
            easy.setopt(pycurl.UPLOAD, 1)
            easy.setopt(pycurl.UPLOAD_BUFFERSIZE, 256 << 10)
            easy.setopt(pycurl.INFILESIZE_LARGE, transfer.upload.size)
            easy.setopt(pycurl.READFUNCTION, transfer.upload.take)
