"""``shard_writer``: records in, numbered files out."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any, Literal

from ..._core.units import Duration, Size
from ..._disk.floor import MinFree
from ..._disk.quota import Space
from ..._disk.target import StrPath
from ..._stores.local import LocalStore
from ..._transfer.session import CallSession
from ..._transfer.settings import SessionSettings
from .batches import Batcher
from .folder import ShardFolder
from .names import ShardNames
from .resumable import ResumableFolder
from .writer import ShardWriter, open_writer


def shard_writer(
    pattern: StrPath,
    *,
    max_bytes: Size | None = None,
    max_records: int | None = None,
    max_seconds: Duration | None = None,
    header: bytes | str | None = None,
    marker: str | None = None,
    if_exists: Literal["overwrite", "resume", "append", "error"] = "overwrite",
    durable: bool = True,
    min_free: MinFree = "auto",
    store_options: Mapping[str, Any] | None = None,
) -> AbstractAsyncContextManager[ShardWriter]:
    """Write records to numbered files. Each gets its name only when it is whole.

    An error or a cancellation keeps the whole shards, removes the unfinished one, and writes no marker. With
    ``if_exists="resume"`` and a ``state`` for its writes, the next run goes on after the last whole shard.

    Args:
        pattern: The shards' path, with a ``str.format`` field for their number, which counts from 0. Missing folders
            are made. The suffixes ``.gz``, ``.zst``, ``.xz``, ``.bz2``, ``.br`` and ``.sz`` compress.
        max_bytes: The most bytes in a shard, before compression. A larger record gets a shard of its own.
        max_records: The most records in a shard. With no limit there is one shard.
        max_seconds: End a shard so long after its first record, which bounds the work that a stop loses.
        header: What each shard of records begins with, such as a line of column names.
        marker: The name of a manifest of the shards' sizes and checksums, written beside them when the block ends
            cleanly. An earlier one is removed before the first shard changes.
        if_exists: ``"overwrite"`` starts again, and at a clean end removes our old shards that it did not replace.
            ``"resume"`` goes on with an unfinished dataset, and ``"append"`` with a finished one too. Both need
            ``marker``, and end a shard only after a write that has a state. ``"error"`` refuses any earlier dataset.
        durable: Sync each file before it gets its name, and its folder afterwards.
        min_free: A write that would leave less free on the disk raises ``SpaceError``. ``None`` turns this off.
        store_options: If ``pattern`` is a cloud URL, the store's endpoint and credentials, as in ``ingest``.

    Raises:
        ValueError: ``pattern`` has no field for the number, or is not that of the dataset to go on with.
        ChecksumError: An earlier shard was changed. One that is missing is a ``FileNotFoundError``.
        CleanstopError: Another writer is at work on the same shards, or has taken them over.
        ImportError: The suffix needs the ``codecs`` extra.
        OSError: A shard or the marker could not be written.
        SourceError: The store does not take ``store_options``, or refused a request.

    Examples:
        ```python
        async with shard_writer("out/part-{:05}.jsonl.gz", max_bytes="256MB", marker="DONE") as out:
            await out.write('{"text": "hello"}\\n')
        ```
    """
    if if_exists not in ("overwrite", "resume", "append", "error"):
        raise ValueError(f'if_exists must be "overwrite", "resume", "append" or "error", not {if_exists!r}')
    goes_on = if_exists in ("resume", "append")
    if goes_on and marker is None:
        raise ValueError(f'if_exists="{if_exists}" needs a marker, such as marker="DONE", to tell a finished dataset')
    names = ShardNames(pattern, marker)
    batcher = Batcher(max_bytes, max_records, max_seconds, header, at_states=goes_on)
    Space(min_free=min_free)
    settings = SessionSettings(store_options=store_options, min_rate=1, allow_placeholders=True)

    def make() -> ShardWriter:
        session = CallSession(settings)
        local = LocalStore(durable=durable, min_free=min_free, follows_links=False)
        store = session.stores.bucket_store if names.in_cloud else local
        if goes_on:
            folder: ShardFolder = ResumableFolder(names, session, store, appends=if_exists == "append")
        else:
            folder = ShardFolder(names, session, store, overwrite=if_exists == "overwrite")
        return ShardWriter(names, batcher, session, folder, min_free)

    return open_writer(make)
