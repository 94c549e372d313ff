"""``sweep``: remove what dead processes left."""

from __future__ import annotations

import math

from .._core import units
from .._core.threads.calls import run_io
from .._disk.cleanup.sweep import SweepResult, sweep_folder
from .._disk.target import StrPath
from .blocking import temp_root


async def sweep(
    dir: StrPath | None = None,
    *,
    older_than: units.Duration | None = None,
    partials: bool = False,
    dry_run: bool = False,
) -> SweepResult:
    """Remove the temp files that killed or crashed processes left.

    If a process died while ``atomic_dir`` was replacing a folder, the old folder is put back. A cancellation stops the
    sweep between entries.

    Args:
        dir: The folder to search, with all beneath it. By default the top of the system's temp folder.
        older_than: Also remove what other hosts and containers left, once nothing in it has changed for this long
            (seconds or a ``timedelta``). Their owners cannot be checked. A process seen to be alive keeps its files.
        partials: Also remove what ``keep_partial`` kept.
        dry_run: Remove nothing, and return what would go.

    Returns:
        The removed paths. Its ``kept`` has the temp files that stay, each with the reason.

    Raises:
        OSError: ``dir`` cannot be read. A file that cannot be removed only gives a ``RuntimeWarning``.
    """
    age = math.inf if older_than is None else units.seconds(older_than, "older_than")
    return await run_io(
        lambda: sweep_folder(temp_root(dir), recursive=dir is not None, age=age, partials=partials, dry_run=dry_run)
    )
