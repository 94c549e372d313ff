"""The one commit step: build a file or folder beside its final name, then rename it into place.

A final name holds the old content or the whole new content. With ``durable``, that holds after a power
cut too. Everything here blocks. Each object exists before what it owns, so ``discard`` is always safe.

A file's commit has three steps: prepare, sync and name. Small files take each together with others (``batch``).

A file takes one of three routes, and a folder one of three:

| What | The final name | Route |
|---|---|---|
| A file with no name (Linux) | is free | link it there |
| A file with no name | is taken | link it to a temp name, then rename that |
| A file with a temp name | either | rename it |
| A folder | is free | rename it |
| A folder | is taken | exchange the two names in one call |
| A folder, where there is no such call | is taken | set the old one aside, then rename the new one |

Who can reach the new content is decided in ``access``.
"""

from __future__ import annotations

import errno
import os
import stat
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Literal, NamedTuple, Self, TypeAlias

from .._core.contexts import contextmanager
from .._core.signals import notify
from .._core.threads import check_cancelled
from .._core.units import Duration
from . import access, leftovers, metadata, system
from .aside import move_aside
from .failures import advise_on_folder_rename, name_step
from .floor import full_disk_as_space_error
from .locks import LOCK_TIMEOUT, retry_if_locked
from .open_file import OpenFile
from .quota import Space
from .target import StrPath, Target, exists_error, file_target
from .tree import open_to_sync, sync_tree, walk

Annotate: TypeAlias = Callable[[str | int, os.stat_result], bool]
"""Sets a file's extended attributes, given its path or descriptor, and its status. False if it cannot have any."""

CTIME_MARGIN_NS = 10**6
"""For this long after it begins, an ``Annotate`` takes a change of the file's status to be ours."""


class _Prepared(NamedTuple):
    wanted: access.Access | None
    status: os.stat_result


class Staged:
    """A file or folder that has no final name yet. Leaving its ``with`` block discards it."""

    path: str | None = None
    committed = False
    initial: access.Initial | None = None  # if a user gets it: a mode or owner changed since then is kept
    lock_timeout: Duration = LOCK_TIMEOUT
    _step = ""  # what the commit is doing, for its error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.discard(error)

    def discard(self, after: BaseException | None = None) -> None:
        """Remove the temp name, if it still exists. Twice is harmless."""
        if self.path is not None:
            leftovers.discard(self.path, after)

    def _rename(self, path: str, target: Target, overwrite: bool) -> None:
        # `rename_new` leaves the refusal to the system: a look of our own would race with other writers.
        rename = os.replace if overwrite else system.rename_new
        try:
            retry_if_locked(rename, path, target.path, lock_timeout=self.lock_timeout)
        except FileExistsError:
            raise exists_error(target.path) from None
        self.committed = True
        leftovers.forget(path)  # the temp name is gone, so the exit hook has nothing to remove


