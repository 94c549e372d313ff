"""One repository in huggingface_hub's cache: blobs, and snapshots that link to them. Everything here blocks.

A new snapshot gets its name in one rename. One that exists gains a file at a time, while the listing in ``trees``
tells every reader which are still missing.
"""

from __future__ import annotations

import io
import math
import os
from collections.abc import Sequence
from contextlib import suppress

from ..._core.locks import FileLock
from ..._core.threads import check_cancelled
from ..._disk import system
from ..._disk.floor import full_disk_as_space_error
from ..._disk.leftovers import PARTIAL_NAME, partial_key
from ..._disk.locks import retry_if_locked
from ..._disk.quota import Space
from ..._disk.staging import StagedFile, StagedFolder
from ..._disk.sweep import sweep_folder
from ..._disk.target import Target
from ..._stores.hub.replies import HubFile
from .layout import Layout, blob_name, inside

# The first line is fixed by the Cache Directory Tagging Specification.
_TAG = "Signature: 8a477f597d28d172789f06886806bc55\n# A cache of the Hugging Face Hub, which backups may leave out.\n"


class CachedRepo(Layout):
    """``repo`` is the folder's name, such as ``models--OWNER--NAME``. ``space`` limits the copies, if any are made."""

    trusts_size = True  # a blob's name is its checksum, and reading a model on every call would take minutes

    def __init__(self, cache: str, repo: str, space: Space, *, symlinks: bool, durable: bool) -> None:
        root = os.path.join(cache, repo)
        super().__init__(root, os.path.join(root, "refs"), os.path.join(root, "blobs"), durable=durable)
        self._cache = cache
        self._locks = os.path.join(cache, ".locks", repo)
        self._snapshots = os.path.join(root, "snapshots")
        self._space = space
        self._symlinks = symlinks

    def folder(self, commit: str) -> str:
        return os.path.join(self._snapshots, commit)

    def name(self, file: HubFile) -> str:
        return blob_name(file)

    def lock_path(self, file: HubFile) -> str:
        return inside(self._locks, f"{blob_name(file)}.lock")

    def prepare(self) -> None:
        for folder in (self._snapshots, self.dest, self._locks):  # without the first, the repository counts as corrupt
            self._make(folder)
        super().prepare()
        self._write_once(os.path.join(self._cache, "CACHEDIR.TAG"), _TAG)

    def activity(self, file: HubFile) -> set[tuple[str, int, int]]:
        found, key = set(), partial_key(blob_name(file))
        with suppress(OSError):
            for name in os.listdir(self.dest):
                if name.startswith(blob_name(file)) or key in name:
                    info = os.stat(inside(self.dest, name))
                    found.add((name, info.st_size, info.st_mtime_ns))
        return found

    def publish(self, commit: str, files: Sequence[HubFile]) -> bool:
        final = self.folder(commit)
        self.prepare()
        with StagedFolder() as staged, full_disk_as_space_error(final):
            temp = staged.create(self.root, will_sync=self._durable)
            placed = [file for file in files if self._place(file, temp)]
            if len(placed) < len(files) and self.missing(commit, list(set(files) - set(placed))):
                return False
            if not os.path.isdir(final):
                with suppress(FileExistsError):
                    staged.commit(Target(final, None), overwrite=False, durable=self._durable)
            if not staged.committed:
                self._merge(staged, commit, placed)
        if not self._symlinks:
            self._drop_blobs(placed)
        return True

    def _place(self, file: HubFile, folder: str) -> bool:
        """Put ``file`` beneath ``folder``, as it must be once that is a snapshot. False if its blob has gone."""
        check_cancelled()
        blob, path = inside(self.dest, blob_name(file)), inside(folder, file.path)
        if "/" in file.path:
            self._make(os.path.dirname(path))
        try:
            retry_if_locked(os.stat, blob)
            if self._symlinks:
                try:
                    os.symlink(os.path.join(*[".."] * (2 + file.path.count("/")), "blobs", blob_name(file)), path)
                    return True
                except FileExistsError:
                    raise
                except (OSError, NotImplementedError):
                    self._symlinks = False  # any other cause comes up again below
            try:
                os.link(os.path.realpath(blob), path)
            except OSError:
                self._copy(blob, path, file)
        except FileNotFoundError:
            return False
        return True

    def _copy(self, blob: str, path: str, file: HubFile) -> None:
        target, copy = Target(path, None), StagedFile(Space(self._space), file.path, durable=False)
        with copy, retry_if_locked(io.FileIO, blob) as content:
            self._space.check_disk(target.folder, file.size, file.path)
            copy.create_for(target)
            copy.fill_from(content.fileno())
            copy.commit(target, overwrite=False)

    def _merge(self, staged: StagedFolder, commit: str, files: Sequence[HubFile]) -> None:
        assert staged.path is not None
        if self._durable:
            staged.sync()
        folders = set()
        for file in files:
            check_cancelled()
            path = self.path(commit, file)
            if (folder := os.path.dirname(path)) not in folders:
                self._make(folder)
                folders.add(folder)
            staged.commit_entry(inside(staged.path, file.path), Target(path, None))
        for folder in folders if self._durable else ():
            system.sync_folder(folder)

    def _drop_blobs(self, files: Sequence[HubFile]) -> None:
        """Complete their move into the snapshot. Left behind, they would outlive ``hf cache rm`` of the revision."""
        blobs = {blob_name(file): file for file in files}
        for folder, _, names in os.walk(self._snapshots):
            for name in names:
                with suppress(OSError):
                    blobs.pop(os.path.basename(os.readlink(os.path.join(folder, name))), None)
        for name, file in blobs.items():
            path, lock = inside(self.dest, name), FileLock(self.lock_path(file))
            try:
                # Whoever holds the lock is about to move it too. A link is counted in their shared store.
                with suppress(OSError):
                    if lock.try_acquire() and not os.path.islink(path):
                        os.unlink(path)
            finally:
                lock.release()

    def tidy(self, files: Sequence[HubFile]) -> None:
        super().tidy(files)
        keys = {partial_key(blob_name(file)) for file in files}

        def is_spent(name: str) -> bool:  # a partial whose blob another client has finished
            match = PARTIAL_NAME.fullmatch(name)
            return match is None or match["key"] in keys

        with suppress(OSError):
            sweep_folder(self.dest, recursive=False, age=math.inf, partials=True, dry_run=False, only=is_spent)
