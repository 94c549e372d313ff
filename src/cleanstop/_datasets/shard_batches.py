"""Decide, with no I/O, what each shard is called and which records go into it."""

from __future__ import annotations

import math
import os
from collections import deque
from itertools import count
from typing import NamedTuple

from .._core import units
from .._disk.target import StrPath, absolute, cloud_url, local_path
from .._formats.compressors import BATCH_BYTES
from .._formats.names import CODEC_OF_SUFFIX, safe_name

_BATCH_RECORDS = 4096  # so that a loop of tiny writes lets other tasks run every few milliseconds
_UNWRITTEN = ("7z", "lz4", "lzma", "zip")


class ShardNames:
    """The names of the shards and the marker, beneath the deepest ``folder`` that all shards share."""

    def __init__(self, pattern: StrPath, marker: str | None) -> None:
        self._pattern = cloud_url(pattern) or local_path(pattern, "pattern")
        try:
            samples = [self._pattern.format(number) for number in (0, 1, 10)]
        except (LookupError, ValueError, AttributeError, TypeError):
            samples = []
        if len(set(samples)) != 3:
            raise ValueError(
                f"pattern needs one field for the shard's number, as in 'part-{{:05}}.jsonl', not {self._pattern!r}. "
                "In an f-string, and for any other brace, double the braces."
            )
        differs = next(at for at in count() if samples[0][at : at + 1] != samples[1][at : at + 1])
        self._start = differs - len(os.path.basename(samples[0][:differs]))
        self.shown = samples[0][: self._start]
        self.in_cloud = cloud_url(pattern) is not None
        if self.in_cloud and self.shown.count("/") < 3:
            raise ValueError("pattern must have the shard's number in the object's name, not in the bucket's")
        self.folder = self.shown if self.in_cloud else absolute(self.shown or os.curdir)
        suffix = os.path.splitext(samples[0])[1][1:].lower()
        if suffix in _UNWRITTEN:
            raise ValueError(f"shards cannot be compressed as .{suffix}; end the pattern in .gz, .zst, .xz or .bz2")
        self.codec = CODEC_OF_SUFFIX.get(suffix)
        self.marker = None if marker is None else self._marker_name(marker)

    def _marker_name(self, marker: str) -> str:
        try:
            folder, name = os.path.split(marker)
            if folder and os.path.normpath(cloud_url(folder) or absolute(folder)) != os.path.normpath(self.folder):
                raise ValueError("it goes beside the shards, so give no other folder")
            return safe_name(name)
        except (ValueError, TypeError) as error:
            raise ValueError(f"marker must be a file's name, not {marker!r}: {error}") from None

    def shard(self, number: int) -> str:
        name = self._pattern.format(number)[self._start :].replace(os.sep, "/")
        if name == self.marker:
            raise ValueError(f"marker must not have the name of a shard, {name!r}")
        return name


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
