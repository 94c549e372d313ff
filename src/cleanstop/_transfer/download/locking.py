"""One download on a machine: a run locks the name that it fetches, and others wait while it shows signs of life."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import TypeVar

import anyio

from ..._core import sizes
from ..._core.signals import logger
from ..._core.threads import run_io, run_to_completion
from ..._disk.name_locks import NameLocks
from ..._formats.names import Shape
from ..context import Context
from ..copy.state import DownloadState
from ..destination import existing
from ..destination.folder import Destination
from ..monitoring.heartbeat import Heartbeat
from ..report import Result
from .file import FileDownload

T = TypeVar("T")

_SMALL = 256 << 10  # a lock file costs about as much as fetching such a file
_ENOUGH_TO_TELL = 32  # small files in a row, after which one of unknown size is taken to be small
_jitter = random.SystemRandom()  # processes that were seeded alike must not keep colliding


class DownloadLock:
    """The right to download ``name``. Acquire it inside a ``try`` whose ``finally`` releases it.

    ``progress`` gives the bytes received, or None once no more are awaited.
    """

    _received: int | None = None
    _moved_at = 0.0

    def __init__(self, locks: NameLocks, name: str, heartbeat: Heartbeat, progress: Callable[[], int | None]) -> None:
        self._locks, self._name, self._heartbeat, self._progress = locks, name, heartbeat, progress
        self._lock = locks.lock(name)

    async def try_acquire(self) -> bool:
        acquire = self._lock.try_acquire
        acquired = await run_io(acquire) if self._locks.uses_files else acquire()
        if acquired:
            self._heartbeat.locks.add(self)
        return acquired

    async def wait(self, what: object, timeout: float) -> None:
        """After ``try_acquire`` has failed. Returns with the lock, or without it after ``timeout`` seconds."""
        logger.info("%s: waiting for another run, which is fetching it", what)
        seen, seen_at, delay = None, anyio.current_time(), 0.002
        deadline = seen_at + timeout
        while anyio.current_time() < deadline:
            await anyio.sleep(delay * _jitter.uniform(0.5, 1))
            delay = min(2 * delay, 0.1)
            beat = await self._call(self._lock.last_beat)
            if beat != seen:
                seen, seen_at = beat, anyio.current_time()
            elif beat is not None and anyio.current_time() - seen_at > sizes.HOLDER_TIMEOUT:
                logger.info("%s: the run that was fetching it hangs, so it is fetched again", what)
                self._name += "\0"  # all who wait move on to the same new lock, so only one of them downloads
                self._lock, seen, beat = self._locks.lock(self._name), None, None
            if beat is None and await self.try_acquire():
                return

    async def beat(self) -> None:
        received, now = self._progress(), anyio.current_time()
        if received is None or received != self._received:
            self._received, self._moved_at = received, now
        if now - self._moved_at < 2 * sizes.HOLDER_TIMEOUT:  # another connection may have more luck than a silent one
            await self._call(self._lock.beat)
        await self._call(self._locks.look_for_others)

    async def release(self) -> None:
        self._heartbeat.locks.discard(self)
        if self._locks.uses_files:
            await run_to_completion(self._lock.release)
        else:
            self._lock.release()

    async def _call(self, fn: Callable[[], T]) -> T:
        return await run_io(fn) if self._locks.uses_files else fn()


class LockedDownload:
    """A ``FileDownload`` that waits for any other run that is fetching the same file into the same folder."""

    result: Result | None = None

    def __init__(self, context: Context, destination: Destination, download: FileDownload, shape: Shape) -> None:
        self._context, self._destination, self._download, self._shape = context, destination, download, shape

    @property
    def state(self) -> DownloadState | None:
        return self._download.state

    @property
    def resumed(self) -> int:
        return self._download.resumed

    async def run(self) -> None:
        download, locks = self._download, self._destination.locks
        lock = DownloadLock(locks, self._shape.name, self._context.heartbeat, download.progress)
        try:
            if (locks.uses_files and self._seems_small()) or await lock.try_acquire() or await self._wait(lock):
                await download.run()
        finally:
            self.result = self.result or download.result
            if locks.uses_files and self.result is not None:
                locks.small_in_a_row = locks.small_in_a_row + 1 if (self.result.size or 0) <= _SMALL else 0
            await lock.release()

    def _seems_small(self) -> bool:
        size = self._download.source.size
        return self._destination.locks.small_in_a_row >= _ENOUGH_TO_TELL if size is None else size <= _SMALL

    async def _wait(self, lock: DownloadLock) -> bool:
        """False if there is nothing to wait for, as when the holder hangs and a third run has fetched the file."""
        destination, source, shape = self._destination, self._download.source, self._shape
        shown = destination.shown / shape.name
        try:
            self.result = (await run_io(existing.look, destination, source, shape, False, shown)).skipped
        except Exception as error:
            self.result = Result(source, shown, "failed", attempts=1, error=error)
        if self.result is None:
            await lock.wait(source, self._context.settings.timeout)
        return self.result is None
