"""The blocking ``shard_writer``."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import cleanstop

from .._core.threads.portal import Portal, blocking_block
from .._core.units import Size
from .._disk.space.floor import MinFree
from .._disk.target import StrPath


def shard_writer(
    pattern: StrPath,
    *,
    max_bytes: Size | None = None,
    max_records: int | None = None,
    marker: str | None = None,
    durable: bool = True,
    min_free: MinFree = "auto",
    store_options: Mapping[str, Any] | None = None,
) -> AbstractContextManager[ShardWriter]:
    """Write records to numbered files. Each gets its name only when it is whole, and replaces any file of that name.

    An error or Ctrl-C keeps the whole shards, removes the unfinished one, and writes no marker.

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
    """
    block = cleanstop.shard_writer(
        pattern,
        max_bytes=max_bytes,
        max_records=max_records,
        marker=marker,
        durable=durable,
        min_free=min_free,
        store_options=store_options,
    )
    return blocking_block(block, ShardWriter)


class ShardWriter:
    """What ``sync.shard_writer`` gives. Several threads may write at once.

    Attributes:
        paths: The shards that are whole so far, in order: each a ``Path``, or in a bucket its URL.
            It is still right after Ctrl-C.
    """

    def __init__(self, portal: Portal, writer: cleanstop.ShardWriter) -> None:
        self.paths: list[Any] = writer.paths
        self._portal = portal
        self._writer = writer
        self._lock = threading.RLock()
        self._pid = os.getpid()

    def write(self, record: bytes | bytearray | memoryview | str) -> None:
        """Add a record, which is never split between shards.

        Args:
            record: Bytes, or text to be encoded as UTF-8. Nothing is added to it, so end a line with ``\\n`` yourself.

        Raises:
            TypeError: ``record`` is neither bytes nor text.
            OSError: This or an earlier record could not be written. Later calls, and the block's end, raise it too.
            RuntimeError: The block has ended, or belongs to the process that this one was forked from.
        """
        if os.getpid() != self._pid:  # the record would be dropped without a word
            raise RuntimeError("a shard writer cannot be used in a forked process: open one there, with its own names")
        with self._lock:
            if self._writer._add(record):  # only a whole batch is worth the trip to the loop
                self._portal.call(self._writer._hand_over)
