"""Download small files by the batch: a few loops send, check and commit many, and no file has a task of its own.

Invariant: this only ever ends a file that has come whole and right at the first request. Any other file gets a task,
whose ``copy`` begins with the very request and reply that were had here. So no rule for failures is written twice, no
request is repeated, and attempts count as always. What is right is decided by the same state and the same commit.
"""

from __future__ import annotations

import math
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import dataclass
from itertools import islice, takewhile

import anyio

from .._core import sizes
from .._core.run import Batches
from .._core.threads import ThreadCall, run_io
from .._disk.target import Target
from .._formats.names import Shape
from .._stores.hosts import Host
from .._stores.http.ahead import MOST_BYTES, Ahead, AsksAhead, Queue
from .._stores.stall import StallTimer
from .copy.job import result_of
from .copy.state import CopyState, Step
from .destination import existing
from .destination.folder import Destination
from .identity import identify
from .planning.items import Item
from .report import Result
from .session import Begun
from .sinks.commit import Commit
from .sinks.file import FileSink
from .transfers import Handle, Transfers

_LEAST_FILES = 64  # for which batches are worth beginning
_LONGEST_WAIT = 0.05  # seconds for a batch to fill, or for the tasks that are under way to end
_SLOW = 1.0  # seconds after which a request gets a task, and so a time-out
_YIELD_EVERY = 32  # files
_ROOM = 64 << 20  # more than all the batches under way can hold


class SmallFiles:
    """Stands between a run's plan and its tasks, which do ``handle``. ``shape_of`` takes an item's name."""

    def __init__(
        self, transfers: Transfers, destination: Destination, shape_of: Callable[[str], Shape], handle: Handle
    ) -> None:
        self._handle = handle
        self._transfers = transfers
        self._session = transfers.session
        self._destination = destination
        self._shape_of = shape_of

    async def rest_of(self, batches: Batches[Item]) -> Batches[Item]:
        """The items that need a task. The first few always get one, which shows what their server is like."""
        pause = least_pause = 2 * self._session.concurrency  # files before the next try
        async with aclosing(batches):
            async for batch in batches:
                items = deque(batch)
                while len(items) >= pause + _LEAST_FILES:
                    yield [items.popleft() for _ in range(pause)]
                    if self._may_begin():
                        stretch = _Stretch(self._transfers, self._destination, self._shape_of, items)
                        yield await stretch.run()
                        if stretch.ended > 2 * sizes.COMMIT_FILES:
                            pause = least_pause
                            continue
                    pause *= 2
                yield list(items)

    def _may_begin(self) -> bool:
        """Is nothing asked of this run that takes a task for each file?"""
        session = self._session
        policy = session.retrier.settings
        if not self._transfers.is_unpaced() or session.limiters or session.disk_workers is None:
            return False
        return policy.timeout == policy.attempt_timeout == math.inf and not self._destination.keep_partial

    async def handle(self, item: Item) -> Result:
        """In a task. It may end without a look at the request that was begun for it."""
        try:
            return await self._handle(item)
        finally:
            if begun := self._session.begun.get(id(item.source)):
                await begun.aclose()
                del self._session.begun[id(item.source)]

    async def aclose(self) -> None:
        """For the files whose tasks never started."""
        async with AsyncExitStack() as stack:
            for begun in self._session.begun.values():
                stack.push_async_callback(begun.aclose)


@dataclass(slots=True, eq=False)
class _File:
    item: Item
    shape: Shape
    target: Target
    reader: AsksAhead
    ahead: Ahead


@dataclass(slots=True, eq=False)
class _Committing:
    file: _File
    state: CopyState
    sink: FileSink
    call: ThreadCall[None] | None = None
    error: Exception | None = None


