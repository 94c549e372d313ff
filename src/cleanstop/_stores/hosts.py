"""What is known of a host: whether it answers, how many requests it takes at once, and the waits it announces."""

from __future__ import annotations

import itertools
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeVar

import anyio

from .._core.cancel import now, skipped_waits
from .._core.errors import SourceError
from .._retry.clients import THROTTLING_STATUSES
from .base import TransientError

if TYPE_CHECKING:
    from .._guards.bulkhead import AdaptiveLimit

T = TypeVar("T")

tick = itertools.count(1).__next__  # tells which of two things came first, as no clock can


class Host:
    """A server or a bucket. It has no limit until it first throttles, so a healthy one is never slowed down.

    A request goes between ``acquire`` and ``release``. Never wait for a slot while holding one: the limit may be 1.
    """

    answered = 0  # the tick of its last reply, of any status
    down = False  # a transfer has waited for it in vain, and it has served nothing since
    served = 0  # replies that were not transient errors
    restricted = False  # if not, `start` may stand in for `acquire`
    _running = 0
    _limit: AdaptiveLimit | None = None
    _busy_until = 0.0
    _last_was_throttled = False

    def __init__(self, name: str, longest_wait: float) -> None:
        self.name = name
        self._longest_wait = longest_wait

    async def call(self, request: Callable[[], Awaitable[T]]) -> T:
        """Await ``request()`` once, in a slot, and learn from how it ends."""
        await self.acquire()
        try:
            result = await request()
        except BaseException as error:
            self.release(error)
            raise
        self.record_reply()
        self.release(None)
        return result

    def start(self) -> None:
        """Take a slot of a host that is not ``restricted``."""
        self._running += 1

    async def acquire(self) -> None:
        """Wait until the host may be sent a request, and take a slot."""
        await self.wait()
        if self._limit is not None:
            await self._limit._acquire()
        self._running += 1
        try:
            await self.wait()  # one may have been announced meanwhile
        except BaseException as error:
            self.release(error)
            raise

    def release(self, error: BaseException | None) -> None:
        """Give the slot back, with what the request raised."""
        verdict: bool | None = False
        if error is not None:
            verdict = True if self.record_failure(error) else None
        if verdict and self._limit is None:
            self._limit, self.restricted = self._limit_to_running(), True
        self._running -= 1
        if self._limit is not None:
            self._limit._release(verdict)

    def _limit_to_running(self) -> AdaptiveLimit:
        from .._guards.bulkhead import AdaptiveLimit

        limit = AdaptiveLimit(self._running, max=max(256, self._running), name=self.name)
        for _ in range(self._running):
            limit._slots.try_acquire()
        return limit

    @property
    def has_room(self) -> bool:
        """Would the limit allow one more request?"""
        return self._limit is None or self._running < self._limit.limit

    def record_reply(self) -> None:
        """The host has served a request, or refused it for good."""
        self.answered, self.down, self._last_was_throttled = tick(), False, False
        self.served += 1

    def record_failure(self, error: BaseException) -> bool:
        """Learn from what a request raised. True if that shows too many requests at once."""
        if not isinstance(error, SourceError) or error.status is None:
            return False
        if not isinstance(error, TransientError):
            self.record_reply()
            return False
        self.answered = tick()
        if error.status not in THROTTLING_STATUSES and not error.retry_after:
            return False
        self.hold_off(error.retry_after)
        # Large stores give a stray 503 at any pace. One that is overloaded gives them in a row.
        again, self._last_was_throttled = self._last_was_throttled, True
        return again or error.status == 429

    def hold_off(self, seconds: float) -> None:
        """Send it no request for that long, unless that is more than ``max_retry_after``."""
        if 0 < seconds <= self._longest_wait and skipped_waits() is None:
            self._busy_until, self.restricted = max(self._busy_until, now() + seconds), True

    @property
    def seconds_held_off(self) -> float:
        return max(0.0, self._busy_until - now())

    async def wait(self) -> None:
        """Sleep through the waits that the host has announced."""
        waited_for = 0.0
        while self._busy_until != waited_for and self._busy_until > now():
            waited_for = self._busy_until
            await anyio.sleep_until(waited_for)
