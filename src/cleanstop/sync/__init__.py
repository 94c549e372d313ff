"""Temp files, transfers and work in bulk for plain code. They work under a running loop, and clean up on Ctrl-C.

The temp files are the ones that the async functions run in a thread. A transfer runs on a loop in a thread of its
own, so that is where its hooks are called and its sources are iterated.
"""

from .._core.exports import adopt as _adopt
from ._bulk import concurrently, run_in_process
from ._checkpoints import CheckpointRun, checkpoints
from ._files import atomic_dir, atomic_path, atomic_write, temp_dir, temp_file
from ._session import Session
from ._transfers import (
    PrefetchedFiles,
    Reply,
    Run,
    ShardWriter,
    download,
    ingest,
    ingesting,
    prefetching,
    shard_writer,
    snapshot_download,
    stream,
    upload,
)

__all__ = [
    "CheckpointRun",
    "PrefetchedFiles",
    "Reply",
    "Run",
    "Session",
    "ShardWriter",
    "atomic_dir",
    "atomic_path",
    "atomic_write",
    "checkpoints",
    "concurrently",
    "download",
    "ingest",
    "ingesting",
    "prefetching",
    "run_in_process",
    "shard_writer",
    "snapshot_download",
    "stream",
    "temp_dir",
    "temp_file",
    "upload",
]

_adopt(__name__, [globals()[name] for name in __all__])
