"""What a shared rate limit asks of its store, and the store in a file, for the processes of one machine.

The system drops a dead process's lock. The file is rewritten in place, since a lock does not follow a rename.
"""

from __future__ import annotations

import json
import os
import time
from typing import Any, BinaryIO, NamedTuple, Protocol, TypeAlias

from .._core.errors import CleanstopError, add_note
from .._core.locks import try_lock, unlock
from .rate_state import Limit, SlidingWindow

VERSION = 2
TIMEOUT = 1.0  # for the file's lock, and for each answer from Redis
POLL = 0.25  # a waiter asks this often, to keep its place and to learn of refunds
LEASE = 2.0  # a waiter that has not asked for this long loses its place
RULE_LEASE = 10.0  # a limit that has not been used for this long may be given another rate
CENSUS = 60.0  # the limiters that use a limit are counted afresh this often


class LimitRequest(NamedTuple):
    """One atomic step: apply ``refund`` and ``pause``, then try to take ``n`` units, unless that is negative.

    If they are not there, a ``waiter`` joins the queue or keeps its place. Otherwise it leaves the queue.
    """

    n: float = -1.0
    waiter: str = ""
    refund: float = 0.0
    pause: float = 0.0
    census: float = -1.0  # the last that counted this limiter


class LimitAnswer(NamedTuple):
    wait: float  # 0 if the units were taken
    tokens: float
    paused_for: float
    census: float  # when the current one began
    users: float  # the limiters in that census, or in the one before if it had more


class Unavailable(Exception):
    """The store is away or busy, and may come back."""


class LimitStore(Protocol):
    def apply(self, limit: Limit, request: LimitRequest) -> LimitAnswer:
        """Blocks. Raises ``Unavailable``, or another error if the store is set up wrongly."""


def other_rule(store: object, held: str, limit: Limit) -> CleanstopError:
    return CleanstopError(
        f"{store} is in use with a limit of {held}, but this limiter has {limit}. Give them the same rate, per and "
        f"burst. To change a limit, use a new name, or stop the limiters with the old one and wait {RULE_LEASE:g} s"
    )


def other_version(store: object, version: str) -> CleanstopError:
    return CleanstopError(
        f"{store} holds a rate limit of format version {version}, and this cleanstop knows only 1 to {VERSION}. "
        "Upgrade cleanstop, or share the limit elsewhere"
    )


_MAGIC = b"cleanstop-rate-limits "
_LONGEST_HEADER = 1024
_FLAGS = os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0)

_Record: TypeAlias = dict[str, Any]  # one limit, as the file has it


