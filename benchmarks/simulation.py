"""What the simulations share: an asyncio loop on a virtual clock, random arrivals, and a model of a service."""

from __future__ import annotations

import asyncio
import heapq
import math
import random
import selectors
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from typing import Any


class _Clock(selectors.SelectSelector):
    """Where the loop would wait for its next timer, jump to it."""

    moment = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout is None:
            raise RuntimeError("the simulation is stuck: every task is waiting, and no timer is set")
        self.moment += timeout
        return []


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._virtual = _Clock()
        super().__init__(self._virtual)

    def time(self) -> float:
        return self._virtual.moment


def now() -> float:
    return asyncio.get_running_loop().time()


def run(main: Coroutine[Any, Any, None]) -> None:
    with asyncio.Runner(loop_factory=_Loop) as runner:
        runner.run(main)


def drive(call: Callable[[], Coroutine[Any, Any, None]], *, rate: float, seconds: float, seed: int) -> None:
    """Start ``rate`` calls a second at random, however slowly earlier ones go, and wait for them all."""

    async def arrivals() -> None:
        gaps = random.Random(f"arrivals {seed}")
        async with asyncio.TaskGroup() as group:
            while now() + (gap := gaps.expovariate(rate)) < seconds:
                await asyncio.sleep(gap)
                group.create_task(call())

    run(arrivals())


class Service:
    """Workers behind one queue. An accepted request takes its turn and its time even if the caller has left."""

    def __init__(self, workers: int, queue: float = math.inf, pause: tuple[float, float] = (0, 0)) -> None:
        self._free_at = [0.0] * workers
        self._turns: deque[float] = deque()  # when each queued request will start
        self._queue = queue
        self._pause = pause  # from when until when no work starts

    async def request(self, work: float) -> None:
        """Return once a worker has spent ``work`` seconds on it. A full queue refuses at once."""
        moment = now()
        while self._turns and self._turns[0] <= moment:
            self._turns.popleft()
        if len(self._turns) >= self._queue:
            raise ConnectionRefusedError("the queue is full")
        start = max(moment, self._free_at[0])
        if self._pause[0] <= start < self._pause[1]:
            start = self._pause[1]
        self._turns.append(start)
        heapq.heapreplace(self._free_at, start + work)
        await asyncio.sleep(start + work - moment)


def percentile(values: Sequence[float], percent: float) -> float:
    """By nearest rank."""
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]
