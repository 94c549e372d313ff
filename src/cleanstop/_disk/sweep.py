"""Find and remove the temp files of dead processes. Everything here blocks."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from .._core.signals import logger, notify
from .._core.threads import check_cancelled
from . import leftovers
from .leftovers import PARTIAL_NAME, PREFIX, REPLACED, ROOM_INSIDE, TEMP_NAME, dispose, warn
from .system import with_room
from .tree import is_real_folder, walk


class SweepResult(list[Path]):
    """The list of paths that ``sweep`` removed, or would remove in a dry run.

    Args:
        paths: The removed paths.

    Attributes:
        kept: The temp files that were left in place, each with the reason.
    """

    def __init__(self, paths: Iterable[Path] = ()) -> None:
        super().__init__(paths)
        self.kept: dict[Path, str] = {}


def sweep_folder(
    root: str, *, recursive: bool, age: float, partials: bool, dry_run: bool, only: Callable[[str], bool] | None = None
) -> SweepResult:
    """``only`` chooses among the temp names."""
    swept = SweepResult()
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
        folders += subfolders if recursive else []
        if only is not None:
            ours = {name: modified for name, modified in ours.items() if only(name)}
        for name, reason in _reasons_to_keep(folder, ours, age, partials).items():
            path = os.path.join(folder, name)
            if reason is not None:
                logger.info("sweep keeps %s: %s", path, reason)
                swept.kept[Path(path)] = reason
                continue
            try:
                if not dry_run:
                    dispose(with_room(path, ROOM_INSIDE))
                    notify("cleanup", outcome="swept")
            except OSError as error:
                warn(f"could not remove {path}: {error}")
            else:
                swept.append(Path(path))
    swept.sort()
    swept.kept = dict(sorted(swept.kept.items()))
    return swept


def _scan(folder: str) -> tuple[dict[str, float], list[str]]:
    """Our names in ``folder``, with their times, and the user's subfolders."""
    ours = {}
    subfolders = []
    with os.scandir(folder) as entries:
        for entry in entries:
            try:
                if entry.name == REPLACED:
                    continue
                if entry.name.startswith(PREFIX):
                    ours[entry.name] = entry.stat(follow_symlinks=False).st_mtime
                elif entry.is_dir(follow_symlinks=False) and is_real_folder(entry.stat(follow_symlinks=False)):
                    subfolders.append(entry.path)
            except FileNotFoundError:
                continue
    return ours, subfolders


def _reasons_to_keep(folder: str, names: dict[str, float], age: float, partials: bool) -> dict[str, str | None]:
    """For each name, why it stays, or None if it goes."""
    reasons: dict[str, str | None] = {}
    in_use = {}  # a partial's record shares its fate
    for name, modified in names.items():
        path = os.path.join(folder, name)
        temp = TEMP_NAME.match(name)
        partial = PARTIAL_NAME.fullmatch(name)
        if temp:
            reasons[name] = _owner_reason(path, temp["owner"], modified, age)
        elif not partial:
            reasons[name] = "its name is not in a format that this version knows"
        elif not partials:
            reasons[name] = "it is a partial download, kept for resuming (partials=True removes it)"
        elif partial["owner"]:
            reason = _owner_reason(path, partial["owner"], modified, age)
            if reason:
                in_use[partial["base"]] = reason
    for name in names:
        partial = PARTIAL_NAME.fullmatch(name)
        if partial and name not in reasons:
            reasons[name] = in_use.get(partial["base"])
    return reasons


def _owner_reason(path: str, owner: str, modified: float, age: float) -> str | None:
    state = leftovers.state(owner, modified)
    if state == "dead":
        return None
    if state == "alive":
        return f"its owner, process {owner.split('_')[2]}, is running"
    unknown = "its owner is on another host or in another container"
    if age == math.inf:
        return f"{unknown}, and may be running (older_than removes it by age)"
    try:  # a folder's own time does not show writes to the files in it
        changed = max((info.st_mtime for _, info in walk(with_room(path, ROOM_INSIDE))), default=modified)
    except OSError as error:
        return f"{unknown}, and its age cannot be read ({error.strerror})"
    idle = max(0, time.time() - changed)
    return None if idle >= age else f"{unknown}, and it changed {idle:,.0f} s ago, which is less than {age:,.0f} s"
