import logging
import math
import socket

import anyio
import httpx
import pytest
from support.loops import on_every_loop

from cleanstop import Bulkhead, CircuitBreaker, CircuitOpen, fallback, hedge, retrying, timeout
from cleanstop.integrations.httpx import RetryTransport
from cleanstop.testing import Fault, cancel_everywhere, instant_retries

on_both = on_every_loop("asyncio", "trio")
BUSY = Fault(status=503, body=b"busy")
THRICE = retrying(attempts=3, wait=0)


@pytest.fixture(autouse=True)
def _file(server):
    server.put("a", b"content")


def client_of(retry=THRICE, connections=1, **options):
    """By default with a pool of one, so that a reply left open blocks the next request."""
    inner = httpx.AsyncHTTPTransport(verify=False, limits=httpx.Limits(max_connections=connections))
    return httpx.AsyncClient(transport=RetryTransport(inner, retry=retry, **options), timeout=10)


class Upload:
    """Iterable twice, so that httpx itself would not refuse to send it again."""

    async def __aiter__(self):
        yield b"one"
        yield b"two"


@pytest.mark.parametrize("method", ["GET", "HEAD", "PUT", "DELETE", "OPTIONS"])
@on_both
async def test_idempotent_methods_are_retried_through_a_pool_of_one(server, method):
    server.script("a", BUSY, Fault(drop=True))
    async with client_of() as client:
        assert (await client.request(method, server.url("a"))).is_success
    assert len(server.requests) == 3


@pytest.mark.parametrize("headers", [{}, {"Idempotency-Key": ""}])
@on_both
async def test_a_post_that_may_have_arrived_is_sent_once(server, headers):
    server.script("a", BUSY, Fault(drop=True))
    async with client_of() as client:
        assert (await client.post(server.url("a"), headers=headers)).text == "busy"
        with pytest.raises(httpx.TransportError) as raised:
            await client.post(server.url("a"), headers=headers)
    assert "Idempotency-Key" in raised.value.__notes__[0]
    assert len(server.requests) == 2


@pytest.mark.parametrize(("options", "headers"), [({}, {"Idempotency-Key": "k"}), ({"methods": "post"}, {})])
@on_both
async def test_a_post_declared_safe_is_sent_again_whole(server, options, headers):
    server.script("a", BUSY)
    async with client_of(**options) as client:
        assert (await client.post(server.url("a"), content=b"body", headers=headers)).is_success
    assert [request.body for request in server.requests] == [b"body", b"body"]


@on_both
async def test_a_streamed_post_is_retried_when_the_connection_was_never_made():
    events = []
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        async with client_of(retrying(attempts=3, wait=0, on_retry=events.append)) as client:
            with pytest.raises((httpx.ConnectError, httpx.ConnectTimeout)):
                await client.post(f"http://127.0.0.1:{deaf.getsockname()[1]}/", content=Upload())
    assert len(events) == 2


@on_both
async def test_a_stream_that_was_read_from_is_not_sent_again(server):
    server.script("a", BUSY)
    async with client_of() as client:
        assert (await client.put(server.url("a"), content=Upload())).status_code == 503
    assert [request.body for request in server.requests] == [b"onetwo"]


@on_both
async def test_the_last_reply_is_returned_with_its_body(server):
    server.script("a", Fault(status=503, body=b"endless", stall_after=1), BUSY, Fault(status=502, body=b"last"))
    async with client_of() as client:
        reply = await client.get(server.url("a"))
        assert (reply.status_code, reply.text) == (502, "last")
        assert (await client.get(server.url("missing"))).status_code == 404
    assert len(server.requests) == 4


@on_both
async def test_a_reply_that_until_rejects_is_retried_then_returned(server):
    async with client_of(retrying(attempts=2, wait=0, until=lambda reply: False)) as client:
        assert (await client.get(server.url("a"))).text == "content"
    assert len(server.requests) == 2


@on_both
async def test_retry_after_is_honoured_up_to_its_limit(server):
    server.script("a", *(Fault(status=429, headers={"Retry-After": seconds}) for seconds in ("7", "9999")))
    with instant_retries() as waits:
        async with client_of() as client:
            assert (await client.get(server.url("a"))).status_code == 429
    assert len(waits) == 1 and 7 <= waits[0] <= 7.7


@on_both
async def test_on_retry_can_read_the_reply_and_use_the_same_pool(server):
    seen = []

    async def hook(event):
        seen.append((await client.get(server.url("a"))).text)
        seen.append(await event.error.response.aread())

    server.script("a", BUSY)
    async with client_of(retrying(attempts=2, wait=0, on_retry=hook)) as client:
        assert (await client.get(server.url("a"))).is_success
    assert seen == ["content", b"busy"]


@pytest.mark.parametrize("fault", [{"stall_after": 1}, {"cut_after": 1}, {}])
@on_both
async def test_a_rejected_body_that_stalls_breaks_or_is_huge_does_not_stop_the_retry(server, fault):
    async def hook(event):
        with pytest.raises(httpx.ReadError, match="to keep"):
            await event.error.response.aread()

    server.script("a", Fault(status=503, body=bytes(2**21), **fault))
    async with client_of(retrying(attempts=2, wait=0, on_retry=hook)) as client:
        assert (await client.get(server.url("a"))).text == "content"


