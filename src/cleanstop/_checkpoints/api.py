"""``checkpoints``, and what it gives."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator, Callable, Mapping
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
from .open_run import OpenRun
from .settings import CheckpointSettings, checked_metrics
from .sigterm import Sigterm


@dataclass(frozen=True)
class Checkpoint:
    """A verified checkpoint, as returned by ``CheckpointRun.latest``.

    Attributes:
        step: The step that it was saved as.
        path: Its local folder.
        metrics: What was saved with it. Empty if nothing was.
    """

    step: int
    path: Path
    metrics: dict[str, Any] = field(hash=False)


def checkpoints(
    dir: StrPath,
    *,
    keep: int | None = 3,
    best: tuple[str, Literal["min", "max"]] | None = None,
    remote: StrPath | None = None,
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
    A cancellation stops them instead, and removes what is unfinished. In the main thread, the block handles SIGTERM.

    Args:
        dir: The local folder. It is made if it is missing.
        keep: How many of the newest to keep, here and in ``remote``. ``None`` keeps all.
        best: Also keep the best by a metric, such as ``("loss", "min")``.
        remote: A bucket's URL or a folder, to which checkpoints are uploaded in the background.
        grace: How long uploads, and waits for other ranks, may go on after SIGTERM.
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
    return open_run(settings, Sigterm(settings.grace))


@asynccontextmanager
async def open_run(settings: CheckpointSettings, sigterm: Sigterm) -> AsyncIterator[CheckpointRun]:
    run = OpenRun(settings, sigterm)
    with sigterm.handling():
        async with run.opened():
            yield CheckpointRun(run)


class CheckpointRun:
    """An open folder of checkpoints, from ``checkpoints``.

    Each method first waits for any ``save_later``, and raises the error of any background save or upload.

    After SIGTERM such an error is raised only when the block ends, so that it does not prevent the last save.
    """

    def __init__(self, run: OpenRun) -> None:
        self._run = run

    @property
    def stopping(self) -> bool:
        """Whether SIGTERM was received. If so, save once more and leave the block."""
        return self._run.sigterm.received

    async def latest(self) -> Checkpoint | None:
        """Return the last saved checkpoint that is undamaged, or ``None``. If it is only in ``remote``, download it.

        It reads every file, and gives a ``RuntimeWarning`` for each damaged one that it skips. A cancellation
        leaves no partial download.

        Raises:
            SourceError: The remote cannot be read, so the newest is not known.
            OSError: A file stays locked or may not be read, or there is no room for the download.
        """
        await self._run.begin_call()
        entry = await self._run.latest()
        if entry is None or entry.inventory is None:
            return None
        return Checkpoint(entry.step, Path(entry.location), dict(entry.inventory.metrics))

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
            FileExistsError: Something that is not a checkpoint has the step's name.
            ValueError: The folder was left empty, or holds a link or a file named ``DONE``.
        """
        step = units.count(step, "step", 0)
        metrics = checked_metrics(metrics)
        await self._run.begin_call()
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
        await self._run.begin_call()
        self._run.save_later(step, write, metrics)