class StagedFile(Staged, OpenFile):
    """A file that is written, then committed or discarded."""

    is_annotated = False
    is_synced = False  # since it was prepared
    device: int | None = None  # once it is prepared
    temp_kind = "t"  # the KIND in its temp name
    _prepared: _Prepared | None = None

    def create_for(self, target: Target, *, private: bool = False) -> None:
        """Open an empty file beside ``target``. On Linux it has no name, so not even ``kill -9`` leaves it behind."""
        self.folder = folder = target.folder
        self.path = None  # a first try may have failed under a name
        # No more readable while it is written than the file that it will replace.
        mode = 0o600 if private or target.limits_access else 0o666
        far_from_floor = self.space.reserve(folder, self.what, entries=1)
        if far_from_floor and system.O_TMPFILE:  # the usual case, kept short since each small file passes here
            try:
                self.fd = os.open(folder, system.O_TMPFILE | os.O_RDWR, mode)
                return
            except OSError:
                pass  # not on this filesystem; any other cause comes up again below
        try:
            self.space.above_floor(folder, self.what, partial(self._open_unnamed, mode), entries=1)
        except FileNotFoundError:
            raise  # it names the folder that is missing
        except OSError as error:
            name_step(error, self.what, "creating a temp file in its folder")
            raise

    def create_named(self, folder: str, suffix: str = "") -> None:
        """Open an empty private file with a temp name in ``folder``."""
        self.folder = folder
        with full_disk_as_space_error(self.what):
            self.space.create_entry(folder, self.what, partial(self._open_named, 0o600, suffix))

    def _open_unnamed(self, mode: int) -> None:
        if system.O_TMPFILE:
            with suppress(OSError):
                self.fd = os.open(self.folder, system.O_TMPFILE | os.O_RDWR, mode)
                return
        self._open_named(mode)

    def _open_named(self, mode: int, suffix: str = "") -> None:
        self.path = leftovers.new_path(self.folder, suffix, kind=self.temp_kind)
        # O_EXCL: in a shared folder, never open a file or follow a link that somebody else put there.
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL | system.O_BINARY
        with _creating(self.path):
            self.fd = retry_if_locked(os.open, self.path, flags, mode, lock_timeout=self.lock_timeout)

    def adopt(self, path: str) -> None:
        """Take over a file that something else wrote."""
        self.path = path
        self.folder = os.path.dirname(path)
        self.fd = open_to_sync(path)

    def prepare(self, target: Target, *, mtime_ns: int | None, annotate: Annotate) -> None:
        """Take the first step of a ``commit`` with these arguments ahead of it. Nothing may be written afterwards."""
        try:
            self._prepared = self._prepare(_access_for(target, None), None, mtime_ns, annotate)
        except OSError as error:
            name_step(error, target.path, self._step)
            raise
        self.device = self._prepared.status.st_dev
        self._final_path = target.path

    def sync(self) -> None:
        """After ``prepare``, take the second step ahead too."""
        check_cancelled()
        try:
            system.sync(self.fd)
        except OSError as error:
            name_step(error, self._final_path, self._step)
            raise
        self.is_synced = True

    def commit(
        self,
        target: Target,
        *,
        overwrite: bool = True,
        mode: int | None = None,
        most: int | None = None,
        mtime_ns: int | None = None,
        sync_folder: bool = True,
        annotate: Annotate | None = None,
    ) -> None:
        """Give the file its final name. It keeps the old file's owner and lists and, unless given one, its mode.

        ``most`` is the mode of a file that it is a copy of, which the old file's may narrow.
        ``annotate`` is called before the file gets its name, and the last call allows for all our changes. Whatever
        is raised, ``committed`` says whether the file has its final name.
        """
        if not self.space.used and self.fd >= 0:  # an empty file: no write has looked at the floor
            self.space.check_disk(target.folder, 0, self.what)
        check_cancelled()
        try:
            wanted = _access_for(target, most)
            prepared = self._prepared
            is_ready = prepared is not None and prepared.wanted == wanted  # the old file's may have changed since
            if prepared is None or not is_ready:
                self._prepared = None
                prepared = self._prepare(wanted, mode, mtime_ns, annotate)
            if self.durable and not (is_ready and self.is_synced):
                system.sync(self.fd)  # or a power cut could keep the name and lose the bytes
            status = prepared.status
            self._step = "giving the file its name"
            annotated_at = time.monotonic_ns()
            if annotate:
                self.is_annotated |= annotate(self.fd, status)
            if self.path is None:
                self._commit_by_link(target, overwrite)
            if self.committed:
                if annotate and time.monotonic_ns() - annotated_at > CTIME_MARGIN_NS:
                    annotate(self.fd, status)
                self.close()
            else:
                self._commit_by_rename(target, overwrite, mtime_ns)
                if annotate:
                    self.is_annotated |= _annotate_if_still_ours(target.path, annotate, status)
            if self.durable and sync_folder:
                self._step = "syncing its folder"
                system.sync_folder(target.folder)  # a name is part of its folder, which the file's sync leaves out
        except OSError as error:
            name_step(error, target.path, self._step, in_place=self.committed)
            raise
        finally:
            if self.committed:
                replaced_size = target.old.st_size if target.old else 0
                self.space.settle(self.keeper, replaced_size, target.path)

    def _prepare(
        self, wanted: access.Access | None, mode: int | None, mtime_ns: int | None, annotate: Annotate | None
    ) -> _Prepared:
        """Make the last changes to the file, which its sync must cover."""
        self._step = "syncing the file"
        if self.fd < 0 and self.path is not None:
            self.fd = open_to_sync(self.path)  # it was closed, and a sync needs a descriptor
        if mtime_ns is not None and sys.platform != "win32":
            metadata.set_mtime(self.fd, mtime_ns)
        # Asked after the time is set, since the filesystem may have rounded it.
        status = os.fstat(self.fd)
        if wanted is not None or mode is not None:
            if annotate:
                self.is_annotated = annotate(self.fd, status)  # now, since a read-only mode would prevent it
            access.set_final(self.path or self.fd, wanted, mode, self.initial)
        return _Prepared(wanted, status)

    def _commit_by_link(self, target: Target, overwrite: bool) -> None:
        """Link a file that has no name to its final one. If that is taken, give it a temp name to rename instead."""
        if not self.durable:
            # Some filesystems report a full disk only at a sync or a close. Closing the file itself would delete it.
            os.close(os.dup(self.fd))
        check_cancelled()  # the last moment at which a cancellation leaves nothing
        try:
            self._link(target.path)
        except FileExistsError:
            if not overwrite:
                raise exists_error(target.path) from None
            self.path = leftovers.new_path(target.folder)
            self._link(self.path)  # a link cannot replace, a rename can
            return
        self.committed = True

    def _link(self, path: str) -> None:
        # Only with a dir_fd does Python call linkat, which follows the link in /proc. The path is absolute, so the
        # dir_fd is not used.
        os.link(f"/proc/self/fd/{self.fd}", path, dst_dir_fd=self.fd)

    def _commit_by_rename(self, target: Target, overwrite: bool, mtime_ns: int | None) -> None:
        """Rename a file that has a temp name to its final one."""
        assert self.path is not None
        self.close()  # Windows cannot rename an open file
        if mtime_ns is not None and sys.platform == "win32":
            metadata.set_mtime(self.path, mtime_ns)  # only now, since closing sets the time again
        check_cancelled()  # the last moment at which a cancellation leaves the old file
        self._rename(self.path, target, overwrite)

    def discard(self, after: BaseException | None = None) -> None:
        # Each step is in a `finally` of the one before, so that a Ctrl-C in one skips none of the others.
        try:
            if self.path is None and self.fd >= 0 and not self.committed:  # it has no name, so closing removes it
                notify("cleanup", outcome="removed")
            # After a block that ended cleanly, a child may still be reading the file on purpose.
            if self._epoch.shared_with_child and (after is not None or self.path is None or self.initial is None):
                self._empty()
        finally:
            try:
                with suppress(OSError):
                    self.close()
            finally:
                try:
                    super().discard(after)
                finally:
                    self.space.release()

    def _empty(self) -> None:
        """Empty a file that is about to go, so that other handles on it hold nothing. One with another name stays."""
        with suppress(OSError):
            if self.fd >= 0 and os.fstat(self.fd).st_nlink == 0 and not self.committed:
                os.ftruncate(self.fd, 0)
            elif self.path is not None and leftovers.is_ours(self.path):
                info = os.lstat(self.path)
                if stat.S_ISREG(info.st_mode) and info.st_nlink == 1:
                    os.truncate(self.path, 0)


