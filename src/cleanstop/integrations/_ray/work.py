"""Ingestion whose downloads are calls on actors."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Awaitable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import count, cycle, islice
from pathlib import Path
from typing import Any

import anyio

from ..._cache.api import checked_cache
from ..._core import units
from ..._core.cancel import native_task
from ..._core.contexts import asynccontextmanager
from ..._core.errors import CleanstopError, describe, requiring
from ..._core.threads import run_io
from ..._core.urls import scheme_of
from ..._datasets.ingestion import Fetch, ingesting_work
from ..._disk.target import StrPath
from ..._formats.names import Shape
from ..._transfer.destination.folder import Destination
from ..._transfer.planning.items import Sources
from ..._transfer.progress import Reported, current_file
from ..._transfer.report import Event, Result
from ..._transfer.session import CallSession
from ..._transfer.settings import Placement, SessionSettings, Steps
from ..._transfer.source import Source
from ..._transfer.transfers import Run, Transfers, transferring

with requiring("ray"):
    from ray import cloudpickle
    from ray.exceptions import RayError

    from .actor import Update
    from .crew import WorkerPool, nodes_at


@asynccontextmanager
async def spreading(
    sources: Sources,
    dest: StrPath,
    marker: str | None,
    keywords: Mapping[str, Any],
    address: str | None,
    workers: int | None,
) -> AsyncIterator[Run]:
    """Takes the keywords of ``ingest``."""
    settings = SessionSettings.pick(keywords)
    steps = Steps.pick(keywords)
    placement = Placement.pick(keywords)
    cache = checked_cache(keywords.get("cache"))
    if native_task() is None:
        raise RuntimeError("Ray works on asyncio only, not on trio")
    if workers is not None:
        units.count(workers, "workers")
    if settings.client is not None:
        raise ValueError("client cannot go to Ray's workers, as its connections are this process's. Give headers")
    if placement.all_or_nothing:
        raise ValueError("all_or_nothing cannot be kept on Ray: a worker that is cut off may still write. Leave it out")

    @asynccontextmanager
    async def on_workers(destination: Destination, transfers: Transfers) -> AsyncIterator[Fetch]:
        session = transfers.session
        rate = None if settings.max_rate is None else max(1, int(settings.max_rate) // len(nodes))
        theirs = replace(settings, max_rate=rate, retry=None, progress=False, on_event=None)
        packed = await _pack(theirs, session.retrier.settings, steps, placement, cache)
        cwd = await run_io(os.getcwd)
        crew = WorkerPool(nodes, settings.concurrency, placement.quota)
        tickets = count()

        def fetch(source: Source, shape: Shape, name: str) -> Awaitable[Result]:
            call = next(tickets), _anchored(source, cwd), name
            return _Remote(session, crew, source, destination.shown / shape.name, call).run()

        async with destination.opened(transfers.report):
            try:
                await crew.open(destination.root, packed, listening=session.listening or settings.progress)
                yield fetch
            finally:
                with anyio.CancelScope(shield=True):
                    destination.folders.made |= await crew.close(destination.root)

    # This checks the arguments, before a cluster is looked for.
    work = ingesting_work(sources, dest, marker, keywords, keeps_all=True, elsewhere=on_workers)
    nodes = await nodes_at(address)
    nodes = list(islice(cycle(nodes), workers or len(nodes)))
    whole = replace(settings, concurrency=settings.concurrency * len(nodes))
    async with transferring(work, whole, keywords.get("errors", "raise"), placement, steps) as run:
        yield run


async def _pack(*parts: object) -> bytes:
    try:
        packed: bytes = await run_io(cloudpickle.dumps, parts)
    except Exception as error:
        raise TypeError(
            f"retry, headers, transform and store_options go to the workers, so they must pickle: {describe(error)}"
        ) from error
    return packed


def _anchored(source: Source, cwd: str) -> Source:
    """Workers have a working folder of their own."""
    if source._stream is not None:
        return source
    url, *mirrors = (at if scheme_of(at) else os.path.join(cwd, at) for at in (source.url, *source.mirrors))
    return source._replace(url=url, mirrors=tuple(mirrors))


class _Remote:
    """One file, on one worker after another until one lives to see its end."""

    def __init__(
        self, session: CallSession, crew: WorkerPool, source: Source, path: Path, call: tuple[int, Source, str]
    ) -> None:
        self.result: Result | None = None
        self._session = session
        self._crew = crew
        self._source = source
        self._path = path
        self._call = call

    async def run(self) -> Result:
        """As ``copy``, it returns a failure, and the result of a commit that a cancellation has followed."""
        try:
            while self.result is None:
                async with self._crew.free_worker() as worker:
                    if worker is None:
                        self._session.stop(
                            CleanstopError("Every Ray worker was lost. Run it again to fetch what is missing.")
                        )
                        await anyio.sleep_forever()
                    else:
                        await self._run_on(worker.actor)
                        if self.result is None:  # its worker was halted, which happens only as the run is cancelled
                            await anyio.sleep_forever()
        except Exception as error:  # such as a source that does not pickle
            return Result(self._source, self._path, "failed", error=error)
        except anyio.get_cancelled_exc_class():
            if self.result is None:
                raise
        return self.result

    async def _run_on(self, actor: Any) -> None:
        ticket, ended = self._call[0], False
        pending = actor.start.remote(*self._call)
        try:
            while not ended:
                reply = await pending
                pending = None if (ended := self._take(reply)) else actor.follow.remote(ticket)
                for kind, done, total in reply.events:
                    current_file().counts = Reported(done, total)
                    self._session.tally.retries += kind == "retry"
                    await self._session.emit(Event(kind, self._source, done, total))
        except anyio.get_cancelled_exc_class():
            # A file is cancelled only with its whole run. The reply still counts: it may tell of a commit.
            with anyio.CancelScope(shield=True), suppress(RayError):
                if pending is not None:
                    await actor.halt.remote()
                    if not self._take(await pending):
                        self._take(await actor.follow.remote(ticket))
            raise

    def _take(self, reply: Update) -> bool:
        if reply.result is not None:
            self.result = Result(self._source, self._path, **reply.result)
        return reply.ended
