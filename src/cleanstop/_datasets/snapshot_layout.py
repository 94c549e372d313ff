"""Where huggingface_hub keeps a repository's files, its listing and its refs. Everything here blocks.

The format is theirs. Temp names go only in the repository's own folder and in ``blobs``: anywhere else, their
``scan_cache_dir`` would list them or call the repository corrupt.

A new snapshot gets its name in one rename. One that exists gains a file at a time, while the listing in ``trees``
tells every reader which are still missing.
"""

from __future__ import annotations

import errno
import io
import json
import math
import os
import re
import stat
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from .._core.locks import FileLock
from .._core.signals import logger
from .._core.threads import check_cancelled
from .._disk import system
from .._disk.floor import full_disk_as_space_error
from .._disk.leftovers import PARTIAL_NAME, partial_key
from .._disk.locks import retry_if_locked
from .._disk.quota import Space
from .._disk.staging import StagedFile, StagedFolder
from .._disk.sweep import sweep_folder
from .._disk.system import with_room
from .._disk.target import Target
from .._formats.names import safe_name
from .._stores.hub.replies import HubFile
from .._transfer.destination import ownership, provenance
from .._transfer.destination.existing import has_checksum
from .._transfer.destination.folder import remove_leftovers
from .._transfer.destination.provenance import Provenance

_TREE_FORMAT = 1
_HEX = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_XET_HASH = re.compile(r"[0-9a-f]{64}")
_READ_ONLY = (errno.EACCES, errno.EPERM, errno.EROFS)


class Layout:
    """What the cache and ``local_dir`` have in common. ``root`` holds ``trees``, and ``dest`` gets the downloads."""

    records_any_file: bool  # also one that we did not write, so that it is read only once

    def __init__(self, root: str, refs: str, dest: str, *, durable: bool) -> None:
        self.root, self.dest = root, dest
        self._refs = refs
        self._durable = durable

    def folder(self, commit: str) -> str:
        """Where a reader finds the files. Does not block."""
        raise NotImplementedError

    def name(self, file: HubFile) -> str:
        """What ``file`` is downloaded as, in ``dest``. Does not block."""
        raise NotImplementedError

    def lock_path(self, file: HubFile) -> str | None:
        """Does not block."""
        return None

    def activity(self, file: HubFile) -> object:
        """Changes as long as another process is downloading ``file``."""
        return None

    def prepare(self) -> None:
        """Make the folders that writing needs."""
        self._make(self.root)

    def tidy(self, files: Sequence[HubFile]) -> None:
        """Remove what dead processes left, now that ``files`` are all there."""
        remove_leftovers(self.root)

    def publish(self, commit: str, files: Sequence[HubFile], *, overwrite: bool) -> bool:
        """Show downloaded files in ``folder``. False if another program has taken one away meanwhile."""
        return True

    def path(self, commit: str, file: HubFile) -> str:
        return inside(self.folder(commit), file.path)

    def missing(self, commit: str, files: Sequence[HubFile]) -> list[HubFile]:
        if not os.path.isdir(self.folder(commit)):
            return list(files)
        return [file for file in files if not self.holds(commit, file)]

    def holds(self, commit: str, file: HubFile) -> bool:
        """The content is read only if its record cannot tell."""
        check_cancelled()
        path = self.path(commit, file)
        try:
            info = retry_if_locked(os.stat, path)
            if info.st_size != file.size or not stat.S_ISREG(info.st_mode):
                return False
            record = provenance.read(path)
            if self.records_any_file:
                if record is None or record.checksum != file.checksum:
                    record = Provenance("hub", "", file.checksum, file.size)
                elif provenance.is_untouched(record, info):  # also by a record that is kept apart, as on NFS
                    return True
            return has_checksum(Target(path, info), file.checksum, record, may_write=record is not None)
        except (FileNotFoundError, NotADirectoryError):
            return False

    def read_tree(self, commit: str) -> list[HubFile] | None:
        """The whole repository's listing. None if it is absent, damaged or of another format."""
        try:
            with retry_if_locked(open, self._tree(commit), "rb") as file:
                tree = json.load(file)
            if tree["format_version"] == _TREE_FORMAT:
                return [_from_json(path, entry) for path, entry in tree["files"].items()]
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
            pass
        return None

    def write_tree(self, commit: str, files: Sequence[HubFile]) -> None:
        """``files`` must be all of the repository's, since their client trusts this for ever."""
        tree = {"format_version": _TREE_FORMAT, "files": {file.path: _to_json(file) for file in files}}
        self._note(self._tree(commit), json.dumps(tree))

    def read_ref(self, revision: str) -> str | None:
        with suppress(OSError), retry_if_locked(open, inside(self._refs, revision), encoding="latin-1") as file:
            if _HEX.fullmatch(commit := file.read(100)):
                return commit
        return None

    def write_ref(self, revision: str, commit: str) -> None:
        if self.read_ref(revision) != commit:
            self._note(inside(self._refs, revision), commit)  # with a newline, their look-up would fail

    def _tree(self, commit: str) -> str:
        return inside(self.root, f"trees/{commit}.json")

    def _note(self, path: str, text: str) -> None:
        """A cache that is read-only may yet hold every file, and a branch ``a`` may be in the way of ``a/b``."""
        try:
            self.prepare()
            self._write(path, text)
        except OSError as error:
            if error.errno not in (*_READ_ONLY, errno.EEXIST, errno.ENOTDIR, errno.EISDIR):
                raise
            logger.warning("%s cannot be written (%s), so this revision may not be found offline", path, error.strerror)

    def _write(self, path: str, text: str) -> None:
        self._make(os.path.dirname(path))
        with StagedFolder() as folder, StagedFile(what=path, durable=self._durable) as file:
            with full_disk_as_space_error(path):
                temp = os.path.join(folder.create(self.root, will_sync=False), "new")
                with open(temp, "xb") as written:
                    written.write(text.encode())
            file.adopt(temp)
            file.commit(Target(path, None))

    def _write_once(self, path: str, text: str) -> None:
        if not os.path.lexists(path):
            with suppress(OSError):  # a courtesy to other programs
                self._write(path, text)

    @staticmethod
    def _make(folder: str) -> None:
        with full_disk_as_space_error(folder):
            retry_if_locked(os.makedirs, folder, exist_ok=True)


