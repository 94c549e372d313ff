"""The reading side of a run: see what both places hold, and get a checkpoint that verifies into the folder."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import anyio

from .._core.errors import ChecksumError
from .._core.locks import FileLock
from .._core.redact import redact
from .._core.threads import run_io, run_to_completion
from .._disk.leftovers import warn
from .._disk.staging import StagedFolder
from .catalog import NO_MARKER, Contents
from .folder import RunFolder, create_folder
from .holdings import Holdings
from .layout import Lineage, Rollback, RunRecord, StepFolder, name_of, newest_first
from .lineage import Membership, has_strayed, is_of
from .presence import FETCH_LOCK
from .remote import Remote
from .retention import Retention
from .settings import CheckpointSettings


class View(NamedTuple):
    """Both places at one moment."""

    run: Lineage | None
    here: Contents
    there: Contents

    @property
    def record(self) -> RunRecord:
        return RunRecord(rollbacks=self.here.record.rollbacks | self.there.record.rollbacks)

    def ours(self, place: Contents) -> list[StepFolder]:
        """Those of the run that no rollback has undone, and no other job has outrun."""
        left = [*self.undone(place), *self.strayed()] if place is self.here else self.undone(place)
        undone = {entry.key for entry in left}
        return [entry for entry in place.entries if is_of(self.run, entry) and entry.key not in undone]

    def strayed(self) -> list[StepFolder]:
        """Those here that a job saved after another had taken the run over."""
        newest = next(iter(newest_first(self.ours(self.there))), None)
        there = {entry.saved for entry in self.there.entries}
        unsent = [entry for entry in self.here.entries if is_of(self.run, entry) and entry.saved not in there]
        return [entry for entry in unsent if not entry.fetched_by and has_strayed(entry, newest)]

    def undone(self, place: Contents) -> list[StepFolder]:
        """A job that has not heard of a rollback trains on from what was undone, so its later saves are undone too."""
        record = self.record
        missed = self._missed_here() if place is self.here else []
        return [
            entry
            for entry in place.entries
            if is_of(self.run, entry)
            and (record.undoes(entry) or (not entry.fetched_by and any(each.goes_behind(entry) for each in missed)))
        ]

    def _missed_here(self) -> list[Rollback]:
        """The remote's rollbacks that the folder has no note of, unless the remote has taken a save from it since."""
        uploaded = {entry.saved for entry in self.there.entries}
        saved_here = {entry.saved for entry in self.here.entries if not entry.fetched_by}
        last_taken = max(saved_here & uploaded, default=0)
        return [each for each in self.there.record.rollbacks - self.here.record.rollbacks if each.at > last_taken]

    def checkpoints(self) -> list[StepFolder]:
        """Newest first, and a copy here before the one there."""
        return newest_first([*self.ours(self.here), *self.ours(self.there)])

    def unreadable(self) -> list[StepFolder]:
        there = [entry for entry in self.there.entries if entry.problem != NO_MARKER]  # or an upload is under way
        return [entry for entry in [*self.here.entries, *there] if entry.problem]

    def damaged(self) -> list[StepFolder]:
        return [entry for entry in self.unreadable() if entry.problem != NO_MARKER]


Choice = Callable[[View], list[StepFolder]]
"""The folders that would do, in order of preference."""


