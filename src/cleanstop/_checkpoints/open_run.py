"""An open run: its saves, in the foreground and behind it, and the failures of what runs in the background."""

from __future__ import annotations

import asyncio
import concurrent.futures
import errno
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any

import anyio

from .._core.contexts import asynccontextmanager
from .._core.errors import CleanstopError, add_note, explain
from .._core.tasks import TaskGroup, reraise
from .._core.threads import check_cancelled, run_in_thread, run_io, run_to_completion
from .._disk.floor import full_disk_as_space_error, unmasking_torch_errors
from .._disk.leftovers import warn
from .._disk.staging import StagedFolder
from .finder import Finder, by_rank, newest, of_step
from .folder import RunFolder, create_folder, write_marker
from .keeper import Keeper
from .layout import Inventory, StepFolder, name_of
from .presence import Presence
from .ranks import RankPart, Ranks, require_files
from .remote import Remote
from .retention import last_saves
from .sealing import seal, wait_for_torch
from .settings import CheckpointSettings
from .stopping import POLL_SECONDS, StopRequest
from .votes import FileVotes


class _Save:
    """One that is under way."""

    def __init__(self, step: int, metrics: dict[str, Any]) -> None:
        self.step = step
        self.metrics = metrics
        self.staged = StagedFolder()
        self.futures: list[concurrent.futures.Future[Any]] = []
        self.earlier_threads = set(threading.enumerate())


