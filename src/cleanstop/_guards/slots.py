"""A semaphore that serves waiters in order, belongs to no loop, and never loses a slot to a cancellation."""

from __future__ import annotations

from collections import OrderedDict

import anyio


class Slots:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.taken = 0
        self._waiters: OrderedDict[anyio.Event, None] = OrderedDict()

    @property
    def waiting(self) -> int:
        return len(self._waiters)

    async def acquire(self) -> None:
        """Does not yield to the loop if a slot is free."""
        if self.taken < self.limit:
            self.taken += 1
            return
        self._waiters[turn := anyio.Event()] = None
        try:
            await turn.wait()
            await anyio.lowlevel.checkpoint_if_cancelled()
        except BaseException:
            if turn.is_set():  # the slot came with the cancellation
                self.release()
            else:
                del self._waiters[turn]
            raise

    def release(self) -> None:
        if self._waiters:
            self._waiters.popitem(last=False)[0].set()  # handed over, so that no newcomer gets in between
        else:
            self.taken -= 1
