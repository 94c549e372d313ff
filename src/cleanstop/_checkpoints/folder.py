"""Changes to the local folder: stage a checkpoint, publish it, and remove old ones.

Invariant: a checkpoint gets its name, and loses it, in one rename. Where that is refused, it loses its marker first.
"""

from __future__ import annotations

import errno
import os
import stat
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, cast

from .._core.contexts import contextmanager
from .._core.errors import add_note
from .._core.tasks import TaskGroup
from .._core.threads import cleaning_up, run_io
from .._disk import leftovers, system
from .._disk.aside import move_aside
from .._disk.floor import MinFree, full_disk_as_space_error, parse_floor
from .._disk.handles import OpenMode
from .._disk.locks import retry_if_locked
from .._disk.staging import StagedFolder
from .._disk.target import Target
from .._disk.tree import Removal, is_real_folder, walk
from .._formats import checksums
from .._formats.manifests.stored import Record
from .._temp.blocking import atomic_write
from .catalog import NO_MARKER, local_entries, local_entry
from .layout import MARKER, Inventory, StepFolder, name_of
from .retention import Retention

_HASHERS = 4


class RunFolder:
    """The folder of a run. Its methods block."""

    def __init__(self, path: str, retention: Retention, min_free: MinFree, lock_timeout: float) -> None:
        self.path = path
        self.min_free = min_free
        self.lock_timeout = lock_timeout
        self._last_saved = 0
        self._was_read = False
        self._leaders: list[StepFolder] = []
        self._retention = retention
        self._floor = parse_floor(min_free)
        self._doomed: list[str] = []  # renamed, but not yet deleted

    def path_of(self, step: int) -> str:
        return os.path.join(self.path, name_of(step))

    def stage(self, staged: StagedFolder, step: int, suffix: str = "") -> Path:
        """Make an empty folder for ``step``, after the checks that can spare the writing."""
        final = self.path_of(step)
        self._occupant(step)
        if self._floor is not None:
            self._floor.check_bytes(self.path, 0, final, small=True)
        staged.lock_timeout = self.lock_timeout
        with full_disk_as_space_error(final):
            return Path(staged.create(self.path, suffix=suffix))

    def entries(self) -> list[StepFolder]:
        entries = local_entries(self.path)
        self.saw(entries)
        self._was_read = True
        return entries

    def saw(self, entries: Collection[StepFolder]) -> None:
        """The next save must count as later than these, whatever the clock of the machine that made them said."""
        self._last_saved = max([self._last_saved, *(entry.saved for entry in entries)])

    def next_saved(self) -> int:
        """A value of ``saved`` that is later than every one seen."""
        if not self._was_read:
            self.entries()
        self._last_saved = max(time.time_ns(), self._last_saved + 1)
        return self._last_saved

    def leaders(self, step: int) -> tuple[StepFolder, StepFolder | None] | None:
        """The newest whole checkpoint and the best, now that ``step`` is published. None if there is none."""
        retention = self._retention
        if retention.keeps_all and self._leaders and all(map(self._still_counts, self._leaders)):
            # Only the new one can have overtaken them, so the thousands of others need no reading.
            whole = retention.whole([*self._leaders, local_entry(self.path_of(step), step)])
        else:
            whole = retention.whole(self.entries())
        if not whole:
            return None
        best = retention.best(whole)
        self._leaders = [whole[0], best] if best else [whole[0]]
        return whole[0], best

    def _still_counts(self, entry: StepFolder) -> bool:
        return entry.key not in self._retention.damaged and local_entry(entry.location, entry.step) == entry

    def publish(self, staged: StagedFolder, inventory: Inventory) -> None:
        """Write the marker and give the folder its name. Discarding ``staged`` then removes the one it replaced."""
        assert staged.path is not None
        final = self.path_of(inventory.step)
        with full_disk_as_space_error(final):
            write_marker(staged.path, inventory)
            old = self._occupant(inventory.step)
            if old is not None and old.inventory is None:  # it may not be ours, so it is not deleted
                aside = f"{final}.unreadable-{os.urandom(4).hex()}"
                move_aside(final, aside, lock_timeout=self.lock_timeout)
                leftovers.warn(f"moved {final} to {aside} to make way: {old.problem}. Delete it if it is not needed.")
            replaces_ours = old is not None and old.inventory is not None
            staged.commit(Target(final, None), overwrite=True if replaces_ours else "empty", durable=True)

    def _occupant(self, step: int) -> StepFolder | None:
        """What has the step's name. Raises ``FileExistsError`` if that was never a checkpoint."""
        final = self.path_of(step)
        try:
            is_folder = is_real_folder(retry_if_locked(os.lstat, final))
            if is_folder and not retry_if_locked(os.listdir, final):
                return None
        except FileNotFoundError:
            return None
        if is_folder and (entry := local_entry(final, step)).problem != NO_MARKER:
            return entry
        raise FileExistsError(errno.EEXIST, "In the way, and not a checkpoint of cleanstop's: move or delete it", final)

    def rotate(self, in_use: Collection[int]) -> None:
        """Remove the expired checkpoints, except the steps ``in_use``. One that fails does not hold back the rest."""
        if self._retention.keeps_all:
            return
        errors: list[OSError] = []
        for entry in self._retention.expired(self.entries()):
            if entry.step not in in_use and not os.path.islink(entry.location):
                with _collecting(errors):
                    self._retire(entry.location)
        for path in list(self._doomed):
            with _collecting(errors):
                Removal(self.lock_timeout, force=True).run(path)
                leftovers.forget(path)
                self._doomed.remove(path)
        if errors:
            add_note(errors[0], "cleanstop: the new checkpoint is saved, but an old one could not be removed")
            raise errors[0]

    def _retire(self, path: str) -> None:
        """Take its name first, so that a kill leaves no half-deleted checkpoint."""
        doomed = leftovers.new_path(self.path, spare=leftovers.ROOM_INSIDE)
        self._doomed.append(doomed)
        with suppress(FileNotFoundError):  # another rank was quicker
            try:
                retry_if_locked(os.rename, path, doomed, lock_timeout=self.lock_timeout)
            except OSError as error:
                if error.errno != errno.EXDEV:  # overlayfs, for a folder that came with the image
                    raise
                os.unlink(os.path.join(path, MARKER))
                system.sync_folder(path)
                with cleaning_up(None, self.lock_timeout):  # what a cancellation left would never be removed
                    Removal(self.lock_timeout, force=True).run(path)

    def close(self, after: BaseException | None) -> None:
        while self._doomed:
            leftovers.discard(self._doomed.pop(), after)


