"""Changes to the local folder: stage a checkpoint, publish it, and remove old ones.

Invariant: a checkpoint gets its name, and loses it, in one rename. Where that is refused, it loses its marker first.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from .._core.contexts import contextmanager
from .._core.errors import add_note
from .._core.threads import cleaning_up
from .._disk import leftovers, system
from .._disk.floor import MinFree, full_disk_as_space_error, parse_floor
from .._disk.locks import retry_if_locked
from .._disk.staging import StagedFolder
from .._disk.sweep import sweep_folder
from .._disk.target import Target
from .._disk.tree import Removal, is_real_folder
from .._transfer.destination import ownership
from .catalog import NO_MARKER, FolderCatalog, local_change, local_entries, local_entry, write_small_file
from .layout import MARKER, Inventory, StepFolder, name_of
from .lineage import is_of

_DAY = 24 * 3600


class RunFolder:
    """The folder of a run. Its methods block."""

    def __init__(self, path: str, min_free: MinFree, lock_timeout: float) -> None:
        self.path = path
        self.catalog = FolderCatalog(path)
        self.lock_timeout = lock_timeout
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

    def publish(self, staged: StagedFolder, inventory: Inventory) -> None:
        """Write the marker and give the folder its name. Discarding ``staged`` then removes the one it replaced."""
        assert staged.path is not None
        final = self.path_of(inventory.step)
        with full_disk_as_space_error(final):
            self.catalog.suspects.markers[final, inventory.saved] = hash(write_marker(staged.path, inventory))
            old = self._occupant(inventory.step)
            reason = old and self._reason_to_keep(old, inventory)
            aside = ownership.setting_aside(final, self.path, name_of(inventory.step), staged, durable=True)
            with aside if reason else nullcontext() as kept:
                staged.commit(Target(final, None), overwrite=True if old and not reason else "empty", durable=True)
        if kept:
            leftovers.warn(f"moved {final} to {kept} to make way: {reason}. Delete it if it is not needed.")

    def publish_download(self, staged: StagedFolder, inventory: Inventory, *, read_only: bool) -> None:
        assert staged.path is not None
        for file in inventory.files:  # dated before the save, they need not be read again to be found unchanged
            with suppress(OSError):
                path = os.path.join(staged.path, file.path)
                os.utime(path, ns=(os.stat(path).st_atime_ns, inventory.saved - 1))
        self.publish(staged, replace(inventory, name=None, fetched_by="reader" if read_only else "writer"))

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

    def _reason_to_keep(self, old: StepFolder, new: Inventory) -> str | None:
        if old.inventory is None:
            return old.problem
        if new.fetched_by and not old.fetched_by:
            return local_change(old, self.catalog.suspects) or "the remote has a later save of the step"
        if new.run and not is_of(new.run, old):
            return "it is another run's"
        return local_change(old, self.catalog.suspects)

    def set_aside(self, entries: Iterable[StepFolder]) -> None:
        for entry in entries:
            if entry.has_our_name and local_entry(entry.location, entry.step) == entry:
                ownership.set_aside(entry.location, self.path, entry.name)

    def trim_downloads(self, keep: int | None, in_use: StepFolder) -> None:
        """Remove what readers fetched longest ago, and what killed ones left."""
        sweep(self.path)
        if keep is None:
            return
        downloads = [entry for entry in local_entries(self.path) if entry.fetched_by == "reader" and entry.has_our_name]
        others = sorted((entry for entry in downloads if entry.key != in_use.key), key=_fetched_at, reverse=True)
        self.remove(entry for entry in others[keep - 1 :] if local_change(entry, self.catalog.suspects) is None)

    def remove(self, entries: Iterable[StepFolder]) -> None:
        """One that fails does not hold back the rest."""
        errors: list[OSError] = []
        for entry in entries:
            with _collecting(errors):
                self._retire(entry.location)
            self.catalog.suspects.forget(entry)
        for path in list(self._doomed):
            with _collecting(errors):
                Removal(self.lock_timeout, force=True).run(path)
                leftovers.forget(path)
                self._doomed.remove(path)
        if errors:
            add_note(errors[0], "cleanstop: the new checkpoint is in place, but an old one could not be removed")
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


def sweep(folder: str) -> None:
    """Remove the temp files of dead processes. Those of another machine get a day. Blocks."""
    sweep_folder(folder, recursive=False, age=_DAY, partials=False, dry_run=False)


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


def _fetched_at(entry: StepFolder) -> tuple[int, int]:
    with suppress(FileNotFoundError):
        return os.stat(os.path.join(entry.location, MARKER)).st_mtime_ns, entry.saved
    return 0, 0


def write_marker(folder: str, inventory: Inventory) -> bytes:
    """Into a staged folder. Returns its content. Blocks."""
    content = inventory.encode()
    write_small_file(os.path.join(folder, MARKER), content)
    return content
