"""A run: many transfers at once, in child tasks that end before its block does."""

from __future__ import annotations

import traceback
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Protocol, Self

import anyio

from .._core.cancel import causes
from .._core.errors import CleanstopError, describe
from .._core.signals import logger, notify, observers
from .._core.tasks import reraise, task_group
from .context import Context
from .options import Options
from .plan import Item
from .progress import showing
from .report import Event, IngestError, Report, Result


class Task(Protocol):
    result: Result | None

    async def run(self) -> None: ...


class Work(Protocol):
    """What a run does: ingestion, or an upload."""

    async def begin(self, context: Context) -> None: ...

    def items(self) -> AsyncGenerator[Item]: ...

    def task(self, context: Context, item: Item) -> Task: ...

    async def publish(self) -> None:
        """For ``all_or_nothing``, once every file is in."""

    @property
    def published(self) -> bool: ...

    async def end(self, *, complete: bool) -> None:
        """Clean up. Runs whatever happened, shielded."""


class Run:
    """An ingestion under way. Iterate it for each file's ``Result``; ``report`` is live.

    A result that has not been taken holds its slot, so a slow consumer slows the run down.
    """

    def __init__(self, work: Work, options: Options, *, paced: bool) -> None:
        self.report = Report()
        self._work = work
        self._options = options
        self._context = Context(options, self._abort)
        self._paced = paced
        self._slots = anyio.Semaphore(options.concurrency, fast_acquire=True)
        self._scope = anyio.CancelScope()
        self._results: deque[Result] = deque()
        self._unpublished: list[Result] = []
        self._news = anyio.Event()
        self._ended = False
        self._error: list[Exception] = []

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Result:
        await anyio.lowlevel.checkpoint()
        while not self._results and not self._ended:
            await self._news.wait()
        if self._results:
            self._slots.release()
            return self._results.popleft()
        self._raise_error()
        raise StopAsyncIteration

    async def wait(self) -> Report:
        """Let the run finish without looking at each result, and return the report."""
        self._paced = False
        async for _ in self:
            pass
        return self.report

    def _raise_error(self) -> None:
        if self._error:
            reraise(self._error.pop())

    def _wake(self) -> None:
        self._news.set()
        self._news = anyio.Event()

    def _abort(self, error: Exception) -> None:
        if not self._scope.cancel_called:
            self._error.append(error)
            self._scope.cancel()

    async def _drive(self) -> None:
        complete = False
        try:
            with self._scope:
                await self._work.begin(self._context)
                await self._spawn_all()
                if self._options.all_or_nothing and not self.report.failed:
                    await self._publish()
                complete = True
        except Exception as error:
            self._error = self._error or [error]
        finally:
            self.report._cut_short = not complete
            with anyio.CancelScope(shield=True):
                try:
                    try:
                        await self._context.places.aclose()
                    finally:
                        await self._work.end(complete=complete and self.report.ok)
                except Exception as error:
                    self._error = self._error or [error]
                finally:
                    self._ended = True
                    self._wake()

    async def _spawn_all(self) -> None:
        last: list[Item] = []
        async with task_group() as group, aclosing(self._work.items()) as items:
            await self._slots.acquire()
            async for item in items:
                if item.source._last:
                    last.append(item)
                    continue
                group.start_soon(self._one, item)
                await self._slots.acquire()
            self._slots.release()
        for item in last:  # an index or a marker vouches for the other files
            await self._slots.acquire()
            if self.report.failed:
                break
            await self._one(item)
        await anyio.lowlevel.checkpoint()

    async def _publish(self) -> None:
        try:
            await self._work.publish()
        finally:
            for result in self._unpublished if self._work.published else ():
                self._count(result)
        for result in self._unpublished:
            await self._tell(result)

    async def _one(self, item: Item) -> None:
        if item.error is not None:
            return await self._record(Result(item.source, None, "failed", error=item.error))
        task = self._work.task(self._context, item)
        try:
            await task.run()
        finally:
            if task.result is not None:  # also when the cancellation came just after the commit
                await self._record(task.result)
            else:
                self._slots.release()

    async def _record(self, result: Result) -> None:
        if self._options.all_or_nothing and result.status == "done":
            self._unpublished.append(result)
            return self._slots.release()
        self._count(result)
        await self._tell(result)

    def _count(self, result: Result) -> None:
        self.report._add(result)
        if observers:
            notify("file", name=str(result.source), status=result.status, size=result.size)
        logger.debug("%s: %s", result.source, result.status)

    async def _tell(self, result: Result) -> None:
        error = result.error
        stops = error is not None and self._options.errors == "raise"
        for link in causes(error):
            traceback.clear_frames(link.__traceback__)  # the report keeps the error, but should not keep buffers
        try:
            if self._context.listening:
                await self._context.emit(Event(result.status, result.source, result.size or 0, result.size, result))
        finally:
            if error is not None and stops:
                text = str(error) if isinstance(error, CleanstopError) else f"{result.source}: {describe(error)}"
                failure = IngestError(text, self.report)
                failure.__cause__ = error
                self._abort(failure)
            elif self._paced:
                self._results.append(result)
                self._wake()
            else:
                self._slots.release()


@asynccontextmanager
async def running(work: Work, options: Options, *, paced: bool) -> AsyncIterator[Run]:
    run = Run(work, options, paced=paced)
    async with showing(run._context.tally), task_group() as group:
        group.start_soon(run._drive)
        try:
            yield run
        finally:
            run._scope.cancel()
    run._raise_error()
