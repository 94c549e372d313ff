"""Where processes keep a shared rate limit: in a file, or in a Redis hash that one script changes atomically.

The system drops a dead process's lock. The file is rewritten in place, since a lock does not follow a rename.
"""

from __future__ import annotations

import json
import os
import time
import weakref
from typing import Any, BinaryIO, NamedTuple, Protocol, TypeAlias

from .._core.errors import CleanstopError, add_note, describe, requiring
from .._core.locks import try_lock, unlock
from .._core.redact import redact
from .rate_state import ROUNDING, SLACK, SLICES, Limit, SlidingWindow

VERSION = 2
TIMEOUT = 1.0  # for the file's lock, and for each answer from Redis
POLL = 0.25  # a waiter asks this often, to keep its place and to learn of refunds
LEASE = 2.0  # a waiter that has not asked for this long loses its place
RULE_LEASE = 10.0  # a limit that has not been used for this long may be given another rate
CENSUS = 60.0  # the limiters that use a limit are counted afresh this often


class Request(NamedTuple):
    """One atomic step: apply ``refund`` and ``pause``, then try to take ``n`` units, unless that is negative.

    If they are not there, a ``waiter`` joins the queue or keeps its place. Otherwise it leaves the queue.
    """

    n: float = -1.0
    waiter: str = ""
    refund: float = 0.0
    pause: float = 0.0
    census: float = -1.0  # the last that counted this limiter


class Answer(NamedTuple):
    wait: float  # 0 if the units were taken
    tokens: float
    paused_for: float
    census: float  # when the current one began
    users: float  # the limiters in that census, or in the one before if it had more


class Unavailable(Exception):
    """The store is away or busy, and may come back."""


class Store(Protocol):
    def apply(self, limit: Limit, request: Request) -> Answer:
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

    def apply(self, limit: Limit, request: Request) -> Answer:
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
                file.flush()
                unlock(fd)

    def _read(self, file: BinaryIO) -> dict[str, Any]:
        header = file.readline(_LONGEST_HEADER)
        if len(header) < _LONGEST_HEADER and not header.strip(b"\0"):  # new, or not written out before a power cut
            return {}
        if not header.startswith(_MAGIC):
            raise CleanstopError(f"{self} is not a rate limit's file, and is left as it is. Give shared= another path")
        if (version := header.removeprefix(_MAGIC).strip().decode(errors="replace")) not in ("1", str(VERSION)):
            raise other_version(self, version)
        try:
            return dict(json.loads(file.readline()))  # a writer that was killed may have left a tail after it
        except (ValueError, TypeError):  # half written
            return {}

    def _step(self, limit: Limit, held: _Record, request: Request, now: float) -> tuple[_Record, Answer]:
        """``held`` is empty for a new limit. One of version 1 has no rule, log or census."""
        fresh: _Record = {"tokens": limit.capacity, "at": now, "paused_until": 0, "queue": [], "rule": str(limit)}
        held = fresh | held
        if held["rule"] != str(limit) and abs(now - held["at"]) < RULE_LEASE:
            raise other_rule(f"the rate limit {self._name!r} in {self}" if self._name else self, held["rule"], limit)
        limit = _resume(limit, held)

        set_back = max(0.0, held["at"] - now)  # by how much the clock was
        queue = {waiter: (n, until - set_back) for waiter, n, until in held["queue"] if until - set_back > now}
        wait = _serve(limit, queue, request, now)
        census = _count_user(held, request, now)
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
        record["expires"] = now + max(paused_for, full_in) + CENSUS
        return record, Answer(wait, limit.tokens, paused_for, census[0], max(census[1:]))


def _resume(limit: Limit, held: _Record) -> Limit:
    if isinstance(limit, SlidingWindow) and "log" in held:
        return SlidingWindow(limit.rate, limit.per, held["log"], held["at"], held["paused_until"], held["saving_since"])
    return limit.resumed(held["tokens"], held["at"], held["paused_until"])


def _serve(limit: Limit, queue: dict[str, tuple[float, float]], request: Request, now: float) -> float:
    """Apply the request to the limit and its queue. Returns the seconds to wait."""
    wanted = ahead = 0.0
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


