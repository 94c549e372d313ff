"""List and hash the files of a save, once it is certain that nothing still writes them.

A background writer would leave a checkpoint that looks whole, and good ones would be deleted in its favour.
"""

from __future__ import annotations

import os
import stat
import sys
import threading
import traceback
from collections.abc import Collection, Iterator
from contextlib import suppress

from .._core.errors import CleanstopError
from .._core.tasks import TaskGroup
from .._core.threads import pause, run_io
from .._disk import leftovers
from .._disk.staging import StagedFolder
from .._disk.tree import is_real_folder, walk
from .._formats import checksums
from .._formats.manifests.stored import Record
from .layout import MARKER

_HASHERS = 4
_TORCH_SAVER = "torch.distributed.checkpoint"
_TIME_TO_BEGIN = 0.05

Listing = dict[str, tuple[int, int]]  # each file's size and time


async def seal(staged: StagedFolder, step: int, earlier_threads: Collection[threading.Thread]) -> tuple[Record, ...]:
    """Hash the staged files while the disk writes them, which hides the shorter of the two."""
    assert staged.path is not None
    folder = staged.path
    records: list[Record] = []
    listing = await run_io(_finished_files, folder, step, earlier_threads)
    names = sorted(listing, key=listing.__getitem__, reverse=True)  # the largest first

    def hash_files(share: list[str]) -> None:
        for name in share:
            digest = checksums.of_file(os.path.join(folder, name))
            records.append(Record(None, name, digest.size, digest.checksum.removeprefix("sha256:")))

    async with TaskGroup() as group:
        group.start_soon(run_io, staged.sync)
        for first in range(min(_HASHERS, len(names))):
            group.start_soon(run_io, hash_files, names[first::_HASHERS])
    await run_io(_require_same, folder, listing, step)
    return tuple(sorted(records, key=lambda record: record.path))


def _finished_files(folder: str, step: int, earlier_threads: Collection[threading.Thread]) -> Listing:
    listing = _files(folder)
    if wait_for_torch(earlier_threads):
        _require_same(folder, listing, step)
    for name in _open_for_writing(folder):
        raise _unfinished(step, f"{name} was still open for writing")
    return listing


def _require_same(folder: str, listing: Listing, step: int) -> None:
    if differences := _files(folder).items() ^ listing.items():
        raise _unfinished(step, f"{min(differences)[0]} was still being written")


def _unfinished(step: int, cause: str) -> CleanstopError:
    return CleanstopError(
        f"Step {step} was not saved: {cause} when the block ended. Close each file inside the block, "
        "or give a background writer's future to run.publish_after, as in run.publish_after(dcp.async_save(...))."
    )


def _files(folder: str) -> Listing:
    listing = {}
    for path, info in walk(folder):
        name = path[len(folder) + 1 :].replace(os.sep, "/")
        if name.upper() == MARKER:
            raise ValueError(f"{MARKER} is the name of a checkpoint's marker: give your file another")
        if "\\" in name or leftovers.TEMP_NAME.match(os.path.basename(name)):
            raise ValueError(f"{name!r} cannot be in a checkpoint: it has a backslash, or is an unfinished temp file")
        if stat.S_ISREG(info.st_mode):
            listing[name] = info.st_size, info.st_mtime_ns
        elif not is_real_folder(info):
            raise ValueError(f"{name!r} is a link or a special file, which a checkpoint cannot hold: write a copy")
    return listing


def wait_for_torch(earlier_threads: Collection[threading.Thread]) -> bool:
    """Wait for any ``dcp.async_save`` that began in the block, and say if there was one. Blocks.

    It may not have opened a file yet, and it cannot be stopped: it would make the folder again after we removed it.
    """
    if _TORCH_SAVER not in sys.modules:
        return False
    waited = False
    for thread in threading.enumerate():
        if thread in earlier_threads or "Executor" not in thread.name:
            continue
        thread.join(_TIME_TO_BEGIN)
        waited |= not thread.is_alive()
        while _is_saving(thread):
            waited = True
            pause(0.01)
    return waited


def _is_saving(thread: threading.Thread) -> bool:
    top = sys._current_frames().get(thread.ident or 0)
    frames = traceback.walk_stack(top) if top else ()
    return any(frame.f_globals.get("__name__", "").startswith(_TORCH_SAVER) for frame, _ in frames)


def _open_for_writing(folder: str) -> Iterator[str]:
    """The files beneath it that this process is writing. Only Linux tells; Windows refuses to rename their folder."""
    inside = os.path.realpath(folder) + os.sep
    descriptors = []
    with suppress(OSError):
        descriptors = os.listdir("/proc/self/fd")
    for descriptor in descriptors:
        link = f"/proc/self/fd/{descriptor}"
        with suppress(OSError):  # closed meanwhile
            path = os.readlink(link)
            # The link's own mode is that of the descriptor.
            if path.startswith(inside) and os.lstat(link).st_mode & stat.S_IWUSR and os.stat(link).st_nlink:
                yield path.removeprefix(inside)
