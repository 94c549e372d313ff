"""What a shared limit asks of the file or the Redis server that holds it."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from ..._core.errors import CleanstopError

VERSION = 1
TIMEOUT = 1.0  # for the file's lock, and for each answer from Redis
POLL = 0.25  # a waiter asks this often, to keep its place and to learn of refunds
LEASE = 2.0  # a waiter that has not asked for this long loses its place


class Request(NamedTuple):
    """One atomic step: apply ``refund`` and ``pause``, then try to take ``n`` units, unless that is negative.

    If they are not there, a ``waiter`` joins the queue or keeps its place. Otherwise it leaves the queue.
    """

    n: float = -1.0
    waiter: str = ""
    refund: float = 0.0
    pause: float = 0.0


class Answer(NamedTuple):
    wait: float  # 0 if the units were taken
    tokens: float
    paused_for: float


class Unavailable(Exception):
    """The store is away or busy, and may come back."""


class Store(Protocol):
    def apply(self, request: Request) -> Answer:
        """Blocks. Raises ``Unavailable``, or another error if the store is set up wrongly."""


def other_version(store: object, version: str) -> CleanstopError:
    return CleanstopError(
        f"{store} holds a rate limit of format version {version}, and this cleanstop knows only {VERSION}. "
        "Upgrade cleanstop, or share the limit elsewhere"
    )
