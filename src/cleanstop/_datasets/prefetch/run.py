"""The block of ``prefetching``: a task for each file ahead of the consumer, and the iterator that hands them out."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import anyio

from ..._cache.api import Cache
from ..._core.contexts import asynccontextmanager
from ..._core.errors import CleanstopError, SourceError, SpaceError, add_way_out
from ..._core.run import Batches, run
from ..._core.signals import notify, observers
from ..._core.tasks import Changes, Child, in_background, raise_from_iterator, reraise
from ..._core.threads import entered_in_thread, run_io
from ..._core.units import format_excess
from ..._disk.target import StrPath
from ..._disk.tree import remove_any
from ..._formats.names import Shape
from ..._temp.blocking import temp_dir, temp_root
from ..._transfer.destination.folder import Destination, remove_leftovers
from ..._transfer.fetch import fetch_file
from ..._transfer.progress import FileProgress
from ..._transfer.report import Result
from ..._transfer.session import CallSession
from ..._transfer.settings import Errors, Placement, SessionSettings, Steps
from .budget import Budget, Reservation
from .markers import is_marker
from .order import Order, Turn

if TYPE_CHECKING:
    from ..._cache.fetch import OpenCache

_MOST_AHEAD = 256  # files, however small, so that memory does not depend on the budget


class PrefetchedFiles:
    """What ``prefetching`` gives. Iterate over it for each file's ``Result``."""

    def __init__(self, files: _Prefetcher) -> None:
        self._files = files

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Result:
        return await self._files.take()

    @property
    def position(self) -> dict[str, Any]:
        """A JSON value for ``start=``, with the number of finished files under ``"files"``.

        A file is finished once the next is asked for, so the one in hand comes again. It stays right after the block.
        """
        return self._files.position.to_json()


@asynccontextmanager
async def prefetch(
    order: Order,
    budget: Budget,
    dir: StrPath | None,
    cache: Cache | None,
    settings: SessionSettings,
    steps: Steps,
    placement: Placement,
    errors: Errors,
) -> AsyncIterator[PrefetchedFiles]:
    parent = await run_io(_prepare, dir)
    async with entered_in_thread(temp_dir(parent)) as root:
        files = _Prefetcher(order, budget, str(root), settings, steps, placement, errors)
        async with in_background(partial(files.fetch_all, cache), files.changes.notify) as files.fetcher:
            try:
                yield PrefetchedFiles(files)
            finally:
                files.closed = True
        files.raise_error()


def _prepare(dir: StrPath | None) -> str:
    os.makedirs(parent := temp_root(dir), exist_ok=True)
    remove_leftovers(parent)  # of a process that was killed
    return parent


class _Prefetcher:
    fetcher: Child[None]

    def __init__(
        self,
        order: Order,
        budget: Budget,
        root: str,
        settings: SessionSettings,
        steps: Steps,
        placement: Placement,
        errors: Errors,
    ) -> None:
        self.changes = Changes()
        self.closed = False
        self.position = order.start
        self._order = order
        self._budget = budget
        self._root = root
        self._steps = steps
        self._placement = placement
        self._errors = errors
        self._session = CallSession(settings, self._stop)
        self._ahead: deque[PrefetchedFile] = deque()
        self._current: PrefetchedFile | None = None  # the consumer's
        self._failure: list[Exception] = []  # raised at once
        self._listing_errors: list[Exception] = []  # raised after the files that came before

    async def take(self) -> Result:
        await anyio.lowlevel.checkpoint_if_cancelled()
        if self._current is not None and not self.closed:
            self.position = self._current.turn.after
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
        self.position = self._current.turn.before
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

    async def fetch_all(self, cache: Cache | None) -> None:
        most = max(_MOST_AHEAD, self._session.concurrency)
        lasting = replace(self._placement, durable=True)  # unlike our own files, those of a cache outlive a power cut
        async with self._session, nullcontext() if cache is None else cache._opened(self._session, lasting) as cached:
            # A file has a task until it is deleted. The budget decides how many of them download.
            await run(self._files(cached, most), PrefetchedFile.run, concurrency=2 * most)

    async def _files(self, cache: OpenCache | None, most: int) -> Batches[PrefetchedFile]:
        try:
            async with aclosing(self._order.turns(self._session, Destination(self._root, self._placement))) as batches:
                async for batch in batches:
                    await anyio.lowlevel.checkpoint()
                    for turn in batch:
                        yield [self._add(turn, cache)]
                        await self.changes.until(lambda: not self._budget.waiting and len(self._ahead) < most)
        except Exception as error:
            add_way_out(error)
            self._listing_errors.append(error)

    def _add(self, turn: Turn, cache: OpenCache | None) -> PrefetchedFile:
        destination = partial(Destination, os.path.join(self._root, str(turn.before.files)), self._placement)
        shape = self._steps.shape(turn.item.name or "")
        file = PrefetchedFile(self._session, cache, turn, shape, destination, self._budget, self.changes.notify)
        self._ahead.append(file)
        file.request()
        return file


