"""``shard_writer``: records in, numbered files out.

One child task does all the writing, so a cancelled ``write`` cannot leave half a record, and the caller makes the next
records while the last are compressed.

Invariant: a marker is there only while every shard that it lists has the bytes that it says.
"""

from __future__ import annotations

import asyncio
import hashlib
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from pathlib import Path
from typing import Any

import anyio

from .. import fs
from .._core.cancel import may_be_cancelled, stop_if_cancelled
from .._core.contexts import asynccontextmanager
from .._core.errors import SourceError
from .._core.signals import logger
from .._core.tasks import in_background, reraise
from .._core.threads import run_io
from .._core.units import Size
from .._disk.floor import MinFree
from .._disk.quota import Space
from .._disk.target import StrPath
from .._formats.compressors import Compressor
from .._formats.manifests import stored
from .._temp.api import atomic_write
from .._temp.files import AsyncBinaryFile
from .shard_batches import Batch, Batcher, ShardNames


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

    An error or a cancellation keeps the whole shards, removes the unfinished one, and writes no marker.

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

    Example:
        >>> async with shard_writer("out/part-{:05}.jsonl.gz", max_bytes="256MB", marker="DONE") as out:
        ...     await out.write('{"text": "hello"}\\n')
    """
    names, batcher = ShardNames(pattern, marker), Batcher(max_bytes, max_records)
    Space(min_free=min_free)
    return _writing(names, batcher, durable, min_free, store_options)


@asynccontextmanager
async def _writing(
    names: ShardNames, batcher: Batcher, durable: bool, min_free: MinFree, store_options: Mapping[str, Any] | None
) -> AsyncIterator[ShardWriter]:
    if names.codec is not None:
        await run_io(Compressor, names.codec)  # a missing library should not wait for the first batch
    writer = ShardWriter(names, batcher, durable, min_free, store_options)
    async with in_background(writer._run):
        try:
            yield writer
            await writer._finish()
        finally:
            writer._stop()


class ShardWriter:
    """What ``shard_writer`` gives. Several tasks may write at once.

    Attributes:
        paths: The shards that are whole so far, in order: each a ``Path``, or in a bucket its URL.
            It is still right after a cancellation.
    """

    def __init__(
        self,
        names: ShardNames,
        batcher: Batcher,
        durable: bool,
        min_free: MinFree,
        store_options: Mapping[str, Any] | None,
    ) -> None:
        self.paths: list[Any] = []
        self._names = names
        self._batcher = batcher
        self._durable = durable
        self._min_free = min_free
        self._store_options = store_options
        self._listed: list[stored.Record] = []
        self._loop = asyncio._get_running_loop()
        self._scope = anyio.CancelScope()
        self._changed = anyio.Event()
        self._closed = False
        self._error: Exception | None = None

    async def write(self, record: bytes | bytearray | memoryview | str) -> None:
        """Add a record, which is never split between shards. If the call is cancelled, it is added whole or not at all.

        Args:
            record: Bytes, or text to be encoded as UTF-8. Nothing is added to it, so end a line with ``\\n`` yourself.

        Raises:
            TypeError: ``record`` is neither bytes nor text.
            OSError: This or an earlier record could not be written. Later calls, and the block's end, raise it too.
            RuntimeError: The block has ended.
        """
        if may_be_cancelled(self._loop):
            await stop_if_cancelled()
        if self._add(record):
            await self._hand_over()

    def _add(self, record: bytes | bytearray | memoryview | str) -> bool:
        """True asks for ``_hand_over``. It needs no loop."""
        if self._closed:
            self._raise_error()
            raise RuntimeError("the shard writer is closed: write inside its block")
        return self._batcher.add(record)

    async def _hand_over(self) -> None:
        """Wait until the shards that are full have their names, and at most one batch is still to be written."""
        batcher, shards = self._batcher, self._batcher.shards_ended
        self._wake()
        await anyio.lowlevel.checkpoint()
        while self._error is None and (len(batcher.ready) > 1 or len(self.paths) < shards):
            await self._changed.wait()
        await stop_if_cancelled()  # the child may have heard of it first
        self._raise_error()

    async def _finish(self) -> None:
        self._closed = True
        self._batcher.end_shard()
        await self._hand_over()
        names = self._names
        with suppress(OSError, SourceError):
            following = names.shard(len(self.paths))
            await fs.stat(os.path.join(names.folder, following), store_options=self._store_options)
            logger.warning(
                "%s was there before, and is not one of the %d shards that were just written. Delete it and those "
                "after it, or read only what a marker lists.",
                names.shown + following,
                len(self.paths),
            )
        if names.marker is not None:
            async with await self._open(names.marker) as file:
                await file.writelines(stored.encode(self._listed))

    def _stop(self) -> None:
        self._closed = True
        self._scope.cancel()

    def _raise_error(self) -> None:
        if self._error is not None:
            reraise(self._error)

    def _wake(self) -> None:
        self._changed.set()
        self._changed = anyio.Event()

    async def _run(self) -> None:
        try:
            with self._scope:
                while True:
                    await self._write_shard()
                    self._wake()
        except Exception as error:
            self._error = error
        finally:
            self._error = self._error or RuntimeError("the shard writer is closed: write inside its block")
            self._closed = True
            self._wake()

    async def _next_batch(self) -> Batch:
        """It stays in the queue until it is written."""
        while not self._batcher.ready:
            await self._changed.wait()
        return self._batcher.ready[0]

    async def _open(self, name: str) -> AbstractAsyncContextManager[AsyncBinaryFile]:
        path = os.path.join(self._names.folder, name)
        if not self._names.in_cloud:
            await fs.makedirs(os.path.dirname(path), exist_ok=True)
        return atomic_write(path, durable=self._durable, min_free=self._min_free, store_options=self._store_options)

    async def _write_shard(self) -> None:
        batch, names, file = await self._next_batch(), self._names, None
        name, content = names.shard(len(self.paths)), _Content(names)
        try:
            async with await self._open(name) as file:
                while True:
                    await file.write(await run_io(content.encode, batch))
                    self._batcher.ready.popleft()
                    if batch.ends_shard:
                        break
                    self._wake()
                    batch = await self._next_batch()
                if names.marker is not None and not self.paths:
                    await fs.remove(
                        os.path.join(names.folder, names.marker), missing_ok=True, store_options=self._store_options
                    )
        except Exception:
            file = None  # it may have its name, but nobody may take that for success
            raise
        finally:
            if file is not None and file.committed:  # also when the cancellation came just after the commit
                self.paths.append(names.shown + name if names.in_cloud else Path(names.shown, name))
                self._listed.append(stored.Record(None, name, content.size, content.sha256.hexdigest()))


class _Content:
    """One shard's bytes as they are stored, and what the marker says of them."""

    def __init__(self, names: ShardNames) -> None:
        self.size = 0
        self.sha256 = hashlib.sha256()
        self._hashes = names.marker is not None
        self._compressor = None if names.codec is None else Compressor(names.codec)

    def encode(self, batch: Batch) -> bytes:
        """Blocks."""
        data = b"".join(batch.records)
        if self._compressor is not None:
            data = self._compressor.compress(data, last=batch.ends_shard)
        self.size += len(data)
        if self._hashes:
            self.sha256.update(data)
        return data
