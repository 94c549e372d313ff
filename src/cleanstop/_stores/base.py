"""What every store offers, and the rule for when two replies are of one version."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Literal, Protocol, TypeVar

from .._core.errors import SourceError

T = TypeVar("T")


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
    disposition: str | None = field(default=None, compare=False)  # its Content-Disposition, unparsed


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
    content: bytes | None = None  # all that ``read`` will give, if that is in memory already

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


class Backend(Protocol):
    """One file in one place."""

    label: str  # safe to show
    host: str | None  # for those on the network, which may stall

    async def open(self, start: int, end: int | None, held: Version | None) -> Body:
        """Ask for a range of ``held``, or with None for the whole current file. The reply may differ in both.

        If ``held.cached``, ask for the whole current file. A store that can tell that it is still ``held`` returns
        ``NotModified(held)``.
        """


class AlreadyExists(Exception):
    """The store refused a put that was not to overwrite, since something has that name."""


Watch = Callable[[int], None]
"""Told of bytes as they move, so that a stall can be noticed."""


class Retry(Protocol):
    def __call__(self, request: Callable[[Watch], Awaitable[T]], *, watched: bool = True) -> Awaitable[T]:
        """Retry one request, within its host's limit. If ``watched``, it fails when too few bytes move."""


class Payload(Protocol):
    size: int
    checksum: str
    retry: Retry

    async def open(self) -> Body:
        """Its bytes from the start. Reading raises before the last of them if they are not what was hashed."""


class UploadBackend(Protocol):
    label: str
    host: str
    stored: bool  # set as soon as the store has accepted it, since a cancellation may follow
    retries_requests: bool  # `put` sends each through the payload's `retry`; if not, `put` is itself one request

    async def look(self, size: int, watch: Watch) -> tuple[bool, str | None]:
        """Whether something is there, and its SHA-256 if that can be known and it has this ``size``."""

    async def put(self, payload: Payload, *, overwrite: bool) -> None:
        """Unless ``overwrite``, the request itself has the condition, and ``AlreadyExists`` says that it failed."""

    async def remove(self) -> None:
        """What is not there counts as removed."""