class PrefetchedFile:
    """``result`` is set while the file can be handed out. ``changed`` is called when there is news."""

    def __init__(
        self,
        session: CallSession,
        cache: OpenCache | None,
        turn: Turn,
        shape: Shape,
        new_destination: Callable[[], Destination],
        budget: Budget,
        changed: Callable[[], None],
    ) -> None:
        self.result: Result | None = None
        self.used = anyio.Event()  # set by the consumer
        self.gone = False  # its path no longer exists
        self.turn = turn
        self._item = turn.item
        self._cache = cache
        self._new_destination = new_destination
        self._folder = str(new_destination().shown)
        self._session = session
        self._budget = budget
        self._changed = changed
        self._shape = shape
        self._verbatim = not (shape.codec or shape.archive or shape.sniff or shape.transform)
        self._started = anyio.Event()
        self._scope = anyio.CancelScope()
        self._refused = 0  # the size that it last could not grow to
        self._room = Reservation(
            turn.before.files, turn.item.size if self._verbatim else None, self._start, self._evict
        )

    def request(self) -> None:
        """Join the queue for room, or fail at once."""
        item, room = self._item, self._room
        if item.error is not None or (room.need or 0) > self._budget.limit:
            self.result = Result(item.source, None, "failed", error=item.error or self._too_large(room.need or 0))
            return
        if item.source._stream is not None and self._session.retrier.settings.attempts == 1:
            room.need = self._budget.limit  # it cannot be read twice, so it must never be evicted
        self._budget.request(room)

    async def run(self) -> None:
        self._session.tally.plan([self._item.size])
        self._progress: FileProgress | None = self._session.tally.begin(self._item.size)
        if self.result is not None:
            await self._report(self.result)
        while self.result is None:
            await self._started.wait()
            result = None
            with self._scope:
                if (result := await self._download()) is not None:
                    await self._report(result)
                if result is not None and result.error is None and not self._scope.cancel_called:
                    self.result = result
                    self._changed()
                    await self.used.wait()
                    await self._move_aside()
            await run_io(remove_any, self._folder)
            if self.used.is_set():
                self._budget.release(self._room)
            elif self._scope.cancel_called or result is None:
                self._started, self._scope = anyio.Event(), anyio.CancelScope()
                self._budget.request(self._room)
            else:
                self.result = result
                self._budget.release(self._room)
        self.gone = True
        self._changed()

    def _start(self) -> None:
        self._started.set()
        self._changed()

    def _evict(self) -> None:
        self.result = None
        self._scope.cancel()

    async def _download(self) -> Result | None:
        """None if it ran out of room, and must try again with more."""
        room, budget = self._room, self._budget
        destination = self._new_destination()
        space, self._refused = destination.space, 0

        def grow(size: int) -> None:  # in the thread that writes
            if budget.grow(room, size):
                space.limit = max(size, space.limit or 0)
                return
            self._refused = size
            announced = self._verbatim and not space.used  # else this is only how far it has got
            room.need = min(budget.limit, size if announced else 2 * size)

        space.limit, space.on_full = 0, grow
        try:
            await run_io(destination.open)
            result = await self._fetch(destination)
        finally:
            destination.locks.close()
        if result.error is None:
            budget.finish(room, space.used, peak=space.limit)
            return result
        if self._refused > budget.limit:
            return replace(result, path=None, error=self._too_large(self._refused))
        return None if self._refused else replace(result, path=None)

    async def _fetch(self, destination: Destination) -> Result:
        source, name = self._item.source, self._item.name
        assert name is not None
        if self._cache is None:
            result = await fetch_file(self._session, destination, source, self._shape, name=name)
        else:
            from ..._cache.delivery import fetch_through

            result = await fetch_through(self._cache, destination, source, self._shape, name)
        if result.error is None and await run_io(is_marker, destination.path(self._shape.name)):
            # It has been counted, so to pass over it would leave this rank's count of results one short.
            problem = f"{source} is a marker, not data. Give its name as marker=, or leave it out with exclude=."
            return replace(result, status="failed", error=SourceError(problem))
        return result

    async def _report(self, result: Result) -> None:
        if result.error is not None:
            add_way_out(result.error)
        if observers:
            notify("file", name=str(result.source), status=result.status, size=result.size)
        progress, self._progress = self._progress, None
        if progress is not None:  # a file that was evicted counts once
            self._session.tally.end(progress, result)
        await self._session.emit_result(result)

    async def _move_aside(self) -> None:
        """Deleting a large file takes a while, which the consumer need not wait for."""
        with suppress(OSError):
            await run_io(os.rename, self._folder, aside := self._folder + ".used")
            self._folder, self.gone = aside, True
            self._changed()

    def _too_large(self, size: int) -> SpaceError:
        needed, limit = format_excess(size, self._budget.limit, self._budget.given)
        how = " (an archive and its content count together)" if self._shape.archive or self._shape.sniff else ""
        return SpaceError(
            f"{self._item.source} needs at least {needed} on disk{how}, but budget is {limit}. "
            "Raise budget, or read this file with stream().",
            "quota",
        )
