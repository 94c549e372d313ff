"""What runs on the nodes: an actor with one set of connections for all its files, and the ledger of the run's quota."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import anyio
import ray
from ray import cloudpickle

from ..._cache.delivery import fetch_through
from ..._core.contexts import contextmanager
from ..._core.errors import CleanstopError, SpaceError, describe
from ..._core.tasks import Child
from ..._core.threads import run_io, run_to_completion
from ..._disk.quota import Space
from ..._disk.staging import Staged
from ..._temp.api import sweep
from ..._transfer.destination.folder import Destination
from ..._transfer.fetch import fetch_file
from ..._transfer.report import Event, Result
from ..._transfer.session import CallSession
from ..._transfer.source import Source

_NEWS = 0.2  # seconds between a file's batches of events
_LOOKS = 20  # a network filesystem may be slow to show a new name


class Update(NamedTuple):
    """Without the source, which the driver has. A file that was stopped has ``ended`` with no ``result``."""

    events: list[tuple[Any, int, int | None]]
    ended: bool
    result: dict[str, Any] | None = None


class _Job:
    """One file's download. Its task outlives the call that starts it, until ``halt``."""

    def __init__(self, source: Source, download: Callable[[], Awaitable[Result]]) -> None:
        self.events: list[tuple[Any, int, int | None]] = []
        self.result: Result | None = None
        self.ended = anyio.Event()
        self._source = source
        self.child = Child(partial(self._run, download), on_end=self._end)

    async def _run(self, download: Callable[[], Awaitable[Result]]) -> None:
        _job.set(self)
        self.result = await download()

    def _end(self, child: Child[None]) -> None:
        if (error := child.take_error()) is not None:  # only a result reaches the driver
            failure = error if isinstance(error, Exception) else CleanstopError(f"{self._source}: {describe(error)}")
            self.result = Result(self._source, None, "failed", error=failure)
        self.ended.set()


_job: ContextVar[_Job] = ContextVar("job")


def _note(event: Event) -> None:
    events = _job.get().events
    if events and events[-1][0] == event.kind == "progress":
        events.pop()
    events.append((event.kind, event.bytes_done, event.bytes_total))


class Actor:
    def __init__(self) -> None:
        self._jobs: dict[int, _Job] = {}
        self._halted = False
        self._to_close = AsyncExitStack()

    async def open(self, probe: str, packed: bytes, ledger: Any, listening: bool) -> bool:
        """False if ``probe``, which the driver has made in the destination, is not here."""
        for _ in range(_LOOKS):
            if await run_io(os.path.exists, probe):
                break
            await anyio.sleep(_NEWS)
        else:
            return False
        settings, retry, self._steps, placement, cache = cloudpickle.loads(packed)
        self._session = CallSession(replace(settings, on_event=_note if listening else None), retry=retry)
        hook = None if ledger is None else partial(booking, ledger)
        self._folder = Destination(os.path.dirname(probe), placement, around_commit=hook)
        self._fetch: Callable[..., Awaitable[Result]] = partial(fetch_file, self._session)
        if cache is not None:
            cached = await self._to_close.enter_async_context(cache._opened(self._session, placement))
            self._fetch = partial(fetch_through, cached)
        await run_io(self._folder.open)
        return True

    async def start(self, ticket: int, source: Source, name: str) -> Update:
        if self._halted:  # calls may overtake each other
            return Update([], True)
        download = partial(self._fetch, self._folder, source, self._steps.shape(name), name=name)
        self._jobs[ticket] = _Job(source, download)
        return await self.follow(ticket)

    async def follow(self, ticket: int) -> Update:
        """Wait until the file has ended or there are events to tell."""
        job = self._jobs[ticket]
        while True:
            with anyio.move_on_after(_NEWS):
                await job.ended.wait()
            if job.child.done or job.events:
                break
        events, job.events = job.events, []
        if not job.child.done:
            return Update(events, False)
        del self._jobs[ticket]
        return Update(events, True, None if job.result is None else _portable(job.result))

    async def halt(self) -> None:
        """Stop every file, and wait until each has cleaned up."""
        self._halted = True
        children = [job.child for job in self._jobs.values()]
        for child in children:
            child.cancel()
        for child in children:
            await child.wait_out()

    async def close(self) -> set[str]:
        """Returns the folders made here, of which other workers' folders may have kept some from being removed."""
        await self.halt()
        try:
            async with self._to_close:
                await self._session.stores.aclose()
        finally:
            await run_to_completion(self._folder.close, complete=True)
        return self._folder.folders.made


def _portable(result: Result) -> dict[str, Any]:
    error = result.error
    try:
        cloudpickle.loads(cloudpickle.dumps(error))
    except Exception:
        error = error and CleanstopError(f"{result.source}: {describe(error)}")
    plain = ("status", "size", "checksum", "attempts", "notes", "content_type")
    return {name: getattr(result, name) for name in plain} | {"error": error}


def sweep_here(root: str) -> None:
    """Only on its own machine can a process be proved dead."""
    asyncio.run(sweep(root))


class Ledger:
    """An actor. It books by path, so a file that is done again after a worker's loss counts once."""

    def __init__(self, quota: int) -> None:
        self._space = Space(limit=quota)
        self._sizes: dict[str, int] = {}

    def book(self, path: str, size: int) -> SpaceError | None:
        """Returns the refusal, which Ray would wrap if it were raised."""
        try:
            self._space.take(size - self._sizes.get(path, 0), path)
        except SpaceError as error:
            return error
        self._sizes[path] = size
        return None


@contextmanager
def booking(ledger: Any, path: str, size: int, staged: Staged) -> Iterator[None]:
    """A worker's commit hook."""
    if refusal := ray.get(ledger.book.remote(path, size)):
        raise refusal
    try:
        yield
    finally:
        if not staged.committed:
            ray.get(ledger.book.remote(path, 0))
