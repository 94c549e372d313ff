"""A writer and a reader for ``torch.distributed.checkpoint``, and a guard for a DataLoader's workers."""

from __future__ import annotations

import copy
import dataclasses
import os
import pickle
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint import FileSystemReader, FileSystemWriter, filesystem

from .. import ChecksumError, CleanstopError, MinFree
from .._core.loader_workers import outlive_signals
from . import _torch_files as folders
from ._torch_files import Streams

__all__ = ["CheckpointReader", "CheckpointWriter", "worker_init_fn"]


def worker_init_fn(worker_id: int) -> None:
    """Keep a DataLoader's worker alive when the whole job is signalled, until ``checkpoints`` has saved. For Linux.

    A dataset that uses ``prefetching`` does not need it.

    Args:
        worker_id: The worker's number, which torch passes.

    Examples:
        ```python
        loader = torch.utils.data.DataLoader(range(8), num_workers=1, worker_init_fn=worker_init_fn)
        ```
    """
    outlive_signals()


class CheckpointWriter(FileSystemWriter):  # type: ignore[misc]
    """A ``storage_writer`` that replaces a checkpoint whole or not at all, and stores checksums.

    If a rank fails or is interrupted, the files of all ranks are removed, and the checkpoint that was there stays.
    The error is in the ``failures`` of torch's ``CheckpointException``. torch's own reader can load the result.

    Args:
        path: A folder that all ranks share. It is made if it is missing. Other files in it are left alone.
        thread_count: How many files each rank writes at once.
        overwrite: If false, an existing checkpoint fails the save with ``FileExistsError``.
        durable: Sync everything to the disk before the old checkpoint goes.
        min_free: A write that would leave less free on the disk fails with ``SpaceError``. ``None`` turns this off.

    Raises:
        ValueError: ``path`` is a URL, or ``thread_count`` is less than 1.

    Examples:
        ```python
        dcp.save(state, storage_writer=CheckpointWriter("checkpoint"))
        ```
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        thread_count: int = 1,
        overwrite: bool = True,
        durable: bool = True,
        min_free: MinFree = "auto",
    ) -> None:
        if thread_count < 1:
            raise ValueError(f"thread_count must be at least 1, not {thread_count!r}")
        super().__init__(_local(path), thread_count=thread_count, overwrite=overwrite, sync_files=False)
        self._durable = durable
        self._min_free = min_free

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        """Called by torch: save to the folder ``checkpoint_id`` from now on.

        Args:
            checkpoint_id: A local folder, or ``None`` to keep the present one.
        """
        super().reset(checkpoint_id and _local(checkpoint_id))

    def prepare_local_plan(self, plan: Any) -> Any:
        """Called by torch on each rank: check that the save may go ahead.

        Args:
            plan: This rank's ``SavePlan``.
        """
        if not getattr(self, "use_collectives", True):
            raise ValueError("CheckpointWriter commits all ranks together, so it needs use_collectives=True")
        if not self.overwrite and (self.path / folders.METADATA).exists():
            raise FileExistsError(f"{self.path} already holds a checkpoint. Pass overwrite=True to replace it.")
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        """Called by torch on the coordinator: make a data folder, and put its name in each rank's plan.

        Args:
            plans: The ``SavePlan`` of each rank.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        self._folder = folders.begin(self.path)
        return [dataclasses.replace(plan, storage_data=(self._folder.name, rank)) for rank, plan in enumerate(plans)]

    def write_data(self, plan: Any, planner: Any) -> Any:
        """Called by torch on each rank: write what ``plan`` lists. A failure removes the files of all ranks.

        Args:
            plan: This rank's ``SavePlan``.
            planner: The ``SavePlanner`` that supplies the data.
        """
        name, rank = plan.storage_data
        folder = self.path / name
        if getattr(planner, "_enable_plan_caching", False):  # the plan may be an earlier save's
            folder = folders.find_pending(self.path) or folder
        if not folders.is_pending(folder):
            raise _abandoned(self.path)
        plan = dataclasses.replace(plan, storage_data=filesystem._StoragePrefix(f"{folder.name}/__{rank}_"))
        writer = copy.copy(self)  # this one stays picklable, and keeps nothing of a failed save
        writer.fs = streams = Streams(durable=self._durable, min_free=self._min_free)
        try:
            written = FileSystemWriter.write_data(writer, plan, planner)
            if streams.errors:
                raise streams.errors[0]
            if len(written.value()) != len(plan.items):
                raise CleanstopError(f"A thread that was writing to {self.path} failed. Its traceback is on stderr.")
            for result in written.value():
                place = result.storage_data
                place.cleanstop_crc32 = folders.crc32(self.path / place.relative_path, place.offset, place.length)
            if not folders.is_pending(folder):  # a rank that failed may have removed files before ours were there
                raise _abandoned(self.path)
        except BaseException as error:
            streams.stop(error)
            was_pending = folders.is_pending(folder)
            folders.abort(folder)
            if isinstance(error, FileNotFoundError) and not was_pending:
                raise _abandoned(self.path) from None
            raise
        return written

    def finish(self, metadata: Any, results: list[list[Any]]) -> None:
        """Called by torch on the coordinator, if no rank failed: commit ``metadata``, with the ranks' ``results``.

        Args:
            metadata: The checkpoint's ``Metadata``.
            results: What ``write_data`` returned on each rank.
        """
        folder = self._folder
        metadata.version = filesystem.CURRENT_DCP_VERSION
        metadata.storage_meta = self.storage_meta()
        metadata.storage_data = {result.index: result.storage_data for rank in results for result in rank}
        if any(not place.relative_path.startswith(folder.name) for place in metadata.storage_data.values()):
            raise _abandoned(self.path)
        try:
            folders.commit(folder, pickle.dumps(metadata), durable=self._durable)
        except BaseException as error:
            folders.abort(folder)
            if isinstance(error, FileNotFoundError):
                raise _abandoned(self.path) from error
            raise


