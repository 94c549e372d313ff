"""What every store offers: readers, sinks, and the rule for when two replies are of one version."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import anyio

from .._core.contexts import asynccontextmanager
from .._core.errors import SourceError
from .._core.redact import redact
from .._formats.checksums import Digest
from .trust import Trust


class TransientError(SourceError, ConnectionError):
    """A failure that may pass. Policies and hooks see it; once they give up, a plain ``SourceError`` is raised."""

    outage: bool | None = None  # may a long wait help? With None, it may if the host has answered in this run

    def __init__(self, message: str, status: int | None = None, retry_after: float = 0) -> None:
        super().__init__(message, status)
        self.retry_after = retry_after


class RestartDownload(Exception):
    """The bytes that we hold cannot be continued: the source ``changed``, or its reply cannot be placed."""

    def __init__(self, message: str, *, changed: bool = False) -> None:
        super().__init__(message)
        self.changed = changed


@dataclass(frozen=True, slots=True)
class Version:
    size: int | None = None
    mtime_ns: int | None = None
    tag: str | None = None  # differs between versions; weak if it begins with W/
    proof: str | None = None  # what to ask for to get this very version: a strong tag, or a date
    resumable: bool = True  # offsets mean the same in the next reply
    cached: bool = False  # the destination has all of it, so the whole file is wanted only if it has changed
    headers: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)  # of the reply that showed it
    checksum: str | None = field(default=None, compare=False)  # of the whole file, as the store states it
    label: str | None = field(default=None, compare=False)  # a SHA-256 from its metadata, which may be stale


def compare(held: Version, seen: Version) -> Literal["same", "changed", "unproven"]:
    """Is a reply that was asked for with ``held.proof`` of the version whose bytes we hold?"""

    def differ(ours: object, theirs: object) -> bool:
        return ours is not None and theirs is not None and ours != theirs

    if differ(held.size, seen.size) or differ(*(tag and tag.removeprefix("W/") for tag in (held.tag, seen.tag))):
        return "changed"
    if held.proof is not None and held.proof == held.tag == seen.tag:
        return "same"  # whatever the dates: caches disagree on those
    if differ(held.mtime_ns, seen.mtime_ns):
        return "changed"
    # A server that honours If-Range may leave the date out (RFC 9110, 15.3.7); one that ignores it sends it as usual.
    return "same" if held.proof is not None and held.tag is None and seen.tag is None else "unproven"


class Body:
    """One reply: the bytes from ``start`` to ``end`` (None if unknown) of ``version``. Its opener closes it."""

    version = Version()
    start = 0
    end: int | None = None
    partial = True  # False if it is the whole file, whatever was asked for
    final = True  # with no known size, its end is the file's end, and not just a closed connection
    divisible = False  # other parts may be asked for at the same time
    placeholder: str | None = None  # what it is, such as "a web page", if it is not the file
    placeholder_text = b""  # how that begins
    encoded_size: int | None = None  # of the bytes as they are sent, if ``read`` undoes a Content-Encoding
    redirected_to: str = ""  # the path of the URL that answered, if that is another
    content: bytes | None = None  # all that ``read`` will give, if that is in memory already

    @property
    def whole_file(self) -> bytes | None:
        """``content``, if that is all of the file."""
        return self.content if self.content is not None and len(self.content) == self.version.size else None

    async def read(self) -> bytes:
        """The next chunk, or ``b""`` at the end."""
        return b""

    async def aclose(self) -> None:
        """Release everything, even when cancelled. Twice is harmless."""

    async def dismiss(self) -> None:
        """``aclose`` for a body that turns out not to be needed."""
        await self.aclose()


class NotModified(Body):
    """The reply to a conditional request, when the source is still the cached version."""

    def __init__(self, version: Version) -> None:
        self.version = version


class Reader(Protocol):
    """One file in one place. It remembers what its requests have shown, such as where a redirect leads."""

    label: str  # safe to show
    host: str | None  # for those on the network, which may stall

    async def login(self) -> str:
        """All that may make the store answer this reader differently from another, as secret text. Empty for none."""
        return ""

    async def open(self, start: int, end: int | None, held: Version | None) -> Body:
        """Ask for a range of ``held``, or with None for the whole current file. The reply may differ in both.

        If ``held.cached``, ask for the whole current file. A store that can tell that it is still ``held`` returns
        ``NotModified(held)``.
        """


class AlreadyExists(Exception):
    """The store refused a put that was not to overwrite, since something has that name."""


class CannotRestart(Exception):
    """The source must start again, but the sink has handed its bytes on."""


class Arrival(Protocol):
    """What a copy knows of the bytes that it gives a sink."""

    location: str
    login: str | None  # a salted hash of the one that is used there, once that is known
    version: Version | None
    received: int
    checksum: str | None  # once they are verified
    content_type: str | None

    @property
    def is_checked(self) -> bool:
        """Is a checksum or a size known, by which ``verify`` would notice a cut?"""

    def new_digest(self) -> Digest:
        """For the bytes of ``version``, to be given to ``verify``."""

    def verify(self, digest: Digest) -> None:
        """Raise ``ChecksumError`` unless these are the source's bytes."""


class Kept(NamedTuple):
    """The bytes that an earlier run has left in a sink."""

    version: Version
    login: str
    ranges: list[tuple[int, int]]


