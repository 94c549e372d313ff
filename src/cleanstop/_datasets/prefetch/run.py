"""The block of ``prefetching``: a task for each file ahead of the consumer, and the iterator that hands them out."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from functools import partial
from itertools import count

import anyio

from ..._core.contexts import asynccontextmanager
from ..._core.errors import CleanstopError, add_way_out
from ..._core.run import Batches, run
from ..._core.tasks import Changes, Child, in_background, raise_from_iterator, reraise
from ..._core.threads import entered_in_thread, run_io
from ..._disk.target import StrPath
from ..._temp.blocking import temp_dir, temp_root
from ..._transfer.destination.folder import Destination
from ..._transfer.destination.subfolders import remove_leftovers
from ..._transfer.planning.items import Item
from ..._transfer.report import Result
from ..._transfer.session import Session
from ..._transfer.settings import Errors, Placement, SessionSettings, Steps
from .budget import Budget
from .file import PrefetchedFile

_MOST_AHEAD = 256  # files, however small, so that memory does not depend on the budget

Listing = Callable[[Session, Destination], Batches[Item]]


@asynccontextmanager
async def prefetch(
    listing: Listing,
    budget: Budget,
    dir: StrPath | None,
    settings: SessionSettings,
    steps: Steps,
    placement: Placement,
    errors: Errors,
) -> AsyncIterator[AsyncIterator[Result]]:
    parent = await run_io(_prepare, dir)
    async with entered_in_thread(temp_dir(parent)) as root:
        files = _Prefetcher(budget, str(root), settings, steps, placement, errors)
        async with in_background(partial(files.fetch_all, listing), files.changes.notify) as files.fetcher:
            try:
                yield files
            finally:
                files.closed = True
        files.raise_error()


def _prepare(dir: StrPath | None) -> str:
    os.makedirs(parent := temp_root(dir), exist_ok=True)
    remove_leftovers(parent)  # of a process that was killed
    return parent


class _Prefetcher(AsyncIterator[Result]):
    fetcher: Child[None]

    def __init__(
        self, budget: Budget, root: str, settings: SessionSettings, steps: Steps, placement: Placement, errors: Errors
    ) -> None:
        self.changes = Changes()
        self.closed = False
        self._budget = budget
        self._root = root
        self._steps = steps
        self._placement = placement
        self._errors = errors
        self._session = Session(settings, self._stop)
        self._ahead: deque[PrefetchedFile] = deque()
        self._current: PrefetchedFile | None = None  # the consumer's
        self._failure: list[Exception] = []  # raised at once
        self._listing_errors: list[Exception] = []  # raised after the files that came before

    async def __anext__(self) -> Result:
        await anyio.lowlevel.checkpoint_if_cancelled()
        if self._current is not None:
            self._current.used.set()
        await self.changes.until(self._can_answer)
        if self.closed:
            raise RuntimeError("the block of prefetching has ended, and its files are deleted: iterate inside it")
        try:
            self.raise_error()
        except StopAsyncIteration as error:
            raise_from_iterator(error)
        if self.fetcher.done and not self.fetcher.returned:
            await anyio.lowlevel.checkpoint()  # a real cancellation is no failure
            raise CleanstopError("prefetching was stopped before its last file. Open it again, with start= to resume.")
        if not self._ahead:
            if self._listing_errors:
                raise_from_iterator(self._listing_errors.pop())
            raise StopAsyncIteration
        self._current = self._ahead.popleft()
        self.changes.notify()
        result = self._current.result
        assert result is not None
        if result.error is not None and self._errors == "raise":
            raise_from_iterator(result.error)
        return result

    def _can_answer(self) -> bool:
        if self.fetcher.done or self.closed:
            return True
        if self.fetcher.cancelled or (self._current is not None and not self._current.gone):
            return False
        return bool(self._ahead) and self._ahead[0].result is not None

    def raise_error(self) -> None:
        self.fetcher.raise_error()
        if self._failure:
            reraise(self._failure.pop())

    def _stop(self, error: Exception) -> None:
        if not self.fetcher.cancelled:
            self._failure.append(error)
            self.fetcher.cancel()

    async def fetch_all(self, listing: Listing) -> None:
        most = max(_MOST_AHEAD, self._session.concurrency)
        async with self._session:
            # A file has a task until it is deleted. The budget decides how many of them download.
            await run(self._files(listing, most), PrefetchedFile.run, concurrency=2 * most)

    async def _files(self, listing: Listing, most: int) -> Batches[PrefetchedFile]:
        positions = count()
        try:
            async with aclosing(listing(self._session, Destination(self._root, self._placement))) as batches:
                async for batch in batches:
                    await anyio.lowlevel.checkpoint()
                    for item in batch:
                        yield [self._add(item, next(positions))]
                        await self.changes.until(lambda: not self._budget.waiting and len(self._ahead) < most)
        except Exception as error:
            add_way_out(error)
            self._listing_errors.append(error)

    def _add(self, item: Item, position: int) -> PrefetchedFile:
        destination = partial(Destination, os.path.join(self._root, str(position)), self._placement)
        shape = self._steps.shape(item.name or "")
        file = PrefetchedFile(self._session, item, shape, position, destination, self._budget, self.changes.notify)
        self._ahead.append(file)
        file.request()
        return file
