"""A run: many transfers at once, in child tasks that end before its block does.

Invariant: a run is complete only if every source was listed and each has a result. An index, a marker or the
publishing of ``all_or_nothing`` comes after that has been checked, and after the files were seen to be there.
"""

from __future__ import annotations

import asyncio
import gc
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import aclosing, suppress
from types import TracebackType
from typing import Protocol, Self

import anyio

from .._core.cancel import causes, stop_if_cancelled
from .._core.contexts import asynccontextmanager
from .._core.errors import CleanstopError, add_note, add_way_out, describe, shorten
from .._core.signals import logger, notify, observers
from .._core.tasks import StrayCancellation, as_failure, in_background, raise_from_iterator, reraise
from .._core.units import plural
from .._guards.slots import Slots
from .context import Context
from .interruption import what_was_kept
from .monitoring.progress import showing
from .monitoring.tracking import Progress, Tracker
from .options import Options
from .planning.items import Item
from .report import Event, IngestError, Report, Result
from .workers import Workers

_YIELD_EVERY = 32  # results that a consumer may take without a turn of the loop


class Task(Protocol):
    result: Result | None
    """Set by the time ``run`` returns."""

    async def run(self) -> None: ...


class Work(Protocol):
    """What a run does: ingestion, or an upload."""

    async def begin(self, context: Context) -> None: ...

    def batches(self) -> AsyncGenerator[list[Item]]: ...

    def task(self, context: Context, item: Item) -> Task: ...

    async def check_present(self, results: Sequence[Result]) -> None:
        """Raise if any of these files has gone, as far as that can be seen."""

    @property
    def was_removed(self) -> bool:
        """The destination was deleted during the run, and made again."""

    async def publish(self) -> None:
        """For ``all_or_nothing``, once every file is in."""

    @property
    def published(self) -> bool: ...

    async def end(self, *, complete: bool) -> None:
        """Clean up. Runs whatever happened, shielded."""


