"""One file's life: wait for room, download it into a folder of its own, keep it until it has been used, delete it."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import anyio

from ..._core.errors import SpaceError, add_way_out
from ..._core.signals import notify, observers
from ..._core.threads import run_io
from ..._core.units import format_excess
from ..._disk.tree import remove_any
from ..._formats.names import Shape
from ..._transfer.destination.folder import Destination
from ..._transfer.fetch import fetch_file
from ..._transfer.planning.items import Item
from ..._transfer.progress import FileProgress
from ..._transfer.report import Result
from ..._transfer.session import Session
from .budget import Budget, Reservation


class PrefetchedFile:
    """``result`` is set while the file can be handed out. ``changed`` is called when there is news."""

    def __init__(
        self,
        session: Session,
        item: Item,
        shape: Shape,
        position: int,
        new_destination: Callable[[], Destination],
        budget: Budget,
        changed: Callable[[], None],
    ) -> None:
        self.result: Result | None = None
        self.used = anyio.Event()  # set by the consumer
        self.gone = False  # its path no longer exists
        self._item = item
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
        self._room = Reservation(position, item.size if self._verbatim else None, self._start, self._evict)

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
        item, room, budget = self._item, self._room, self._budget
        assert item.name is not None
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
            result = await fetch_file(self._session, destination, item.source, self._shape, name=item.name)
        finally:
            destination.locks.close()
        if result.error is None:
            budget.finish(room, space.used, peak=space.limit)
            return result
        if self._refused > budget.limit:
            return replace(result, path=None, error=self._too_large(self._refused))
        return None if self._refused else replace(result, path=None)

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
            "Raise budget, or read this file with stream()."
        )
