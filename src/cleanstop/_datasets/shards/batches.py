"""Gather records into batches, and decide where a shard ends. No I/O happens here."""

from __future__ import annotations

import math
from collections import deque
from typing import NamedTuple

from ..._core import units
from ..._formats.compressors import BATCH_BYTES

_BATCH_RECORDS = 4096  # so that a loop of tiny writes lets other tasks run every few milliseconds


class Batch(NamedTuple):
    records: list[bytes]
    ends_shard: bool


class Batcher:
    """Gathers records into the batches in ``ready``. No batch spans two shards, and no shard is without a record."""

    def __init__(self, max_bytes: units.Size | None, max_records: int | None) -> None:
        self.ready: deque[Batch] = deque()
        self.shards_ended = 0
        self._max_bytes = math.inf
        if max_bytes is not None:
            self._max_bytes = units.count(units.size(max_bytes, "max_bytes"), "max_bytes")
        self._max_records = math.inf if max_records is None else units.count(max_records, "max_records")
        self._records: list[bytes] = []
        self._bytes = self._count = 0  # in this shard
        self._batched = 0  # those of its bytes that are in earlier batches

    def add(self, record: bytes | bytearray | memoryview | str) -> bool:
        """Take a record. True if that has made a batch ready."""
        data = record if type(record) is bytes else _as_bytes(record)
        made = self._bytes + len(data) > self._max_bytes and self.end_shard()
        self._records.append(data)
        self._bytes += len(data)
        self._count += 1
        if self._count >= self._max_records or self._bytes >= self._max_bytes:
            return self.end_shard()
        if self._bytes - self._batched >= BATCH_BYTES or len(self._records) >= _BATCH_RECORDS:
            self._end_batch(ends_shard=False)
            return True
        return made

    def end_shard(self) -> bool:
        """False if the shard has no record, and so goes on."""
        if not self._count:
            return False
        self._end_batch(ends_shard=True)
        return True

    def _end_batch(self, *, ends_shard: bool) -> None:
        batch = Batch(self._records, ends_shard)
        # No calls below: Ctrl-C is raised after a call, and here it would lose or repeat the batch.
        if ends_shard:
            self._bytes = self._count = 0
            self.shards_ended += 1
        self._records, self._batched = [], self._bytes
        self.ready += (batch,)


def _as_bytes(record: object) -> bytes:
    if isinstance(record, str):
        return record.encode()
    if isinstance(record, bytes | bytearray | memoryview):
        return bytes(record)  # a copy, since the caller may reuse the buffer
    raise TypeError(
        f'a record must be bytes or text, not {type(record).__name__}; encode it first, as in json.dumps(x) + "\\n"'
    )
