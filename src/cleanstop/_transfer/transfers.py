"""Many transfers as one call: the report, the consumer's view of it, and what the first failure does.

A feature is a plain async function that takes a ``Transfers``. It runs in a child task, where a shield holds.
"""

from __future__ import annotations

import asyncio
import gc
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, aclosing, suppress
from functools import partial
from types import TracebackType
from typing import Self, TypeAlias

import anyio

from .._core.cancel import causes, stop_if_cancelled
from .._core.contexts import asynccontextmanager
from .._core.errors import CleanstopError, NotAllowed, add_note, add_way_out, describe, shorten
from .._core.run import Batches, Results, current_slot, one_batch, run
from .._core.signals import logger, notify, observers
from .._core.tasks import Child, StrayCancellation, as_failure, reraise
from .._core.units import format_size, plural
from .planning.items import Item
from .progress import Progress
from .report import IngestError, Report, Result
from .session import CallSession
from .settings import Errors, Placement, SessionSettings, Steps

Handle: TypeAlias = Callable[[Item], Awaitable[Result]]
"""Transfers one file. An error that it raises becomes a failed result."""

Sieve: TypeAlias = Callable[[Batches[Item]], Batches[Item]]
"""Ends some items itself, with ``add_ended``, and passes on the rest."""


class Transfers:
    """The files of one call.

    Attributes:
        withholds: Finished files are counted only by ``release``, since they cannot be seen before.
        has_one_file: So it needs no workers.
    """

    withholds = False
    has_one_file = False
    _driver: Child[None]

    def __init__(self, settings: SessionSettings, errors: Errors) -> None:
        self.session = CallSession(settings, self.stop)
        self.report = Report()
        self.results = Results[Result](settings.concurrency)
        self.hands_out = True  # the consumer takes each result
        self.on_result: Callable[[Result], None] | None = None  # in place of that
        self.withheld: list[Result] = []
        self._errors = errors
        self._failure: list[Exception] = []
        self._cleared: dict[int, TracebackType | None] = {}

    async def run(self, batches: Batches[Item], handle: Handle, rest_of: Sieve | None = None) -> list[Item]:
        """Transfer the items. Returns those that must come last, such as an index, which vouches for the others."""
        tally = self.session.tally
        last: list[Item] = []

        async def planned() -> Batches[Item]:
            async with aclosing(batches):
                async for batch in batches:
                    tally.plan([item.size for item in batch])
                    last.extend(item for item in batch if item.source._last)
                    yield [item for item in batch if not item.source._last]
            tally.all_listed = True

        await self._run(planned() if rest_of is None else rest_of(planned()), handle)
        return last

    async def run_last(self, item: Item, handle: Handle) -> None:
        """Transfer one of the items that ``run`` has left."""
        await self._run(one_batch([item]), handle)

    async def add(self, result: Result) -> None:
        """Report a result that no item has."""
        self._count(result)
        self.results.put(self.results.reserve(), await self._tell(result))
        await stop_if_cancelled()

    async def add_ended(self, item: Item, result: Result) -> None:
        """Report an item that had no task. Only while the run ``is_unpaced``."""
        tally = self.session.tally
        tally.end(tally.begin(item.size), result)
        await self._record(result)

    async def release(self) -> None:
        """The withheld files can now be seen."""
        withheld, self.withheld = self.withheld, []
        for result in withheld:
            self._count(result)
        for result in withheld:
            self.results.put(self.results.reserve(), await self._tell(result))

    def stop(self, error: Exception) -> None:
        """End the call with ``error``, unless it is ending already."""
        if not self._driver.cancelled:
            self._failure.append(error)
            self._driver.cancel()

    async def _run(self, batches: Batches[Item], handle: Handle) -> None:
        transfer = partial(self._transfer, handle)
        if not self.has_one_file:
            concurrency = self.session.concurrency
            return await run(
                batches, transfer, concurrency=concurrency, results=self.results, may_run_ahead=self.is_unpaced
            )
        for item in [item async for batch in batches for item in batch]:
            self.results.put(self.results.reserve(), await transfer(item))
        await stop_if_cancelled()

    def is_unpaced(self) -> bool:
        """No code of the user's sets the pace, and the files need not come one by one."""
        return not (self.hands_out or self.session.listening) and self.session.concurrency > 1

    async def _transfer(self, handle: Handle, item: Item) -> Result | None:
        """Returns the result if the consumer is to take it."""
        if self._driver.cancelled:  # no await may have come since the last item
            await anyio.lowlevel.checkpoint()
        tally = self.session.tally
        file = tally.begin(item.size)
        result = None
        try:
            result = await _result_of(handle, item)
        finally:
            tally.end(file, result)
        return await self._record(result)

    async def _record(self, result: Result) -> Result | None:
        if self.withholds and result.status == "done":
            self.withheld.append(result)
            return None
        self._count(result)
        handed_out = await self._tell(result)
        if result.error is not None:  # it may have failed without a turn of the loop
            await anyio.lowlevel.cancel_shielded_checkpoint()
        return handed_out

    def _count(self, result: Result) -> None:
        getattr(self.report, result.status).append(result)
        if result.status == "done":
            self.report.bytes += result.size or 0
        if observers:
            notify("file", name=str(result.source), status=result.status, size=result.size)
        logger.debug("%s: %s", result.source, result.status)

    async def _tell(self, result: Result) -> Result | None:
        error = result.error
        if error is not None:
            _free_buffers(error, self._cleared)
            add_way_out(error)
        if self.session.listening:
            await self.session.emit_result(result)
        if error is not None and self._errors == "raise":
            if (slot := current_slot()) is not None:
                await slot.wind_up()  # the files that came whole before this one failed are kept
            failure = IngestError(_failure_text(result, error), self.report)
            failure.__cause__ = error
            self.stop(failure)
            return None
        if self.hands_out:
            return result
        if self.on_result is not None:
            self.on_result(result)
        return None

    async def _drive(self, work: Callable[[Transfers], Awaitable[None]]) -> None:
        try:
            async with self.session:
                await work(self)
        except BaseException as error:
            self.report._cut_short = True
            if isinstance(error, Exception):
                self._failure.append(error)
            elif not isinstance(error, anyio.get_cancelled_exc_class()) or not self._failure:
                raise
        finally:
            self.report._unconfirmed = self.session.unconfirmed
        if self._failure:
            self.report._cut_short = True
            del self._failure[1:]
            reraise(self._with_report(self._failure.pop()))

    def _with_report(self, error: Exception) -> Exception:
        if not isinstance(error, StrayCancellation):
            add_way_out(error)
            return error
        failure = IngestError(str(error), self.report)
        failure.__cause__ = error.__cause__
        return failure