class OpenRun:
    def __init__(self, settings: CheckpointSettings, stop: StopRequest) -> None:
        self.stop = stop
        self._settings = settings
        self._folder = RunFolder(settings.dir, settings.min_free, settings.lock_timeout)
        remote = Remote(settings.remote, settings) if settings.remote else None
        self._finder = Finder(settings, self._folder, remote)
        self._keeper = Keeper(settings, self._folder, self._finder, remote, stop, self._failed)
        self._uploader = self._keeper.uploader
        self._presence = Presence(settings.dir, settings.rank, settings.world_size)
        self._ranks = Ranks(self._folder, self._presence, settings.rank, settings.world_size)
        self._votes = FileVotes(self._presence, settings.rank, settings.world_size, settings.rank_timeout)
        self._saves: list[_Save] = []
        self._open_blocks: list[_Save] = []
        self._background: list[anyio.Event] = []
        self._parts: list[RankPart] = []
        self._failures: list[BaseException] = []
        self._accepting = False
        stop.is_busy = self._is_busy

    def _is_busy(self) -> bool:
        return bool(self._saves or self._background or self._parts or (self._uploader and self._uploader.is_busy))

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        error: BaseException | None = None
        try:
            if not self._settings.read_only:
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
            if not self.stop.received:
                self._keeper.require_metric()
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
            # A failure that the program caught must not leave a clean end with uploads missing.
            self._uploader.close(try_again=not self._failures)

    def _close(self, error: BaseException | None) -> None:
        try:
            self._votes.close()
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
        while self._background:
            await self._background[0].wait()

    def require_open(self) -> None:
        if not self._accepting:
            raise RuntimeError("the `checkpoints` block has ended: use what it gave you inside it")

    async def begin_call(self, *, writes: bool = False) -> None:
        """Wait for a background save, and raise any failure. After a signal, that must not cost the last save."""
        await self._wait_for_save()
        self.require_open()
        if writes and self._settings.read_only:
            raise RuntimeError("these checkpoints were opened with read_only=True, so they cannot be changed")
        while writes and self.stop.is_ending:
            await anyio.sleep(POLL_SECONDS)
        if not self.stop.received:
            self._raise_failures()

    async def listed(self) -> list[tuple[StepFolder, bool]]:
        """The last save of each step, oldest first, and whether it is here."""
        view = await self._finder.listed()
        here = {entry.key for entry in view.here.entries}
        return [(entry, entry.key in here) for entry in reversed(last_saves(view.checkpoints()).values())]

    async def latest(self) -> StepFolder | None:
        found, view = await self._finder.find(newest)
        if found is None:
            self._finder.membership.began_afresh = True
        elif self._presence.alone:
            self._keeper.catch_up(found, view)
        return found

    async def get(self, step: int) -> StepFolder:
        found, view = await self._finder.find(partial(of_step, step))
        if found is None:
            steps = ", ".join(map(str, sorted(last_saves(view.checkpoints()))[-10:])) or "none"
            message = f"There is no checkpoint of step {step} (the highest: {steps})"
            raise FileNotFoundError(errno.ENOENT, message, self._folder.path_of(step))
        return found

    async def best(self) -> StepFolder | None:
        if self._settings.retention.best is None:
            raise ValueError('best() needs a metric: open the checkpoints with, for example, best=("loss", "min")')
        found, _ = await self._finder.find(partial(by_rank, self._settings.retention))
        return found

    async def roll_back(self, step: int) -> StepFolder:
        target = await self.get(step)
        await self._keeper.roll_back(target)
        return target

    async def agree(self, vote: bool) -> bool:
        """Without ``torch.distributed``."""
        has_peers = self._settings.world_size > 1 and not self._settings.read_only
        return await run_io(self._votes.agree, vote) if has_peers else vote

    @asynccontextmanager
    async def save(self, step: int, metrics: dict[str, Any]) -> AsyncIterator[Path]:
        save = _Save(step, metrics)
        async with AsyncExitStack() as stack:
            folder = await stack.enter_async_context(self._saving(save))
            self._open_blocks.append(save)
            try:
                yield folder
            finally:
                self._open_blocks.remove(save)
            if save.futures:
                self._in_background(step, partial(_finish_after_writers, save, stack.pop_all()))

    def publish_after(self, future: concurrent.futures.Future[Any]) -> None:
        if len(self._open_blocks) != 1:
            raise RuntimeError("publish_after must be called inside the block of one `run.save`")
        self._open_blocks[0].futures.append(future)

    def save_later(self, step: int, write: Callable[[Path], object], metrics: dict[str, Any]) -> None:
        async def work() -> None:
            save = _Save(step, metrics)
            async with self._saving(save) as folder:
                if future := future_in(await run_in_thread(_call, write, folder)):
                    save.futures.append(future)
                await _writers(save)

        self._in_background(step, work)

    def _in_background(self, step: int, work: Callable[[], Awaitable[None]]) -> None:
        ended = anyio.Event()
        self._background.append(ended)

        async def run() -> None:
            try:
                await work()
            except anyio.get_cancelled_exc_class():
                raise
            except BaseException as error:  # torch's CheckpointException is no Exception
                add_note(error, f"cleanstop: while saving step {step} in the background")
                self._failed(error)
            finally:
                self._background.remove(ended)
                ended.set()

        self._tasks.start_soon(run)

    @asynccontextmanager
    async def _saving(self, save: _Save) -> AsyncIterator[Path]:
        self._saves.append(save)
        try:
            async with self._staged(save) as folder:
                yield folder
            self.stop.note_save()
            await (self._settle_parts() if self._settings.world_size > 1 else self._keeper.rotate())
        finally:
            self._saves.remove(save)

    @asynccontextmanager
    async def _staged(self, save: _Save) -> AsyncIterator[Path]:
        step = save.step
        final = self._folder.path_of(step)
        with_ranks = self._settings.world_size > 1
        await self._keeper.join()
        try:
            folder = await run_io(self._folder.stage, save.staged, step, self._ranks.suffix(step) if with_ranks else "")
            with unmasking_torch_errors(self._folder.path, final):
                yield folder
            with full_disk_as_space_error(final):
                files = await seal(save.staged, step, save.earlier_threads)
                async with self._finder.changing:
                    inventory = self._keeper.inventory(step, save.metrics, files)
                    if with_ranks:
                        await self._add_part(save.staged, inventory)
                    else:
                        require_files(files, step)
                        await self._keeper.publish(save.staged, inventory)
        except BaseException as error:
            await run_to_completion(self._discard, save, error)
            raise
        await run_to_completion(self._discard, save, None)

    def _discard(self, save: _Save, error: BaseException | None) -> None:
        try:
            if error is not None:  # a background writer cannot be stopped, and would make the folder again
                concurrent.futures.wait(save.futures)
                wait_for_torch(save.earlier_threads)
        finally:
            # A finished part stays until the other ranks have theirs.
            if not any(part.staged is save.staged for part in list(self._parts)):
                save.staged.discard(error)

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
        async with self._finder.changing:
            for part in list(self._parts):
                settled = True
                try:
                    settled = await run_io(self._is_published, part)
                    if settled:
                        published = True
                        self._keeper.published(await self._folder.catalog.entry(name_of(part.inventory.step)))
                except Exception as error:
                    self._failed(error)
                if settled:
                    await run_io(part.staged.discard)
                    self._parts.remove(part)
        if published:
            await self._keeper.rotate()

    def _is_published(self, part: RankPart) -> bool:
        later_parts = self._parts[self._parts.index(part) + 1 :]
        overtaken = any(map(self._ranks.is_taken, later_parts))
        if self._ranks.is_published(part, overtaken=overtaken):
            return True
        waited = time.monotonic() - part.since
        out_of_grace = self.stop.grace_is_over and waited > self._settings.grace
        if out_of_grace or waited > self._settings.rank_timeout:
            limit = "grace" if out_of_grace else "rank_timeout"
            late = ", ".join(map(str, self._ranks.missing(part.inventory.step)))
            raise CleanstopError(
                f"Step {part.inventory.step} was not saved: rank {late} did not finish it in time. "
                f"Check that every rank saves the same steps to a folder that they share, or raise {limit}."
            )
        return False


async def _finish_after_writers(save: _Save, rest_of_save: AsyncExitStack) -> None:
    async with rest_of_save:
        await _writers(save)


async def _writers(save: _Save) -> None:
    for future in save.futures:
        while not future.done():
            await anyio.sleep(POLL_SECONDS)
        if future.cancelled():
            raise CleanstopError(f"Step {save.step} was not saved: its writer was cancelled.")
        future.result()


def future_in(result: object) -> concurrent.futures.Future[Any] | None:
    """What ``dcp.async_save`` returns is a future, or holds one."""
    future = getattr(result, "upload_completion", result)
    return future if isinstance(future, concurrent.futures.Future) else None


def _call(write: Callable[[Path], object], folder: Path) -> object:
    try:
        with unmasking_torch_errors():
            return write(folder)
    except asyncio.CancelledError as error:  # it must not pass for a cancellation of the run
        check_cancelled()
        raise RuntimeError(f"the function that writes the checkpoint raised {type(error).__name__}") from error
