"""``shard_writer``: records in, numbered files out.

One child task does all the writing, so a cancelled ``write`` cannot leave half a record, and the caller makes the next
records while the last are compressed.
"""

from __future__ import annotations

import asyncio
import hashlib
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from pathlib import Path
from typing import Any

import anyio

from ..._core.cancel import may_be_cancelled, stop_if_cancelled
from ..._core.contexts import asynccontextmanager
from ..._core.tasks import Changes, Child, in_background, reraise
from ..._core.threads import run_io
from ..._core.units import Size
from ..._disk.floor import MinFree
from ..._disk.quota import Space
from ..._disk.target import StrPath
from ..._formats.compressors import Compressor
from ..._stores.base import Sink, Store, writing
from ..._stores.local import LocalStore
from ..._transfer.session import Session
from ..._transfer.settings import SessionSettings
from .batches import Batch, Batcher
from .folder import ShardFolder
from .names import ShardNames


def shard_writer(
    pattern: StrPath,
    *,
    max_bytes: Size | None = None,
    max_records: int | None = None,
    marker: str | None = None,
    durable: bool = True,
    min_free: MinFree = "auto",
    store_options: Mapping[str, Any] | None = None,
) -> AbstractAsyncContextManager[ShardWriter]:
    """Write records to numbered files. Each gets its name only when it is whole, and replaces any file of that name.

    An error or a cancellation keeps the whole shards, removes the unfinished one, and writes no marker. A clean end
    removes the shards of an earlier run that were not replaced.

    Args:
        pattern: The shards' path, with a ``str.format`` field for their number, which counts from 0. Missing folders
            are made. The suffixes ``.gz``, ``.zst``, ``.xz``, ``.bz2``, ``.br`` and ``.sz`` compress.
        max_bytes: The most bytes in a shard, before compression. A larger record gets a shard of its own.
        max_records: The most records in a shard. With neither limit there is one shard.
        marker: The name of a manifest of the shards' sizes and checksums, written beside them when the block ends
            cleanly. An earlier one is removed before the first shard is replaced.
        durable: Sync each file before it gets its name, and its folder afterwards.
        min_free: A write that would leave less free on the disk raises ``SpaceError``. ``None`` turns this off.
        store_options: If ``pattern`` is a cloud URL, the store's endpoint and credentials, as in ``ingest``.

    Raises:
        ValueError: ``pattern`` has no field for the number, or another argument is wrong.
        ImportError: The suffix needs the ``codecs`` extra.
        OSError: A shard or the marker could not be written.
        SourceError: The store does not take ``store_options``, or refused a request.

    Example:
        >>> async with shard_writer("out/part-{:05}.jsonl.gz", max_bytes="256MB", marker="DONE") as out:
        ...     await out.write('{"text": "hello"}\\n')
    """
    names = ShardNames(pattern, marker)
    batcher = Batcher(max_bytes, max_records)
    Space(min_free=min_free)
    local = None if names.in_cloud else LocalStore(durable=durable, min_free=min_free, follows_links=False)
    return _writing(names, batcher, local, SessionSettings(store_options=store_options, min_rate=1))


@asynccontextmanager
async def _writing(
    names: ShardNames, batcher: Batcher, local: LocalStore | None, settings: SessionSettings
) -> AsyncIterator[ShardWriter]:
    if names.codec is not None:
        await run_io(Compressor, names.codec)  # a missing library should not wait for the first batch
    session = Session(settings)
    if names.in_cloud:
        await run_io(session.stores.check_options, names.folder)
    writer = ShardWriter(names, batcher, session, local or session.stores.bucket_store)
    async with in_background(writer._run, writer._ended) as writer._child:
        try:
            yield writer
        except (Exception, SystemExit) as error:
            if not isinstance(error, TimeoutError):  # after which nobody wants to wait
                with suppress(Exception):
                    await writer._make_room()  # so that the shards that are full are kept
            raise
        else:
            await writer._finish()
        finally:
            writer._closed = True


