"""Ingestion as the work of a run whose transfers are calls on actors."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator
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
from ..._disk.target import StrPath, local_path
from ..._transfer.context import Context
from ..._transfer.download.work import Ingestion
from ..._transfer.options import Options
from ..._transfer.planning import names
from ..._transfer.planning.items import Item, Sources
from ..._transfer.report import Event, Result
from ..._transfer.run import Run, Task, running
from ..._transfer.source import Source

with requiring("ray"):
    from ray import cloudpickle
    from ray.exceptions import RayError

    from .actor import Update
    from .cluster import nodes_at
    from .crew import WorkerPool


@asynccontextmanager
async def spreading(
    sources: Sources, dest: StrPath, options: Options, address: str | None, workers: int | None, *, paced: bool
) -> AsyncIterator[Run]:
    if native_task() is None:
        raise RuntimeError("Ray works on asyncio only, not on trio")
    if workers is not None:
        units.count(workers, "workers")
    local_path(dest, "dest")  # before a cluster is looked for
    nodes = await nodes_at(address)
    nodes = list(islice(cycle(nodes), workers or len(nodes)))
    whole = replace(options, concurrency=options.concurrency * len(nodes))
    async with running(_Spread(sources, dest, options, nodes), whole, paced=paced) as run:
        yield run


class _Spread(Ingestion):
    def __init__(self, sources: Sources, dest: StrPath, options: Options, nodes: list[str]) -> None:
        super().__init__(sources, dest, options)
        rate = None if options.max_rate is None else max(1, int(options.max_rate) // len(nodes))
        self._theirs = replace(options, max_rate=rate, retry=None, progress=False, on_event=None)
        self._crew = WorkerPool(nodes, self._theirs)
        self._tickets = count()

    async def begin(self, context: Context) -> None:
        try:
            packed = await run_io(cloudpickle.dumps, (self._theirs, context.settings))
        except Exception as error:
            raise TypeError(
                f"retry, headers, transform and store_options go to the workers, so they must pickle: {describe(error)}"
            ) from error
        await super().begin(context)
        self._cwd = await run_io(os.getcwd)
        await self._crew.open(self._destination.root, packed, listening=context.listening)

    def task(self, context: Context, item: Item) -> Task:
        assert item.name is not None
        path = self._destination.shown / names.shape(item.name, self._options).name
        call = next(self._tickets), self._anchored(item.source), item.name
        return _Remote(context, self._crew, item.source, path, call)

    def _anchored(self, source: Source) -> Source:
        """Workers have a working folder of their own."""
        if source._stream is not None:
            return source
        url, *mirrors = (at if scheme_of(at) else os.path.join(self._cwd, at) for at in (source.url, *source.mirrors))
        return source._replace(url=url, mirrors=tuple(mirrors))

    async def end(self, *, complete: bool) -> None:
        try:
            self._destination.folders.made |= await self._crew.close(self._destination.root)
        finally:
            await super().end(complete=complete)


class _Remote:
    """One file, on one worker after another until one lives to see its end."""

    def __init__(
        self, context: Context, crew: WorkerPool, source: Source, path: Path, call: tuple[int, Source, str]
    ) -> None:
        self.result: Result | None = None
        self._context = context
        self._crew = crew
        self._source = source
        self._path = path
        self._call = call

    async def run(self) -> None:
        try:
            while self.result is None:
                async with self._crew.free_worker() as worker:
                    if worker is None:
                        self._context.abort(
                            CleanstopError("Every Ray worker was lost. Run it again to fetch what is missing.")
                        )
                        return
                    return await self._run_on(worker.actor)
        except Exception as error:  # such as a source that does not pickle
            self.result = Result(self._source, self._path, "failed", error=error)

    async def _run_on(self, actor: Any) -> None:
        ticket, ended = self._call[0], False
        pending = actor.start.remote(*self._call)
        try:
            while not ended:
                reply = await pending
                pending = None if (ended := self._take(reply)) else actor.follow.remote(ticket)
                for kind, done, total in reply.events:
                    await self._context.emit(Event(kind, self._source, done, total))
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