def _count_user(held: _Record, request: Request, now: float) -> list[float]:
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
    deadline, delay = time.monotonic() + TIMEOUT, 0.0001
    while not try_lock(fd):
        if time.monotonic() > deadline:
            raise Unavailable(f"another process has held its lock for {TIMEOUT:g} s")
        time.sleep(delay)
        delay = min(2 * delay, 0.002)


with requiring("redis"):
    import redis
    from redis.backoff import NoBackoff
    from redis.retry import Retry

_CONSTANTS = f"""
local VERSION, LEASE, RULE_LEASE, CENSUS = '{VERSION}', {LEASE}, {RULE_LEASE}, {CENSUS}
local SLICES, SLACK, ROUNDING = {SLICES}, {SLACK}, {ROUNDING}
"""
# The steps of FileStore._step. Numbers go out as text: Redis would round them to whole ones, and cjson to 14 digits.
_SCRIPT = """
local rule, waiter = ARGV[1], ARGV[2]
local capacity, each_second = tonumber(ARGV[3]), tonumber(ARGV[4])
local per = tonumber(ARGV[5])  -- nil for a token bucket
local n, refund, pause, counted_in = tonumber(ARGV[6]), tonumber(ARGV[7]), tonumber(ARGV[8]), tonumber(ARGV[9])
local function text(number) return string.format('%.17g', number) end
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6

local held, fields = {}, redis.call('HGETALL', KEYS[1])
for i = 1, #fields, 2 do held[fields[i]] = fields[i + 1] end
if #fields > 0 and held.version ~= '1' and held.version ~= VERSION then return {'version', held.version or 'none'} end
local tokens, at = tonumber(held.tokens) or capacity, tonumber(held.at) or now
if (held.rule or rule) ~= rule and math.abs(now - at) < RULE_LEASE then return {'rule', held.rule} end
local set_back = math.max(0, at - now)
local paused_until = (tonumber(held.paused_until) or 0) - set_back
local was_paused = at < paused_until
if pause > 0 then paused_until = math.max(paused_until, now + pause) end
local paused_for = math.max(0, paused_until - now)

local queue, wanted, ahead, place = {}, 0, nil, nil
for _, entry in ipairs(cjson.decode(held.queue or '[]')) do
    entry[3] = entry[3] - set_back
    if entry[3] > now then
        table.insert(queue, entry)
        if entry[1] == waiter then ahead, place = wanted, #queue end
        wanted = wanted + entry[2]
    end
end
ahead = ahead or wanted

-- Each of these two returns the seconds to wait, and the seconds until the whole limit is free.
local function step_bucket()
    local most = capacity + wanted
    if was_paused then most = math.min(most, math.max(capacity, tokens)) end
    tokens = math.min(capacity + wanted, math.min(most, tokens + math.max(0, now - at) * each_second) + refund)
    local wait = 0
    if n >= 0 then
        wait = paused_for > ROUNDING and paused_for or (n + ahead - tokens) / each_second
        if wait <= ROUNDING then wait, tokens = 0, tokens - n end
    end
    if held.log then redis.call('HDEL', KEYS[1], 'log', 'saving_since') end
    return wait, math.max(0, capacity - tokens) / each_second
end

local function step_window()
    local stored = held.log and cjson.decode(held.log) or (tokens < capacity and {{at, capacity - tokens}} or {})
    local saving_since = (tonumber(held.saving_since) or at) - set_back
    local log, used, to_refund = {}, 0, math.max(0, refund)
    for _, entry in ipairs(stored) do
        local when, units = entry[1] - set_back, entry[2]
        if when + per - now <= ROUNDING then
            saving_since = when + per
        elseif units <= to_refund then
            to_refund = to_refund - units
        else
            table.insert(log, {when, units - to_refund})
            used = used + units - to_refund
            to_refund = 0
        end
    end
    if wanted == 0 then saving_since = now end

    local function record(units)
        local last, width = log[#log], per / SLICES
        if last and math.floor(last[1] / width) == math.floor(now / width) then
            log[#log] = {now, last[2] + units}
        else
            table.insert(log, {now, units})
        end
        used = used + units
    end
    local function time_with_room(excess)
        local empty_at = saving_since
        for _, entry in ipairs(log) do
            empty_at = entry[1] + per
            excess = excess - entry[2]
            if excess <= 0 then return empty_at end
        end
        return empty_at + excess / each_second
    end

    if refund < 0 then record(-refund) end
    local wait = 0
    if n >= 0 then
        local excess = used + n + ahead - capacity * SLACK
        wait = paused_for > ROUNDING and paused_for or (excess > 0 and time_with_room(excess) - now or 0)
        if wait <= ROUNDING then wait = 0 end
        if wait == 0 and n > 0 then record(n) end
    end
    tokens = capacity - used
    for i, entry in ipairs(log) do log[i] = string.format('[%.17g,%.17g]', entry[1], entry[2]) end
    redis.call('HSET', KEYS[1], 'log', '[' .. table.concat(log, ',') .. ']', 'saving_since', text(saving_since))
    return wait, per
end

local wait, full_in = (per and step_window or step_bucket)()
if wait > 0 and waiter ~= '' then
    queue[place or #queue + 1] = {waiter, n, now + LEASE}
elseif place then
    table.remove(queue, place)
end

local began, users, users_before = unpack(held.census and cjson.decode(held.census) or {now, 0, 0})
if math.abs(now - began) >= CENSUS then began, users, users_before = now, 0, users end
if counted_in ~= began then users = users + 1 end

redis.call('HSET', KEYS[1], 'version', VERSION, 'rule', rule, 'tokens', text(tokens), 'at', text(now),
    'paused_until', text(paused_until), 'queue', #queue > 0 and cjson.encode(queue) or '[]',
    'census', string.format('[%.17g,%d,%d]', began, users, users_before))
redis.call('EXPIRE', KEYS[1], math.min(math.ceil(math.max(paused_for, full_in) + CENSUS), 1e9))
return {text(wait), text(tokens), text(paused_for), text(began), math.max(users, users_before)}
"""
# A server that is failing over, loading, full or busy.
_PASSING = (
    redis.ConnectionError,
    redis.TimeoutError,
    redis.ReadOnlyError,
    redis.exceptions.OutOfMemoryError,
    redis.exceptions.ClusterDownError,
)


