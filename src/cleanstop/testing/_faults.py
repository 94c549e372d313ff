"""What a test asks of the server, and what the server tells the test."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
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
