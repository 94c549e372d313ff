"""The handle of a ``temp_file``, which has a path that others may use, and can be kept."""

from __future__ import annotations

import errno
import os
import stat
import sys
from contextlib import suppress
from pathlib import Path

from .._core.errors import describe
from .._core.threads import check_cancelled, cleaning_up
from . import access, leftovers, open_file, system
from .floor import full_disk_as_space_error
from .handles import Handle, OpenMode, RawFile, SpooledFile
from .leftovers import warn
from .locks import CLEANUP_GRACE, retry_if_locked
from .quota import Space, space_at
from .staging import StagedFile
from .target import StrPath, Target, file_target, local_path
from .tree import remove_any


class KeepableFile(StagedFile):
    """The file of a ``temp_file(delete=False)``, which stays under the name that it has.

    A temp name would be swept once its owner has ended. So the file has an ordinary name, and until it is kept an
    empty marker with a temp name stands beside it. Whatever disposes of the marker removes the file too.
    """

    temp_kind = "m"
    _marker: str | None = None

    def _open_named(self, mode: int, suffix: str = "") -> None:
        super()._open_named(mode, suffix)  # the marker comes first, so that the file is never without it
        assert self.path is not None
        self._marker = self.path
        self.close()
        self.path = leftovers.take_over(leftovers.marked_file(self._marker))
        self.fd = retry_if_locked(os.open, self.path, os.O_RDWR | os.O_CREAT | os.O_EXCL | system.O_BINARY, mode)

    def keep(self) -> None:
        """Let the file, which is complete and closed, stay where it is."""
        assert self.path is not None and self._marker is not None
        check_cancelled()
        remove_any(self._marker)
        leftovers.forget(self._marker)
        leftovers.forget(self.path)
        self.committed = True
        self.space.settle(space_at(self.path), 0, self.path)

    def discard(self, after: BaseException | None = None) -> None:
        try:
            super().discard(after)
        finally:
            if self._marker is not None:
                leftovers.discard(self._marker, after)


_BUFFER_BYTES = 8192  # as much as an ordinary file's buffer, since other code may read or copy the file by its path