async def _result_of(handle: Handle, item: Item) -> Result:
    if item.error is not None:
        return Result(item.source, None, "failed", error=item.error)
    try:
        return await handle(item)
    except asyncio.CancelledError as cancellation:
        return Result(item.source, None, "failed", error=as_failure(cancellation))
    except Exception as error:
        return Result(item.source, None, "failed", error=error)


def _failure_text(result: Result, error: Exception) -> str:
    if isinstance(error, StrayCancellation | NotAllowed):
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


class Run:
    """A run in progress, as given by ``ingesting``. Use ``async for`` to get each file's ``Result``.

    A result that you have not taken yet counts against ``concurrency``, so a slow consumer slows the run down.

    Attributes:
        report: The results so far. It is still correct after a cancellation.
    """

    def __init__(self, transfers: Transfers) -> None:
        self.report = transfers.report
        self._transfers = transfers

    @property
    def progress(self) -> Progress:
        """How far the run has come. Any thread may read it, also after the block."""
        return self._transfers.session.tally.read()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Result:
        return await self._transfers.results.take_in_iterator()

    async def wait(self) -> Report:
        """Wait for the run to finish without looking at each result, and return its report.

        Raises:
            IngestError: A file failed, with ``errors="raise"``.
        """
        return await self._follow(None)

    async def _follow(self, on_result: Callable[[Result], None] | None) -> Report:
        """``wait``, with a call for each result. That costs less than iterating, which makes each worker wait."""
        transfers = self._transfers
        transfers.hands_out = False
        transfers.on_result = on_result
        while (result := await transfers.results.take()) is not None:
            if on_result is not None:
                on_result(result)
        return self.report


@asynccontextmanager
async def transferring(
    work: Callable[[Transfers], Awaitable[None]],
    settings: SessionSettings,
    errors: Errors,
    placement: Placement,
    steps: Steps | None = None,
) -> AsyncIterator[Run]:
    """Run a feature in the background. ``placement`` and ``steps`` tell what a cancellation has left."""
    transfers = Transfers(settings, errors)
    try:
        async with transfers.results.produced_by(partial(transfers._drive, work)) as transfers._driver:
            yield Run(transfers)
    except (asyncio.CancelledError, KeyboardInterrupt) as interruption:
        add_note(interruption, f"cleanstop: {what_was_kept(transfers.report, placement, steps)}")
        shorten(interruption)
        raise


async def finish(block: AbstractAsyncContextManager[Run]) -> Report:
    async with block as run:
        return await run.wait()


def only_result(report: Report) -> Result:
    """Of a run with one file, whose error is raised as itself."""
    (result,) = report.done + report.skipped + report.failed
    if result.error is not None:
        reraise(result.error)
    return result


def what_was_kept(
    report: Report | None, placement: Placement, steps: Steps | None, dest: str = "the destination"
) -> str:
    """What a run that was cut short leaves behind, in words."""
    whole = [*report.done, *report.skipped] if report is not None else []
    if placement.all_or_nothing and not (report is not None and report.done):
        return f"Nothing was kept, and {dest} is as it was."
    resumable = "Any partial files stay, for the same command to resume."
    keeps = placement.keep_partial
    if not keeps and report is not None and report._met_partials:
        keeps = True
        resumable = "Any partial files of an earlier run stay, for the same command to resume."
    doubt = ""
    if report is not None and report._unconfirmed:
        doubt = f"{plural(report._unconfirmed, 'file')} went out whole with no answer, and may be in {dest}. "
    if not whole and doubt:
        return doubt + (resumable if keeps else "Nothing partial was kept.")
    if not whole and keeps:
        return f"No file was finished. {resumable}"
    if not whole:
        return "No file was finished, and nothing partial was kept."
    amount = format_size(sum(result.size or 0 for result in whole))
    amount += " at the source" if steps and steps.renames else ""
    kept = f"Kept {plural(len(whole), 'whole file')} ({amount}) in {dest}"
    return doubt + (f"{kept}. {resumable}" if keeps else f"{kept}, and nothing partial.")
