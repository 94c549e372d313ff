"""Uploads behind training: one at a time, the newest first, and within the grace after SIGTERM."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable

import anyio

from .._core.contexts import asynccontextmanager
from .._core.errors import add_note
from .._core.tasks import TaskGroup
from .._disk.leftovers import warn
from .layout import StepFolder
from .remote import Remote
from .sigterm import POLL_SECONDS, Sigterm


class Uploader:
    """``failed`` gets each error. ``after`` is awaited after each upload, when that checkpoint is no longer in use."""

    def __init__(
        self,
        remote: Remote,
        sigterm: Sigterm,
        failed: Callable[[Exception], None],
        after: Callable[[], Awaitable[None]],
    ) -> None:
        self._remote = remote
        self._sigterm = sigterm
        self._failed = failed
        self._after = after
        self._newest: StepFolder | None = None
        self._best: StepFolder | None = None
        self._current: StepFolder | None = None
        self._settled: set[tuple[str, int]] = set()  # sent, or reported
        self._replacing: int | None = None
        self._closing = False
        self._scope = anyio.CancelScope()
        self._changed = anyio.Event()

    @property
    def in_use(self) -> set[int]:
        return {entry.step for entry in (self._current, self._next()) if entry}

    def offer(self, newest: StepFolder, best: StepFolder | None) -> None:
        """These take the place of any that are waiting."""
        self._newest = newest
        self._best = best
        self._settled &= {entry.key for entry in (newest, best) if entry}
        self._notify()

    def close(self) -> None:
        """Let ``run`` end once nothing is waiting."""
        self._closing = True
        self._notify()

    @asynccontextmanager
    async def replacing(self, step: int) -> AsyncIterator[None]:
        """Keep away from ``step``, whose files are about to change. An upload of it starts again afterwards."""
        self._replacing = step
        try:
            while self._current is not None and self._current.step == step:
                self._scope.cancel()
                await self._changed.wait()
            yield
        finally:
            self._replacing = None
            self._notify()

    async def run(self) -> None:
        while (entry := self._next()) or not self._closing:
            if entry is None or entry.step == self._replacing:
                await self._changed.wait()
                continue
            self._current = entry
            try:
                with anyio.CancelScope() as self._scope:
                    await self._send(entry)
            finally:
                self._current = None
                self._notify()
            try:
                await self._after()
            except Exception as error:
                self._failed(error)

    def _next(self) -> StepFolder | None:
        wanted = [self._newest] if self._sigterm.received else [self._newest, self._best]
        return next((entry for entry in wanted if entry and entry.key not in self._settled), None)

    def _notify(self) -> None:
        self._changed.set()
        self._changed = anyio.Event()

    async def _send(self, entry: StepFolder) -> None:
        try:
            async with TaskGroup() as group:
                group.start_soon(self._watch, entry)
                await self._remote.send(
                    entry, only_if_best=entry != self._newest, hurried=lambda: self._sigterm.received
                )
                self._settled.add(entry.key)
                group.cancel()
        except Exception as error:
            self._settled.add(entry.key)
            add_note(error, f"cleanstop: while updating the remote with step {entry.step}, saved in {entry.location}")
            self._failed(error)

    async def _watch(self, entry: StepFolder) -> None:
        """A signal handler cannot safely wake the loop, so look now and then."""
        while not self._sigterm.received or (entry == self._newest and not self._sigterm.grace_is_over):
            await anyio.sleep(POLL_SECONDS)
        if entry == self._newest:
            self._settled.add(entry.key)
            warn(f"stopped uploading step {entry.step}: the grace after SIGTERM is over. It is in {entry.location}.")
        self._scope.cancel()
