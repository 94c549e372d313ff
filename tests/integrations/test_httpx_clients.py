"""The transports in each kind of client: httpx and httpx2, async and blocking."""

import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import httpx2
import pytest

from cleanstop import CircuitBreaker, CircuitOpen, keyed, retrying, timeout
from cleanstop.integrations.httpx import RetryTransport, SyncRetryTransport
from cleanstop.testing import Fault, FlakyServer

BUSY = Fault(status=503, body=b"busy")
THRICE = retrying(attempts=3, wait=0)


@pytest.fixture(autouse=True)
def _file(server):
    server.put("a", b"content")


@pytest.fixture(params=[httpx, httpx2], ids=["httpx", "httpx2"])
def library(request):
    return request.param


@pytest.fixture(params=["async", "sync"])
def client_of(request, library):
    """Gives a blocking `request` function. Its pool is of one, so a reply left open blocks the next request."""
    pool = {"verify": False, "limits": library.Limits(max_connections=1)}

    @contextmanager
    def blocking(retry=THRICE, **options):
        transport = SyncRetryTransport(library.HTTPTransport(**pool), retry=retry, **options)
        with library.Client(transport=transport) as client:
            yield client.request

    @contextmanager
    def on_a_loop(retry=THRICE, **options):
        transport = RetryTransport(library.AsyncHTTPTransport(**pool), retry=retry, **options)
        client = library.AsyncClient(transport=transport)
        with asyncio.Runner() as runner:
            yield lambda *args, **kwargs: runner.run(client.request(*args, **kwargs))
            runner.run(client.aclose())

    return blocking if request.param == "sync" else on_a_loop


def test_statuses_and_drops_are_retried_and_the_last_reply_is_returned(server, client_of):
    server.script("a", BUSY, Fault(drop=True))
    with client_of() as request:
        assert request("GET", server.url("a")).text == "content"
        server.always("a", BUSY)
        assert request("GET", server.url("a")).text == "busy"
    assert len(server.requests) == 6


def test_x_should_retry_overrules_the_status(server, client_of):
    server.script("a", Fault(status=409, headers={"x-should-retry": "true"}))
    server.script("b", Fault(status=503, headers={"x-should-retry": "false"}))
    with client_of() as request:
        assert [request("GET", server.url(name)).status_code for name in "ab"] == [200, 503]


def test_a_post_or_a_streamed_body_is_sent_once(server, client_of):
    server.always("a", BUSY)
    with client_of() as request:
        assert request("POST", server.url("a"), content=b"body").status_code == 503
        assert request("PUT", server.url("a"), files={"f": b"data"}).status_code == 503
    assert len(server.requests) == 2
    assert b"data" in server.requests[1].body


def test_a_post_that_never_left_is_retried(library, client_of):
    events = []
    with socket.socket() as deaf, client_of(retrying(attempts=2, wait=0, on_retry=events.append)) as request:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(library.ConnectError):
            request("POST", f"http://127.0.0.1:{deaf.getsockname()[1]}/")
    assert len(events) == 1


def test_hooks_see_the_librarys_own_status_error(server, library, client_of):
    server.script("a", BUSY)
    events = []
    with client_of(retrying(wait=0, on_retry=events.append)) as request:
        request("GET", server.url("a"))
    assert isinstance(events[0].error, library.HTTPStatusError)
    assert events[0].args[0].url == server.url("a")
    assert events[0].name == f"GET {server.url('a')}"


@pytest.mark.parametrize("status", [503, 202])
def test_a_stop_during_the_wait_returns_the_last_reply_whole(server, client_of, status):
    server.always("a", Fault(status=status, body=b"not yet"))
    stop = threading.Event()
    retry = retrying(wait=100, until=lambda reply: reply.status_code == 200, stop=stop, on_retry=lambda _: stop.set())
    with client_of(retry) as request:
        assert request("GET", server.url("a")).text == "not yet"
    assert len(server.requests) == 1


def test_a_blocking_hook_can_read_the_rejected_reply(server, library):
    server.script("a", BUSY)
    bodies = []
    retry = retrying(wait=0, on_retry=lambda event: bodies.append(event.error.response.read()))
    with library.Client(transport=SyncRetryTransport(library.HTTPTransport(verify=False), retry=retry)) as client:
        assert client.get(server.url("a")).text == "content"
    assert bodies == [b"busy"]


def test_a_keyed_breaker_opens_for_one_port_only(server, client_of):
    breakers = keyed(lambda host: CircuitBreaker(min_calls=1))
    server.always("a", BUSY)
    with FlakyServer({"a": b"fine"}) as other, client_of(retrying(attempts=1), guards=[breakers]) as request:
        assert request("GET", server.url("a")).status_code == 503
        with pytest.raises(CircuitOpen):
            request("GET", server.url("a"))
        assert request("GET", other.url("a")).text == "fine"
    assert breakers[f"127.0.0.1:{httpx.URL(server.url('a')).port}"].state == "open"


def test_the_key_has_the_schemes_port_if_the_url_has_none():
    keys = []
    guards = [keyed(lambda key: keys.append(key) or CircuitBreaker())]
    transport = SyncRetryTransport(httpx.MockTransport(lambda request: httpx.Response(200)), guards=guards)
    with httpx.Client(transport=transport) as client:
        for url in ["https://a.test/", "https://A.test:443/x", "http://user:pw@a.test/", "http://[::1]:81/"]:
            client.get(url)
    assert keys == ["a.test:443", "a.test:80", "[::1]:81"]


async def test_the_default_inner_transport_is_of_the_clients_library(server):
    server.script("a", BUSY)
    async with httpx2.AsyncClient(transport=RetryTransport(retry=THRICE)) as client:
        assert (await client.get(server.url("a"))).text == "content"


def test_threads_share_the_blocking_transport(server):
    server.script("a", BUSY, BUSY)
    with httpx2.Client(transport=SyncRetryTransport(retry=THRICE)) as client, ThreadPoolExecutor(4) as threads:
        assert set(threads.map(lambda _: client.get(server.url("a")).text, range(8))) == {"content"}
    assert len(server.requests) == 10


def test_mistakes_are_named(server):
    with pytest.raises(TypeError, match="retry has attempt_timeout"):
        SyncRetryTransport(retry=retrying(attempt_timeout=1))
    with pytest.raises(TypeError, match="timeout"):
        SyncRetryTransport(guards=[timeout(1)])
    with pytest.raises(TypeError, match="guards must be a list"):
        SyncRetryTransport(guards=keyed(lambda host: CircuitBreaker()))
    with pytest.raises(AttributeError, match="use SyncRetryTransport"):
        httpx.Client(transport=RetryTransport(httpx.MockTransport(print))).get(server.url("a"))
    with pytest.raises(TypeError, match=r"Use httpx2\.HTTPTransport"):
        httpx2.Client(transport=SyncRetryTransport(httpx.HTTPTransport(verify=False))).get(server.url("a"))