@on_both
async def test_a_breaker_sees_a_retryable_status_as_a_failure(server):
    server.always("a", BUSY)
    async with client_of(guards=[CircuitBreaker(min_calls=2), Bulkhead(1)]) as client:
        with pytest.raises(CircuitOpen):
            await client.get(server.url("a"))
    assert len(server.requests) == 2


@on_both
async def test_the_first_guard_is_outermost(server):
    server.always("a", Fault(delay=math.inf))
    async with client_of(guards=[fallback(lambda error: httpx.Response(200, text="spare")), timeout(0.2)]) as client:
        assert (await client.get(server.url("a"))).text == "spare"


@on_both
async def test_a_hedge_does_not_duplicate_a_post(server):
    async with client_of(connections=5, guards=[hedge(0, copies=3)]) as client:
        assert (await client.post(server.url("a"), content=b"once")).is_success
    assert [request.body for request in server.requests] == [b"once"]


@on_both
async def test_a_hedge_overtakes_a_stalled_get(server):
    server.script("a", Fault(delay=math.inf))
    async with client_of(connections=2, guards=[hedge(0.05)]) as client:
        assert (await client.get(server.url("a"))).text == "content"
    assert len(server.requests) == 2


@pytest.mark.parametrize("guard", [hedge(0), retrying(attempts=2, wait=0)], ids=["hedge", "retrying"])
@on_both
async def test_a_guard_that_sends_twice_survives_a_pool_of_one(server, guard):
    async with client_of(retrying(attempts=1), guards=[guard]) as client:
        server.script("a", BUSY)
        assert (await client.get(server.url("a"))).text == "content"
        server.always("a", BUSY)
        assert (await client.get(server.url("a"))).text == "busy"


@on_both
async def test_it_takes_the_attempts_of_the_enclosing_block(server):
    server.always("a", BUSY)
    async with client_of(None) as client, retrying(attempts=7, wait=0):
        assert (await client.get(server.url("a"))).status_code == 503
    assert len(server.requests) == 7


@on_both
async def test_it_runs_once_inside_an_attempt_of_the_block(server):
    server.always("a", Fault(drop=True))
    with pytest.raises(httpx.TransportError) as raised:
        async with client_of(None) as client, retrying(attempts=3, wait=0) as retry:
            async for attempt in retry:
                with attempt:
                    await client.get(server.url("a"))
    assert len(server.requests) == 3
    assert raised.value.__notes__ == ["cleanstop: gave up after 3 attempts: no attempts left"]


class Counting(httpx.AsyncBaseTransport):
    """Answers 503 twice, then 200, and knows which bodies are open. Closing one takes a step."""

    def __init__(self):
        self.open, self.sent = set(), 0

    async def handle_async_request(self, request):
        await anyio.lowlevel.checkpoint()
        self.sent += 1
        return httpx.Response(503 if self.sent < 3 else 200, stream=CountedBody(self.open))


class CountedBody(httpx.AsyncByteStream):
    def __init__(self, bodies):
        self.bodies = bodies
        bodies.add(self)

    async def __aiter__(self):
        await anyio.lowlevel.checkpoint()
        yield b"body"

    async def aclose(self):
        await anyio.lowlevel.checkpoint()
        self.bodies.discard(self)


@pytest.mark.parametrize("guards", [[], [hedge(0, copies=3)]], ids=["plain", "hedged"])
@pytest.mark.parametrize("hook", [None, lambda event: None], ids=["bare", "hook"])
@on_both
async def test_a_cancellation_at_any_point_leaves_no_reply_open(guards, hook):
    inner = Counting()
    transport = RetryTransport(inner, retry=retrying(attempts=3, wait=0, on_retry=hook), guards=guards)

    async def send():
        inner.sent = 0
        reply = await transport.handle_async_request(httpx.Request("GET", "http://127.0.0.1/"))
        inner.open.discard(reply.stream)

    def check():
        assert not inner.open

    assert await cancel_everywhere(send, check) > 3


@on_both
async def test_a_cancellation_between_attempts_frees_the_connection(server):
    async def hook(event):
        scope.cancel()

    server.script("a", BUSY)
    async with client_of(retrying(wait=60, on_retry=hook)) as client:
        with anyio.CancelScope() as scope:
            await client.get(server.url("a"))
        assert len(server.requests) == 1
        assert (await client.get(server.url("a"))).text == "content"


@on_both
async def test_logs_hold_no_secrets(server, caplog):
    def leaky(request):
        raise httpx.ConnectError(f"cannot reach {request.url}")

    url = server.url("a").replace("//", "//user:hunter2@") + "?token=hunter2"
    server.script("a", BUSY, Fault(drop=True))
    with caplog.at_level(logging.DEBUG, "cleanstop"):
        async with client_of() as client:
            await client.get(url, headers={"X-Key": "hunter2"})
        async with httpx.AsyncClient(transport=RetryTransport(httpx.MockTransport(leaky), retry=THRICE)) as client:
            with pytest.raises(httpx.ConnectError):
                await client.get(url)
    assert caplog.text.count("retrying in") == 4
    assert "hunter2" not in caplog.text


@pytest.mark.parametrize("options", [{"transport": httpx.BaseTransport()}, {"retry": 3}, {"guards": [3]}])
def test_bad_arguments_are_named(options):
    with pytest.raises(TypeError, match=next(iter(options))):
        RetryTransport(**options)
