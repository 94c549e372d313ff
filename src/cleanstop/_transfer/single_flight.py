"""One download of a thing on a machine: a run locks its key, and others wait while that run shows signs of life.

The locks only save work. Whoever takes them must also be right when two runs go ahead at once.
"""

from __future__ import annotations

import math
import random
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol, Self, TypeVar

import anyio

from .._core import sizes
from .._core.contexts import asynccontextmanager
from .._core.signals import logger
from .._core.tasks import Changes, in_background_after
from .._core.threads import run_io
from .._formats.names import Shape
from .destination import existing
from .destination.folder import Destination
from .fetch import fetch_file
from .progress import FileProgress, current_file
from .report import Result
from .session import CallSession
from .source import Source

T = TypeVar("T")

_SMALL = 256 << 10  # a lock costs much of what fetching such a file does
_ENOUGH_TO_TELL = 32  # small files in a row, after which one of unknown size is taken to be small
_LOOK_EVERY = 0.005  # seconds, for other runs, while small files go without locks
_jitter = random.SystemRandom()  # processes that were seeded alike must not keep colliding


class Lock(Protocol):
    def try_acquire(self) -> bool: ...

    def last_beat(self) -> object:
        """Something that changes while the holder works. None if it is worth trying to acquire."""

    def beat(self) -> None: ...

    def release(self) -> None: ...


@dataclass(slots=True, eq=False)
class _Flight:
    lock: Lock
    blocks: bool  # the lock is a file
    progress: FileProgress
    received: int | None = None
    moved_at: float = 0.0


class Flights:
    """The downloads that one run makes into one destination."""

    def __init__(self, session: CallSession, destination: Destination) -> None:
        self._session = session
        self._destination = destination
        self._locks = destination.locks
        self._keys: set[str] = set()
        self._held: set[_Flight] = set()
        self._changes = Changes()
        self._small_in_a_row = 0
        self._next_look = -math.inf

    @asynccontextmanager
    async def beating(self) -> AsyncIterator[Self]:
        """The heartbeat needs the loop, so it stops when the downloads do."""
        async with in_background_after(sizes.HOLDER_TIMEOUT / 10, self._beat):
            yield self

    async def single_flight(
        self,
        key: str,
        source: Source,
        work: Callable[[], Awaitable[T]],
        *,
        instead: Callable[[], Awaitable[T | None]] | None = None,
        lock: Lock | None = None,
    ) -> T:
        """Await ``work()`` once no other run or task is at work on ``key``. It must then look whether it is needed.

        Args:
            key: What is fetched.
            source: For the log.
            work: The download.
            instead: Asked before a wait for another run. What it finds is returned.
            lock: Another program's lock on that key, in place of ours.
        """
        while key in self._keys:  # the lock does not keep apart two tasks of one run
            await self._changes.wait()
        self._keys.add(key)
        flight = _Flight(lock or self._locks.lock(key), lock is not None or self._locks.uses_files, current_file())
        try:
            if not await self._try_acquire(flight):
                if instead is not None and (found := await instead()) is not None:
                    return found
                await self._wait(flight, key, source)
            return await work()
        finally:
            self._keys.remove(key)
            self._changes.notify()
            self._held.discard(flight)
            if flight.blocks:
                with anyio.CancelScope(shield=True):
                    await self._session.short_io(flight.lock.release)
            else:
                flight.lock.release()

    async def fetch_file(self, source: Source, shape: Shape, *, name: str, resumable: bool = True) -> Result:
        """``fetch_file``, after any other run that is fetching the same file into the same folder."""
        session = self._session
        destination = self._destination
        fetch = partial(fetch_file, session, destination, source, shape, name=name, resumable=resumable)

        async def already_there() -> Result | None:
            """The holder may hang, while a third run has fetched the file."""
            return (await run_io(existing.look, destination, source, shape, destination.shown / shape.name)).skipped

        seems_small = self._small_in_a_row >= _ENOUGH_TO_TELL if source.size is None else source.size <= _SMALL
        if seems_small and self._locks.uses_files:
            result = await fetch()
        elif seems_small and not self._has_company():
            # If it takes long after all, its first heartbeat locks it.
            flight = _Flight(self._locks.lock(shape.name), False, current_file())
            self._held.add(flight)
            try:
                result = await fetch()
            finally:
                self._held.remove(flight)
                flight.lock.release()
        else:
            result = await self.single_flight(shape.name, source, fetch, instead=already_there)
        self._small_in_a_row = self._small_in_a_row + 1 if (result.size or 0) <= _SMALL else 0
        return result

    def _has_company(self) -> bool:
        now = self._session.now()
        if now >= self._next_look:
            self._next_look = now + _LOOK_EVERY
            self._locks.look_for_others()
        return self._locks.others_seen

    async def _try_acquire(self, flight: _Flight) -> bool:
        lock = flight.lock
        acquired = await self._session.short_io(lock.try_acquire) if flight.blocks else lock.try_acquire()
        if acquired:
            self._held.add(flight)
        return acquired

    async def _wait(self, flight: _Flight, key: str, source: Source) -> None:
        """Returns with the lock, or without it once the retry policy's ``timeout`` has passed."""
        logger.info("%s: waiting for another run, which is fetching it", source)
        now = self._session.now
        deadline = now() + self._session.retrier.settings.timeout
        seen = None
        seen_at = now()
        delay = 0.002
        while now() < deadline:
            await anyio.sleep(delay * _jitter.uniform(0.5, 1))
            delay = min(2 * delay, 0.1)
            beat = await self._call(flight, flight.lock.last_beat)
            if beat != seen:
                seen = beat
                seen_at = now()
            elif beat is not None and now() - seen_at > sizes.HOLDER_TIMEOUT * getattr(flight.lock, "patience", 1):
                logger.info("%s: the run that was fetching it hangs, so it is fetched again", source)
                key += "\0"  # all who wait move on to the same new lock, so only one of them downloads
                await self._call(flight, flight.lock.release)
                flight.lock = self._locks.lock(key)
                flight.blocks = self._locks.uses_files
                seen = beat = None
            if beat is None and await self._try_acquire(flight):
                break
        self._destination.forget_partials()

    async def _beat(self) -> None:
        while True:
            for flight in list(self._held):
                received = flight.progress.received_so_far()
                if received is None or received != flight.received:
                    flight.received = received
                    flight.moved_at = self._session.now()
                # Another run's connection may have more luck than a silent one.
                if flight in self._held and self._session.now() - flight.moved_at < 2 * sizes.HOLDER_TIMEOUT:
                    await self._call(flight, flight.lock.beat)
                await self._call(flight, self._locks.look_for_others)
            await anyio.sleep(sizes.HOLDER_TIMEOUT / 10)

    async def _call(self, flight: _Flight, fn: Callable[[], T]) -> T:
        return await run_io(fn) if flight.blocks else fn()
