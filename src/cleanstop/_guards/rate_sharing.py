"""This process's side of a shared limit: its calls to the store, and its share for when the store is away."""

from __future__ import annotations

import atexit
import logging
import math
import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from .._core.errors import CleanstopError
from .._core.locks import ProcessLock
from .._core.threads import ThreadCall
from .._core.urls import as_text
from .base import in_event_loop, lock, report
from .rate_state import Limit
from .rate_stores import POLL, FileStore, LimitAnswer, LimitRequest, LimitStore, Unavailable


@dataclass(slots=True)
class Claim:
    """One call's request for units. The thread records the outcome here, where a cancellation cannot lose it."""

    n: float
    waiter: str = field(default_factory=lambda: os.urandom(8).hex())  # empty for a call that will not wait
    queued: bool = False
    taken: bool = False


class SharedLimit:
    def __init__(self, where: object, name: str | None, limit: Limit) -> None:
        self._name = name
        self._store = _open_store(where, name)
        self._limit = limit  # never drawn on: it gives the rate
        self._users = 1.0  # the limiters that share it, when the store last answered
        self._calling = ProcessLock()  # so that no call overtakes a refund or a pause on its way
        self._start()

    def _start(self) -> None:
        self._own = self._limit.resumed(self._limit.capacity, -math.inf, -math.inf)  # follows the store's answers
        self._away_until: float | None = None
        self._census: dict[int, float] = {}  # by process id, since a forked child is one more user
        # What the store is yet to be told:
        self._refund = 0.0
        self._paused_until = -math.inf
        self._taken_alone = 0.0
        self._sending = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy may be on another machine, with another clock, and must not send the same refund again."""
        vars(self).update(state)
        self._start()

    def in_use(self) -> bool:
        return self.available() < self._own.capacity

    def available(self) -> float:
        return self._own.available(time.monotonic())

    def take(self, claim: Claim) -> float:
        """Blocks for one call to the store. Returns 0 if the units were taken, or else when to ask again."""
        wait = self._apply(LimitRequest(claim.n, claim.waiter))
        if wait is None:  # the store is away, so draw on our own share
            with lock:
                wait = self._own.take(claim.n, time.monotonic(), claim.n if claim.queued else 0.0)
                if not wait:
                    self._taken_alone += claim.n
        claim.taken = not wait
        claim.queued = bool(wait and claim.waiter)
        return min(wait, POLL)

    def withdraw(self, claim: Claim) -> None:
        """Blocks. Undo what ``take`` did for a call that was cancelled."""
        with suppress(OSError, CleanstopError):  # the cancellation matters more, and the next call will raise this
            if claim.taken:
                self.adjust(claim.n, 0.0)
            elif claim.queued:
                self._apply(LimitRequest(waiter=claim.waiter))

    def adjust(self, refund: float, pause: float) -> None:
        """Tell the store: in plain code at once, and on an event loop from a thread that nobody waits for."""
        with lock:
            now = time.monotonic()
            self._own.adjust(refund, pause, now)
            self._refund += refund
            self._paused_until = max(self._paused_until, now + pause)
            already_sending = self._sending
            self._sending = True
        if not in_event_loop():
            self._apply(LimitRequest())
        elif not already_sending:
            _unsent.append(self)
            ThreadCall(self.send, urgent=True)

    def send(self) -> None:
        """Blocks. Pass on the refunds and pauses that were made on an event loop."""
        with suppress(OSError, CleanstopError):  # the next call will raise this
            self._apply(LimitRequest())
        with suppress(ValueError):
            _unsent.remove(self)

    def _apply(self, request: LimitRequest) -> float | None:
        """The wait that the store answers with, or None if it is away."""
        with self._calling.get():
            with lock:
                began = time.monotonic()
                self._sending = False
                request = self._with_news(request, began)
            if self._away_until is not None and began < self._away_until:
                return None
            try:
                answer = self._store.apply(self._limit, request)
            except Unavailable as error:
                self._go_alone(error, began)
                return None
            self._follow(answer)
            return answer.wait

    def _with_news(self, request: LimitRequest, now: float) -> LimitRequest:
        """Add what the store is yet to be told. A pause is kept, since sending it twice does no harm."""
        refund = self._refund
        self._refund = 0.0
        if self._taken_alone:
            self._taken_alone = max(0.0, self._taken_alone - refund)
            refund = -min(self._taken_alone, self._own.capacity - self._own.available(now))  # those that still count
        pause = max(0.0, self._paused_until - now)
        return request._replace(refund=refund, pause=pause, census=self._census.get(os.getpid(), -1.0))

    def _go_alone(self, error: Unavailable, began: float) -> None:
        if self._away_until is None:
            with lock:
                own = self._own
                self._own = own.resumed(own.tokens, own.counted_at, own.paused_until, share=1 / self._users)
            message = "rate limit %s is unavailable (%s); this process keeps to its share, 1 in %d, for now"
            report("store_down", message, self._store, error, self._users, level=logging.WARNING, guard=self._name)
        now = time.monotonic()
        self._away_until = now + 1 + 4 * (now - began)  # a store that hangs takes a fifth of the time at most

    def _follow(self, answer: LimitAnswer) -> None:
        if self._away_until is not None:
            self._away_until = None
            report("store_up", "rate limit %s is shared again", self._store, level=logging.INFO, guard=self._name)
        with lock:
            now = time.monotonic()
            paused_until = max(self._own.paused_until, now + answer.paused_for)
            self._own = self._limit.resumed(answer.tokens + self._refund, now, paused_until)
            self._taken_alone = 0.0
            self._users = max(1.0, answer.users)
            self._census = {os.getpid(): answer.census}


_unsent: list[SharedLimit] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unsent.clear)


@atexit.register
def _send_the_rest() -> None:
    for limit in list(_unsent):
        limit.send()


def _open_store(where: object, name: str | None) -> LimitStore:
    where = as_text(where)
    if not isinstance(where, str | os.PathLike):
        raise TypeError(f"shared must be a file's path or a redis:// URL, not {type(where).__name__}")
    text = os.fsdecode(where)
    scheme = re.match(r"(\w[\w+]+):/", text)  # one letter is a Windows drive
    if text and scheme is None:
        return FileStore(text, name or "")
    if scheme is None or scheme[1] not in ("redis", "rediss", "unix"):
        given = f"a {scheme[1]}:// URL" if scheme else "empty"
        raise ValueError(f"shared must be a file's path, or a redis://, rediss:// or unix:// URL, not {given}")
    if not name:
        raise ValueError("name is needed with a Redis URL in shared: limiters of the same name share one limit")
    from .rate_redis import RedisStore

    return RedisStore(text, name)
