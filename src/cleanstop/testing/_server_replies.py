"""Decides what the server answers. No I/O happens here."""

import gzip
import re
from collections.abc import Mapping
from dataclasses import dataclass
from email.utils import formatdate
from http.client import responses

from cleanstop.testing._faults import Fault, Request

_Headers = dict[str, str | None]


@dataclass(frozen=True)
class File:
    content: bytes
    etag: str | None
    modified: str | None
    ranges: bool
    if_range: bool
    headers: Mapping[str, str | None]


@dataclass(frozen=True)
class Reply:
    head: bytes
    body: memoryview
    chunked: bool = False
    close: bool = True


def stores(request: Request, fault: Fault) -> bool:
    """Whether this request adds or replaces a file."""
    refused = fault.drop or fault.raw is not None or fault.redirect is not None
    return request.method == "PUT" and not refused and (fault.status or 200) < 300


def plan_reply(request: Request, file: File | None, fault: Fault) -> Reply:
    """The reply to `request`, before any cut, stall or throttle."""
    if fault.raw is not None:
        return Reply(b"", memoryview(fault.raw))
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
        return Reply(head, memoryview(b""), close=close)
    return Reply(head, body, chunked=fault.framing == "chunked", close=close)


def _answer(request: Request, file: File | None, fault: Fault) -> tuple[int, _Headers, memoryview]:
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


def _asked_span(request: Request, file: File, size: int) -> tuple[int, int] | None:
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
