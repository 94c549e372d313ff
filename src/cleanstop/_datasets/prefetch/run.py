"""The block of ``prefetching``: a task for each file ahead of the consumer, and the iterator that hands them out."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing

import anyio

from ..._core.contexts import asynccontextmanager
from ..._core.errors import CleanstopError, add_way_out
from ..._core.tasks import TaskGroup, in_background, raise_from_iterator, reraise
from ..._core.threads import entered_in_thread, run_io
from ..._disk.target import StrPath
from ..._temp.blocking import temp_dir, temp_root
from ..._transfer.context import Context
from ..._transfer.destination.folder import Destination
from ..._transfer.destination.subfolders import remove_leftovers
from ..._transfer.options import Options
from ..._transfer.planning.items import Item
from ..._transfer.report import Result
from .budget import Budget
from .file import PrefetchedFile
from .order import Batches

_MOST_AHEAD = 256  # files, however small, so that memory does not depend on the budget

Listing = Callable[[Context, Destination], Batches]


@asynccontextmanager
async def prefetch(
    listing: Listing, budget: Budget, dir: StrPath | None, options: Options
) -> AsyncIterator[AsyncIterator[Result]]:
    parent = await run_io(_prepare, dir)
    async with entered_in_thread(temp_dir(parent)) as root:
        files = _Prefetcher(listing, budget, str(root), options)
        async with in_background(files.drive):
            try:
                yield files
            finally:
                files.close()
        files.raise_if_aborted()


def _prepare(dir: StrPath | None) -> str:
    os.makedirs(parent := temp_root(dir), exist_ok=True)
    remove_leftovers(parent)  # of a process that was killed
    return parent


class _Prefetcher(AsyncIterator[Result]):
    def __init__(self, listing: Listing, budget: Budget, root: str, options: Options) -> None:
        self._listing = listing
        self._budget = budget
        self._root = root
        self._options = options
        self._context = Context(options, self._abort)
        self._scope = anyio.CancelScope()
        self._ahead: deque[PrefetchedFile] = deque()
        self._current: PrefetchedFile | None = None  # the consumer's
        self._news: anyio.Event | None = None
        self._ended = self._complete = self._closed = False
        self._errors: list[Exception] = []  # raised at once
        self._listing_errors: list[Exception] = []  # raised after the files that came before

    async def __anext__(self) -> Result:
        await anyio.lowlevel.checkpoint_if_cancelled()
        if self._current is not None:
            self._current.used.set()
        await self._until(self._can_answer)
        if self._closed:
            raise RuntimeError("the block of prefetching has ended, and its files are deleted: iterate inside it")
        if self._errors:
            raise_from_iterator(self._errors.pop())
        if self._ended and not self._complete:
            await anyio.lowlevel.checkpoint()  # a real cancellation is no failure
            raise CleanstopError("prefetching was stopped before its last file. Open it again, with start= to resume.")
        if not self._ahead:
            if self._listing_errors:
                raise_from_iterator(self._listing_errors.pop())
            raise StopAsyncIteration
        self._current = self._ahead.popleft()
        self._changed()
        result = self._current.result
        assert result is not None
        if result.error is not None and self._options.errors == "raise":
            raise_from_iterator(result.error)
        return result

    def _can_answer(self) -> bool:
        if self._ended or self._closed:
            return True
        if self._scope.cancel_called or (self._current is not None and not self._current.gone):
            return False
        return bool(self._ahead) and self._ahead[0].result is not None

    def close(self) -> None:
        self._closed = True
        self._scope.cancel()

    def raise_if_aborted(self) -> None:
        if self._errors:
            reraise(self._errors.pop())

    def _abort(self, error: Exception) -> None:
        if not self._scope.cancel_called:
            self._errors.append(error)
            self._scope.cancel()

    def _changed(self) -> None:
        if self._news is not None:
            self._news.set()
            self._news = None

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._news = self._news or anyio.Event()
            await self._news.wait()

    async def drive(self) -> None:
        try:
            with self._scope:
                async with TaskGroup() as group:
                    try:
                        await self._feed(lambda file: group.start_soon(self._run, file))
                    except Exception as error:
                        add_way_out(error)
                        self._listing_errors.append(error)
                await anyio.lowlevel.checkpoint_if_cancelled()
                self._complete = True
        finally:
            try:
                with anyio.CancelScope(shield=True):
                    await self._context.backends.aclose()
            finally:
                self._ended = True
                self._changed()

    async def _feed(self, start: Callable[[PrefetchedFile], object]) -> None:
        budget, position, most = self._budget, 0, max(_MOST_AHEAD, self._options.concurrency)
        async with aclosing(self._listing(self._context, Destination(self._root, self._options))) as batches:
            async for batch in batches:
                await anyio.lowlevel.checkpoint()
                for item in batch:
                    start(self._add(item, position))
                    position += 1
                    await self._until(lambda: not budget.waiting and len(self._ahead) < most)

    def _add(self, item: Item, position: int) -> PrefetchedFile:
        file = PrefetchedFile(item, position, self._root, self._options, self._context, self._budget, self._changed)
        self._ahead.append(file)
        file.request()
        return file

    async def _run(self, file: PrefetchedFile) -> None:
        try:
            await file.run()
        except Exception as error:
            self._abort(error)
