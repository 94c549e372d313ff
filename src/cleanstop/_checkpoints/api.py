"""``checkpoints``, and what it gives."""

from __future__ import annotations

import builtins
import inspect
import signal
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from .._core import units
from .._core.contexts import asynccontextmanager
from .._core.units import Duration
from .._disk.floor import MinFree
from .._disk.target import StrPath
from .._retry.policy import RetryPolicy
from .layout import StepFolder
from .open_run import OpenRun, future_in
from .settings import CheckpointSettings, checked_metrics
from .stopping import StopRequest
from .votes import through_torch


@dataclass(frozen=True)
class Checkpoint:
    """One checkpoint of a run.

    Attributes:
        step: The step that it was saved as.
        path: Its local folder. Only ``list`` gives ``None``, for one that has not been fetched.
        metrics: What was saved with it. Empty if nothing was.
    """

    step: int
    path: Path | Any  # not ``| None``, which would make every caller of ``latest`` check for it
    metrics: dict[str, Any] = field(hash=False)


def checkpoints(
    dir: StrPath,
    *,
    keep: int | None = 3,
    keep_every: int | None = None,
    best: tuple[str, Literal["min", "max"]] | None = None,
    remote: StrPath | None = None,
    run_id: str | None = None,
    read_only: bool = False,
    signals: Iterable[int] = (signal.SIGTERM,),
    grace: Duration = 25,
    rank: int = 0,
    world_size: int = 1,
    rank_timeout: Duration = 600,
    lock_timeout: Duration = 30,
    min_free: MinFree = "auto",
    retry: RetryPolicy | None = None,
    store_options: Mapping[str, Any] | None = None,
) -> AbstractAsyncContextManager[CheckpointRun]:
    """Open a folder of checkpoints, to save them atomically and resume from the newest.

    Opening deletes the unfinished saves of runs that crashed.

    Leaving the block waits for the saves and uploads under way, also after an error, and raises any that failed.
    A cancellation stops them instead, and removes what is unfinished. In the main thread, it handles ``signals``.

    Args:
        dir: The local folder. It is made if it is missing.
        keep: How many of the newest to keep, here and in ``remote``. ``None`` keeps all.
        keep_every: Also keep each step that is a multiple of this.
        best: Also keep the best by a metric, such as ``("loss", "min")``.
        remote: A bucket's URL or a folder, to which checkpoints are uploaded in the background.
        run_id: The run's name, which each checkpoint holds. By default it is that of the run in ``dir``, or a new one.
        read_only: For evaluators, and ranks that only load. It changes only its downloads, of which ``keep`` stay.
        signals: Those that ask the job to stop. One that the program never asks about ends it, after its next save.
        grace: How long uploads, waits for other ranks and a program that never asks may go on after such a signal.
        rank: This process's number, from 0. Rank 0 uploads.
        world_size: How many processes write each checkpoint. They must share ``dir``.
        rank_timeout: How long this rank's finished files wait for the other ranks' before the save fails.
        lock_timeout: How long to wait to rename or remove a file that another process holds.
        min_free: With less free on the disk, a save does not begin and a transfer stops. ``None`` turns this off.
        retry: The policy for every request to ``remote``.
        store_options: The endpoint, credentials and other settings of ``remote``'s store, as for ``upload``.

    Raises:
        ValueError: An argument is wrong.
        OSError: The folder cannot be made or read.

    Examples:
        ```python
        async with checkpoints("run", keep=3) as run:
            found = await run.latest()
            async with run.save(found.step + 1 if found else 0) as folder:
                await run_in_thread((folder / "model.bin").write_bytes, b"weights")
        ```
    """
    settings = CheckpointSettings(locals())
    return open_run(settings, StopRequest(settings.signals, settings.grace))


@asynccontextmanager
async def open_run(settings: CheckpointSettings, stop: StopRequest) -> AsyncIterator[CheckpointRun]:
    run = OpenRun(settings, stop)
    with stop.handling():
        async with run.opened():
            yield CheckpointRun(run)


