"""Where huggingface_hub keeps a repository's files, its listing and its refs. Everything here blocks.

The format is theirs. Temp names go only in the repository's own folder and in ``blobs``: anywhere else, their
``scan_cache_dir`` would list them or call the repository corrupt.
"""

from __future__ import annotations

import errno
import json
import os
import re
import stat
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ..._core.signals import logger
from ..._core.threads import check_cancelled
from ..._disk.floor import full_disk_as_space_error
from ..._disk.locks import retry_if_locked
from ..._disk.staging import StagedFile, StagedFolder
from ..._disk.system import with_room
from ..._disk.target import Target
from ..._formats.names import safe_name
from ..._stores.hub.replies import HubFile
from ..._transfer.destination import provenance
from ..._transfer.destination.existing import has_checksum
from ..._transfer.destination.subfolders import remove_leftovers

_TREE_FORMAT = 1
_HEX = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_XET_HASH = re.compile(r"[0-9a-f]{64}")
_READ_ONLY = (errno.EACCES, errno.EPERM, errno.EROFS)


class Layout:
    """What the cache and ``local_dir`` have in common. ``root`` holds ``trees``, and ``dest`` gets the downloads."""

    trusts_size: bool  # for a file that has no record of its checksum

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

    def publish(self, commit: str, files: Sequence[HubFile]) -> bool:
        """Show downloaded files in ``folder``. False if another program has taken one away meanwhile."""
        return True

    def path(self, commit: str, file: HubFile) -> str:
        return inside(self.folder(commit), file.path)

    def missing(self, commit: str, files: Sequence[HubFile]) -> list[HubFile]:
        if not os.path.isdir(self.folder(commit)):
            return list(files)
        return [file for file in files if not self.holds(commit, file)]

    def holds(self, commit: str, file: HubFile) -> bool:
        """The content is read only if neither its record nor ``trusts_size`` can tell."""
        check_cancelled()
        path = self.path(commit, file)
        try:
            info = retry_if_locked(os.stat, path)
            if info.st_size != file.size or not stat.S_ISREG(info.st_mode):
                return False
            record = provenance.read(path)
            if record is None and self.trusts_size:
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

    trusts_size = False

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
