"""Reads requests from a connection and writes replies to it."""

import re
import time
from collections.abc import Callable, Iterator
from urllib.parse import unquote

from cleanstop.testing._faults import Fault, Request
from cleanstop.testing._server_replies import Reply
from cleanstop.testing._server_socket import Connection, Malformed

BAD_REQUEST = b"HTTP/1.1 400 Bad Request\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
_PIECE = 256 * 1024
# The scheme and host are there when the client takes this server for a proxy.
_REQUEST_LINE = re.compile(r"(\S+) (?:https?://[^/? ]*)?/?([^? ]*)\??([^ ]*) HTTP/1\.[01]")


def read_head(connection: Connection) -> Request:
    match = _REQUEST_LINE.fullmatch(connection.read_line())
    if match is None:
        raise Malformed
    headers: dict[str, str] = {}
    while line := connection.read_line():
        name, colon, value = line.partition(":")
        if not colon:
            raise Malformed
        name, value = name.lower(), value.strip()
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return Request(method=match[1], name=unquote(match[2]), query=match[3], headers=headers)


def read_body(connection: Connection, request: Request) -> None:
    """Fill in `request.body`, with as much as came even if this raises."""
    if request.headers.get("expect", "").lower() == "100-continue":
        connection.send(b"HTTP/1.1 100 Continue\r\n\r\n")
    pieces = []
    try:
        for size in _body_sizes(connection, request):
            while size:
                pieces.append(connection.read(size))
                size -= len(pieces[-1])
    finally:
        request.body = b"".join(pieces)
    request.complete = True


def _body_sizes(connection: Connection, request: Request) -> Iterator[int]:
    if request.headers.get("transfer-encoding", "").lower() != "chunked":
        yield _size(request.headers.get("content-length", "0"), 10)
        return
    while size := _size(connection.read_line().partition(";")[0], 16):
        yield size
        if connection.read_line():
            raise Malformed
    while connection.read_line():  # trailers
        pass


def _size(text: str, base: int) -> int:
    try:
        size = int(text, base)
    except ValueError:
        raise Malformed from None
    if size < 0:
        raise Malformed
    return size


def send_reply(connection: Connection, request: Request, reply: Reply, fault: Fault, stall: Callable[[], None]) -> bool:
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


def _send_body(connection: Connection, request: Request, body: memoryview, chunked: bool, rate: float | None) -> None:
    step = _PIECE if rate is None else max(1, int(min(_PIECE, rate / 50)))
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