class ShardWriter:
    """What ``shard_writer`` gives. Several tasks may write at once.

    Attributes:
        paths: The shards that are whole so far, in order: each a ``Path``, or in a bucket its URL.
            It is still right after a cancellation.
    """

    _child: Child[None]

    def __init__(self, names: ShardNames, batcher: Batcher, session: Session, store: Store) -> None:
        self.paths: list[Any] = []
        self._names = names
        self._batcher = batcher
        self._session = session
        self._folder = ShardFolder(names, session, store)
        self._loop = asyncio._get_running_loop()
        self._changes = Changes()
        self._closed = False
        self._finishing = False
        self._full = False  # a batch was made, so the next record must wait for room

    async def write(self, record: bytes | bytearray | memoryview | str) -> None:
        """Add a record, which is never split between shards. A call that raises or is cancelled has added nothing.

        Args:
            record: Bytes, or text to be encoded as UTF-8. Nothing is added to it, so end a line with ``\\n`` yourself.

        Raises:
            TypeError: ``record`` is neither bytes nor text.
            OSError: An earlier record could not be written. Later calls, and the block's end, raise it too.
            RuntimeError: The block has ended.
        """
        if may_be_cancelled(self._loop):
            await stop_if_cancelled()
        if self._full:
            await self._make_room()
        if self._add(record):  # no await may follow, or a cancelled call would have added its record
            self._changes.notify()

    def _add(self, record: bytes | bytearray | memoryview | str) -> bool:
        """True if the child must be woken. It needs no loop."""
        if self._closed:
            self._raise_error()
            raise RuntimeError("the shard writer is closed: write inside its block")
        made_batch = self._batcher.add(record)
        self._full |= made_batch
        return made_batch

    async def _make_room(self) -> None:
        """Wait until the shards that are full have their names, and at most one batch is still to be written."""
        batcher = self._batcher

        def has_room() -> bool:
            return len(batcher.ready) <= 1 and len(self.paths) >= batcher.shards_ended

        while self._full and not self._closed:
            await self._until(has_room)
            self._full = not has_room()  # another task may have taken it

    async def _finish(self) -> None:
        self._closed = self._finishing = True
        self._batcher.end_shard()
        await self._until(lambda: False)

    async def _until(self, condition: Callable[[], bool]) -> None:
        """Wake the child, and wait for ``condition`` or its end."""
        self._changes.notify()
        await anyio.lowlevel.checkpoint()
        await self._changes.until(lambda: self._child.done or condition())
        await stop_if_cancelled()  # the child may have heard of it first
        self._raise_error()

    def _ended(self) -> None:
        self._closed = True
        self._changes.notify()

    def _raise_error(self) -> None:
        """It stays the child's, so that the block's end raises it too."""
        if self._child.error is not None:
            reraise(self._child.error)
        if self._child.done and not self._child.returned:
            raise RuntimeError("the shard writer is closed: write inside its block")

    # The rest runs in the child.

    async def _run(self) -> None:
        async with self._session:
            while await self._has_batch():
                await self._write_shard()
                self._changes.notify()
            await self._folder.finish()

    async def _has_batch(self) -> bool:
        """Wait for one. It stays in the queue until it is written."""
        await self._changes.until(lambda: self._batcher.ready or self._finishing)
        return bool(self._batcher.ready)

    async def _write_shard(self) -> None:
        names = self._names
        name = names.shard(len(self.paths))
        content = _Content(names)
        sink = self._folder.create(name)
        try:
            async with writing(sink):
                await self._fill(sink, content)
                await self._folder.unmark()
        except anyio.get_cancelled_exc_class():
            if sink.delivery.status is None:  # else it came just after the commit, and the next wait raises it
                raise
        self.paths.append(names.shown + name if names.in_cloud else Path(names.shown, name))
        await self._folder.add(name, content.size, f"sha256:{content.sha256.hexdigest()}")

    async def _fill(self, sink: Sink, content: _Content) -> None:
        while await self._has_batch():
            batch = self._batcher.ready[0]
            offset = content.size
            data = await run_io(content.encode, batch)
            if data and sink.write(offset, data):
                await sink.drain()
            self._batcher.ready.popleft()
            if batch.ends_shard:
                return
            self._changes.notify()


class _Content:
    """One shard's bytes as they are stored, and what the marker says of them."""

    def __init__(self, names: ShardNames) -> None:
        self.size = 0
        self.sha256 = hashlib.sha256()
        self._compressor = None if names.codec is None else Compressor(names.codec)

    def encode(self, batch: Batch) -> bytes:
        """Blocks."""
        data = b"".join(batch.records)
        if self._compressor is not None:
            data = self._compressor.compress(data, last=batch.ends_shard)
        self.size += len(data)
        self.sha256.update(data)
        return data
