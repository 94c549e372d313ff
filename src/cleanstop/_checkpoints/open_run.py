"""The work behind an open run: save, find the latest, rotate, and keep the failures of what runs in the background."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import anyio

from .._core.contexts import asynccontextmanager
from .._core.errors import CleanstopError, add_note, explain
from .._core.locks import FileLock
from .._core.redact import redact
from .._core.tasks import TaskGroup, reraise
from .._core.threads import check_cancelled, run_in_thread, run_io, run_to_completion
from .._disk.floor import full_disk_as_space_error, unmasking_torch_errors
from .._disk.leftovers import warn
from .._disk.staging import StagedFolder
from .catalog import FolderCatalog
from .folder import RunFolder, create_folder, sync_and_hash, write_marker
from .layout import Inventory, StepFolder, newest_first
from .presence import Presence
from .ranks import RankPart, Ranks, require_files
from .remote import Remote
from .retention import Retention
from .settings import CheckpointSettings
from .sigterm import POLL_SECONDS, Sigterm
from .uploader import Uploader


class OpenRun:
    def __init__(self, settings: CheckpointSettings, sigterm: Sigterm) -> None:
        self.sigterm = sigterm
        self._settings = settings
        self._retention = Retention(settings.keep, settings.best)
        self._folder = RunFolder(settings.dir, self._retention, settings.min_free, settings.lock_timeout)
        self._here = FolderCatalog(settings.dir)
        self._remote = Remote(settings.remote, settings, self._retention) if settings.remote else None
        self._presence = Presence(settings.dir, settings.rank)
        self._ranks = Ranks(self._folder, self._presence, settings.rank, settings.world_size)
        self._uploader = None
        if self._remote and settings.rank == 0:
            self._uploader = Uploader(self._remote, sigterm, self._failed, self._rotate_after_upload)
        self._changing = anyio.Lock()  # held to publish or remove a checkpoint
        self._saving_later: anyio.Event | None = None
        self._parts: list[RankPart] = []
        self._failures: list[BaseException] = []
        self._accepting = False
        self._has_saved = False

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        error: BaseException | None = None
        try:
            await run_io(create_folder, self._settings.dir, self._settings.lock_timeout)
            await run_io(self._presence.open)
            async with TaskGroup(interrupts_body=False) as self._tasks:
                if self._uploader:
                    self._tasks.start_soon(self._uploader.run)
                self._accepting = True
                try:
                    yield
                except (Exception, SystemExit) as raised:  # a crash or an exit is when the last checkpoint matters most
                    error = raised
                self._accepting = False
                await self._finish()
            if error is not None:
                reraise(error)
            self._raise_failures()
        except BaseException as raised:
            error = raised
            for failure in self._failures:
                add_note(raised, f"cleanstop: a checkpoint also failed: {explain(failure)}")
                warn(f"could not finish a checkpoint: {explain(failure)}")
            raise
        finally:
            self._accepting = False
            await run_to_completion(self._close, error)

    async def _finish(self) -> None:
        await self._wait_for_save()
        while self._parts:
            await anyio.sleep(POLL_SECONDS)
        if self._uploader:
            self._uploader.close()

    def _close(self, error: BaseException | None) -> None:
        try:
            for part in self._parts:
                part.staged.discard(error)
            self._folder.close(error)
        finally:
            self._presence.close(leave_trace=error is not None and self._settings.world_size > 1)

    def _failed(self, error: BaseException) -> None:
        self._failures.append(error)

    def _raise_failures(self) -> None:
        if self._failures:
            first, *others = self._failures
            self._failures = []
            for other in others:
                add_note(first, f"cleanstop: a checkpoint also failed: {explain(other)}")
            reraise(first)

    async def _wait_for_save(self) -> None:
        while self._saving_later is not None:
            await self._saving_later.wait()

    async def begin_call(self) -> None:
        """Wait for a background save, and raise any failure. After SIGTERM, that must not cost the last save."""
        await self._wait_for_save()
        if not self._accepting:
            raise RuntimeError("the `checkpoints` block has ended: use what it gave you inside it")
        if not self.sigterm.received:
            self._raise_failures()

    @asynccontextmanager
    async def save(self, step: int, metrics: dict[str, Any]) -> AsyncIterator[Path]:
        staged = StagedFolder()
        final = self._folder.path_of(step)
        with_ranks = self._settings.world_size > 1
        try:
            suffix = self._ranks.suffix(step) if with_ranks else ""
            folder = await run_io(self._folder.stage, staged, step, suffix)
            with unmasking_torch_errors(self._folder.path, final):
                yield folder
            with full_disk_as_space_error(final):
                files = await sync_and_hash(staged)
                async with self._changing:
                    inventory = Inventory(step, await run_io(self._folder.next_saved), metrics, files)
                    if with_ranks:
                        await self._add_part(staged, inventory)
                    else:
                        await self._publish(staged, inventory)
        except BaseException as error:
            await run_to_completion(self._discard, staged, error)
            raise
        await run_to_completion(self._discard, staged, None)
        if with_ranks:
            await self._settle_parts()
        else:
            await self._rotate()

    def _discard(self, staged: StagedFolder, error: BaseException | None) -> None:
        # A finished part stays until the other ranks have theirs.
        if not any(part.staged is staged for part in list(self._parts)):
            staged.discard(error)

    async def _publish(self, staged: StagedFolder, inventory: Inventory) -> None:
        require_files(inventory.files, inventory.step)
        async with self._uploader.replacing(inventory.step) if self._uploader else nullcontext():
            await run_io(self._folder.publish, staged, inventory)
            await self._offer(inventory.step)

    def save_later(self, step: int, write: Callable[[Path], object], metrics: dict[str, Any]) -> None:
        ended = anyio.Event()
        self._saving_later = ended

        async def work() -> None:
            try:
                async with self.save(step, metrics) as folder:
                    await run_in_thread(_call, write, folder)
            except (Exception, SystemExit, KeyboardInterrupt) as error:
                add_note(error, f"cleanstop: while saving step {step} in the background")
                self._failed(error)
            finally:
                self._saving_later = None
                ended.set()

        self._tasks.start_soon(work)

    async def _offer(self, step: int) -> None:
        """Tell the uploader that ``step`` is published."""
        self._has_saved = True
        if self._uploader is None:
            return
        leaders = await run_io(self._folder.leaders, step)
        if leaders is not None:
            self._uploader.offer(*leaders)

    async def _rotate(self) -> None:
        if self._uploader or not self._remote:  # only the rank that uploads knows which are in use
            async with self._changing:
                await run_io(self._folder.rotate, self._uploader.in_use if self._uploader else ())

    async def _rotate_after_upload(self) -> None:
        if self._has_saved:
            await self._rotate()

    async def _add_part(self, staged: StagedFolder, inventory: Inventory) -> None:
        assert staged.path is not None
        await run_io(write_marker, staged.path, inventory)
        part = RankPart(staged, inventory)
        self._parts.append(part)
        self._tasks.start_soon(self._wait_for_ranks, part)

    async def _wait_for_ranks(self, part: RankPart) -> None:
        wait = POLL_SECONDS
        while part in self._parts:
            await anyio.sleep(wait)
            wait = min(wait * 1.5, 0.5)
            try:
                await self._settle_parts()
            except Exception as error:
                self._failed(error)

    async def _settle_parts(self) -> None:
        """Publish the steps that all ranks have finished, and drop this rank's parts that are no longer needed."""
        published = False
        async with self._changing:
            for part in list(self._parts):
                settled = True
                try:
                    settled = await run_io(self._is_published, part)
                    if settled:
                        published = True
                        await self._offer(part.inventory.step)
                except Exception as error:
                    self._failed(error)
                if settled:
                    await run_io(part.staged.discard)
                    self._parts.remove(part)
        if published:
            await self._rotate()

    def _is_published(self, part: RankPart) -> bool:
        later_parts = self._parts[self._parts.index(part) + 1 :]
        overtaken = any(map(self._ranks.is_taken, later_parts))
        if self._ranks.is_published(part, overtaken=overtaken):
            return True
        waited = time.monotonic() - part.since
        out_of_grace = self.sigterm.grace_is_over and waited > self._settings.grace
        if out_of_grace or waited > self._settings.rank_timeout:
            limit = "grace" if out_of_grace else "rank_timeout"
            late = ", ".join(map(str, self._ranks.missing(part.inventory.step)))
            raise CleanstopError(
                f"Step {part.inventory.step} was not saved: rank {late} did not finish it in time. "
                f"Check that every rank saves the same steps to a folder that they share, or raise {limit}."
            )
        return False

    async def latest(self) -> StepFolder | None:
        if self._remote is None:
            return await self._latest([])
        there = await self._remote.entries()
        lock = FileLock(os.path.join(self._folder.path, ".cleanstop-fetch-1"))
        try:
            if there and self._settings.world_size > 1:  # one rank fetches, and the others then find it here
                await lock.acquire()
            found = await self._latest(there)
        finally:
            await run_to_completion(partial(lock.release, remove=True))
        unsent = found and all(entry.saved < found.saved for entry in self._retention.whole(there))
        if found and unsent and self._uploader and self._presence.alone and not self._has_saved:
            self._uploader.offer(found, None)  # the run that saved it ended before its upload did
        return found

    async def _latest(self, there: list[StepFolder]) -> StepFolder | None:
        async with self._changing:  # a save reads and raises the same time
            here = await run_io(self._folder.entries)
            self._folder.saw(there)
        found = None
        for entry in newest_first([*here, *there]):
            is_here = entry in here
            problem = await (self._here.verify(entry) if is_here else self._fetch(entry))
            if problem is None:
                found = entry if is_here else entry._replace(location=self._folder.path_of(entry.step))
                self._retention.damaged.discard(found.key)
                break
            if is_here and entry.key not in [now.key for now in await self._here.entries()]:
                return await self._latest(there)  # a live run has replaced it meanwhile
            self._retention.damaged.add(entry.key)
            _pass_over(entry, problem)
        for entry in [*here, *there]:
            if entry.problem and (found is None or entry.step >= found.step):
                _pass_over(entry, entry.problem)
        return found

    async def _fetch(self, entry: StepFolder) -> str | None:
        assert self._remote is not None
        assert entry.inventory is not None
        staged = StagedFolder()
        try:
            folder = await run_io(self._folder.stage, staged, entry.step)
            problem = await self._remote.fetch(entry, folder)
            if problem is None:
                async with self._changing:
                    await run_io(self._folder.publish, staged, entry.inventory)
        except BaseException as error:
            await run_to_completion(staged.discard, error)
            raise
        await run_to_completion(staged.discard)
        return problem


def _pass_over(entry: StepFolder, problem: str) -> None:
    warn(f"passed over the checkpoint {redact(entry.location)}: {problem}")


def _call(write: Callable[[Path], object], folder: Path) -> None:
    try:
        with unmasking_torch_errors():
            write(folder)
    except asyncio.CancelledError as error:  # it must not pass for a cancellation of the run
        check_cancelled()
        raise RuntimeError(f"the function that writes the checkpoint raised {type(error).__name__}") from error
