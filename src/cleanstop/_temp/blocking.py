"""The life of each kind of temp file, as blocking context managers. The async ones run these in a thread."""

from __future__ import annotations

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .._core.units import Size
from ..fs._floor import MinFree, full_disk_as_space_error
from ..fs._leftovers import PREFIX
from ..fs._locks import patiently
from ..fs._staging import StagedFolder
from ..fs._target import StrPath, absolute, file_target, folder_target
from .draft import Draft
from .handle import Handle
from .space import Space, space_at


def temp_root(dir: StrPath | None) -> str:
    import tempfile

    return absolute(tempfile.gettempdir() if dir is None else dir)


@contextmanager
def atomic_write(
    path: StrPath,
    mode: str,
    encoding: str | None,
    newline: str | None,
    overwrite: bool,
    durable: bool,
    max_bytes: Size | None,
    min_free: MinFree,
) -> Iterator[Handle]:
    target = file_target(path, overwrite=overwrite)
    keeper = space_at(target.path)
    space = Space(keeper, limit=max_bytes, name="max_bytes", min_free=min_free)
    with Handle(Draft(space, target.path, durable=durable, keeper=keeper), mode, encoding, newline) as handle:
        handle.draft.create_for(target)
        handle.open()
        yield handle
        handle.finish()
        handle.draft.commit(target, overwrite=overwrite)


@contextmanager
def temp_file(
    mode: str,
    dir: StrPath | None,
    suffix: str,
    encoding: str | None,
    newline: str | None,
    max_bytes: Size | None,
    min_free: MinFree,
    within: Space | None = None,
) -> Iterator[Handle]:
    if not isinstance(suffix, str) or any(mark in suffix for mark in ("/", os.sep, "\0")):
        raise ValueError(f"suffix must be the end of a file name, such as '.csv', not {suffix!r}")
    folder = temp_root(dir)
    space = Space(within, space_at(folder), limit=max_bytes, name="max_bytes", min_free=min_free)
    with Handle(Draft(space, f"a temp file in {folder}", durable=False), mode, encoding, newline) as handle:
        handle.draft.create(folder, named=True, suffix=suffix, mode=0o600)
        handle.named = Path(str(handle.draft.path))
        handle.open()
        yield handle


@contextmanager
def temp_dir(dir: StrPath | None) -> Iterator[Path]:
    with StagedFolder() as staged:
        root = temp_root(dir)
        with full_disk_as_space_error(f"a temp folder in {root}"):
            folder = staged.create(root, 0o700)
        yield Path(folder)


@contextmanager
def atomic_path(path: StrPath, overwrite: bool, durable: bool) -> Iterator[Path]:
    target = file_target(path, overwrite=overwrite)
    # A folder of its own catches whatever else the writer leaves: lock files, journals, its own temp files.
    with temp_dir(target.folder) as folder:
        temp = folder / _inner_name(os.path.basename(os.fsdecode(path)))
        yield temp
        if (written := patiently(os.listdir, folder)) != [temp.name] or temp.is_symlink() or not temp.is_file():
            found = ", ".join(sorted(written)) or "nothing"
            raise OSError(
                errno.EINVAL if temp.name in written else errno.ENOENT,
                f"atomic_path expects one regular file, at the path that it gave ({temp.name}), but found {found}. "
                "Write to that path and close it; for several files, use atomic_dir",
                target.path,
            )
        keeper = space_at(target.path)
        with Draft(Space(keeper), target.path, durable=durable, keeper=keeper) as draft:
            draft.grow(patiently(os.stat, temp).st_size)
            draft.adopt(str(temp))
            draft.commit(target, overwrite=overwrite)


def _inner_name(name: str) -> str:
    if "." not in name[1:]:
        return name  # torch.save takes a name whose only dot comes first for an empty one
    while len(os.fsencode(PREFIX + name)) > 255:
        name = name[1:]
    return PREFIX + name


@contextmanager
def atomic_dir(path: StrPath, overwrite: bool, durable: bool) -> Iterator[Path]:
    target = folder_target(path, overwrite=overwrite)
    with StagedFolder() as staged:
        with full_disk_as_space_error(target.path):
            folder = staged.create(target.folder, 0o777 if target.old is None or sys.platform == "win32" else 0o700)
        yield Path(folder)
        with full_disk_as_space_error(target.path):
            staged.commit(target, overwrite=overwrite, durable=durable)
