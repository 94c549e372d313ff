"""What a shared limit asks of the file or the Redis server that holds it."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from ..._core.errors import CleanstopError
from .sliding_window import Limit

VERSION = 2
TIMEOUT = 1.0  # for the file's lock, and for each answer from Redis
POLL = 0.25  # a waiter asks this often, to keep its place and to learn of refunds
LEASE = 2.0  # a waiter that has not asked for this long loses its place
RULE_LEASE = 10.0  # a limit that has not been used for this long may be given another rate
CENSUS = 60.0  # the limiters that use a limit are counted afresh this often


class Request(NamedTuple):
    """One atomic step: apply ``refund`` and ``pause``, then try to take ``n`` units, unless that is negative.

    If they are not there, a ``waiter`` joins the queue or keeps its place. Otherwise it leaves the queue.
    """

    n: float = -1.0
    waiter: str = ""
    refund: float = 0.0
    pause: float = 0.0
    census: float = -1.0  # the last that counted this limiter


class Answer(NamedTuple):
    wait: float  # 0 if the units were taken
    tokens: float
    paused_for: float
    census: float  # when the current one began
    users: float  # the limiters in that census, or in the one before if it had more


class Unavailable(Exception):
    """The store is away or busy, and may come back."""


class Store(Protocol):
    def apply(self, limit: Limit, request: Request) -> Answer:
        """Blocks. Raises ``Unavailable``, or another error if the store is set up wrongly."""


def other_rule(store: object, held: str, limit: Limit) -> CleanstopError:
    return CleanstopError(
        f"{store} is in use with a limit of {held}, but this limiter has {limit}. Give them the same rate, per and "
        f"burst. To change a limit, use a new name, or stop the limiters with the old one and wait {RULE_LEASE:g} s"
    )


def other_version(store: object, version: str) -> CleanstopError:
    return CleanstopError(
        f"{store} holds a rate limit of format version {version}, and this cleanstop knows only 1 to {VERSION}. "
        "Upgrade cleanstop, or share the limit elsewhere"
    )