class Run:
    """A run in progress, as given by ``ingesting``. Use ``async for`` to get each file's ``Result``.

    A result that you have not taken yet counts against ``concurrency``, so a slow consumer slows the run down.

    Attributes:
        report: The results so far. It is still correct after a cancellation.
    """

    def __init__(self, work: Work, options: Options, *, paced: bool) -> None:
        self.report = Report()
        self._work = work
        self._options = options
        self._context = Context(options, self._abort)
        self._paced = paced
        self._slots = Slots(options.concurrency)
        self._workers = Workers(self._slots, options.concurrency, self._transfer)
        self._tracker = Tracker()
        self._last: list[Item] = []  # an index or a marker, which vouches for the other files
        self._scope = anyio.CancelScope()
        self._results: deque[Result] = deque()
        self._unpublished: list[Result] = []
        self._news: anyio.Event | None = None
        self._on_result: Callable[[Result], None] | None = None
        self._taken = 0
        self._ended = False
        self._settled = 0  # those of the planned sources that have a result
        self._error: list[BaseException] = []
        self._cleared: dict[int, TracebackType | None] = {}

    @property
    def progress(self) -> Progress:
        """How far the run has come. Any thread may read it, also after the block."""
        return self._tracker.read(self._context.expected, all_listed=self._workers.all_listed, ended=self._ended)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Result:
        if (result := await self._next()) is not None:
            return result
        if self._error:
            raise_from_iterator(self._error.pop())
        raise StopAsyncIteration

    async def wait(self) -> Report:
        """Wait for the run to finish without looking at each result, and return its report.

        Raises:
            IngestError: A file failed, with ``errors="raise"``.
        """
        return await self._follow(None)

    async def _follow(self, on_result: Callable[[Result], None] | None) -> Report:
        """``wait``, with a call for each result. That costs less than iterating, which makes each worker wait."""
        self._paced, self._on_result = False, on_result
        while (result := await self._next()) is not None:
            if on_result is not None:
                on_result(result)
        self._raise_error()
        return self.report

    async def _next(self) -> Result | None:
        self._taken += 1
        await (stop_if_cancelled() if self._taken % _YIELD_EVERY else anyio.lowlevel.checkpoint())
        while not self._results and not self._ended:
            self._news = self._news or anyio.Event()
            await self._news.wait()
        if not self._results:
            return None
        self._slots.release()
        return self._results.popleft()

    def _raise_error(self) -> None:
        if self._error:
            reraise(self._error.pop())

    def _wake(self) -> None:
        if self._news is not None:
            self._news.set()
            self._news = None

    def _abort(self, error: Exception) -> None:
        if not self._scope.cancel_called:
            self._error.append(self._with_report(error))
            self._scope.cancel()

    def _with_report(self, error: Exception) -> Exception:
        if not isinstance(error, StrayCancellation):
            add_way_out(error)
            return error
        failure = IngestError(str(error), self.report)
        failure.__cause__ = error.__cause__
        return failure

    async def _drive(self) -> None:
        complete = False
        try:
            with self._scope:
                await self._work.begin(self._context)
                async with self._context.heartbeat.running():
                    await self._workers.run(self._batches())
                await self._check_settled(self._workers.listed)
                if self._work.was_removed:
                    await self._check_present()
                for count, item in enumerate(self._last, 1):
                    await self._slots.acquire()
                    if self.report.failed:
                        break
                    await self._check_present()
                    await self._transfer(item)
                    await self._check_settled(self._workers.listed + count)
                if self._options.all_or_nothing and not self.report.failed:
                    await self._publish()
                complete = True
        except asyncio.CancelledError as cancellation:
            self._error = self._error or [self._with_report(as_failure(cancellation))]
        except Exception as error:
            self._error = self._error or [self._with_report(error)]
        except (SystemExit, KeyboardInterrupt) as error:  # from a hook; it must not pass for the end of the results
            self._error = [error]
        finally:
            self.report._cut_short = not complete
            with anyio.CancelScope(shield=True):
                try:
                    try:
                        await self._context.backends.aclose()
                    finally:
                        await self._work.end(complete=complete and self.report.ok)
                except Exception as error:
                    self._error = self._error or [error]
                finally:
                    self._ended = True
                    self._wake()

    async def _batches(self) -> AsyncGenerator[list[Item]]:
        async with aclosing(self._work.batches()) as batches:
            async for batch in batches:
                self._tracker.plan(batch)
                self._last += [item for item in batch if item.source._last]
                yield [item for item in batch if not item.source._last]

    async def _check_settled(self, planned: int) -> None:
        await anyio.lowlevel.checkpoint()  # a real cancellation is no failure
        if self._settled != planned or not self._workers.all_listed:
            raise IngestError(
                f"The run ended early, with results for {self._settled:,} of {plural(planned, 'source')} listed: "
                "something else cancelled one of its tasks. Run it again.",
                self.report,
            )

    async def _check_present(self) -> None:
        await self._work.check_present([*self._unpublished, *self.report.done, *self.report.skipped])

    async def _publish(self) -> None:
        await self._check_present()
        try:
            await self._work.publish()
        finally:
            for result in self._unpublished if self._work.published else ():
                self._count(result)
        for result in self._unpublished:
            await self._tell(result)

    async def _transfer(self, item: Item) -> None:
        """Holds a slot, which is released here or when the consumer takes the result."""
        if self._scope.cancel_called:  # no await may have come since the last item
            await anyio.lowlevel.checkpoint()
        task = None if item.error is not None else self._work.task(self._context, item)
        error = item.error
        self._tracker.begin(task, item)
        try:
            if task is not None:
                await task.run()
        except asyncio.CancelledError as cancellation:
            error = as_failure(cancellation)
        finally:  # also when the cancellation came just after the commit
            result = None if task is None else task.result
            if result is None and error is not None:
                result = Result(item.source, None, "failed", error=error)
            self._tracker.end(task, result)
            self._settled += result is not None
            if result is None or not (item.reported or result.status == "failed"):
                self._slots.release()
            elif self._options.all_or_nothing and result.status == "done":
                self._unpublished.append(result)
                self._slots.release()
            else:
                self._count(result)
                await self._tell(result)
        if result is not None and result.error is not None:  # it may have failed without a turn of the loop
            await anyio.lowlevel.checkpoint()

    def _count(self, result: Result) -> None:
        getattr(self.report, result.status).append(result)
        if result.status == "done":
            self.report.bytes += result.size or 0
        if observers:
            notify("file", name=str(result.source), status=result.status, size=result.size)
        logger.debug("%s: %s", result.source, result.status)

    async def _tell(self, result: Result) -> None:
        if (error := result.error) is not None:
            _free_buffers(error, self._cleared)
            add_way_out(error)
        try:
            if self._context.listening:
                await self._context.emit(Event(result.status, result.source, result.size or 0, result.size, result))
        finally:
            if error is not None and self._options.errors == "raise":
                failure = IngestError(_failure_text(result, error), self.report)
                failure.__cause__ = error
                self._abort(failure)
            elif self._paced:
                self._results.append(result)
                self._wake()
            else:
                self._slots.release()
                if self._on_result is not None:
                    self._on_result(result)


def _failure_text(result: Result, error: Exception) -> str:
    if isinstance(error, StrayCancellation):
        return f"{result.source}: {error}"
    text = str(error) if isinstance(error, CleanstopError) else f"{result.source}: {describe(error)}"
    return f"{text} ({advice})" if (advice := add_way_out(error)) else text


def _free_buffers(error: Exception, cleared: dict[int, TracebackType | None]) -> None:
    """The report keeps the error, but should not keep the locals of the frames that it has passed through.

    An error that is raised for file after file grows its traceback each time; ``cleared`` has where each then began.
    """
    for link in causes(error):
        step, done = link.__traceback__, cleared.get(id(link))
        cleared[id(link)] = step
        while step is not None and step is not done:
            # Before Python 3.13, clearing a suspended frame closes its coroutine, which may be any task's.
            # The collector tracks a frame only once it has finished.
            if gc.is_tracked(step.tb_frame):
                with suppress(RuntimeError):
                    step.tb_frame.clear()
            step = step.tb_next


@asynccontextmanager
async def running(work: Work, options: Options, *, paced: bool) -> AsyncIterator[Run]:
    run = Run(work, options, paced=paced)

    async def drive() -> None:
        async with showing(run._context.tally):
            await run._drive()

    try:
        async with in_background(drive):
            try:
                yield run
            finally:
                run._scope.cancel()
    except (asyncio.CancelledError, KeyboardInterrupt) as interruption:
        add_note(interruption, f"cleanstop: {what_was_kept(run.report, options)}")
        shorten(interruption)
        raise
    run._raise_error()
