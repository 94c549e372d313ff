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

from ..._core import units
from ..._core.cancel import native_task
from ..._core.contexts import asynccontextmanager
from ..._core.errors import CleanstopError, describe, requiring
from ..._core.threads import run_io
from ..._core.urls import scheme_of
from ..._datasets.ending import Ending
from ..._datasets.index import IndexGate
from ..._datasets.ingestion import fill
from ..._disk.target import StrPath
from ..._transfer.destination.folder import Destination
from ..._transfer.planning.items import Item, Sources
from ..._transfer.planning.plan import Plan
from ..._transfer.progress import Reported, current_file
from ..._transfer.report import Event, Result
from ..._transfer.session import Session
from ..._transfer.settings import Choice, Placement, SessionSettings, Steps
from ..._transfer.source import Source
from ..._transfer.transfers import Run, Transfers, transferring

with requiring("ray"):
    from ray import cloudpickle
    from ray.exceptions import RayError

    from .actor import Update
    from .crew import WorkerPool, nodes_at


@asynccontextmanager
async def spreading(
    sources: Sources, dest: StrPath, keywords: Mapping[str, Any], address: str | None, workers: int | None
) -> AsyncIterator[Run]:
    """Takes the keywords of ``ingest``."""
    settings = SessionSettings.pick(keywords)
    choice = Choice.pick(keywords)
    steps = Steps.pick(keywords)
    placement = Placement.pick(keywords)
    if native_task() is None:
        raise RuntimeError("Ray works on asyncio only, not on trio")
    if workers is not None:
        units.count(workers, "workers")
    destination = Destination(dest, placement)  # it is checked before a cluster is looked for
    plan = Plan(sources, choice, steps, destination)
    ending = Ending(destination, keywords)
    await ending.check()
    nodes = await nodes_at(address)
    nodes = list(islice(cycle(nodes), workers or len(nodes)))
    rate = None if settings.max_rate is None else max(1, int(settings.max_rate) // len(nodes))
    theirs = replace(settings, max_rate=rate, retry=None, progress=False, on_event=None)
    crew = WorkerPool(nodes, settings.concurrency, placement.quota)
    tickets = count()

    async def work(transfers: Transfers) -> None:
        session = transfers.session
        packed = await _pack(theirs, session.retrier.settings, steps, placement)
        cwd = await run_io(os.getcwd)

        def handle(item: Item) -> Awaitable[Result]:
            assert item.name is not None
            call = next(tickets), _anchored(item.source, cwd), item.name
            return _Remote(session, crew, item.source, destination.shown / steps.shape(item.name).name, call).run()

        async with destination.opened(transfers.report):
            try:
                await crew.open(destination.root, packed, listening=session.listening or settings.progress)
                await fill(transfers, destination, plan.batches(session), handle, IndexGate(destination, choice, steps))
                await ending.run(transfers, plan)
            finally:
                with anyio.CancelScope(shield=True):
                    destination.folders.made |= await crew.close(destination.root)

    whole = replace(settings, concurrency=settings.concurrency * len(nodes))
    async with transferring(work, whole, choice.errors, placement, steps) as run:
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
        self, session: Session, crew: WorkerPool, source: Source, path: Path, call: tuple[int, Source, str]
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
