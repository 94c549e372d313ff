"""Gather records into batches, and decide where a shard ends. No I/O happens here."""

from __future__ import annotations

import hashlib
import json
import math
import threading
import time
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

from ..._core import units
from ..._disk.handles import Handle
from ..._formats.compressors import BATCH_BYTES

Record: TypeAlias = bytes | bytearray | memoryview | str

_BATCH_RECORDS = 4096  # so that a loop of tiny writes lets other tasks run every few milliseconds
_OVERSIZE = 5  # times the limit, at which a shard that has had no state is taken for a mistake


class Position(NamedTuple):
    """Where the source goes on after some records."""

    state: str | None = None  # the last that was given, as JSON
    is_behind: bool = False  # records were written after it


class Batch(NamedTuple):
    records: list[bytes]
    file: Handle | None = None  # a whole shard, in place of records
    end: Position | None = None  # set if it ends its shard


class Batcher:
    """Gathers records into the batches in ``ready``. No batch spans two shards, and no shard is without a record.

    With ``at_states``, a shard ends only where a state says how to go on. Any thread may call it.
    Ctrl-C is raised after a call, so there is none between changes that belong together.
    """

    def __init__(
        self,
        max_bytes: units.Size | None,
        max_records: int | None,
        max_seconds: units.Duration | None,
        header: Record | None,
        *,
        at_states: bool,
    ) -> None:
        self.ready: deque[Batch] = deque()
        self.shards_ended = 0
        self.max_seconds = math.inf if max_seconds is None else units.seconds(max_seconds, "max_seconds")
        if self.max_seconds <= 0:
            raise ValueError(f"max_seconds must be more than 0, not {max_seconds!r}")
        self.began: float | None = None  # when this shard got its first record, if ``max_seconds`` asks
        self.state: str | None = None
        self._max_bytes = math.inf
        if max_bytes is not None:
            self._max_bytes = units.count(units.size(max_bytes, "max_bytes"), "max_bytes")
        self._max_records = math.inf if max_records is None else units.count(max_records, "max_records")
        self._header = b"" if header is None else _as_bytes(header, "header")
        self.header_hash = hashlib.sha256(self._header).hexdigest() if self._header else None
        self.at_states = at_states
        self._lock = threading.RLock()
        self._records = [self._header]
        self._bytes = len(self._header)  # in this shard
        self._count = 0
        self._batched = 0  # those of its bytes that are in earlier batches
        self._is_behind = False
        self._holds_file = False

    @property
    def position(self) -> Position:
        return Position(self.state, self._is_behind)

    def resume_at(self, shards: int, position: Position) -> None:
        self.shards_ended = shards
        self.state, self._is_behind = position

    def add(self, record: Record, state: Any) -> bool:
        """Take a record. True if the writer has something new to do."""
        data = record if type(record) is bytes else _as_bytes(record)
        text = None if state is None else _as_json(state)
        with self._lock:
            return self._add([data], len(data), text)

    def add_many(self, records: Iterable[Record], state: Any) -> bool:
        """Take all of them or, after an error, none."""
        if isinstance(records, Record):
            raise TypeError("write_many takes a list of records; for one record, use write")
        group = [record if type(record) is bytes else _as_bytes(record) for record in records]
        size = sum(map(len, group))
        text = None if state is None else _as_json(state)
        with self._lock:
            if self.at_states or not group or self._fits(len(group), size):
                return self._add(group, size, text)
            made = [self._add([data], len(data), None) for data in group[:-1]]
            return self._add(group[-1:], len(group[-1]), text) or any(made)

    def add_file(self, file: Handle, state: str | None) -> None:
        """Take a whole shard. If it needs a state and has none, only the block's clean end can keep it."""
        with self._lock:
            self.require_boundary()
            self._end_shard()
            may_end = state is not None or not self.at_states
            position = Position(state or self.state, state is None)
            batch = Batch([], file, position if may_end else None)
            self.state, self._is_behind = position
            self.shards_ended += may_end
            self._holds_file = not may_end
            self.ready += (batch,)

    def require_boundary(self) -> None:
        if not self._may_end():
            raise ValueError("a shard cannot begin here, since the last write had no state: give that one its state")

    def expire(self, shard: int) -> bool:
        """That shard has reached its age. True if it has ended; otherwise it does at the next state."""
        with self._lock:
            if shard != self.shards_ended or self.began is None:
                return False
            self.began = -math.inf
            return self._may_end() and self._end_shard()

    def finish(self) -> None:
        with self._lock:
            if self._holds_file:
                self._records = []
                self._end_batch(self.position)
            self._end_shard()

    def _fits(self, count: int, size: int) -> bool:
        return self._count + count <= self._max_records and self._bytes + size <= self._max_bytes

    def _may_end(self) -> bool:
        return not (self._holds_file or (self.at_states and self._is_behind and self._count))

    def _add(self, group: list[bytes], size: int, state: str | None) -> bool:
        count = len(group)
        made = False
        if self._holds_file:
            raise ValueError("nothing can follow a shard that was given no state: pass state= to each but the last")
        if count and (self._count + count > self._max_records or self._bytes + size > self._max_bytes):
            made = self._make_way(state)
        if count and self.began is None and self.max_seconds < math.inf:
            self.began = time.monotonic()
            made = True
        self._records += group
        self._bytes += size
        self._count += count
        if state is not None:
            self.state = state
            self._is_behind = False
        elif count:
            self._is_behind = True
        is_old = self.began is not None and time.monotonic() >= self.began + self.max_seconds
        if (is_old or self._count >= self._max_records or self._bytes >= self._max_bytes) and self._may_end():
            return self._end_shard() or made
        if self._bytes - self._batched >= BATCH_BYTES or len(self._records) >= _BATCH_RECORDS:
            self._end_batch(None)
            return True
        return made

    def _make_way(self, state: str | None) -> bool:
        if self._may_end():
            return self._end_shard()
        is_oversize = self._count >= _OVERSIZE * self._max_records or self._bytes >= _OVERSIZE * self._max_bytes
        if is_oversize and state is None:
            raise ValueError(
                f"this shard is {_OVERSIZE} times its limit, and can end only after a write that has a state. "
                "Pass state= to write or write_many more often, or raise the limit."
            )
        return False

    def _end_shard(self) -> bool:
        """False if the shard has no record, and so goes on."""
        if not self._count:
            return False
        self._end_batch(self.position)
        return True

    def _end_batch(self, end: Position | None) -> None:
        batch = Batch(self._records, None, end)
        header_size = len(self._header)
        if end is None:
            self._records, self._batched = [], self._bytes
        else:
            self._records, self._batched, self._bytes, self._count = [self._header], 0, header_size, 0
            self.began, self._holds_file = None, False
            self.shards_ended += 1
        self.ready += (batch,)


def _as_bytes(record: object, what: str = "a record") -> bytes:
    if isinstance(record, str):
        return record.encode()
    if isinstance(record, bytes | bytearray | memoryview):
        return bytes(record)  # a copy, since the caller may reuse the buffer
    raise TypeError(
        f'{what} must be bytes or text, not {type(record).__name__}; encode it first, as in json.dumps(x) + "\\n"'
    )


def as_state(state: Any) -> str | None:
    return None if state is None else _as_json(state)


def _as_json(state: Any) -> str:
    """As text, so that it is a copy."""
    if type(state) is int:
        return str(state)
    try:
        text = json.dumps(state, allow_nan=False)
        _require_text_keys(state)
    except (TypeError, ValueError) as error:
        raise TypeError(f"state must be a JSON value, such as a number, text, or a list of those: {error}") from None
    return text


def _require_text_keys(value: Any) -> None:
    """JSON would turn others into text, and the next run would not find them."""
    if isinstance(value, dict):
        for key in value:
            if not isinstance(key, str):
                raise TypeError(f"the key {key!r} is not text")
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            _require_text_keys(item)