class CheckpointRun:
    """An open folder of checkpoints, from ``checkpoints``.

    Each method that reads or saves first waits for any save in the background, and raises the error of any such
    save or upload.

    After a signal such an error is raised only when the block ends, so that it does not prevent the last save.
    """

    def __init__(self, run: OpenRun) -> None:
        self._run = run

    @property
    def stopping(self) -> bool:
        """Whether this process got one of ``signals``. If so, save once more and leave the block."""
        return self._run.stop.look()

    async def should_stop(self) -> bool:
        """Whether any rank got one of ``signals``. All get the same answer, so each must call it equally often.

        It waits for the other ranks: through ``torch.distributed`` where that is initialised, which blocks like any
        collective, and otherwise through ``dir``.

        Raises:
            CleanstopError: Another rank has ended, or did not answer within ``rank_timeout``.
        """
        answer = through_torch(self.stopping)
        return self._told(await self._agree() if answer is None else answer)

    async def _agree(self) -> bool:
        self._run.require_open()
        return await self._run.agree(self._run.stop.received)

    def _told(self, must_stop: bool) -> bool:
        if must_stop:
            self._run.stop.receive()  # so that this rank's grace begins too
            self._run.stop.look()
        return must_stop

    async def list(self) -> builtins.list[Checkpoint]:
        """Return the checkpoints here and in ``remote``, oldest first. None is verified or fetched.

        The ``path`` of one that is only in ``remote`` is ``None``. One whose marker is damaged is left out, with a
        ``RuntimeWarning``.

        Raises:
            ChecksumError: There are checkpoints, and every marker is damaged.
        """
        await self._run.begin_call()
        return [_checkpoint(entry, is_here) for entry, is_here in await self._run.listed()]

    async def latest(self) -> Checkpoint | None:
        """Return the last saved checkpoint that verifies, or ``None`` if there is none. It is fetched if need be.

        It reads every file, and gives a ``RuntimeWarning`` for each damaged one that it skips. A cancellation leaves
        no partial download.

        Raises:
            ChecksumError: There are checkpoints, and none verifies.
            CleanstopError: ``dir`` and ``remote`` belong to different runs.
            SourceError: The remote cannot be read, so the newest is not known.
            OSError: A file stays locked or may not be read, or there is no room for the download.
        """
        await self._run.begin_call()
        entry = await self._run.latest()
        return _checkpoint(entry) if entry else None

    async def get(self, step: int) -> Checkpoint:
        """Return the checkpoint of a step, verified and fetched if need be. It fails as ``latest`` does.

        Args:
            step: The step that it was saved as.

        Raises:
            FileNotFoundError: There is none.
        """
        step = units.count(step, "step", 0)
        await self._run.begin_call()
        return _checkpoint(await self._run.get(step))

    async def best(self) -> Checkpoint | None:
        """Return the best checkpoint that verifies, fetched if need be, or ``None`` if none has the metric.

        It fails as ``latest`` does.

        Raises:
            ValueError: ``checkpoints`` was given no ``best``.
        """
        await self._run.begin_call()
        entry = await self._run.best()
        return _checkpoint(entry) if entry else None

    async def rollback(self, step: int) -> Checkpoint:
        """Go back to a step, and return its checkpoint. The later ones are set aside, here and in ``remote``.

        ``latest`` then gives this step, on any machine. Nothing is deleted. It fails as ``get`` does.

        Args:
            step: The step to go on from.
        """
        step = units.count(step, "step", 0)
        await self._run.begin_call(writes=True)
        return _checkpoint(await self._run.roll_back(step))

    @asynccontextmanager
    async def save(self, step: int, metrics: Mapping[str, Any] | None = None) -> AsyncIterator[Path]:
        """Give an empty folder to write in, which becomes the checkpoint of ``step`` if the block ends cleanly.

        Old checkpoints are then removed. A cancellation or an error in the block removes the folder and nothing else.
        With ranks, the checkpoint appears once every rank has left its block; none waits here for the others.

        Args:
            step: A whole number, 0 or more. A checkpoint of the same step is replaced.
            metrics: Numbers or text to store with it, such as ``{"loss": 0.3}``.

        Raises:
            SpaceError: The disk is full.
            PermissionError: A lock outlasted ``lock_timeout``. A note says so if the checkpoint was saved all the same.
            CleanstopError: A file was still being written, or the save would mix two runs.
            FileExistsError: Something that is not a checkpoint has the step's name.
            ValueError: The folder was left empty, or holds a link or a file named ``DONE``.
        """
        step = units.count(step, "step", 0)
        metrics = checked_metrics(metrics)
        await self._run.begin_call(writes=True)
        async with self._run.save(step, metrics) as folder:
            yield folder

    async def save_later(
        self, step: int, write: Callable[[Path], object], metrics: Mapping[str, Any] | None = None
    ) -> None:
        """``save`` in the background. It first waits for the previous one, and returns once this one is queued.

        A failure is raised by the next call, or at the end of the run's block. A cancellation here only ends the wait.

        Args:
            step: A whole number, 0 or more. A checkpoint of the same step is replaced.
            write: Called with the folder, in a thread. Give it a copy of the state, since training goes on.
                It may call ``check_cancelled()`` to end early when the run is cancelled.
            metrics: Numbers or text to store with it, such as ``{"loss": 0.3}``.

        Raises:
            TypeError: ``write`` is not a plain function.
        """
        step = units.count(step, "step", 0)
        metrics = checked_metrics(metrics)
        if not callable(write) or inspect.iscoroutinefunction(write):
            raise TypeError(f"write must be a plain function that takes the folder, not {write!r}")
        await self._run.begin_call(writes=True)
        self._run.save_later(step, write, metrics)

    def publish_after(self, future: object) -> None:
        """Inside the block of ``save``: let a background writer finish before the checkpoint appears.

        The block then ends at once, and the rest is done as for ``save_later``.

        Args:
            future: A ``concurrent.futures.Future``, or what torch's ``dcp.async_save`` returns.

        Raises:
            TypeError: It is neither.
        """
        found = future_in(future)
        if found is None:
            raise TypeError(f"future must be a concurrent.futures.Future, not {type(future).__name__}")
        self._run.publish_after(found)


def _checkpoint(entry: StepFolder, is_here: bool = True) -> Checkpoint:
    return Checkpoint(entry.step, Path(entry.location) if is_here else None, dict(entry.metrics))
