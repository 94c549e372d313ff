"""Requests that libcurl's thread starts by itself as others end, so that the loop is woken once for many.

As with a transfer, there is no lock. A request belongs to the side that has popped it from the unsent ones.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ....._core.tasks import Changes
from ...ahead import MOST_BYTES, Ahead
from .transfer import DONE, Transfer


class Queued(Transfer):
    queue: CurlQueue
    sent_at: float | None = None
    has_arrived = False

    def on_progress(self) -> None:
        if self.is_ahead() or self.lines[0][9:12] != b"200":  # as in "HTTP/1.1 200 OK"
            self.queue.is_stopped = True

    def on_end(self, status: int) -> None:
        queue = self.queue
        queue.running -= 1
        if self.outcome == DONE and status == 200 and sum(map(len, self.chunks)) <= MOST_BYTES:
            self.has_arrived = True
            queue.arrived.append(self)
        else:
            queue.is_stopped = True


class CurlQueue:
    """``serve`` has the thread look at it. ``owner`` tells its engine's requests from others."""

    def __init__(self, owner: object, serve: Callable[[CurlQueue], None]) -> None:
        self.limit = 0
        self.is_stopped = False
        self.running = 0  # only the thread changes it
        self.arrived: deque[Any] = deque()
        self.news = Changes()
        self.waiters = 0
        self._owner = owner
        self._serve = serve
        self._unsent: deque[Any] = deque()
        self._wanted = 0

    def add(self, ahead: Any) -> bool:
        if ahead.engine is not self._owner:
            return False
        ahead.queue = self
        self._unsent.append(ahead)
        return True

    async def wait(self, count: int) -> None:
        self._wanted = count
        self._serve(self)
        self.waiters += 1
        try:
            await self.news.until(self.has_news)
        finally:
            self.waiters -= 1

    def has_news(self) -> bool:
        return self.is_stopped or len(self.arrived) >= self._wanted

    def take_arrived(self) -> list[Ahead]:
        return [self.arrived.popleft() for _ in range(len(self.arrived))]

    def close(self) -> list[Ahead]:
        self.is_stopped = True
        self._serve(self)  # so that the thread forgets it
        unsent = []
        with suppress(IndexError):
            while True:
                unsent.append(self._unsent.popleft())
        return unsent

    def next_to_send(self) -> Queued | None:
        """In the thread."""
        if self.is_stopped or self.running >= self.limit:
            return None
        try:
            transfer: Queued = self._unsent.popleft()
        except IndexError:
            return None
        transfer.sent_at = time.monotonic()
        self.running += 1
        return transfer