class Listener(Protocol):
    """Told of the requests that a sink makes by itself."""

    async def sent(self, size: int, done: int, pause: Callable[[Awaitable[object]], Awaitable[None]]) -> None: ...

    async def retrying(self) -> None: ...


@dataclass(slots=True)
class Delivery:
    """How a sink's work has ended. Whoever commits sets it at once, since a cancellation may follow."""

    status: Literal["done", "skipped"] | None = None
    in_doubt: bool = False  # a store got the whole request to commit, and has not said what came of it
    notes: tuple[str, ...] = ()
    repeats: int = 0  # of the sink's own requests
    listener: Listener | None = None


class Sink:
    """Where bytes go: a file, an object, or a stream's consumer. Nothing can be seen there before ``commit``.

    Its user calls ``restart``, then ``write`` and ``drain``, then ``commit``, and in any case ``abort``.
    """

    can_restart = True  # False if bytes that it has taken cannot be taken back
    busy_seconds = 0.0  # spent writing and hashing so far
    may_end_early = False
    ended_early = False  # it has failed, or needs no more bytes; `commit` tells which
    _feeding: anyio.CancelScope | None = None

    def __init__(self, delivery: Delivery | None = None) -> None:
        self.delivery = delivery or Delivery()

    async def open(self, arrival: Arrival) -> Kept | None:
        """Called by a copy before its first request. Returns any ranges that an earlier run has kept."""
        return None

    async def restart(self, version: Version) -> None:
        """Drop all that was written; ``version`` follows."""

    def write(self, offset: int, data: bytes) -> bool:
        """Take a chunk. True asks for ``drain`` before the next."""
        raise NotImplementedError

    async def drain(self) -> None:
        """Wait until there is room for more."""

    async def takes_segments(self) -> bool:
        """May chunks come out of order?"""
        return False

    async def commit(self) -> None:
        """All bytes were written: verify them, and give them their name."""
        raise NotImplementedError

    async def abort(self, after: BaseException | None) -> None:
        """Remove what was not committed, even when cancelled. ``after`` is the error, if one is the cause."""

    def feeding(self) -> anyio.CancelScope:
        """A scope for the wait for bytes, which is cut short if the sink ends early."""
        self._feeding = anyio.CancelScope()
        if self.ended_early:
            self._feeding.cancel()
        return self._feeding

    def _end_early(self) -> None:
        self.ended_early = True
        if self._feeding is not None:
            self._feeding.cancel()


@asynccontextmanager
async def writing(sink: Sink) -> AsyncIterator[Sink]:
    """For bytes that come from no source: commit ``sink`` if the block ends cleanly."""
    try:
        await sink.restart(Version())
        yield sink
        await sink.commit()
    except BaseException as error:
        await sink.abort(error)
        raise
    await sink.abort(None)


Metadata: TypeAlias = Callable[[Version], Mapping[str, str]]
"""What to store with an object, which may depend on the version of its source."""


class Wanted(NamedTuple):
    """What is known of the file that a reader is for."""

    name: str = ""  # what it is saved as
    trust: Trust | None = None  # who may see the user's secrets; by default the reader's own origin
    headers: Sequence[Any] = ()  # the user's
    size: int | None = None


class Listed(NamedTuple):
    url: str
    name: str  # relative to what was listed
    version: Version


class Found(NamedTuple):
    """What is in the way of a write."""

    checksum: str | None = None  # its SHA-256, if that can be known and its size is the one that was asked about
    metadata: Mapping[str, str] = {}


Survey: TypeAlias = Mapping[str, int | None]
"""The size of each file that is there, by its URL."""


class Store:
    """One kind of place, such as HTTP or buckets. A reader makes one attempt; all else is retried here.

    Its methods raise ``SourceError``. Those that a kind does not override say what it cannot do.
    """

    def reader(self, url: str, wanted: Wanted) -> Reader:
        raise NotImplementedError

    async def list(self, url: str, enters: Callable[[str], bool] = lambda name: True) -> Sequence[Listed]:
        """The files beneath a prefix. ``enters`` spares the listing of subfolders, where there are real ones."""
        raise SourceError(f"{redact(url)} cannot be listed.")

    def check_writable(self, url: str) -> None:
        """Raise now, with no request, if nothing can be written at ``url``."""
        raise self._read_only(url)

    def create(
        self, url: str, *, overwrite: bool = True, metadata: Metadata | None = None, content: Reader | None = None
    ) -> Sink:
        """A sink that becomes ``url``. Unless ``overwrite``, its commit may raise ``AlreadyExists``.

        ``content`` reads the same bytes again, for a store that must get them in one request.
        """
        raise self._read_only(url)

    async def find(self, url: str, size: int | None = None) -> Found | None:
        """What has this name. None also if the store will not say: credentials may allow writing only."""
        raise self._read_only(url)

    async def survey(self, folder: str, urls: Sequence[str]) -> Survey | None:
        """Which of ``urls``, all beneath ``folder``, are there. None if ``find`` is the better way, or the only one."""
        return None

    async def delete(self, url: str) -> None:
        """What is not there counts as deleted."""
        raise self._read_only(url)

    def _read_only(self, url: str) -> SourceError:
        return SourceError(f"{redact(url)} cannot be written: the schemes are http, https, file, s3, gs and az.")