class RedisStore:
    def __init__(self, url: str, name: str) -> None:
        self._url, self._name, self._key = url, name, f"cleanstop:rate-limit:{name}"
        try:
            client = redis.Redis.from_url(
                url, socket_timeout=TIMEOUT, socket_connect_timeout=TIMEOUT, retry=Retry(NoBackoff(), 0)
            )
        except ValueError:  # its text may quote the password
            raise ValueError("shared must be a URL such as redis://:password@host:6379/0, percent-encoded") from None
        self._script = client.register_script(_CONSTANTS + _SCRIPT)
        weakref.finalize(self, client.close)

    def __reduce__(self) -> tuple[object, ...]:
        return RedisStore, (self._url, self._name)

    def __str__(self) -> str:
        return f"{self._key} at {redact(self._url)}"

    def apply(self, limit: Limit, request: Request) -> Answer:
        pace: tuple[float, float | str]
        pace = (limit.rate / limit.per, limit.per) if isinstance(limit, SlidingWindow) else (limit.each_second, "")
        step = (request.n, request.refund, request.pause, request.census)
        arguments: tuple[float | str, ...] = (str(limit), request.waiter, limit.capacity, *pace, *step)
        try:
            reply = self._script([self._key], arguments)
        except redis.RedisError as error:
            passing = isinstance(error, _PASSING) or str(error).startswith(("BUSY ", "MISCONF ", "NOREPLICAS "))
            if passing and not isinstance(error, redis.AuthenticationError):
                raise Unavailable(describe(error)) from None
            advice = "Check the URL's user and password, and that nothing else uses this key"
            raise CleanstopError(f"Redis refused the rate limit {self} ({describe(error)}). {advice}") from error
        if len(reply) == 2:
            field, held = (part.decode() if isinstance(part, bytes) else part for part in reply)
            raise other_rule(self, held, limit) if field == "rule" else other_version(self, held)
        return Answer(*map(float, reply))