def create_folder(folder: str, lock_timeout: float) -> None:
    """Make it and its parents, so that they outlast a power cut. Blocks."""
    missing = [path for path in (Path(folder), *Path(folder).parents) if not path.exists()]
    with full_disk_as_space_error(folder):
        retry_if_locked(os.makedirs, folder, exist_ok=True, lock_timeout=lock_timeout)
        for path in missing:
            system.sync_folder(str(path.parent))


@contextmanager
def _collecting(errors: list[OSError]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        errors.append(error)


def write_marker(folder: str, inventory: Inventory) -> None:
    """Into a staged folder, in the thread call that publishes it. Atomic, since other ranks watch for it. Blocks."""
    path = os.path.join(folder, MARKER)
    mode = OpenMode("wb")
    with atomic_write(path, mode, overwrite=True, durable=True, permissions=None, max_bytes=None, min_free=0) as handle:
        cast(IO[bytes], handle.file).write(inventory.encode())


async def sync_and_hash(staged: StagedFolder) -> tuple[Record, ...]:
    """Hash the staged files while the disk writes them, which hides the shorter of the two."""
    assert staged.path is not None
    folder = staged.path
    records: list[Record] = []
    names = await run_io(_file_names, folder)

    def hash_files(share: list[str]) -> None:
        for name in share:
            digest = checksums.of_file(os.path.join(folder, name))
            records.append(Record(None, name, digest.size, digest.checksum.removeprefix("sha256:")))

    async with TaskGroup() as group:
        group.start_soon(run_io, staged.sync)
        for first in range(min(_HASHERS, len(names))):
            group.start_soon(run_io, hash_files, names[first::_HASHERS])
    return tuple(sorted(records, key=lambda record: record.path))


def _file_names(folder: str) -> list[str]:
    """Largest first."""
    sizes = {}
    for path, info in walk(folder):
        name = Path(path).relative_to(folder).as_posix()
        if name.upper() == MARKER:
            raise ValueError(f"{MARKER} is the name of a checkpoint's marker: give your file another")
        if "\\" in name or leftovers.TEMP_NAME.match(os.path.basename(name)):
            raise ValueError(f"{name!r} cannot be in a checkpoint: it has a backslash, or is an unfinished temp file")
        if stat.S_ISREG(info.st_mode):
            sizes[name] = info.st_size
        elif not is_real_folder(info):
            raise ValueError(f"{name!r} is a link or a special file, which a checkpoint cannot hold: write a copy")
    return sorted(sizes, key=sizes.__getitem__, reverse=True)
