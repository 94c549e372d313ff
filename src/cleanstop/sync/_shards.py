"""The blocking ``shard_writer``."""

from __future__ import annotations

import os
import threading
from contextlib import AbstractContextManager
from typing import Any

import cleanstop

from .._core.threads.portal import Portal
from ._wrapping import blocking_manager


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


shard_writer = blocking_manager(cleanstop.shard_writer, ShardWriter, AbstractContextManager[ShardWriter])