class _Stretch:
    """Takes files from the front of ``items``, all of one host, until one of them needs a task."""

    def __init__(
        self, transfers: Transfers, destination: Destination, shape_of: Callable[[str], Shape], items: deque[Item]
    ) -> None:
        self.ended = 0  # files
        self._transfers = transfers
        self._session = transfers.session
        self._destination = destination
        self._shape_of = shape_of
        self._items = items
        self._takes_more = True
        self._queue: Queue | None = None
        self._host: Host | None = None
        self._host_name: str | None = None
        self._asked: dict[Ahead, _File] = {}  # in their order, until they are checked
        self._committing: deque[_Committing] = deque()
        self._for_tasks: list[_File] = []  # their replies have arrived

    async def run(self) -> list[Item]:
        """Returns the items whose requests are begun, and which need a task."""
        try:
            await self._ask(1)
            if self._queue is not None:
                await self._wait_for_tasks()
                await self._work(self._queue)
        finally:
            under_way = self._stop_asking()
            with anyio.CancelScope(shield=True):
                await self._stop_commits()
                await self._report(len(self._committing))
        self._leave_for_tasks(self._for_tasks, with_slots=False)
        return [file.item for file in (*under_way, *self._for_tasks)]

    async def _wait_for_tasks(self) -> None:
        """A moment, since their slots would else lie idle for a whole batch."""
        with anyio.move_on_after(_LONGEST_WAIT):
            while self._transfers.results.held:
                await anyio.sleep(_LONGEST_WAIT / 25)

    async def _work(self, queue: Queue) -> None:
        """While the disk has one batch and the loop another, the network has the next."""
        size = max(sizes.COMMIT_FILES, self._session.concurrency)
        while self._asked and self._may_go_on(queue):
            self._take_slots(queue)
            await self._ask(2 * size - len(self._asked))
            with anyio.move_on_after(_LONGEST_WAIT):
                await queue.wait(min(size, len(self._asked)))
            earlier = len(self._committing)
            await self._check(queue.take_arrived())
            await self._finish(earlier)
            if not self._asked:
                await self._ask(1)
        queue.is_stopped = True
        await self._check(queue.take_arrived())
        await self._finish(len(self._committing))

    def _may_go_on(self, queue: Queue) -> bool:
        assert self._host is not None
        sent_at = next(iter(self._asked)).sent_at
        is_slow = sent_at is not None and time.monotonic() - sent_at > _SLOW
        return not (queue.is_stopped or is_slow or self._for_tasks or self._host.restricted)

    def _take_slots(self, queue: Queue) -> None:
        """All those of the run that no task has. Each is a slot of the host too."""
        assert self._host is not None
        while queue.limit < self._session.concurrency - self._transfers.results.held:
            queue.limit += 1
            self._host.start()
            self._session.spare_connections -= 1

    # Asking.

    async def _ask(self, count: int) -> None:
        """Queue the requests of the next ``count`` items, as far as they can do without a task."""
        destination = self._destination
        # Another run must see a lock on each name, and near a quota files may have to be deleted before others fit.
        has_company = not destination.locks.uses_files and destination.locks.look_for_others()
        self._takes_more &= not has_company and destination.space.headroom > _ROOM
        if not self._takes_more:
            return
        self._takes_more = False
        wanted = list(islice(self._items, count))
        with suppress(Exception), StallTimer("", 1):  # a task meets the same failure, and knows what to do
            for item, shape, target in await self._free_names(wanted):
                if not await self._queue_request(item, shape, target):
                    return
                self._items.popleft()
                wanted.pop()
                if not len(wanted) % _YIELD_EVERY:
                    await anyio.lowlevel.checkpoint()
            self._takes_more = not wanted

    async def _free_names(self, items: list[Item]) -> list[tuple[Item, Shape, Target]]:
        """For the first of ``items``, up to one that is no plain new file."""
        destination = self._destination
        found = []
        must_look = False
        for item in items:
            if item.error is not None or item.name is None or (item.size or 0) > MOST_BYTES:
                break
            shape = self._shape_of(item.name)
            if shape.changes_bytes or shape.archive or shape.sniff:
                break
            target = Target(destination.path(shape.name), None)
            must_look = must_look or destination.may_hold(target.path) or destination.may_hold_partial(target.folder)
            found.append((item, shape, target))
        return await run_io(lambda: list(takewhile(self._is_free, found))) if must_look else found

    def _is_free(self, entry: tuple[Item, Shape, Target]) -> bool:
        """Blocks."""
        item, shape, target = entry
        finding = existing.look(self._destination, item.source, shape, self._destination.shown / shape.name)
        return finding == existing.Finding(target) and not self._destination.holds_partial(target)

    async def _queue_request(self, item: Item, shape: Shape, target: Target) -> bool:
        reader = self._session.reader(item.source, item.source.url, shape.name)
        if not isinstance(reader, AsksAhead) or (self._host is not None and reader.host != self._host_name):
            return False
        if (ahead := await reader.first_request()) is None:
            return False
        if self._queue is None:
            self._queue = ahead.new_queue()
            self._host = self._session.retrier.host(reader.host)
            self._host_name = reader.host
        if not self._queue.add(ahead):
            return False
        self._asked[ahead] = _File(item, shape, target, reader, ahead)
        return True

    def _stop_asking(self) -> list[_File]:
        """Put back the items that were not asked for. Returns those whose replies are under way, or are no file."""
        queue = self._queue
        if queue is None or self._host is None:
            return []
        self._items.extendleft(self._asked.pop(ahead).item for ahead in reversed(queue.close()))
        under_way: list[_File] = []
        for file in self._asked.values():
            (self._for_tasks if file.ahead.has_arrived else under_way).append(file)
        self._leave_for_tasks(under_way, with_slots=True)
        for _ in range(queue.limit - len(under_way)):
            self._host.release(None)
        self._session.spare_connections += queue.limit
        return under_way

    def _leave_for_tasks(self, files: list[_File], *, with_slots: bool) -> None:
        for file in files:
            begun = Begun(file.reader, file.ahead, self._host if with_slots else None)
            self._session.begun[id(file.item.source)] = begun

    # Checking and committing.

    async def _check(self, arrived: Sequence[Ahead]) -> None:
        """Have each file's state look at its reply, and start the commits of those that it accepts."""
        assert self._host is not None
        accepted: list[_Committing] = []
        for start in range(0, len(arrived), _YIELD_EVERY):
            if start:
                await anyio.lowlevel.checkpoint()
            # One step for all files, then the next, keeps the code in the processor's caches.
            files = [self._prepare(self._asked.pop(ahead)) for ahead in arrived[start : start + _YIELD_EVERY]]
            for committing in [each for each in files if each.file.ahead.is_plain()]:
                with suppress(Exception):  # as above
                    if await self._receive(committing):
                        accepted.append(committing)
        for committing in accepted:
            committing.call = committing.sink.start_commit(more_to_come=committing is not accepted[-1])
        if accepted:
            self._host.record_reply()

    def _prepare(self, file: _File) -> _Committing:
        source = file.item.source
        commit = Commit(self._destination, file.target, source, file.shape)
        state = CopyState(source, max_bytes=file.shape.max_bytes)
        state.allow_placeholders = self._session.allow_placeholders
        committing = _Committing(file, state, FileSink(commit, self._session.disk_workers))
        self._committing.append(committing)
        return committing

    async def _receive(self, committing: _Committing) -> bool:
        """True if the sink now has the whole file."""
        state = committing.state
        sink = committing.sink
        reader = committing.file.reader
        await sink.open(state)
        state.log_in(await identify(reader, state.location))
        span, start, end = state.next_request(reader.label, on_network=True)
        reader.ahead = committing.file.ahead
        body = await reader.open(start, end, state.held)
        if state.on_reply(span, body) is not Step.RESTART or (content := body.whole_file) is None:
            return False
        await sink.restart(body.version)
        sink.write(0, state.on_chunk(span, body, content))
        return True

    async def _finish(self, count: int) -> None:
        """Wait for the first ``count`` commits."""
        for committing in list(islice(self._committing, count)):
            try:
                if committing.call is not None:
                    await committing.call.result()
            except Exception as error:
                committing.error = error
            await self._close(committing, committing.error)
        await self._report(count)

    async def _stop_commits(self) -> None:
        for committing in self._committing:
            if committing.call is not None:
                committing.call.ask_to_stop()
        async with AsyncExitStack() as stack:
            for committing in self._committing:
                stack.push_async_callback(self._close, committing, sys.exception())
                if committing.call is not None:
                    stack.push_async_callback(committing.call.stop)

    async def _close(self, committing: _Committing, after: BaseException | None) -> None:
        committing.call = None
        await committing.sink.abort(after)

    async def _report(self, count: int) -> None:
        """Of the first ``count`` commits, which are over. A file that did not get its name is left for a task."""
        budget = self._session.retrier.settings.budget
        for _ in range(count):
            committing = self._committing.popleft()
            file = committing.file
            delivery = committing.sink.delivery
            if delivery.status is None:
                self._for_tasks.append(file)
                continue
            if budget is not None:
                budget._earn()
            self.ended += 1
            path = self._destination.shown / file.shape.name
            if committing.error is None:
                result = result_of(committing.state, delivery, path, attempts=1)
            else:
                result = Result(file.item.source, path, "failed", attempts=1, error=committing.error)
            await self._transfers.add_ended(file.item, result)
