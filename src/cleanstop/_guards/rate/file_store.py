"""Rate limits in a file, for the processes of one machine.

The system drops a dead process's lock. The file is rewritten in place, since a lock does not follow a rename.
"""

from __future__ import annotations

import json
import os
import time
from typing import Any, BinaryIO

from ..._core.errors import CleanstopError, add_note
from ..._core.file_lock import try_lock, unlock
from .bucket import Bucket
from .store import LEASE, TIMEOUT, VERSION, Answer, Request, Unavailable, other_version

_MAGIC = b"cleanstop-rate-limits "
_LONGEST_HEADER = 1024
_FLAGS = os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0)


class FileStore:
    def __init__(self, path: str, name: str, each_second: float, burst: float) -> None:
        self._path = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)  # a later chdir must not move it
        self._name = name
        self._each_second, self._burst = each_second, burst

    def __str__(self) -> str:
        return self._path

    def apply(self, request: Request) -> Answer:
        try:
            fd = os.open(self._path, _FLAGS, 0o666)  # each time: after a fork, an open file would share its lock
        except OSError as error:
            add_note(error, "cleanstop: a RateLimiter's shared= must be a file in a folder that exists and is writable")
            raise
        with open(fd, "r+b") as file:
            _lock(fd)
            try:
                now = time.time()
                limits = {name: limit for name, limit in self._read(file).items() if limit["expires"] > now}
                limits[self._name], answer = self._step(limits.get(self._name), request, now)
                file.seek(0)
                file.write(b"%s%d\n%s\n" % (_MAGIC, VERSION, json.dumps(limits).encode()))
                file.truncate()
                return answer
            finally:
                file.flush()
                unlock(fd)

    def _read(self, file: BinaryIO) -> dict[str, Any]:
        header = file.readline(_LONGEST_HEADER)
        if len(header) < _LONGEST_HEADER and not header.strip(b"\0"):  # new, or not written out before a power cut
            return {}
        if not header.startswith(_MAGIC):
            raise CleanstopError(f"{self} is not a rate limit's file, and is left as it is. Give shared= another path")
        if (version := header.removeprefix(_MAGIC).strip().decode(errors="replace")) != str(VERSION):
            raise other_version(self, version)
        try:
            return dict(json.loads(file.readline()))  # a writer that was killed may have left a tail after it
        except (ValueError, TypeError):  # half written
            return {}

    def _step(self, limit: dict[str, Any] | None, request: Request, now: float) -> tuple[dict[str, Any], Answer]:
        limit = limit or {"tokens": self._burst, "at": now, "paused_until": 0, "queue": []}
        set_back = max(0.0, limit["at"] - now)  # by how much the clock was
        bucket = Bucket(self._each_second, self._burst, limit["tokens"], limit["at"], limit["paused_until"])
        queue = {waiter: (n, until - set_back) for waiter, n, until in limit["queue"] if until - set_back > now}
        wanted = ahead = 0.0
        for waiter, (n, _) in queue.items():
            if waiter == request.waiter:
                ahead = wanted
            wanted += n
        if request.waiter not in queue:
            ahead = wanted
        bucket.adjust(request.refund, request.pause, now, wanted)
        wait = bucket.take(request.n, now, wanted, ahead) if request.n >= 0 else 0.0
        if wait and request.waiter:
            queue[request.waiter] = (request.n, now + LEASE)
        else:
            queue.pop(request.waiter, None)
        paused_for = max(0.0, bucket.paused_until - now)
        full_in = max(0.0, self._burst - bucket.tokens) / self._each_second
        return {
            "tokens": bucket.tokens,
            "at": now,
            "paused_until": bucket.paused_until,
            "queue": [[waiter, *place] for waiter, place in queue.items()],
            "expires": now + paused_for + full_in + LEASE,
        }, Answer(wait, bucket.tokens, paused_for)


def _lock(fd: int) -> None:
    deadline, delay = time.monotonic() + TIMEOUT, 0.0001
    while not try_lock(fd):
        if time.monotonic() > deadline:
            raise Unavailable(f"another process has held its lock for {TIMEOUT:g} s")
        time.sleep(delay)
        delay = min(2 * delay, 0.002)
