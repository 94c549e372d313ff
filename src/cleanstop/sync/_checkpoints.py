"""The blocking ``checkpoints``."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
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
) -> AbstractContextManager[CheckpointRun]:
    """Open a folder of checkpoints, to save them atomically and resume from the newest.

    The blocking form of ``cleanstop.checkpoints``, which explains the parameters and errors.
    Leaving the block waits for the saves and uploads under way. Ctrl-C stops them instead, and removes what is
    unfinished. In the main thread, the block handles SIGTERM.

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
    from .._checkpoints.sigterm import Sigterm

    settings = CheckpointSettings(given)
    sigterm = Sigterm(settings.grace)

    @contextmanager
    def block() -> Iterator[CheckpointRun]:
        # The handler is set here, since the run's loop is not in the main thread.
        with sigterm.handling(), blocking_block(open_run(settings, sigterm), CheckpointRun) as run:
            yield run

    return block()


class CheckpointRun:
    """An open folder of checkpoints, from ``sync.checkpoints``.

    Each method first waits for any ``save_later``, and raises the error of any background save or upload.

    After SIGTERM such an error is raised only when the block ends, so that it does not prevent the last save.
    """

    def __init__(self, portal: Portal, run: cleanstop.CheckpointRun) -> None:
        self._portal = portal
        self._run = run

    @property
    def stopping(self) -> bool:
        """Whether SIGTERM was received. If so, save once more and leave the block."""
        return self._run.stopping

    def latest(self) -> cleanstop.Checkpoint | None:
        """Return the last saved checkpoint that is undamaged, or ``None``. If it is only in ``remote``, download it.

        It reads every file, and gives a ``RuntimeWarning`` for each damaged one that it skips. Ctrl-C leaves
        no partial download.

        Raises:
            SourceError: The remote cannot be read, so the newest is not known.
            OSError: A file stays locked or may not be read, or there is no room for the download.
        """
        return self._portal.call(self._run.latest)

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