class FileStore:
    def __init__(self, path: str, name: str) -> None:
        self._path = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)  # a later chdir must not move it
        self._name = name

    def __str__(self) -> str:
        return self._path

    def apply(self, limit: Limit, request: LimitRequest) -> LimitAnswer:
        try:
            fd = os.open(self._path, _FLAGS, 0o666)  # each time: after a fork, an open file would share its lock
        except OSError as error:
            add_note(error, "cleanstop: a RateLimiter's shared= must be a file in a folder that exists and is writable")
            raise
        with open(fd, "r+b") as file:
            _lock(fd)
            try:
                now = time.time()
                records = {name: held for name, held in self._read(file).items() if held["expires"] > now}
                records[self._name], answer = self._step(limit, records.get(self._name, {}), request, now)
                file.seek(0)
                file.write(b"%s%d\n%s\n" % (_MAGIC, VERSION, json.dumps(records).encode()))
                file.truncate()
                return answer
            finally:
                file.flush()  # before the unlock, or the next holder would read the old state
                unlock(fd)

    def _read(self, file: BinaryIO) -> dict[str, Any]:
        header = file.readline(_LONGEST_HEADER)
        if len(header) < _LONGEST_HEADER and not header.strip(b"\0"):  # new, or not written out before a power cut
            return {}
        if not header.startswith(_MAGIC):
            raise CleanstopError(f"{self} is not a rate limit's file, and is left as it is. Give shared= another path")
        version = header.removeprefix(_MAGIC).strip().decode(errors="replace")
        if version not in ("1", str(VERSION)):
            raise other_version(self, version)
        try:
            return dict(json.loads(file.readline()))  # a writer that was killed may have left a tail after it
        except (ValueError, TypeError):  # half written
            return {}

    def _step(self, limit: Limit, held: _Record, request: LimitRequest, now: float) -> tuple[_Record, LimitAnswer]:
        """``held`` is empty for a new limit. One of version 1 has no rule, log or census."""
        fresh: _Record = {"tokens": limit.capacity, "at": now, "paused_until": 0, "queue": [], "rule": str(limit)}
        held = fresh | held
        if held["rule"] != str(limit) and abs(now - held["at"]) < RULE_LEASE:
            raise other_rule(f"the rate limit {self._name!r} in {self}" if self._name else self, held["rule"], limit)
        limit = _resume(limit, held)

        set_back = max(0.0, held["at"] - now)  # if the clock was set back, so are the waiters' leases
        queue = {waiter: (n, until - set_back) for waiter, n, until in held["queue"] if until - set_back > now}
        wait = _serve(limit, queue, request, now)
        census = _count_user(held, request, now)
        census_began, users, users_before = census
        paused_for = max(0.0, limit.paused_until - now)
        record: _Record = {
            "rule": str(limit),
            "tokens": limit.tokens,
            "at": now,
            "paused_until": limit.paused_until,
            "queue": [[waiter, *place] for waiter, place in queue.items()],
            "census": census,
        }
        if isinstance(limit, SlidingWindow):
            record |= {"log": limit.log, "saving_since": limit.saving_since}
            full_in = limit.per
        else:
            full_in = max(0.0, limit.burst - limit.tokens) / limit.each_second
        # Once the limit is full again, its record says no more than a fresh one.
        record["expires"] = now + max(paused_for, full_in) + CENSUS
        return record, LimitAnswer(wait, limit.tokens, paused_for, census_began, max(users, users_before))


def _resume(limit: Limit, held: _Record) -> Limit:
    if isinstance(limit, SlidingWindow) and "log" in held:
        return SlidingWindow(limit.rate, limit.per, held["log"], held["at"], held["paused_until"], held["saving_since"])
    return limit.resumed(held["tokens"], held["at"], held["paused_until"])


def _serve(limit: Limit, queue: dict[str, tuple[float, float]], request: LimitRequest, now: float) -> float:
    """Apply the request to the limit and its queue. Returns the seconds to wait."""
    wanted = 0.0  # by the whole queue
    ahead = 0.0  # by those in front of this waiter
    for waiter, (n, _) in queue.items():
        if waiter == request.waiter:
            ahead = wanted
        wanted += n
    if request.waiter not in queue:
        ahead = wanted
    limit.adjust(request.refund, request.pause, now, wanted)
    wait = limit.take(request.n, now, wanted, ahead) if request.n >= 0 else 0.0
    if wait and request.waiter:
        queue[request.waiter] = (request.n, now + LEASE)
    else:
        queue.pop(request.waiter, None)
    return wait


def _count_user(held: _Record, request: LimitRequest, now: float) -> list[float]:
    """When the census began, the limiters that it has counted, and those that the one before counted."""
    began, users, users_before = held.get("census", [now, 0, 0])
    if abs(now - began) >= CENSUS:
        began = now
        users_before = users
        users = 0
    if request.census != began:
        users += 1
    return [began, users, users_before]


def _lock(fd: int) -> None:
    deadline = time.monotonic() + TIMEOUT
    delay = 0.0001
    while not try_lock(fd):
        if time.monotonic() > deadline:
            raise Unavailable(f"another process has held its lock for {TIMEOUT:g} s")
        time.sleep(delay)
        delay = min(2 * delay, 0.002)