class NamedHandle(Handle):
    """A ``Handle`` whose file has a temp name, or is spooled in memory."""

    def __init__(
        self, staged: StagedFile, open_mode: OpenMode, folder: str, ending: str, permissions: int | None
    ) -> None:
        super().__init__(staged, open_mode)
        self.kept: Space | None = None  # where its bytes count while a manager keeps it
        self._folder = folder
        self._ending = ending
        self._permissions = permissions
        self._path: Path | None = None
        self._key = ""
        self._pid = os.getpid()  # a forked child must not write its copy of the buffer too

    def discard(self, error: BaseException | None = None) -> None:
        with self.lock:
            try:
                open_file.unregister(self._key)
                self._complete_if_moved(error)
            finally:
                super().discard(error)

    def open(self, spool: int | None = None) -> None:
        """Create the file, or with ``spool``, do so once it has more bytes than that."""
        if spool is None:
            self._wrap(self._create())
        else:
            self._wrap(SpooledFile(self.staged, self._open_mode.binary_mode, self._fail, spool, self._create))

    def _create(self) -> RawFile:
        staged = self.staged
        staged.create_named(self._folder, self._ending)
        staged.initial = access.set_initial(staged.fd, None, self._permissions)
        raw = RawFile(staged, self._open_mode.binary_mode, self._fail)
        raw.name = name = str(staged.path)
        if self._raw is not None:
            self._raw.name = name
        self._key = open_file.register(name, self._flush)
        self._path = Path(name)
        return raw

    @property
    def buffer_limit(self) -> float:
        if isinstance(self._raw, SpooledFile) and self.in_memory:
            return min(super().buffer_limit, self._raw.limit - self.staged.space.used)
        return min(super().buffer_limit, _BUFFER_BYTES)

    @property
    def in_memory(self) -> bool:
        return self._path is None

    @property
    def path(self) -> Path:
        if self._path is None:
            raise AttributeError("a spooled file has no path while it is in memory; first `await f.rollover()`")
        return self._path

    def rollover(self) -> None:
        with self.lock:
            if self.in_memory:
                if not isinstance(self._raw, SpooledFile) or self._failure is not None:
                    raise ValueError(f"{self.staged.what} is gone")
                self._raw.rollover()
                if self.file.closed:
                    self.closed()
                else:
                    self.file.flush()

    def closed(self) -> None:
        # Windows cannot move an open file. Another program may also replace it, so a commit opens it anew.
        try:
            with full_disk_as_space_error(self.staged.what):
                self.staged.close()
        except OSError as error:
            self.mark_failed(error)
            raise

    def finish(self) -> None:
        with self.lock:
            if self._failure is None:
                self.rollover()
            super().finish()

    def keep(self) -> None:
        """Complete a ``KeepableFile`` and let it stay, unless it was committed or discarded, or is a parent's."""
        assert isinstance(self.staged, KeepableFile)
        with self.lock:
            if self._raw is not None and not self.staged.committed and os.getpid() == self._pid:
                self.finish()
                self.staged.keep()

    def _flush(self, moving: bool) -> None:
        with self.lock:
            if self._raw is not None:
                self._write_pending()
                if moving and sys.platform == "win32":
                    self.file.close()
                elif not self.file.closed:
                    self.file.flush()

    def _complete_if_moved(self, error: BaseException | None) -> None:
        """A file that the user has renamed or linked outlives the block, so it gets what is still buffered."""
        staged = self.staged
        if staged.fd < 0 or staged.committed or os.getpid() != self._pid or "file" not in vars(self):
            return
        info = os.fstat(staged.fd)
        at_its_path = False
        with suppress(OSError):
            at_its_path = os.path.samestat(info, os.lstat(str(staged.path)))
        if at_its_path and info.st_nlink <= 1:
            return
        if info.st_nlink == 0:  # deleted, or moved by a copy: nothing that we write can reach it now
            if error is None and not os.path.lexists(str(staged.path)) and self._has_unwritten():
                warn(
                    f"found {staged.path} gone before its last writes were flushed. If it was moved to another "
                    "filesystem, the copy lacks them: flush it first, or use commit() or cleanstop.fs.move."
                )
            return
        try:
            with cleaning_up(error, CLEANUP_GRACE):
                self.finish()
        except (OSError, RuntimeError) as failure:
            if error is None:
                raise
            warn(f"could not complete the file that was moved from {staged.path}: {describe(failure)}")

    def _has_unwritten(self) -> bool:
        if self._raw is None or self._raw.closed:
            return False
        if self.pending is not None and self.pending.size:
            return True
        before = self._raw.tell()
        with suppress(OSError):
            self.file.flush()
            return self._raw.tell() > before
        return True

    def commit_to(self, dest: StrPath, overwrite: bool, durable: bool) -> None:
        """Commit the file, which may lie on another filesystem than ``dest``."""
        staged = self.staged
        with self.lock:
            target = file_target(local_path(dest, "dest"), overwrite=overwrite)
            self.finish()
            staged.durable = durable
            staged.keeper = space_at(target.path)
            if self.kept is not None:
                staged.space.reclaim(self.kept)
            staged.space.check_move(staged.keeper, target.path)
            info = retry_if_locked(os.stat, self.path)
            mode = self._chosen_mode(info)
            if not self._rename_to(target, overwrite, info, mode):
                self._copy_to(target, overwrite, mode)

    def _chosen_mode(self, info: os.stat_result) -> int:
        """The mode of a ``chmod``, or of ``permissions``. Else it stays private, since a ``chmod`` may not show."""
        initial = self.staged.initial
        assert initial is not None
        if os.path.samestat(info, initial.info):
            chosen = access.changed_mode(initial.info.st_mode, info.st_mode)
        elif self._permissions is None:  # another program put its own file there
            chosen = access.changed_mode(0o666 & ~system.umask(), info.st_mode)
        else:
            chosen = None
        if chosen is not None:
            return chosen
        return 0o600 if self._permissions is None else self._permissions

    def _rename_to(self, target: Target, overwrite: bool, info: os.stat_result, mode: int) -> bool:
        """False if ``target`` is on another filesystem."""
        if not os.path.isdir(target.folder) or info.st_dev != os.stat(target.folder).st_dev:
            return False  # the copy explains a missing folder
        staged = self.staged
        initial = staged.initial
        if initial is not None and not os.path.samestat(info, initial.info):
            staged.initial = access.Initial(info)  # `mode` already allows for the other program's
        try:
            staged.commit(target, overwrite=overwrite, mode=mode)
        except BaseException as error:
            with suppress(OSError):
                os.chmod(self.path, stat.S_IMODE(info.st_mode))  # it is a temp file again
            if isinstance(error, OSError) and error.errno == errno.EXDEV:  # two mounts of one device
                return False
            raise
        finally:
            staged.initial = initial
        return True

    def _copy_to(self, target: Target, overwrite: bool, mode: int) -> None:
        staged = self.staged
        copy = StagedFile(staged.space.floor_only(), target.path, durable=staged.durable, keeper=staged.keeper)
        try:
            with copy, retry_if_locked(open, self.path, "rb", buffering=0) as source:
                copy.create_for(target, private=True)
                copy.fill_from(source.fileno())
                copy.commit(target, overwrite=overwrite, mode=mode)
        finally:
            staged.committed = copy.committed
        staged.discard()