def _access_for(target: Target, most: int | None) -> access.Access | None:
    return (target if target.old is None else target.seen_again()).new_access(most)


def _annotate_if_still_ours(path: str, annotate: Annotate, status: os.stat_result) -> bool:
    """The file is closed by now, so it is reached by its name, which another writer may have taken since."""
    with suppress(OSError):
        now = os.lstat(path)
        if os.path.samestat(status, now):
            return annotate(path, now)
    return False


def write_file(path: StrPath, content: bytes, *, mode: int | None = None, overwrite: bool = True) -> None:
    """Write a small file of our own, whole or not at all."""
    target = file_target(path)
    with StagedFile(Space(min_free=0), what=os.fspath(path)) as file:
        file.create_for(target, private=mode is not None)
        file.write_at(0, content)
        file.commit(target, overwrite=overwrite, mode=mode)


class StagedFolder(Staged):
    """A folder that is filled, then committed or discarded."""

    _filesystem: int | None = None

    def create(self, folder: str, mode: int = 0o777, suffix: str = "", *, will_sync: bool = True) -> str:
        self.path = leftovers.new_path(folder, suffix, spare=leftovers.ROOM_INSIDE)
        with _creating(self.path):
            retry_if_locked(os.mkdir, self.path, mode, lock_timeout=self.lock_timeout)
        if will_sync:  # opened before any write, since `syncfs` reports only the errors that came after that
            self._filesystem = system.open_filesystem(self.path)
        return self.path

    def create_for(self, target: Target, mode: int | None = None, *, will_sync: bool = True) -> str:
        """Beside ``target``. While it is filled, it is no more readable than the folder that it will become."""
        private = sys.platform != "win32" and (target.limits_access or mode is not None)
        path = self.create(target.folder, 0o700 if private else 0o777, will_sync=will_sync)
        self.initial = access.set_initial(path, target.new_access(folder=True), mode, extra=0o700)
        return path

    def keep_private(self, target: Target) -> None:
        """What was private in the folder that this will replace stays so under the same name."""
        assert self.path is not None
        for path, info in walk(self.path) if target.old is not None else ():
            if path != self.path and not stat.S_ISLNK(info.st_mode):
                twin = target.path + path[len(self.path) :]
                if (old := access.if_private(twin)) and os.path.isdir(twin) == stat.S_ISDIR(info.st_mode):
                    access.apply(path, old._replace(mode=access.within(stat.S_IMODE(info.st_mode), old)))

    def sync(self) -> None:
        """Force everything in the folder to the medium."""
        assert self.path is not None
        sync_tree(self.path, self._filesystem)

    def _close(self) -> None:
        fd = self._filesystem
        self._filesystem = None
        if fd is not None:
            os.close(fd)

    def discard(self, after: BaseException | None = None) -> None:
        try:
            self._close()
        finally:
            super().discard(after)

    def commit(
        self,
        target: Target,
        *,
        overwrite: bool | Literal["empty"],
        durable: bool,
        mode: int | None = None,
        mtime_ns: int | None = None,
    ) -> None:
        """Give the folder its final name. ``discard`` then removes the one that it replaced."""
        assert self.path is not None
        try:
            self._step = "syncing the folder"
            access.set_final(self.path, target.new_access(folder=True), mode, self.initial)
            if mtime_ns is not None:
                metadata.set_mtime(self.path, mtime_ns)
            if durable:
                self.sync()  # or a power cut could keep the name and lose the files
            self._close()
            check_cancelled()  # the last moment at which a cancellation leaves the old folder
            self._step = "giving the folder its name"
            self._take_name(self.path, target, overwrite, durable)
        except OSError as error:
            if not self.committed and error.filename2 is not None:
                advise_on_folder_rename(error)
            name_step(error, target.path, self._step, in_place=self.committed)
            raise

    def _take_name(self, path: str, target: Target, overwrite: bool | Literal["empty"], durable: bool) -> None:
        if overwrite == "empty":
            with suppress(OSError):  # if it holds anything, the rename says so
                retry_if_locked(os.rmdir, target.path, lock_timeout=self.lock_timeout)
        replaces = overwrite != "empty" and overwrite and os.path.isdir(target.path)
        if not replaces:
            self._rename(path, target, overwrite=False)
        elif system.exchange(path, target.path):  # a rename cannot replace a folder that holds anything
            self.committed = True  # the old folder now has our temp name
        else:
            return self._replace_in_two_steps(path, target, durable)
        if durable:
            self._sync_name(target)

    def _sync_name(self, target: Target) -> None:
        self._step = "syncing the folder that it is in"
        system.sync_folder(target.folder)

    def commit_entry(self, path: str, target: Target) -> None:
        """Give one file or link inside the folder its final name. Syncing is left to the caller."""
        check_cancelled()
        retry_if_locked(os.replace, path, target.path, lock_timeout=self.lock_timeout)

    def _replace_in_two_steps(self, path: str, target: Target, durable: bool) -> None:
        """For a moment the final name is free. If we are killed then, ``sweep`` puts the old folder back."""
        aside = leftovers.new_path(target.folder, kind="a", spare=leftovers.ROOM_INSIDE)
        try:
            with _creating(aside):
                retry_if_locked(os.mkdir, aside, lock_timeout=self.lock_timeout)
            # It keeps its own name in there, which is how a sweep knows where it belongs.
            old = os.path.join(aside, os.path.basename(target.path))
            move_aside(target.path, old, lock_timeout=self.lock_timeout)
            self._rename(path, target, overwrite=False)
            if durable:  # before the old one goes, or a power cut could take both
                self._sync_name(target)
        finally:
            leftovers.discard(aside, sys.exception())  # puts the old one back if the name is still free


@contextmanager
def _creating(path: str) -> Iterator[None]:
    """Name the user's folder in an error, not a temp name that they never chose."""
    try:
        yield
    except OSError as error:
        leftovers.forget(path)  # nothing of ours is there, and a look could fail for the same cause
        error.filename = os.path.dirname(path)
        if error.errno == errno.ENOENT:
            error.strerror = "No such folder (create it first)"
        raise
