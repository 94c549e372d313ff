"""Which run a folder and its remote belong to. No I/O: every refusal to mix two runs is made here."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace

from .._core.errors import CleanstopError
from .._core.redact import redact
from .layout import Lineage, StepFolder, newest_first
from .settings import CheckpointSettings

_NAMELESS = Lineage("", adopted=True)
"""The run of a place that has only checkpoints of version 1."""

_JOBS_REMEMBERED = 32


def is_of(run: Lineage | None, entry: StepFolder) -> bool:
    if run is None or entry.inventory is None:
        return False
    return entry.run.id == run.id if entry.run else run.adopted


def went_back(run: Lineage, saved: int, step: int) -> Lineage:
    """The run after a save of a lower step than its last. That covers the earlier turns to higher steps."""
    return replace(run, turns=(*(turn for turn in run.turns if turn[1] < step), (saved, step)))


def taken_up(run: Lineage, newest: Lineage | None, now: int) -> Lineage:
    """The run as a job goes on with it, from the newest checkpoint that it knows of."""
    turns, jobs = (newest.turns, newest.jobs) if newest else ((), ())
    return replace(run, turns=turns, jobs=(*jobs, now)[-_JOBS_REMEMBERED:])


def has_strayed(entry: StepFolder, remote_newest: StepFolder | None) -> bool:
    """Was it saved after the remote's newest, by a job that knew nothing of that? The remote's line is the run's."""
    if remote_newest is None or remote_newest.run is None or entry.run is None or entry.saved <= remote_newest.saved:
        return False
    job = remote_newest.run.jobs[-1]
    is_forgotten = len(entry.run.jobs) == _JOBS_REMEMBERED and job < entry.run.jobs[0]
    return job not in entry.run.jobs and not is_forgotten


class Membership:
    """The run that one block works on."""

    def __init__(self, settings: CheckpointSettings) -> None:
        self.id = settings.run_id  # or that of the block's first save
        self.began_afresh = False  # ``latest`` found nothing, so the weights in memory are of no stored run
        self._is_given = settings.run_id is not None
        self._dir = settings.dir
        self._remote = settings.remote and redact(settings.remote).rstrip("/")

    def to_read(self, here: Iterable[StepFolder], there: Iterable[StepFolder]) -> Lineage | None:
        """The one run that both places hold, or None if they are empty."""
        mine = self._run_in(here, self._dir, self.id)
        theirs = self._run_in(there, self._remote, self.id or (mine.id if mine else None))
        if mine is None or self._remote is None:
            return mine or theirs
        if theirs and theirs.id:
            if mine is _NAMELESS and not theirs.adopted:
                raise self._mixed(self._remote, [theirs], mine.id)
            return mine if mine.id else theirs
        if mine.remote not in (None, self._remote) and not self._is_given:
            raise CleanstopError(
                f"{self._dir} holds the run {mine.id}, whose remote is {mine.remote}, not {self._remote}. "
                f"If this is another experiment, give it an empty dir. To move that run, pass run_id={mine.id!r}."
            )
        if theirs and not mine.adopted:
            raise self._mixed(self._remote, [theirs], mine.id)
        return mine

    def to_write(self, here: list[StepFolder], there: list[StepFolder]) -> Lineage:
        """The run that a first save goes on with, or a new one."""
        run = self.to_read(here, there)
        is_here = any(is_of(run, entry) for entry in here)
        if run is not None and self.id is None and (self.began_afresh or not is_here):
            place = self._dir if is_here else self._remote
            by_id = f", or pass run_id={run.id!r}" if run.id else ""
            raise CleanstopError(
                f"{place} holds {_named(run.id)}, which this job has not restored. To go on with it, load latest() "
                f"first{by_id}. If this is another experiment, give it a dir and a remote of its own."
            )
        run = run or Lineage("")
        run_id = run.id or self.id or os.urandom(6).hex()
        return replace(run, id=run_id, remote=self._remote or run.remote, offline=self._remote is None)

    def run_at_home(self, here: Iterable[StepFolder]) -> Lineage | None:
        """The folder's run, if it remembers this very remote."""
        mine = self._run_in(here, self._dir, self.id)
        return mine if mine is not None and mine.remote == self._remote else None

    def _run_in(self, entries: Iterable[StepFolder], place: str | None, wanted: str | None) -> Lineage | None:
        marked = newest_first(entries)
        runs = {entry.run.id: entry.run for entry in reversed(marked) if entry.run}  # each as its newest has it
        if wanted in runs:
            return runs[wanted]
        if len(runs) > 1 or (runs and wanted):
            raise self._mixed(place, runs.values(), wanted)
        return next(iter(runs.values()), _NAMELESS if marked else None)

    def _mixed(self, place: str | None, runs: Iterable[Lineage], wanted: str | None) -> CleanstopError:
        held = " and ".join(_named(run.id) for run in runs)
        if wanted is None or (place == self._dir and not wanted):
            return CleanstopError(f"{place} holds {held}. Choose one with run_id=, or move the others away.")
        ours = "this job is" if self._is_given or place == self._dir else f"{self._dir} holds"
        return CleanstopError(
            f"{place} holds {held}, but {ours} {_named(wanted)}. "
            "Give each experiment a dir and a remote of its own; to go on with the remote's, start from an empty dir."
        )


def _named(run_id: str) -> str:
    return f"the run {run_id}" if run_id else "a run of cleanstop 0.2"
