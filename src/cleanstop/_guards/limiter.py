"""``RateLimiter``: a sliding window, or a token bucket.

Waiters line up for one turn. Only the one that has it watches the limit, or asks a shared limit's store.
"""

from __future__ import annotations

import asyncio
import math
import os
from dataclasses import dataclass
from typing import Any

import anyio

from .._core import threads, units
from .._core.cancel import clock, stop_if_cancelled
from .._core.threads import run_to_completion
from .base import NOT_RUN, Guard, Leave, lock
from .rate_sharing import Claim, SharedLimit
from .rate_state import Limit, SlidingWindow, TokenBucket
from .slots import Slots

_POLL_SECONDS = 0.05  # how soon plain code that waits notices a refund


@dataclass(frozen=True, slots=True)
class RateLimiterStatistics:
    """A snapshot of a ``RateLimiter``.

    Attributes:
        available: The units that could be taken now.
        waiting: The calls that are waiting for units.
        acquired: The units taken so far, less those refunded.
    """

    available: float
    waiting: int
    acquired: float


class RateLimiter(Guard):
    """A guard that lets at most ``rate`` units through in any ``per`` seconds. The first ``rate`` go at once.

    As a decorator, ``async with`` or ``with``, it takes one unit. Any threads and loops may share it. Waiters are
    served in order, and a cancelled wait takes nothing.

    Args:
        rate: How many units may be taken in ``per``.
        per: Seconds, or a ``timedelta``.
        burst: Makes it a token bucket, which holds so many units, starts full and refills steadily. That spaces calls
            out evenly, and lets up to ``burst + rate`` through in ``per``.
        shared: A file's path, to share the limit with this machine's processes, or a ``redis://`` URL. While Redis is
            down, each process logs a warning and keeps to its last share of the limit.
        name: Its name in logs. Limiters with the same ``shared`` and ``name`` share one limit. Redis needs one.

    Raises:
        TypeError, ValueError: An argument is not valid.
        ImportError: ``shared`` is a Redis URL, and the ``redis`` extra is not installed.

    Examples:
        ```python
        @RateLimiter(500, per=60, shared="api.limit")
        async def fetch(url): ...
        ```
    """

    def __init__(
        self,
        rate: float,
        per: units.Duration = 1.0,
        *,
        burst: float | None = None,
        shared: str | os.PathLike[str] | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name)
        rate = units.positive(units.number(rate, "rate"), "rate")
        per = units.positive(units.seconds(per, "per"), "per")
        each_second = units.positive(rate / per, "rate / per")
        self._limit: Limit
        if burst is None:
            self._limit = SlidingWindow(rate, per)
        else:
            burst = units.positive(units.number(burst, "burst"), "burst")
            self._limit = TokenBucket(each_second, burst, tokens=burst)
        self._shared = None if shared is None else SharedLimit(shared, name, self._limit)
        self._acquired = 0.0
        self._turn = Slots(1)
        self._wanted = 0.0  # by the waiter that has the turn
        self._refunded: Slots | None = None  # it waits for a slot of this, which a refund adds

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_wanted": 0.0, "_refunded": None}  # nobody waits on a copy

    async def acquire(self, n: float = 1) -> None:
        """Wait for ``n`` units. A cancelled wait takes none.

        Args:
            n: How many. More than the limit holds waits for as long as the rest takes at ``rate``.

        Raises:
            CleanstopError, OSError: The ``shared`` store is set up wrongly, or is in use with another rate.
        """
        n = _amount(n)
        await stop_if_cancelled()
        if not self._take_now(n):
            await self._wait_for(n)

    def acquire_sync(self, n: float = 1) -> None:
        """The blocking form of ``acquire``, which explains the parameters.

        Ctrl-C, or cancelling the task that waits for this thread, ends the wait and takes no units.
        """
        n = _amount(n)
        if self._take_now(n):
            return
        release = self._turn.hold_blocking()
        try:
            self._wanted = 0.0
            if self._shared is not None:
                self._ask_blocking(self._shared, Claim(n))
            else:
                while wait := self._take_in_turn(n):
                    threads.pause(min(wait, _POLL_SECONDS))
        finally:
            release(None)

    def try_acquire(self, n: float = 1) -> bool:
        """Take ``n`` units without waiting, if they are available and no waiting call needs them.

        With ``shared``, this blocks until the store answers. On an event loop, use ``try_acquire_async``.

        Args:
            n: How many units.

        Returns:
            Whether it took them.

        Raises:
            CleanstopError, OSError: The ``shared`` store is set up wrongly, or is in use with another rate.
        """
        n = _amount(n)
        return self._take_now(n) if self._shared is None else self._ask_blocking(self._shared, Claim(n, waiter=""))

    async def try_acquire_async(self, n: float = 1) -> bool:
        """The async form of ``try_acquire``, which explains the parameters.

        It asks a ``shared`` store from a thread, so the event loop is not blocked. If cancelled, it takes no units.
        """
        n = _amount(n)
        await stop_if_cancelled()
        return self._take_now(n) if self._shared is None else await self._ask(self._shared, Claim(n, waiter=""))

    def refund(self, n: float) -> None:
        """Give back ``n`` units that were not used. They are free for the next call, but never raise the limit.

        On an event loop, a ``shared`` store is told from a thread, and this returns at once.

        Args:
            n: How many units.
        """
        self._adjust(_amount(n), 0.0)

    def pause(self, seconds: units.Duration) -> None:
        """Let no call through for a while, such as after an HTTP 429. Calls that are already waiting are held too.

        Units keep coming back meanwhile. On an event loop, a ``shared`` store is updated from a thread, and this
        returns at once.

        Args:
            seconds: How long, in seconds or as a ``timedelta``. It never shortens an earlier pause.

        Raises:
            ValueError: ``seconds`` is negative or infinite.
        """
        seconds = units.seconds(seconds, "seconds")
        if seconds == math.inf:
            raise ValueError("seconds must be finite")
        self._adjust(0.0, seconds)

    def statistics(self) -> RateLimiterStatistics:
        """Return a snapshot. With ``shared``, only this limiter's calls are counted, and the store is not asked."""
        with lock:
            self._turn.forget_closed_loops()
            available = self._limit.available(clock()) if self._shared is None else self._shared.available()
            return RateLimiterStatistics(available, self._turn.taken + self._turn.waiting, self._acquired)

    def _adjust(self, refund: float, pause: float) -> None:
        with lock:
            self._acquired = max(0.0, self._acquired - refund)
            if self._shared is None:
                self._limit.adjust(refund, pause, clock(), self._wanted if self._turn.taken else 0.0)
                if refund and self._refunded is not None:
                    self._refunded.resize(1)
                return
        self._shared.adjust(refund, pause)

    def _take_now(self, n: float) -> bool:
        with lock:
            if self._turn.taken and self._has_waiters():  # a newcomer must not pass them
                return False
            if self._shared is not None:  # only the store can say
                return False
            if self._limit.take(n, clock()):  # the seconds to wait
                return False
            self._acquired += n
            return True

    def _has_waiters(self) -> bool:
        self._turn.forget_closed_loops()
        return self._turn.taken > 0

    def _take_in_turn(self, n: float) -> float:
        """Returns 0 if the units were taken, or else the seconds to wait."""
        with lock:
            wait = self._limit.take(n, clock(), self._wanted)
            if wait:
                self._wanted = n
            else:
                self._acquired += n
            return wait

    async def _wait_for(self, n: float) -> None:
        release = await self._turn.hold()
        try:
            self._wanted = 0.0
            if self._shared is not None:
                await self._ask(self._shared, Claim(n))
                return
            while True:
                self._refunded = refunded = Slots(0)
                wait = self._take_in_turn(n)
                if not wait:
                    return
                with anyio.move_on_after(wait):
                    await refunded.acquire()
                await stop_if_cancelled()
        finally:
            release(None)

    async def _ask(self, shared: SharedLimit, claim: Claim) -> bool:
        try:
            while (wait := await run_to_completion(shared.take, claim)) and claim.waiter:
                await anyio.sleep(wait)
            await stop_if_cancelled()
        except GeneratorExit:
            raise
        except BaseException:
            await run_to_completion(shared.withdraw, claim)
            raise
        return self._count(claim)

    def _ask_blocking(self, shared: SharedLimit, claim: Claim) -> bool:
        try:
            while (wait := shared.take(claim)) and claim.waiter:
                threads.pause(wait)
            threads.check_cancelled()
        except BaseException:
            shared.withdraw(claim)
            raise
        return self._count(claim)

    def _count(self, claim: Claim) -> bool:
        if claim.taken:
            with lock:
                self._acquired += claim.n
        return claim.taken

    def _try_enter(self, loop: asyncio.AbstractEventLoop | None) -> Leave | None:
        return self._leave if self._take_now(1.0) else None

    async def _enter(self) -> Leave:
        await self._wait_for(1.0)
        return self._leave

    def _enter_blocking(self) -> Leave:
        self.acquire_sync()
        return self._leave

    def _leave(self, error: BaseException | None) -> None:
        if error is NOT_RUN:
            self.refund(1)

    def _in_use(self) -> bool:
        if self._has_waiters():
            return True
        if self._shared is not None:
            return self._shared.in_use()
        return self._limit.available(clock()) < self._limit.capacity


def _amount(n: float) -> float:
    if type(n) in (int, float) and 0 <= n < math.inf:  # the full check costs more than the rest of a call
        return n
    n = units.number(n, "n")
    if n == math.inf:
        raise ValueError("n must be finite")
    return n
