"""The blocking ``checkpoints``."""

from __future__ import annotations

import builtins
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, Literal

import cleanstop

from .._core.contexts import contextmanager
from .._core.portal import Portal, blocking_block
from .._core.units import Duration
from .._disk.floor import MinFree, unmasking_torch_errors
from .._disk.target import StrPath
from .._retry.policy import RetryPolicy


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
) -> AbstractContextManager[CheckpointRun]:
    """Open a folder of checkpoints, to save them atomically and resume from the newest.

    The blocking form of ``cleanstop.checkpoints``, which explains the parameters and errors.
    Leaving the block waits for the saves and uploads under way. Ctrl-C stops them instead, and removes what is
    unfinished. In the main thread, the block handles ``signals``.

    Examples:
        ```python
        with sync.checkpoints("run", keep=3) as run:
            found = run.latest()
            with run.save(found.step + 1 if found else 0) as folder:
                (folder / "model.bin").write_bytes(b"weights")
        ```
    """
    given = dict(locals())
    from .._checkpoints.api import open_run
    from .._checkpoints.settings import CheckpointSettings
    from .._checkpoints.stopping import StopRequest

    settings = CheckpointSettings(given)
    stop = StopRequest(settings.signals, settings.grace)

    @contextmanager
    def block() -> Iterator[CheckpointRun]:
        # The handler is set here, since the run's loop is not in the main thread.
        with stop.handling(), blocking_block(open_run(settings, stop), CheckpointRun) as run:
            yield run

    return block()


class CheckpointRun:
    """An open folder of checkpoints, from ``sync.checkpoints``.

    Each method that reads or saves first waits for any save in the background, and raises the error of any such
    save or upload.

    After a signal such an error is raised only when the block ends, so that it does not prevent the last save.
    """

    def __init__(self, portal: Portal, run: cleanstop.CheckpointRun) -> None:
        self._portal = portal
        self._run = run

    @property
    def stopping(self) -> bool:
        """Whether this process got one of ``signals``. If so, save once more and leave the block."""
        return self._run.stopping

    def should_stop(self) -> bool:
        """Whether any rank got one of ``signals``. All get the same answer, so each must call it equally often.

        It waits for the other ranks: through ``torch.distributed`` where that is initialised, which blocks like any
        collective, and otherwise through ``dir``.

        Raises:
            CleanstopError: Another rank has ended, or did not answer within ``rank_timeout``.
        """
        from .._checkpoints.votes import through_torch

        answer = through_torch(self.stopping)
        return self._run._told(self._portal.call(self._run._agree) if answer is None else answer)

    def list(self) -> builtins.list[cleanstop.Checkpoint]:
        """Return the checkpoints here and in ``remote``, oldest first. None is verified or fetched.

        The ``path`` of one that is only in ``remote`` is ``None``.
        """
        return self._portal.call(self._run.list)

    def latest(self) -> cleanstop.Checkpoint | None:
        """Return the last saved checkpoint that verifies, or ``None`` if there is none. It is fetched if need be.

        It reads every file, and gives a ``RuntimeWarning`` for each damaged one that it skips. Ctrl-C leaves
        no partial download.

        Raises:
            ChecksumError: There are checkpoints, and none verifies.
            CleanstopError: ``dir`` and ``remote`` belong to different runs.
            SourceError: The remote cannot be read, so the newest is not known.
            OSError: A file stays locked or may not be read, or there is no room for the download.
        """
        return self._portal.call(self._run.latest)

    def get(self, step: int) -> cleanstop.Checkpoint:
        """Return the checkpoint of a step, verified and fetched if need be. It fails as ``latest`` does.

        Args:
            step: The step that it was saved as.

        Raises:
            FileNotFoundError: There is none.
        """
        return self._portal.call(partial(self._run.get, step))

    def best(self) -> cleanstop.Checkpoint | None:
        """Return the best checkpoint that verifies, fetched if need be, or ``None`` if none has the metric.

        It fails as ``latest`` does.

        Raises:
            ValueError: ``checkpoints`` was given no ``best``.
        """
        return self._portal.call(self._run.best)

    def rollback(self, step: int) -> cleanstop.Checkpoint:
        """Go back to a step, and return its checkpoint. The later ones are set aside, here and in ``remote``.

        ``latest`` then gives this step, on any machine. Nothing is deleted. It fails as ``get`` does.

        Args:
            step: The step to go on from.
        """
        return self._portal.call(partial(self._run.rollback, step))

    @contextmanager
    def save(self, step: int, metrics: Mapping[str, Any] | None = None) -> Iterator[Path]:
        """Give an empty folder to write in, which becomes the checkpoint of ``step`` if the block ends cleanly.

        Old checkpoints are then removed. Ctrl-C or an error in the block removes the folder and nothing else.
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
        with self._portal.enter(self._run.save(step, metrics)) as folder, unmasking_torch_errors():
            yield folder

    def save_later(self, step: int, write: Callable[[Path], object], metrics: Mapping[str, Any] | None = None) -> None:
        """``save`` in the background. It first waits for the previous one, and returns once this one is queued.

        A failure is raised by the next call, or at the end of the run's block. Ctrl-C here only ends the wait.

        Args:
            step: A whole number, 0 or more. A checkpoint of the same step is replaced.
            write: Called with the folder, in a thread. Give it a copy of the state, since training goes on.
                It may call ``check_cancelled()`` to end early when the run is cancelled.
            metrics: Numbers or text to store with it, such as ``{"loss": 0.3}``.

        Raises:
            TypeError: ``write`` is not a plain function.
        """
        self._portal.call(partial(self._run.save_later, step, write, metrics))

    def publish_after(self, future: object) -> None:
        """Inside the block of ``save``: let a background writer finish before the checkpoint appears.

        The block then ends at once, and the rest is done as for ``save_later``.

        Args:
            future: A ``concurrent.futures.Future``, or what torch's ``dcp.async_save`` returns.

        Raises:
            TypeError: It is neither.
        """
        self._run.publish_after(future)
