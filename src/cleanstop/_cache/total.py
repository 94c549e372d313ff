"""The record of how much a cache holds, which spares each new file a listing. Everything here blocks.

It may say too much, which costs one listing. It says too little only after a process was killed between adding a file
and counting it, or an earlier release added one. So it is believed for a limited time.
"""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from .._core.locks import FileLock
from .store import FORMAT, CacheFolder

_BELIEVED_FOR_NS = 3600 * 10**9
_LOCK_TRIES = 500  # a millisecond apart
_LENGTH = 256  # always the same, so that one write replaces it, also on a full disk


class Count(NamedTuple):
    created_ns: int  # tells this record from one that has replaced it
    added: int = 0  # bytes, since it was created
    size: int = 0
    listed_ns: int = 0  # when a listing last confirmed the size


class Total:
    def __init__(self, store: CacheFolder) -> None:
        self._path = os.path.join(store.root, "total.json")

    def add(self, size: int) -> None:
        """Count a file that has got its name."""
        if os.path.lexists(self._path):  # or no process has a limit
            self._update(lambda count: count._replace(added=count.added + size, size=count.size + size))

    def read(self) -> Count | None:
        """The record, which is made if it is missing or damaged. None if it cannot be."""
        return self._update(lambda count: count)

    def correct(self, before: Count, listed: int) -> bool:
        """Store what a listing has found, and say whether that worked.

        ``before`` was read first, since the listing may have missed what came meanwhile.
        """

        def corrected(count: Count) -> Count:
            if count.created_ns != before.created_ns:
                return count
            return count._replace(size=listed + count.added - before.added, listed_ns=time.time_ns())

        return self._update(corrected) is not None

    def forget(self) -> None:
        """The next process that has a limit lists the files again."""
        with suppress(OSError):
            os.unlink(self._path)

    def _update(self, change: Callable[[Count], Count]) -> Count | None:
        """A record that cannot be updated is removed, so that nobody believes it or waits for its holder again."""
        lock = FileLock(self._path)
        try:
            with suppress(OSError):
                if _acquire(lock):
                    old = _decode(os.read(lock.fd, _LENGTH))
                    new = change(old or Count(time.time_ns()))
                    if new != old:
                        os.lseek(lock.fd, 0, os.SEEK_SET)
                        os.write(lock.fd, json.dumps({"format": FORMAT} | new._asdict()).encode().ljust(_LENGTH))
                    return new
        finally:
            lock.release()
        self.forget()
        return None


def is_recent(count: Count) -> bool:
    return 0 <= time.time_ns() - count.listed_ns < _BELIEVED_FOR_NS


def _acquire(lock: FileLock) -> bool:
    for _ in range(_LOCK_TRIES):
        if lock.try_acquire():
            return True
        time.sleep(0.001)  # not `pause`: a cancellation must not leave a file uncounted
    return False


def _decode(content: bytes) -> Count | None:
    with suppress(ValueError, LookupError, TypeError):
        fields = json.loads(content)
        count = Count(*(fields[name] for name in Count._fields))
        if fields["format"] == FORMAT and all(isinstance(value, int) and value >= 0 for value in count):
            return count
    return None