class Finder:
    def __init__(self, settings: CheckpointSettings, folder: RunFolder, remote: Remote | None) -> None:
        self.membership = remote.membership if remote else Membership(settings)
        self.holdings = Holdings(settings.retention)
        self.changing = anyio.Lock()  # held to publish or remove a checkpoint
        self.last_there: Contents | None = None
        self._settings = settings
        self._folder = folder
        self._remote = remote
        self._last_saved = 0

    def next_saved(self) -> int:
        """A time later than every one seen, whatever the clocks of the machines that gave those said."""
        self._last_saved = max(time.time_ns(), self._last_saved + 1)
        return self._last_saved

    async def look_there(self) -> Contents:
        self.last_there = await self._remote.contents() if self._remote else Contents([], RunRecord())
        return self.last_there

    async def look(self) -> View:
        there = await self.look_there()
        view = self.view(await self._folder.catalog.contents(), there)
        if self._remote and not there.entries and not self._remote.may_claim:  # after a save, its upload tells
            self._remote.run_at_home = self.membership.run_at_home(view.here.entries)
            await self._remote.require_mounted()
        return view

    def view(self, here: Contents, there: Contents) -> View:
        view = View(self.membership.to_read(here.entries, there.entries), here, there)
        times = [entry.saved for entry in [*here.entries, *there.entries]]
        self._last_saved = max([self._last_saved, *times, *(rollback.at for rollback in view.record.rollbacks)])
        return view

    async def find(self, choose: Choice) -> tuple[StepFolder | None, View]:
        """The first choice that verifies, fetched if need be. None if there is no choice; an error if none verifies."""
        while True:
            view = await self.look()
            problems: list[tuple[StepFolder, str]] = []
            for entry in choose(view):
                is_here = entry in view.here.entries
                if entry.problem or is_here:
                    problem = await self._folder.catalog.verify(entry)
                else:
                    problem = await self._fetch(entry)
                if problem is None:
                    strayed = [(each, "another job had taken the run over") for each in view.strayed()]
                    self._pass_over(problems + strayed, view)
                    found = entry if is_here else await self._folder.catalog.entry(name_of(entry.step))
                    if found.inventory != entry.inventory:
                        break
                    self.membership.began_afresh = False
                    return found, view
                if entry.inventory and not await self._is_still_there(entry, is_here):
                    break  # a live run has replaced it meanwhile
                problems.append((entry, problem))
            else:
                self._pass_over(problems, view)
                _raise_for(problems)
                return None, view

    async def listed(self) -> View:
        """What a look shows. One whose marker is damaged is not left out in silence."""
        view = await self.look()
        problems = [(entry, str(entry.problem)) for entry in view.damaged()]
        self._pass_over(problems, view)
        if not view.checkpoints():
            _raise_for(problems)
        return view

    async def _is_still_there(self, entry: StepFolder, is_here: bool) -> bool:
        place = self._folder.catalog if is_here or self._remote is None else self._remote
        return await place.entry(entry.name) == entry

    def _pass_over(self, problems: list[tuple[StepFolder, str]], view: View) -> None:
        for entry, problem in problems:
            is_here = entry in view.here.entries
            (self.holdings if is_here or self._remote is None else self._remote.holdings).mark_changed(entry)
            warn(f"passed over the checkpoint {redact(entry.location)}: {problem}")

    async def _fetch(self, entry: StepFolder) -> str | None:
        lock = FileLock(os.path.join(self._folder.path, FETCH_LOCK))
        try:
            await run_io(create_folder, self._folder.path, self._settings.lock_timeout)
            await lock.acquire()  # one rank fetches, and the others then find it here
            here = await self._folder.catalog.entry(name_of(entry.step))
            if here.inventory == entry.inventory and await self._folder.catalog.verify(here) is None:
                return None
            return await self._download(entry)
        finally:
            await run_to_completion(partial(lock.release, remove=True))

    async def _download(self, entry: StepFolder) -> str | None:
        assert self._remote is not None
        assert entry.inventory is not None
        read_only = self._settings.read_only
        staged = StagedFolder()
        try:
            folder = await run_io(self._folder.stage, staged, entry.step)
            problem = await self._remote.fetch(entry, folder)
            if problem is None:
                async with self.changing:
                    await run_io(partial(self._folder.publish_download, staged, entry.inventory, read_only=read_only))
        except BaseException as error:
            await run_to_completion(staged.discard, error)
            raise
        await run_to_completion(staged.discard)
        if problem is None:
            fetched = entry._replace(location=self._folder.path_of(entry.step))
            self.holdings.add_afresh(fetched)
            if read_only:
                await run_io(self._folder.trim_downloads, self._settings.retention.keep, fetched)
        return problem


def newest(view: View) -> list[StepFolder]:
    """A folder whose marker cannot be read may have been the newest, so those of no lower step are named first."""
    checkpoints = view.checkpoints()
    step = checkpoints[0].step if checkpoints else 0
    return [entry for entry in view.unreadable() if entry.step >= step] + checkpoints


def of_step(step: int, view: View) -> list[StepFolder]:
    return [entry for entry in [*view.checkpoints(), *view.unreadable()] if entry.step == step]


def by_rank(retention: Retention, view: View) -> list[StepFolder]:
    """One whose marker is damaged may have been the best, so those are named first."""
    checkpoints = view.checkpoints()
    places = {(entry.step, entry.saved): place for place, entry in enumerate(retention.ranked(checkpoints))}
    competing = [entry for entry in checkpoints if (entry.step, entry.saved) in places]  # with each copy of a save
    return view.damaged() + sorted(competing, key=lambda entry: places[entry.step, entry.saved])


def _raise_for(problems: list[tuple[StepFolder, str]]) -> None:
    """A folder with no marker is an upload under way or somebody else's, and no sign that there was a checkpoint."""
    damaged = [f"{redact(entry.location)}: {problem}" for entry, problem in problems if problem != NO_MARKER]
    if damaged:
        raise ChecksumError(
            f"No checkpoint verifies: {'; '.join(damaged[:3])}{'; ...' if damaged[3:] else ''}. None was deleted. "
            "Undo the change, or load the files yourself; to start again, use another folder."
        )
