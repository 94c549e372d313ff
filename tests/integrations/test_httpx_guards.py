"""A transport's guards cover the reply's body, and its default route is a plain client's."""

import asyncio
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import anyio
import httpx
import httpx2
import pytest
from support.loops import on_every_loop

from cleanstop import Bulkhead, BulkheadFull, CircuitBreaker, hedge, keyed, retrying, timeout
from cleanstop.integrations.httpx import RetryTransport, SyncRetryTransport
from cleanstop.testing import Fault, cancel_everywhere

on_both = on_every_loop("asyncio", "trio")
both_libraries = pytest.mark.parametrize("library", [httpx, httpx2], ids=["httpx", "httpx2"])
ONCE = retrying(attempts=1)


@pytest.fixture
def url(server):
    server.put("a", b"content")
    return server.url("a")


def client_of(*guards, library=httpx, retry=ONCE):
    inner = library.AsyncHTTPTransport(verify=False)
    return library.AsyncClient(transport=RetryTransport(inner, retry=retry, guards=guards))


@both_libraries
@on_both
async def test_a_bulkhead_is_held_until_the_reply_is_closed(url, library):
    async with client_of(hedge(60), keyed(lambda host: Bulkhead(1, queue=0)), timeout(60), library=library) as client:
        async with client.stream("GET", url):
            with pytest.raises(BulkheadFull):
                await client.get(url)
        assert [(await client.get(url)).text for _ in range(2)] == ["content"] * 2


@both_libraries
def test_blocking_guards_cover_the_body(server, url, library):
    breaker = CircuitBreaker()
    transport = SyncRetryTransport(
        library.HTTPTransport(verify=False), retry=ONCE, guards=[breaker, Bulkhead(1, queue=0)]
    )
    with library.Client(transport=transport) as client:
        with client.stream("GET", url), pytest.raises(BulkheadFull):
            client.get(url)
        server.script("a", Fault(cut_after=1))
        with pytest.raises(library.TransportError):
            client.get(url)
        assert client.get(url).text == "content"
    assert (breaker.statistics().calls, breaker.statistics().failures) == (3, 1)


@on_both
async def test_a_breaker_counts_a_cut_body(server, url):
    breaker = CircuitBreaker(min_calls=1)
    server.script("a", Fault(cut_after=1))
    async with client_of(breaker) as client:
        with pytest.raises(httpx.TransportError):
            await client.get(url)
    assert breaker.state == "open"


@pytest.mark.parametrize("status", [200, 503])
@pytest.mark.parametrize("order", [1, -1], ids=["breaker outside", "breaker inside"])
@on_both
async def test_a_timeout_covers_a_stalled_body(status, order):
    class Stalled(httpx.AsyncByteStream):
        async def __aiter__(self):
            yield b"first"
            await anyio.sleep_forever()

    breaker = CircuitBreaker(min_calls=1)
    inner = httpx.MockTransport(lambda request: httpx.Response(status, stream=Stalled()))
    transport = RetryTransport(inner, retry=ONCE, guards=[breaker, timeout(0.05)][::order])
    async with httpx.AsyncClient(transport=transport) as client:
        with pytest.raises(TimeoutError):
            await client.get("http://127.0.0.1/")
    assert breaker.state == "open"


async def test_a_rejected_reply_frees_its_slot_for_the_next_attempt(server, url):
    server.script("a", Fault(status=503, body=b"busy"), Fault(status=202, body=b"not yet"))
    retry = retrying(wait=0, until=lambda reply: reply.status_code == 200)
    async with client_of(Bulkhead(1, queue=0), retry=retry) as client:
        assert (await client.get(url)).text == "content"


async def test_closing_the_client_frees_the_slot_of_a_reply_left_open(url):
    bulkhead = Bulkhead(1, queue=0)
    async with client_of(bulkhead) as client:
        await client.send(client.build_request("GET", url), stream=True)
    async with client_of(bulkhead) as client:
        assert (await client.get(url)).text == "content"


@on_both
async def test_a_cancellation_at_any_point_frees_the_slot():
    class Body(httpx.AsyncByteStream):
        async def __aiter__(self):
            await anyio.lowlevel.checkpoint()
            yield b"body"

        async def aclose(self):
            await anyio.lowlevel.checkpoint()

    bulkhead = Bulkhead(1, queue=0)
    inner = httpx.MockTransport(lambda request: httpx.Response(200, stream=Body()))

    def check():
        with bulkhead:
            pass

    async with httpx.AsyncClient(transport=RetryTransport(inner, guards=[hedge(60), bulkhead, timeout(60)])) as client:
        assert await cancel_everywhere(lambda: client.get("http://127.0.0.1/"), check) > 1


@pytest.fixture
def proxy(monkeypatch):
    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: 7\r\n\r\nproxied")

    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with HTTPServer(("127.0.0.1", 0), Proxy) as server:
        monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{server.server_port}")
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield
        server.shutdown()
        thread.join()


@both_libraries
@pytest.mark.parametrize(("no_proxy", "expected"), [("other.test", "proxied"), ("127.0.0.1", "content")])
def test_the_default_transport_follows_the_proxy_variables(url, proxy, monkeypatch, library, no_proxy, expected):
    async def get():
        async with library.AsyncClient(transport=RetryTransport()) as client:
            return await client.get(url)

    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert asyncio.run(get()).text == expected
    with library.Client(transport=SyncRetryTransport()) as client:
        assert client.get(url).text == expected
