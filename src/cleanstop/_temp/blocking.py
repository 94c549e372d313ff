"""Each kind of temp file as a blocking context manager. The async ones run these in a thread.

A block that ends cleanly discards its temp name inside the ``with``. A Ctrl-C can arrive before that clean-up is able
to hold it back, and ``__exit__`` then does it again.
"""

from __future__ import annotations

import errno
import os
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from .._core import units
from .._core.contexts import contextmanager
from .._core.units import Size
from .._disk.access import changed_mode, check_permissions, default_mode, set_initial
from .._disk.floor import MinFree, full_disk_as_space_error, unmasking_torch_errors
from .._disk.handles import Handle, OpenMode, name_ending
from .._disk.locks import retry_if_locked
from .._disk.named_file import KeepableFile, NamedHandle
from .._disk.quota import Space, space_at
from .._disk.staging import StagedFile, StagedFolder
from .._disk.target import StrPath, absolute, file_target, folder_target


def temp_root(dir: StrPath | None) -> str:
    import tempfile  # slow to load, and atomic_write does without it

    return absolute(tempfile.gettempdir() if dir is None else dir, "dir")


@contextmanager
def atomic_write(
    path: StrPath,
    open_mode: OpenMode,
    *,
    overwrite: bool,
    durable: bool,
    permissions: int | None,
    max_bytes: Size | None,
    min_free: MinFree,
) -> Iterator[Handle]:
    open_mode.check(replacing=True)
    check_permissions(permissions)
    target = file_target(path, overwrite=overwrite)
    keeper = space_at(target.path)
    space = Space(keeper, limit=max_bytes, name="max_bytes", min_free=min_free)
    staged = StagedFile(space, target.path, durable=durable, keeper=keeper)
    with Handle(staged, open_mode) as handle:
        staged.create_for(target, private=permissions is not None)
        staged.initial = set_initial(staged.fd, target.old_access, permissions)
        handle.open()
        with unmasking_torch_errors():
            yield handle
        handle.finish()
        staged.commit(target, overwrite=overwrite, mode=permissions)


@contextmanager
def temp_file(
    open_mode: OpenMode,
    dir: StrPath | None,
    *,
    prefix: str,
    suffix: str,
    permissions: int | None,
    spool: Size | None,
    max_bytes: Size | None,
    min_free: MinFree,
    delete: bool,
    within: Space | None = None,
) -> Iterator[NamedHandle]:
    open_mode.check(replacing=False)
    check_permissions(permissions)
    ending = name_ending(prefix, suffix)
    folder = temp_root(dir)
    space = Space(within, space_at(folder), limit=max_bytes, name="max_bytes", min_free=min_free)
    staging = StagedFile if delete else KeepableFile
    staged = staging(space, f"a temp file in {folder}", durable=False)
    with NamedHandle(staged, open_mode, folder, ending, permissions) as handle:
        handle.open(None if spool is None else units.size(spool, "spool"))
        yield handle
        if not delete:
            handle.keep()
        handle.discard()


@contextmanager
def temp_dir(
    dir: StrPath | None,
    *,
    prefix: str = "",
    suffix: str = "",
    permissions: int | None = None,
    within: Space | None = None,
) -> Iterator[Path]:
    check_permissions(permissions)
    ending = name_ending(prefix, suffix)
    root = temp_root(dir)
    what = f"a temp folder in {root}"
    with StagedFolder() as staged:
        with full_disk_as_space_error(what):
            folder = Space(within).create_folder(
                root, what, partial(staged.create, root, 0o700, ending, will_sync=False)
            )
        if permissions is not None:
            set_initial(folder, None, permissions)
        yield Path(folder)
        staged.discard()


@contextmanager
def atomic_path(path: StrPath, *, overwrite: bool, durable: bool, permissions: int | None) -> Iterator[Path]:
    check_permissions(permissions)
    target = file_target(path, overwrite=overwrite)
    # A folder of its own catches whatever else the writer leaves: lock files, journals, its own temp files. It also
    # lets the file have its final name, which gzip, zip and torch.save store inside it.
    with temp_dir(target.folder) as folder:
        temp = folder / os.path.basename(os.fsdecode(path))
        yield temp
        written = retry_if_locked(os.listdir, folder)
        if written != [temp.name] or temp.is_symlink() or not temp.is_file():
            found = ", ".join(sorted(written)) or "nothing"
            raise OSError(
                errno.EINVAL if temp.name in written else errno.ENOENT,
                f"atomic_path expects one regular file, at the path that it gave ({temp.name}), but found {found}. "
                "Write to that path and close it; for several files, use atomic_dir",
                target.path,
            )
        info = retry_if_locked(os.stat, temp)
        mode = permissions
        if mode is None and target.old is not None and sys.platform != "win32":
            with full_disk_as_space_error(target.path):
                mode = changed_mode(default_mode(str(folder)), info.st_mode)
        keeper = space_at(target.path)
        with StagedFile(Space(keeper), target.path, durable=durable, keeper=keeper) as staged:
            staged.grow(info.st_size)
            staged.adopt(str(temp))
            staged.commit(target, overwrite=overwrite, mode=mode)


@contextmanager
def atomic_dir(path: StrPath, *, overwrite: bool, durable: bool, permissions: int | None) -> Iterator[Path]:
    check_permissions(permissions)
    target = folder_target(path, overwrite=overwrite)
    with StagedFolder() as staged:
        with full_disk_as_space_error(target.path):
            folder = staged.create_for(target, permissions, will_sync=durable)
        yield Path(folder)
        staged.commit(target, overwrite=overwrite, durable=durable, mode=permissions)
        staged.discard()
