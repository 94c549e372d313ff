"""What a test asks of the server, what the server tells the test, and the reply that follows. No I/O happens here."""

import gzip
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from email.utils import formatdate
from http.client import responses
from typing import Literal, TypeAlias


@dataclass(frozen=True, kw_only=True)
class Fault:
    """One way for `FlakyServer` to misbehave. Fields combine, and `Fault()` is a normal reply.

    A PUT stores nothing when it meets `drop`, `raw`, `redirect` or a `status` of 300 or more.

    Attributes:
        status: From 300 up, replaces the reply. Below that it only relabels the normal one, so
            `status=200` answers a range request with 200, a Content-Range and the ranged bytes.
        headers: Override the normal headers, in any letter case. A value of None removes one.
        body: Replaces the reply with these bytes, under `status` or 200.
        redirect: Replaces the reply with a redirect to this URL, under `status` or 302.
        raw: Sends these bytes as the entire reply, then closes. They count as body bytes below.
        drop: Closes the connection without a reply.
        delay: Seconds to wait before replying, or until `release()`. `math.inf` is a stall.
        cut_after: Closes after this many body bytes, if the body is longer.
        stall_after: Stops after this many body bytes, if the body is longer, until the client
            leaves, `release()` is called or the server exits.
        rate: Body bytes a second.
        ignore_range: Sends the whole file, though it still advertises Accept-Ranges.
        range_from: Answers a range request from this offset, and says so in Content-Range.
        range_limit: Answers a range request with at most this many bytes, and says so.
        framing: How the end of the body is marked.
        gzip: Compresses whatever the client accepts. Ranges count the compressed bytes.
    """

    status: int | None = None
    headers: Mapping[str, str | None] = field(default_factory=dict, hash=False)
    body: bytes | None = None
    redirect: str | None = None
    raw: bytes | None = None
    drop: bool = False
    delay: float = 0
    cut_after: int | None = None
    stall_after: int | None = None
    rate: float | None = None
    ignore_range: bool = False
    range_from: int | None = None
    range_limit: int | None = None
    framing: Literal["length", "chunked", "close"] = "length"
    gzip: bool = False

    def __post_init__(self) -> None:
        for name in ("delay", "cut_after", "stall_after", "range_from"):
            if (value := getattr(self, name)) is not None and not value >= 0:
                raise ValueError(f"{name} must be 0 or more, not {value!r}")
        for name in ("rate", "range_limit"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise ValueError(f"{name} must be more than 0, not {value!r}")
        if self.status is not None and not 200 <= self.status <= 999:
            raise ValueError(f"status must be from 200 to 999, not {self.status}; use raw= for any other")
        if self.framing not in ("length", "chunked", "close"):
            raise ValueError(f"framing must be 'length', 'chunked' or 'close', not {self.framing!r}")


@dataclass(kw_only=True)
class Request:
    """A request that `FlakyServer` saw. It is recorded as soon as its headers arrive.

    Attributes:
        method: Such as "GET".
        name: The path, percent-decoded and without its leading slash.
        query: What followed the "?", as sent.
        headers: With lower-case names. Repeated headers are joined by ", ".
        body: Filled in when the body ends, or breaks off.
        complete: Whether the whole body arrived.
        sent: Bytes of the reply's body handed to the socket; never fewer than the client has read.
    """

    method: str
    name: str
    query: str
    headers: dict[str, str]
    body: bytes = field(default=b"", repr=False)
    complete: bool = False
    sent: int = 0


Step: TypeAlias = Fault | Callable[[Request], Fault | None] | None
_Headers = dict[str, str | None]


@dataclass(frozen=True)
class ServedFile:
    content: bytes
    etag: str | None
    modified: str | None
    ranges: bool
    if_range: bool
    headers: Mapping[str, str | None]


@dataclass(frozen=True)
class PlannedReply:
    head: bytes
    body: memoryview
    chunked: bool = False
    close: bool = True


def stores_file(request: Request, fault: Fault) -> bool:
    """Whether this request adds or replaces a file."""
    refused = fault.drop or fault.raw is not None or fault.redirect is not None
    return request.method == "PUT" and not refused and (fault.status or 200) < 300


def plan_reply(request: Request, file: ServedFile | None, fault: Fault) -> PlannedReply:
    """The reply to `request`, before any cut, stall or throttle."""
    if fault.raw is not None:
        return PlannedReply(b"", memoryview(fault.raw))
    status, specific, body = _answer(request, file, fault)
    status = fault.status or status

    framing: _Headers = {}
    if fault.framing == "chunked":
        framing["Transfer-Encoding"] = "chunked"
    elif fault.framing == "length" and status != 204:
        framing["Content-Length"] = str(len(body))
    if fault.framing == "close" or request.headers.get("connection", "").lower() == "close":
        framing["Connection"] = "close"
    general = {"Date": formatdate(usegmt=True), "Content-Encoding": "gzip" if fault.gzip else None}

    merged = {
        name.lower(): (name, value)
        for layer in (general, framing, specific, fault.headers)
        for name, value in layer.items()
    }
    headers = {name: value for name, value in merged.values() if value is not None}
    final = {name.lower(): value.lower() for name, value in headers.items()}
    # A client that was told the wrong framing would wait for ever on an open connection.
    close = final.get("connection") == "close" or any(
        final.get(name.lower()) != value for name, value in framing.items()
    )
    lines = [f"HTTP/1.1 {status} {responses.get(status, 'Unknown')}"]
    lines += [f"{name}: {value}" for name, value in headers.items()]
    head = "\r\n".join([*lines, "", ""]).encode()
    if request.method == "HEAD" or status in (204, 304):
        return PlannedReply(head, memoryview(b""), close=close)
    return PlannedReply(head, body, chunked=fault.framing == "chunked", close=close)


def _answer(request: Request, file: ServedFile | None, fault: Fault) -> tuple[int, _Headers, memoryview]:
    def encode(content: bytes | None) -> memoryview:
        content = content or b""
        return memoryview(gzip.compress(content, 1, mtime=0) if fault.gzip else content)

    if fault.redirect is not None:
        return 302, {"Location": fault.redirect}, encode(fault.body)
    if fault.body is not None or (fault.status or 200) >= 300 or request.method not in ("GET", "HEAD"):
        return 200, {}, encode(fault.body)
    if file is None:
        return 404, {}, encode(None)

    body = encode(file.content)
    size = len(body)
    headers: _Headers = {
        "Content-Type": "application/octet-stream",
        "Accept-Ranges": "bytes" if file.ranges else None,
        "ETag": file.etag,
        "Last-Modified": file.modified,
        **file.headers,
    }
    span = None if fault.ignore_range else _asked_span(request, file, size)
    if span is None:
        return 200, headers, body
    start, stop = span
    if fault.range_from is not None:
        start = fault.range_from
        stop = stop if stop > start else size
    if fault.range_limit is not None:
        stop = min(stop, start + fault.range_limit)
    if start >= stop:
        return 416, {**headers, "Content-Range": f"bytes */{size}"}, body[:0]
    return 206, {**headers, "Content-Range": f"bytes {start}-{stop - 1}/{size}"}, body[start:stop]


def _asked_span(request: Request, file: ServedFile, size: int) -> tuple[int, int] | None:
    """The half-open span to send, empty if unsatisfiable, or None when Range is to be ignored."""
    match = re.fullmatch(r"(?i)bytes=([0-9]{0,30})-([0-9]{0,30})", request.headers.get("range", ""))
    if match is None or not any(match.groups()) or request.method != "GET" or not file.ranges:
        return None
    proof = request.headers.get("if-range") if file.if_range else None
    if proof is not None and (proof.startswith("W/") or proof not in (file.etag, file.modified)):
        return None
    first, last = match.groups()
    if not first:
        return max(size - int(last), 0), size
    if not last:
        return int(first), size
    return (int(first), min(int(last) + 1, size)) if int(first) <= int(last) else None
