"""A rollback from outside a job, which knows only a place: a run's folder, or its remote."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

from .._core.errors import ChecksumError, CleanstopError
from .._core.redact import redact
from .._core.threads import run_io
from .._core.urls import is_local, local_path
from .api import checkpoints
from .catalog import Catalog, Contents
from .layout import RECORD, Rollback, RunRecord, new_writer, newest_first
from .presence import Presence


async def roll_back(
    catalog: Catalog, step: int, remote: str | None, store_options: Mapping[str, Any] | None
) -> list[str]:
    """Returns the places that were rolled back."""
    contents = await catalog.contents()
    if not is_local(catalog.location) or contents.record.writer is not None:
        if remote is not None:
            raise ValueError(f"{redact(catalog.location)} is a remote itself, so --remote has no use")
        await _in_remote(catalog, contents, step)
        return [catalog.location]
    folder = local_path(catalog.location)
    if await run_io(Presence(folder, 0).live_ranks):
        raise CleanstopError(f"A job has {folder} open, and would train on from where it is. Stop it first.")
    last = next((entry.run for entry in newest_first(contents.entries)), None)
    if remote is None and last is not None and not last.offline:
        remote = last.remote
    async with checkpoints(folder, remote=remote, store_options=store_options, signals=()) as run:
        await run.rollback(step)
    return [folder, remote] if remote else [folder]


async def _in_remote(catalog: Catalog, contents: Contents, step: int) -> None:
    """The checkpoint is verified where it is, with no download. A job that still writes there is shut out."""
    entries = [entry for entry in newest_first(contents.entries) if not contents.record.undoes(entry)]
    target = next((entry for entry in entries if entry.step == step), None)
    if target is None:
        raise CleanstopError(f"There is no checkpoint of step {step} in {redact(catalog.location)}.")
    if problem := await catalog.verify(target):
        raise ChecksumError(f"{redact(target.location)} is damaged: {problem}. Choose another step.")
    rollback = Rollback.to(target, max(time.time_ns(), entries[0].saved + 1))
    await catalog.write(RECORD, RunRecord(new_writer(), contents.record.rollbacks | {rollback}).encode())
