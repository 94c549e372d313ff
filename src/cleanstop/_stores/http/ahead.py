"""Requests that are sent before any task waits for them, so that many small files need only one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from ..base import Reader
from .engines.base import Request, Response

MOST_BYTES = 64 << 10
"""Of a reply that counts as small."""

ENCODING_HEADERS = frozenset({"content-encoding", "x-goog-stored-content-encoding"})
"""With one of these, a reader may decode in a thread, or ask again."""


class Ahead(Protocol):
    """A GET that a ``Queue`` may send."""

    request: Request
    sent_at: float | None  # by ``time.monotonic``
    has_arrived: bool  # with status 200, whole and small

    def new_queue(self) -> Queue:
        """For the requests of its engine."""

    def is_plain(self) -> bool:
        """Once it has arrived: can a reader open the reply with no wait, and does it change no later request?"""

    async def response(self) -> Response:
        """As the engine's ``send`` gives it. One that has arrived can be had again."""

    async def aclose(self) -> None:
        """Close its connection unless the reply was read, even when cancelled. Twice is harmless."""


class Queue(Protocol):
    """Sends its requests in order, ``limit`` at a time. It stops at the first reply that does not just arrive."""

    limit: int
    is_stopped: bool

    def add(self, ahead: Ahead) -> bool:
        """False if that is another engine's."""

    async def wait(self, count: int) -> None:
        """Send, until ``count`` replies have arrived, or all, or it has stopped."""

    def take_arrived(self) -> Sequence[Ahead]: ...

    def close(self) -> Sequence[Ahead]:
        """Send no more. Returns the requests that were not sent; the others go on."""


class QueuingEngine:
    def unsent(self, request: Request) -> Ahead | None:
        """None if sending it would take a wait, as for a host's address."""
        raise NotImplementedError


class AsksAhead(Reader):
    """A reader whose first request can be sent ahead."""

    ahead: Ahead | None = None  # the next ``open`` takes this reply, in place of a request

    async def first_request(self) -> Ahead | None:
        """That of ``open(0, None, None)``, unsent. None if it may yet depend on other replies, or on a hook."""
        raise NotImplementedError

    def _take_ahead(self) -> Ahead | None:
        ahead = self.ahead
        self.ahead = None
        return ahead
