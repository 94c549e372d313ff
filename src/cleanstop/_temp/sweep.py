"""``sweep``: remove what dead processes left."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from .._core.signals import logger, notify
from .._core.stop import check_cancelled
from .._core.threads import run_in_thread
from ..fs import _owners
from ..fs._leftovers import PREFIX, ROOM_INSIDE, TEMP_NAME, dispose, warn
from ..fs._system import with_room
from ..fs._target import StrPath
from ..fs._tree import is_real_folder
from .blocking import temp_root
from .partial_names import PARTIAL_NAME


async def sweep(dir: StrPath | None = None, *, partials: bool = False, dry_run: bool = False) -> list[Path]:
    """Remove the temp files of dead processes beneath ``dir``, or in the system's temp folder. Returns them.

    A file whose owner cannot be proved dead stays. A folder that was set aside for a replacement that never
    came is put back. ``partials`` also removes what ``keep_partial`` kept. A cancellation stops it between entries.
    """
    return await run_in_thread(_sweep, dir, partials, dry_run)


def _sweep(dir: StrPath | None, partials: bool, dry_run: bool) -> list[Path]:
    swept = []
    root = temp_root(dir)
    folders = [root]
    while folders:
        check_cancelled()
        folder = folders.pop()
        try:
            ours, subfolders = _scan(folder)
        except OSError as error:
            if folder == root:
                raise
            logger.info("sweep passes over %s: %s", folder, error.strerror)
            continue
        folders += subfolders if dir is not None else []
        for name in _abandoned(ours, partials):
            path = os.path.join(folder, name)
            try:
                if not dry_run:
                    dispose(with_room(path, ROOM_INSIDE))
                    notify("cleanup", outcome="swept")
            except OSError as error:
                warn(f"could not remove {path}: {error}")
            else:
                swept.append(Path(path))
    return sorted(swept)


def _scan(folder: str) -> tuple[dict[str, float], list[str]]:
    """Our names in ``folder``, with their times, and the user's subfolders."""
    ours, subfolders = {}, []
    with os.scandir(folder) as entries:
        for entry in entries:
            try:
                if entry.name.startswith(PREFIX):
                    ours[entry.name] = entry.stat(follow_symlinks=False).st_mtime
                elif entry.is_dir(follow_symlinks=False) and is_real_folder(entry.stat(follow_symlinks=False)):
                    subfolders.append(entry.path)
            except FileNotFoundError:
                continue
    return ours, subfolders


def _abandoned(names: dict[str, float], partials: bool) -> Iterator[str]:
    kept = [match for name in names if partials and (match := PARTIAL_NAME.fullmatch(name))]
    busy = {
        match["base"] for match in kept if match["owner"] and _owners.state(match["owner"], names[match[0]]) != "dead"
    }
    yield from (match[0] for match in kept if match["base"] not in busy)
    for name, modified in names.items():
        if (temp := TEMP_NAME.match(name)) and _owners.state(temp["owner"], modified) == "dead":
            yield name
