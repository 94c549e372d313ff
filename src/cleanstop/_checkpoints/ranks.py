"""One checkpoint from several ranks. Everything here blocks.

Each rank fills a temp folder of its own, its part, and ends it with a marker. So the files of a rank that failed, or of
a run that died, are never mixed in. Whoever finds all the parts finished moves their files into one folder and
publishes that. Only one can, since it begins by moving rank 0's marker.
"""

from __future__ import annotations

import os
import re
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from .._core.errors import CleanstopError
from .._disk.leftovers import TEMP_NAME
from .._disk.locks import retry_if_locked
from .._disk.staging import StagedFolder
from .._formats.manifests.stored import Record
from .catalog import local_entries, local_entry
from .folder import RunFolder
from .layout import MARKER, Inventory, StepFolder
from .presence import Presence

_PART = re.compile(rf"{TEMP_NAME.pattern}-(?P<step>[0-9]+)-(?P<rank>[0-9]+|all)-of-(?P<world_size>[0-9]+)")


@dataclass(eq=False)
class RankPart:
    """This rank's finished part of a step."""

    staged: StagedFolder
    inventory: Inventory
    since: float = field(default_factory=time.monotonic)


class Ranks:
    def __init__(self, folder: RunFolder, presence: Presence, rank: int, world_size: int) -> None:
        self._folder = folder
        self._presence = presence
        self._rank = rank
        self._world_size = world_size

    def suffix(self, step: int, rank: int | str | None = None) -> str:
        return f"-{step}-{self._rank if rank is None else rank}-of-{self._world_size}"

    def _folders(self, step: int) -> list[tuple[str, str]]:
        """The rank and the path of each temp folder for ``step``."""
        names = set(retry_if_locked(os.listdir, self._folder.path)) - self._presence.unproven
        return [
            (match["rank"], os.path.join(self._folder.path, match[0]))
            for match in map(_PART.fullmatch, names)
            if match and (int(match["step"]), int(match["world_size"])) == (step, self._world_size)
        ]

    def _finished(self, step: int) -> dict[int, StepFolder]:
        """By rank. Of a step that a rank has saved twice, its earlier part."""
        parts = [(int(rank), local_entry(path, step)) for rank, path in self._folders(step) if rank != "all"]
        return {rank: entry for rank, entry in sorted(parts, key=lambda part: -part[1].saved) if entry.inventory}

    def missing(self, step: int) -> list[int]:
        return sorted(set(range(self._world_size)) - set(self._finished(step)))

    def publish_if_whole(self, step: int) -> None:
        finished = self._finished(step)
        if set(finished) != set(range(self._world_size)):
            return
        if doubled := self._presence.doubled_ranks():
            raise CleanstopError(
                f"Step {step} was not saved: two processes have {self._folder.path} open as rank {doubled[0]}, so "
                "their files could be mixed. End the one that an earlier launch left."
            )
        parts = [finished[rank] for rank in range(self._world_size)]
        with StagedFolder() as staged:
            merged = str(self._folder.stage(staged, step, self.suffix(step, "all")))
            for part in parts:
                try:
                    self._move(part.location, merged, MARKER)
                except FileNotFoundError:  # another rank is publishing, or this one has given up
                    return
            files: dict[str, Record] = {}
            metrics: dict[str, Any] = {}
            for part in reversed(parts):
                assert part.inventory is not None
                metrics |= part.inventory.metrics
                for file in part.inventory.files:
                    if file.path not in files:
                        self._move(part.location, merged, file.path)
                    if files.setdefault(file.path, file) != file:
                        raise ValueError(
                            f"step {step} was not saved: several ranks wrote {file.path}, with different content. "
                            "Put the rank in the file's name, or write it on one rank only."
                        )
            require_files(files, step)
            saved = max(part.saved for part in parts)
            listed = tuple(files[name] for name in sorted(files))
            # Each rank of a new run has made up an id, and rank 0's holds.
            self._folder.publish(staged, Inventory(step, saved, metrics, listed, parts[0].run))

    def _move(self, source: str, target: str, name: str) -> None:
        path = os.path.join(target, name)
        if "/" in name:
            os.makedirs(os.path.dirname(path), exist_ok=True)
        retry_if_locked(os.replace, os.path.join(source, name), path, lock_timeout=self._folder.lock_timeout)

    def is_taken(self, part: RankPart) -> bool:
        assert part.staged.path is not None
        return not os.path.exists(os.path.join(part.staged.path, MARKER))

    def is_published(self, part: RankPart, *, overtaken: bool) -> bool:
        """False while that can still happen, and ``CleanstopError`` once it cannot.

        ``overtaken`` says that a later part of this rank has been taken.
        """
        step = part.inventory.step
        ended = self._presence.ended_ranks()  # first, so that all they did is seen below
        if not self.is_taken(part):
            self.publish_if_whole(step)
        missing = self.missing(step)
        merging = self._is_merging(step)
        taken = self.is_taken(part)
        # Asked twice, since a merge may have begun or ended while we looked at the part.
        if merging or self._is_merging(step):
            if not ended.intersection(missing):
                return False
        elif not taken and not (missing and (overtaken or ended.intersection(missing))):
            return False
        if taken and self._has_appeared(part):
            return True
        if taken:
            raise CleanstopError(f"Step {step} was not saved: the rank that was publishing it failed. See its error.")
        culprits = ", ".join(map(str, sorted(ended.intersection(missing)) or missing))
        raise CleanstopError(f"Step {step} was not saved: rank {culprits} failed or left it out. See that rank's log.")

    def _has_appeared(self, part: RankPart) -> bool:
        step = part.inventory.step
        if local_entry(self._folder.path_of(step), step).saved >= part.inventory.saved:
            return True
        # A later save may have rotated it out already.
        return any(entry.saved >= part.inventory.saved for entry in local_entries(self._folder.path))

    def _is_merging(self, step: int) -> bool:
        return any(rank == "all" for rank, _ in self._folders(step))


def require_files(files: Collection[object], step: int) -> None:
    if not files:
        raise ValueError(f"step {step} was not saved, since it has no files: write them into the folder that you got")