class LocalFolder(Layout):
    """Plain files under their own names. Its refs are its own: in the cache, one without a snapshot is corrupt."""

    records_any_file = False

    def __init__(self, folder: str, repo: str, *, durable: bool) -> None:
        root = os.path.join(folder, ".cache", "huggingface")
        super().__init__(root, os.path.join(root, "refs", repo), folder, durable=durable)

    def folder(self, commit: str) -> str:
        return self.dest

    def name(self, file: HubFile) -> str:
        return file.path

    def prepare(self) -> None:
        super().prepare()
        self._write_once(os.path.join(self.root, ".gitignore"), "*")


def blob_name(file: HubFile) -> str:
    return file.lfs_sha256 or file.git_sha1


def why_unsafe(name: str) -> str | None:
    """For a file's path or a revision, which their client looks for under exactly that name."""
    try:
        return None if safe_name(name) == name else "it has a backslash, or a part that is empty or '.'"
    except ValueError as error:
        return str(error)


def inside(folder: str, name: str) -> str:
    return with_room(os.path.join(folder, name.replace("/", os.sep)))


def _to_json(file: HubFile) -> dict[str, object]:
    entry: dict[str, object] = {"size": file.size, "blob_id": file.git_sha1}
    if file.lfs_sha256 is not None:
        entry |= {"lfs_sha256": file.lfs_sha256, "lfs_size": file.size}
    if file.xet_hash is not None and _XET_HASH.fullmatch(file.xet_hash):  # for a bad one, they ignore the listing
        entry["xet_hash"] = file.xet_hash
    return entry


def _from_json(path: str, entry: dict[str, Any]) -> HubFile:
    file = HubFile(path, entry["size"], entry["blob_id"], entry.get("lfs_sha256"), entry.get("xet_hash"))
    if type(file.size) is not int or not _HEX.fullmatch(blob_name(file)):
        raise ValueError(path)
    return file


# The first line is fixed by the Cache Directory Tagging Specification.
_TAG = "Signature: 8a477f597d28d172789f06886806bc55\n# A cache of the Hugging Face Hub, which backups may leave out.\n"


class CachedRepo(Layout):
    """``repo`` is the folder's name, such as ``models--OWNER--NAME``. ``space`` limits the copies, if any are made."""

    records_any_file = True  # reading a model on every call would take minutes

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

    def publish(self, commit: str, files: Sequence[HubFile], *, overwrite: bool) -> bool:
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
                self._merge(staged, commit, placed, overwrite=overwrite)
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

    def _merge(self, staged: StagedFolder, commit: str, files: Sequence[HubFile], *, overwrite: bool) -> None:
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
            if not overwrite:
                self._make_way(path, file)
            staged.commit_entry(inside(staged.path, file.path), Target(path, None))
        for folder in folders if self._durable else ():
            system.sync_folder(folder)

    def _make_way(self, path: str, file: HubFile) -> None:
        """Set aside what is there, unless it leads to the blob or has its bytes. An editor may replace the link."""
        if not os.path.lexists(path) or os.path.realpath(path) == os.path.realpath(inside(self.dest, blob_name(file))):
            return
        if not ownership.has_content(path, file.size, file.checksum):
            kept = ownership.set_aside(path, self.dest, file.path)  # in one place with the blobs that were edited
            if kept is not None:
                logger.warning("%s was changed, so it is kept as %s", path, inside(self.dest, kept))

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