class CheckpointReader(FileSystemReader):  # type: ignore[misc]
    """A ``storage_reader`` that verifies what each rank will load, before any rank changes its state.

    Damage puts a ``ChecksumError`` in the ``failures`` of torch's ``CheckpointException``. A checkpoint from torch's
    own writer has no checksums, so only missing and short files are noticed. Load only what you trust: it is a pickle.

    Args:
        path: The checkpoint's folder.

    Raises:
        ValueError: ``path`` is a URL.

    Examples:
        ```python
        dcp.load(state, storage_reader=CheckpointReader("checkpoint"))
        ```
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(_local(path))

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        """Called by torch: load from the folder ``checkpoint_id`` from now on.

        Args:
            checkpoint_id: A local folder, or ``None`` to keep the present one.
        """
        super().reset(checkpoint_id and _local(checkpoint_id))

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        """Verify and read the metadata. torch reports a failure here as an ``AssertionError`` with our message.

        Args:
            *args: Passed to torch's reader.
            **kwargs: Passed to torch's reader.
        """
        if kwargs.get("rank") is None:
            folders.check_metadata(self.path / folders.METADATA)
        try:
            return super().read_metadata(*args, **kwargs)
        except (pickle.UnpicklingError, EOFError) as error:
            raise ChecksumError(f"The metadata in {self.path} is damaged ({error}). Load an earlier one.") from error

    def prepare_local_plan(self, plan: Any) -> Any:
        """Called by torch on each rank: verify what ``plan`` lists.

        Args:
            plan: This rank's ``LoadPlan``.
        """
        for index in dict.fromkeys(item.storage_index for item in plan.items):
            place = self.storage_data[index]
            path = self.path / place.relative_path
            actual = folders.crc32(path, place.offset, place.length)
            expected = getattr(place, "cleanstop_crc32", actual)
            if actual != expected:
                message = f"{path} is damaged: the checksum of {index.fqn!r} is wrong. Load an earlier checkpoint."
                raise ChecksumError(message, f"crc32:{expected:08x}", f"crc32:{actual:08x}")
        return plan


def _local(path: str | os.PathLike[str]) -> Path:
    if "://" in os.fspath(path):
        raise ValueError("A distributed checkpoint needs a folder, not a URL. Save to a folder, then upload() it.")
    return Path(path).absolute()


def _abandoned(path: Path) -> CleanstopError:
    return CleanstopError(
        f"The save to {path} was abandoned: another rank failed, a newer save to that folder began, "
        "or the ranks do not share the folder."
    )
