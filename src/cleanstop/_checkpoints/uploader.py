"""Uploads behind training: one at a time, the newest first, and within the grace after a signal."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable

import anyio

from .._core.contexts import asynccontextmanager
from .._core.errors import ChecksumError, add_note, explain
from .._core.tasks import TaskGroup
from .._disk.leftovers import warn
from .layout import StepFolder, newest_first
from .remote import Remote
from .stopping import POLL_SECONDS, StopRequest


class Uploader:
    """``failed`` gets each error. ``after`` is awaited after each upload, when that checkpoint is no longer in use."""

    def __init__(
        self,
        remote: Remote,
        stop: StopRequest,
        failed: Callable[[Exception], None],
        after: Callable[[], Awaitable[None]],
    ) -> None:
        self._remote = remote
        self._stop = stop
        self._failed = failed
        self._after = after
        self._waiting: dict[int, StepFolder] = {}  # by step, the newest last. One stays here until it is sent
        self._current: StepFolder | None = None
        self._own: set[tuple[str, int]] = set()  # those of them that this block saved
        self._has_failed = False  # so nothing is tried until the next save
        self._holds = 0
        self._closing = False
        self._scope = anyio.CancelScope()
        self._changed = anyio.Event()

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting) and not self._has_failed

    @property
    def waiting(self) -> list[StepFolder]:
        return list(self._waiting.values())

    def offer(self, entries: Iterable[StepFolder], *, just_saved: bool = False) -> None:
        for entry in reversed(newest_first(entries)):
            self._waiting.pop(entry.step, None)
            self._waiting[entry.step] = entry
            if just_saved:
                self._own.add(entry.key)
        self._has_failed = False
        self._notify()

    def withdraw(self, entries: Iterable[StepFolder]) -> list[StepFolder]:
        """These need no upload any more. Returns those that are not being read."""
        unused = [entry for entry in entries if entry != self._current]
        for entry in unused:
            self._settle(entry)
        return unused

    def close(self, *, try_again: bool) -> None:
        """Let ``run`` end once nothing is waiting."""
        self._closing = True
        self._has_failed &= not try_again
        self._notify()

    @asynccontextmanager
    async def held(self, step: int | None = None) -> AsyncIterator[None]:
        """Begin no upload in the block. One of ``step``, or with None any, is stopped, and starts again afterwards."""
        self._holds += 1
        try:
            while self._current is not None and step in (None, self._current.step):
                self._scope.cancel()
                await self._changed.wait()
            yield
        finally:
            self._holds -= 1
            self._notify()

    async def run(self) -> None:
        while self.is_busy or not self._closing:
            if not self.is_busy or self._holds:
                await self._changed.wait()
                continue
            entry = self._newest()
            if entry.key not in self._own and not self._remote.needs(entry):
                self._settle(entry)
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

    def _newest(self) -> StepFolder:
        return next(reversed(self._waiting.values()))

    def _settle(self, entry: StepFolder) -> None:
        self._own.discard(entry.key)
        if self._waiting.get(entry.step) == entry:
            del self._waiting[entry.step]

    def _notify(self) -> None:
        self._changed.set()
        self._changed = anyio.Event()

    async def _send(self, entry: StepFolder) -> None:
        try:
            async with TaskGroup() as group:
                group.start_soon(self._watch, entry)
                await self._remote.send(entry, hurried=lambda: self._stop.received)
                self._settle(entry)
                group.cancel()
        except Exception as error:
            is_damaged = isinstance(error, ChecksumError)
            if is_damaged and entry.key not in self._own:  # an old one that somebody edited must not end training
                warn(f"did not upload step {entry.step}: {explain(error)}")
            else:
                add_note(error, f"cleanstop: while updating the remote with step {entry.step}, in {entry.location}")
                self._failed(error)
            if is_damaged:
                self._settle(entry)
            else:
                self._has_failed = True

    async def _watch(self, entry: StepFolder) -> None:
        """After a signal, give way to a newer one. A handler cannot safely wake the loop, so look now and then."""
        while not self._stop.grace_is_over:
            await anyio.sleep(POLL_SECONDS)
            if self._stop.received and self._waiting and self._newest() != entry:
                return self._scope.cancel()
        steps = ", ".join(map(str, self._waiting))
        warn(f"did not upload step {steps}: the grace after the signal is over. The next run in this folder will.")
        self._waiting.clear()
        self._scope.cancel()
