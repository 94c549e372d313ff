"""The writing side of a run: join it, publish each save, rotate, and roll back."""

from __future__ import annotations

import difflib
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import anyio

from .._core.errors import CleanstopError, SourceError
from .._core.redact import redact
from .._core.threads import run_io
from .._disk.leftovers import warn
from .._disk.staging import StagedFolder
from .._formats.manifests.stored import Record
from .catalog import Contents
from .finder import Finder, View
from .folder import RunFolder
from .layout import RECORD, Inventory, Lineage, Rollback, RunRecord, StepFolder
from .lineage import taken_up, went_back
from .remote import Remote
from .settings import CheckpointSettings
from .stopping import StopRequest
from .uploader import Uploader

_PATIENCE = 3.0  # of a first save for the remote, whose outage must not cost a checkpoint


class Keeper:
    def __init__(
        self,
        settings: CheckpointSettings,
        folder: RunFolder,
        finder: Finder,
        remote: Remote | None,
        stop: StopRequest,
        failed: Callable[[Exception], None],
    ) -> None:
        self._retention = settings.retention
        self._folder = folder
        self._finder = finder
        self._holdings = finder.holdings
        self._remote = remote
        uploads = remote is not None and settings.rank == 0 and not settings.read_only
        self.uploader = Uploader(remote, stop, failed, self._rotate_again) if remote and uploads else None
        self._run: Lineage | None = None
        self._last_step = 0
        self._last_saved: StepFolder | None = None  # by this block
        self._has_metric = settings.retention.best is None
        self._has_warned = False
        self._owes_rotation = False

    async def join(self) -> None:
        """Before the first save, settle which run it belongs to. Nothing has changed if this raises."""
        if self._run is not None:
            return
        membership = self._finder.membership
        here = await self._folder.catalog.contents()
        run_at_home = membership.run_at_home(here.entries)
        if self._finder.last_there is None and run_at_home is None:
            with anyio.move_on_after(_PATIENCE), suppress(OSError, SourceError):  # the first upload looks again
                if self._remote:
                    await self._remote.require_mounted()
                await self._finder.look_there()
        there = self._finder.last_there or Contents([], RunRecord())
        view = self._finder.view(here, there)
        run = membership.to_write(here.entries, there.entries)
        newest = next((entry.run for entry in view.checkpoints()), None)
        run = taken_up(run, newest, self._finder.next_saved())
        if self._remote:
            self._remote.was_seen = bool(view.ours(there))
            self._remote.run_at_home = run_at_home
            if run_at_home is None:
                await self._remote.prepare()
        await self._take_stock(view)
        self._run = self._run or run

    async def _take_stock(self, view: View) -> None:
        checkpoints = view.checkpoints()
        await self._note_rollbacks(view)
        self._holdings.reset(view.ours(view.here))
        self._last_step = checkpoints[0].step if checkpoints else 0
        self._has_metric |= any(map(self._retention.is_reported_by, checkpoints))
        if self._remote:
            self._remote.rollbacks = view.record.rollbacks

    async def _note_rollbacks(self, view: View) -> None:
        """Those of another machine, or one that was cut short. The note says that later saves here know of them."""
        if undone := view.undone(view.here) + view.strayed():
            await run_io(self._folder.set_aside, undone)
        if view.record.rollbacks != view.here.record.rollbacks:
            record = replace(view.here.record, rollbacks=view.record.rollbacks)
            await self._folder.catalog.write(RECORD, record.encode())

    def inventory(self, step: int, metrics: dict[str, Any], files: tuple[Record, ...]) -> Inventory:
        assert self._run is not None
        saved = self._finder.next_saved()
        run = went_back(self._run, saved, step) if step < self._last_step else self._run
        return Inventory(step, saved, metrics, files, run)

    async def publish(self, staged: StagedFolder, inventory: Inventory) -> None:
        entry = StepFolder(self._folder.path_of(inventory.step), inventory.step, inventory)
        async with self._uploads_held(inventory.step):
            try:
                await run_io(self._folder.publish, staged, inventory)
            finally:
                if staged.committed:
                    self.published(entry)

    def published(self, entry: StepFolder) -> None:
        if entry.run is None:  # a later save has rotated it out already
            return
        self._run = entry.run
        self._finder.membership.id = entry.run.id
        self._last_step = entry.step
        self._has_metric |= self._retention.is_reported_by(entry)
        self._holdings.add_afresh(entry)
        if self._remote and self.uploader:
            self._remote.may_claim = True
            self._remote.may_delete = self._has_metric
            if self._last_saved is None:  # an earlier job may have ended before its uploads did
                self.uploader.offer(self._holdings.all())
            self.uploader.offer([entry], just_saved=True)
        self._last_saved = entry

    def catch_up(self, found: StepFolder, view: View) -> None:
        """If the run was last saved in this folder, upload what that job did not get to. Nothing is deleted."""
        is_newest = all(entry.saved <= found.saved for entry in view.ours(view.there))
        if self.uploader and self._last_saved is None and is_newest and not found.fetched_by:
            here = [entry for entry in view.ours(view.here) if entry.has_our_name and not entry.fetched_by]
            there = {(entry.step, entry.saved) for entry in view.ours(view.there)}
            self.uploader.offer(entry for entry in here if (entry.step, entry.saved) not in there)

    async def rotate(self, *, just_saved: bool = True) -> None:
        if self._last_saved is None or (self._remote and not self.uploader):  # only rank 0 knows which are in use
            return
        async with self._finder.changing:
            last = self._last_saved
            expired = await self._holdings.expired(self._folder.catalog, last.step, last if just_saved else None)
            if not self._has_metric:
                return self._wait_for_metric(has_expired=bool(expired))
            unused = self.uploader.withdraw(expired) if self.uploader else expired
            self._owes_rotation = unused != expired
            if unused:
                await run_io(self._folder.remove, unused)  # after a failure they stay known, and are tried again
            for entry in unused:
                self._holdings.drop(entry)

    async def _rotate_again(self) -> None:
        if self._owes_rotation:
            await self.rotate(just_saved=False)

    def _wait_for_metric(self, *, has_expired: bool) -> None:
        """Validation may be rarer than saves. But a name that is nearly right is a mistake, which need not wait."""
        assert self._retention.best is not None
        assert self._last_saved is not None
        name = self._retention.best[0]
        if difflib.get_close_matches(name, self._last_saved.metrics, cutoff=0.85):
            self.require_metric()
        if has_expired and not self._has_warned:
            self._has_warned = True
            warn(f"deletes no checkpoint until a save reports {name!r}, the metric of best")

    def require_metric(self) -> None:
        if self._has_metric or self._last_saved is None or self._retention.best is None:
            return
        name = self._retention.best[0]
        given = ", ".join(map(repr, self._last_saved.metrics)) or "no metrics"
        raise CleanstopError(
            f"best names {name!r}, but no save has reported a number by that name; the last had {given}. "
            f"All checkpoints are kept. Correct the name, or pass metrics={{{name!r}: None}} while it has no value."
        )

    async def roll_back(self, target: StepFolder) -> None:
        """The remote comes first: if it cannot be reached, nothing has changed."""
        async with self._uploads_held(), self._finder.changing:
            rollback = Rollback.to(target, self._finder.next_saved())
            if self._remote and self.uploader:
                self._require_remote(target)
                self._remote.may_claim = True
                await self._remote.roll_back(target, rollback)
                self.uploader.withdraw(filter(rollback.undoes, self.uploader.waiting))
            view = await self._finder.look()
            record = replace(view.here.record, rollbacks=view.here.record.rollbacks | {rollback})
            await self._folder.catalog.write(RECORD, record.encode())
            await self._take_stock(view._replace(here=Contents(view.here.entries, record)))
            if self._run is not None and target.run is not None:
                self._run = taken_up(self._run, target.run, self._finder.next_saved())

    def _require_remote(self, target: StepFolder) -> None:
        """A folder that is not mounted looks like an empty one, and the real one would keep what was undone."""
        there = self._finder.last_there
        was_used = target.run and not target.run.offline and self._finder.membership.run_at_home([target])
        if self._remote and was_used and there and not (there.entries or there.record.writer):
            raise CleanstopError(
                f"{redact(self._remote.location)} holds nothing of this run, so nothing was rolled back. "
                "Check that it is mounted, or open the checkpoints without remote= to roll back the folder alone."
            )

    def _uploads_held(self, step: int | None = None) -> AbstractAsyncContextManager[None]:
        return self.uploader.held(step) if self.uploader else nullcontext()
