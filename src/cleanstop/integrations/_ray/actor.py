"""What runs on a node: one actor, with one set of connections for all its files."""

from __future__ import annotations

import asyncio
import os
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import anyio
from ray import cloudpickle

from ..._core.errors import CleanstopError, describe
from ..._core.threads import run_io, run_to_completion
from ..._temp.api import sweep
from ..._transfer.context import Context
from ..._transfer.destination.folder import Destination
from ..._transfer.download.file import FileDownload
from ..._transfer.planning import names
from ..._transfer.report import Event, Result
from ..._transfer.source import Source
from .quota import booking

_NEWS = 0.2  # seconds between a file's batches of events
_LOOKS = 20  # a network filesystem may be slow to show a new name


class Update(NamedTuple):
    """Without the source, which the driver has. A file that was stopped has ``ended`` with no ``result``."""

    events: list[tuple[Any, int, int | None]]
    ended: bool
    result: dict[str, Any] | None = None


class _Job:
    def __init__(self, transfer: FileDownload) -> None:
        self.transfer = transfer
        self.events: list[tuple[Any, int, int | None]] = []
        self.scope = anyio.CancelScope()
        self.task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        _job.set(self)
        transfer = self.transfer
        try:
            with self.scope:
                await transfer.run()
        except GeneratorExit:
            raise
        except BaseException as error:  # only a result reaches the driver
            failure = error if isinstance(error, Exception) else CleanstopError(f"{transfer.source}: {describe(error)}")
            transfer.result = transfer.result or Result(transfer.source, None, "failed", error=failure)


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

    async def open(self, probe: str, packed: bytes, ledger: Any, listening: bool) -> bool:
        """False if ``probe``, which the driver has made in the destination, is not here."""
        for _ in range(_LOOKS):
            if await run_io(os.path.exists, probe):
                break
            await anyio.sleep(_NEWS)
        else:
            return False
        options, settings = cloudpickle.loads(packed)
        self._context = Context(replace(options, on_event=_note if listening else None), lambda error: None, settings)
        self._options, hook = options, None if ledger is None else partial(booking, ledger)
        self._folder = Destination(os.path.dirname(probe), options, around_commit=hook)
        await run_io(self._folder.open)
        return True

    async def start(self, ticket: int, source: Source, name: str) -> Update:
        if self._halted:  # calls may overtake each other
            return Update([], True)
        shape = names.shape(name, self._options)
        self._jobs[ticket] = _Job(FileDownload(self._context, self._folder, source, name, shape))
        return await self.follow(ticket)

    async def follow(self, ticket: int) -> Update:
        """Wait until the file has ended or there are events to tell."""
        job = self._jobs[ticket]
        while not (await asyncio.wait([job.task], timeout=_NEWS))[0] and not job.events:
            pass
        events, job.events = job.events, []
        if not job.task.done():
            return Update(events, False)
        del self._jobs[ticket]
        job.task.result()
        return Update(events, True, None if (result := job.transfer.result) is None else _portable(result))

    async def halt(self) -> None:
        """Stop every file, and wait until each has cleaned up."""
        self._halted = True
        for job in self._jobs.values():
            job.scope.cancel()
        if self._jobs:
            await asyncio.wait([job.task for job in self._jobs.values()])

    async def close(self) -> set[str]:
        """Returns the folders made here, of which other workers' folders may have kept some from being removed."""
        await self.halt()
        try:
            await self._context.backends.aclose()
        finally:
            await run_to_completion(self._folder.close, complete=True)
        return self._folder.folders.made


def _portable(result: Result) -> dict[str, Any]:
    error = result.error
    try:
        cloudpickle.loads(cloudpickle.dumps(error))
    except Exception:
        error = error and CleanstopError(f"{result.source}: {describe(error)}")
    return {name: getattr(result, name) for name in ("status", "size", "checksum", "attempts")} | {"error": error}


def sweep_here(root: str) -> None:
    """Only on its own machine can a process be proved dead."""
    asyncio.run(sweep(root))
