"""A rate limit in a Redis hash. One script makes each step atomic, on the server's clock.

This is a file of its own since it needs the ``redis`` extra.
"""

from __future__ import annotations

import weakref

from .._core.errors import CleanstopError, describe, requiring
from .._core.redact import redact
from .rate_state import ROUNDING, SLACK, SLICES, Limit, SlidingWindow
from .rate_stores import (
    CENSUS,
    LEASE,
    RULE_LEASE,
    TIMEOUT,
    VERSION,
    LimitAnswer,
    LimitRequest,
    Unavailable,
    other_rule,
    other_version,
)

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
        self._url = url
        self._name = name
        self._key = f"cleanstop:rate-limit:{name}"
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

    def apply(self, limit: Limit, request: LimitRequest) -> LimitAnswer:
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
        return LimitAnswer(*map(float, reply))
