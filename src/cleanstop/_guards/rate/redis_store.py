"""A rate limit in a Redis hash. One script makes each step atomic, on the server's clock."""

from __future__ import annotations

import weakref

from ..._core.errors import CleanstopError, describe, requiring
from ..._core.redact import redact
from .store import LEASE, TIMEOUT, VERSION, Answer, Request, Unavailable, other_version

with requiring("redis"):
    import redis
    from redis.backoff import NoBackoff
    from redis.retry import Retry

# Numbers go out as text: Redis would round them to whole ones.
_SCRIPT = """
local version, waiter = ARGV[1], ARGV[2]
local rate, burst, lease = tonumber(ARGV[3]), tonumber(ARGV[4]), tonumber(ARGV[5])
local n, refund, pause = tonumber(ARGV[6]), tonumber(ARGV[7]), tonumber(ARGV[8])
local function text(number) return string.format('%.17g', number) end
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6

local held = redis.call('HMGET', KEYS[1], 'version', 'tokens', 'at', 'paused_until', 'queue')
if held[1] ~= version and redis.call('EXISTS', KEYS[1]) == 1 then return {held[1] or 'none'} end
local tokens, at = tonumber(held[2]) or burst, tonumber(held[3]) or now
local set_back = math.max(0, at - now)
local paused_until = (tonumber(held[4]) or 0) - set_back

local queue, wanted, ahead, place = {}, 0, nil, nil
for _, entry in ipairs(cjson.decode(held[5] or '[]')) do
    entry[3] = entry[3] - set_back
    if entry[3] > now then
        table.insert(queue, entry)
        if entry[1] == waiter then ahead, place = wanted, #queue end
        wanted = wanted + entry[2]
    end
end

local most = burst + wanted
if at < paused_until then most = math.min(most, math.max(burst, tokens)) end
tokens = math.min(burst + wanted, math.min(most, tokens + math.max(0, now - at) * rate) + refund)
if pause > 0 then paused_until = math.max(paused_until, now + pause) end
local paused_for = math.max(0, paused_until - now)

local wait = 0
if n >= 0 then
    wait = paused_for > 1e-6 and paused_for or (n + (ahead or wanted) - tokens) / rate
    if wait <= 1e-6 then wait, tokens = 0, tokens - n end
end
if wait > 0 and waiter ~= '' then
    queue[place or #queue + 1] = {waiter, n, now + lease}
elseif place then
    table.remove(queue, place)
end

redis.call('HSET', KEYS[1], 'version', version, 'tokens', text(tokens), 'at', text(now),
    'paused_until', text(paused_until), 'queue', #queue > 0 and cjson.encode(queue) or '[]')
local expires_in = paused_for + math.max(0, burst - tokens) / rate + lease
redis.call('EXPIRE', KEYS[1], math.min(math.ceil(expires_in), 1e9))
return {text(wait), text(tokens), text(paused_for)}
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
    def __init__(self, url: str, name: str, each_second: float, burst: float) -> None:
        self._url, self._name, self._key = url, name, f"cleanstop:rate-limit:{name}"
        self._limit = (each_second, burst, LEASE)
        try:
            client = redis.Redis.from_url(
                url, socket_timeout=TIMEOUT, socket_connect_timeout=TIMEOUT, retry=Retry(NoBackoff(), 0)
            )
        except ValueError:  # its text may quote the password
            raise ValueError("shared must be a URL such as redis://:password@host:6379/0, percent-encoded") from None
        self._script = client.register_script(_SCRIPT)
        weakref.finalize(self, client.close)

    def __reduce__(self) -> tuple[object, ...]:
        return RedisStore, (self._url, self._name, *self._limit[:2])

    def __str__(self) -> str:
        return f"{self._key} at {redact(self._url)}"

    def apply(self, request: Request) -> Answer:
        arguments = (VERSION, request.waiter, *self._limit, request.n, request.refund, request.pause)
        try:
            reply = self._script([self._key], arguments)
        except redis.RedisError as error:
            passing = isinstance(error, _PASSING) or str(error).startswith(("BUSY ", "MISCONF ", "NOREPLICAS "))
            if passing and not isinstance(error, redis.AuthenticationError):
                raise Unavailable(describe(error)) from None
            advice = "Check the URL's user and password, and that nothing else uses this key"
            raise CleanstopError(f"Redis refused the rate limit {self} ({describe(error)}). {advice}") from error
        if len(reply) == 1:
            raise other_version(self, reply[0].decode() if isinstance(reply[0], bytes) else reply[0])
        return Answer(*map(float, reply))
