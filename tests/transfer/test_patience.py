"""Waiting out a host's outages, and obeying the waits that it announces."""

import pickle
import socket
import time

import pytest
from support.loops import on_every_loop

from cleanstop import (
    CircuitBreaker,
    IngestError,
    Source,
    SourceError,
    download,
    fallback,
    ingest,
    retrying,
    stream,
    transient,
)
from cleanstop.testing import Fault, instant_retries

BUSY, NO_REPLY = Fault(status=503), Fault(raw=b"")


@pytest.fixture
def waits():
    with instant_retries() as skipped:
        yield skipped


def for_a_minute(waits, fault):
    return lambda request: fault if sum(waits) < 60 else None


@pytest.mark.parametrize("status", [429, 500, 502, 503, 504])
async def test_the_defaults_outlast_a_minute_of_busy_replies(server, tmp_path, waits, status):
    server.put("f", b"content")
    server.always("f", for_a_minute(waits, Fault(status=status)))
    await download(server.url("f"), tmp_path / "f")
    assert (tmp_path / "f").read_bytes() == b"content"
    assert max(waits) <= 11


@on_every_loop("asyncio", "trio")
async def test_so_does_a_stream(server):
    with instant_retries() as waits:
        server.put("f", b"content")
        server.always("f", for_a_minute(waits, BUSY))
        async with stream(server.url("f")) as chunks:
            assert [chunk async for chunk in chunks] == [b"content"]


@pytest.mark.parametrize(
    ("policy", "attempts"),
    [(retrying(attempts=5), 5), (retrying(attempts=2), 2), (retrying(wait=1), 5), (retrying(timeout=600), None)],
)
async def test_only_attempts_or_wait_end_the_patience(server, tmp_path, waits, policy, attempts):
    server.always("f", BUSY)
    with pytest.raises(SourceError, match="503"):
        await download(server.url("f"), tmp_path / "f", retry=pickle.loads(pickle.dumps(policy)))
    assert len(server.requests) == attempts if attempts else 70 < sum(waits) < 90


async def test_the_attempts_of_an_enclosing_block_hold(server, tmp_path, waits):
    server.always("f", BUSY)
    async with retrying(attempts=5):
        report = await ingest([server.url("f")], tmp_path, errors="continue")
    assert report.failed[0].attempts == 5


async def test_lost_connections_are_waited_out_only_for_a_host_that_has_answered(server, tmp_path, waits, engine):
    server.put("a", b"a")
    server.put("b", b"b")
    server.always("b", for_a_minute(waits, NO_REPLY))
    with pytest.raises(SourceError, match="5 attempts"):
        await download(server.url("b"), tmp_path / "b", engine=engine)
    assert (await ingest([server.url("a"), server.url("b")], tmp_path, concurrency=1, engine=engine)).ok


async def test_a_name_that_has_answered_is_not_called_unknown(server, tmp_path, waits, monkeypatch):
    real = socket.getaddrinfo

    def getaddrinfo(host, *args, **kwargs):
        if server.requests and sum(waits) < 60:
            raise socket.gaierror(socket.EAI_NONAME, "offline")
        return real("127.0.0.1", *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    server.put("f", b"content")
    server.script("f", Fault(raw=b"HTTP/1.1 200 OK\r\nContent-Length: 7\r\n\r\ncon"))
    await download(server.url("f").replace("127.0.0.1", "files.test"), tmp_path / "f", engine="httpx")
    assert sum(waits) >= 60


async def test_a_host_that_stays_down_is_waited_for_once(server, tmp_path, waits):
    for name in "abc":
        server.always(name, BUSY)
    report = await ingest([server.url(name) for name in "abc"], tmp_path, concurrency=1, errors="continue")
    assert [result.attempts > 5 for result in report.failed] == [True, False, False]


async def test_a_mirror_is_tried_before_an_outage_is_waited_out(server, tmp_path, waits):
    server.put("f", b"content")
    server.always("f", for_a_minute(waits, BUSY))
    await download(Source(server.url("f"), mirrors=[server.url("missing")]), tmp_path / "f")
    assert [request.name for request in server.requests[:7]] == ["f"] * 5 + ["missing", "f"]


@pytest.mark.parametrize(
    "announcement",
    [
        Fault(status=503, headers={"Retry-After": "0.2"}),
        Fault(status=403, headers={"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": "0.2"}),
        Fault(headers={"RateLimit": '"files";r=0;t=0.2'}),
    ],
    ids=["503", "403", "200"],
)
async def test_the_next_file_obeys_an_announced_wait(server, tmp_path, announcement):
    arrivals = []
    for name, fault in [("a", announcement), ("b", None)]:
        server.put(name, b"content")
        server.always(name, lambda request, fault=fault: arrivals.append(time.monotonic()) or fault)
    sources = [server.url("a"), server.url("b")]
    await ingest(sources, tmp_path, concurrency=1, retry=retrying(attempts=1), errors="continue")
    assert arrivals[1] - arrivals[0] > 0.18


async def is_busy(error):
    return isinstance(error, SourceError) and error.status == 503


@pytest.mark.parametrize("on", [SourceError, ConnectionError, is_busy])
async def test_a_policy_sees_the_error_that_the_caller_would(server, tmp_path, on):
    server.always("f", BUSY)
    seen = []
    with pytest.raises(SourceError, match="no attempts left"):
        await download(server.url("f"), tmp_path / "f", retry=retrying(on=on, attempts=3, wait=0, on_retry=seen.append))
    assert len(server.requests) == 3
    assert [isinstance(event.error, SourceError) for event in seen] == [True, True]


async def test_an_error_that_the_policy_does_not_retry_is_not_blamed_on_a_cancellation(server, tmp_path):
    server.always("f", BUSY)
    with pytest.raises(SourceError, match="policy does not retry"):
        await download(server.url("f"), tmp_path / "f", retry=retrying(on=KeyError))


@pytest.mark.parametrize(("status", "counts"), [(503, True), (404, False)])
@pytest.mark.parametrize("transfer", [download, ingest])
async def test_guards_count_a_transfer_that_gave_up_on_transient_errors(server, tmp_path, transfer, status, counts):
    server.always("f", Fault(status=status))
    breaker = CircuitBreaker(min_calls=1)

    async def fetch():
        await transfer(server.url("f"), tmp_path / "f", retry=retrying(attempts=2, wait=0))

    with pytest.raises((SourceError, IngestError)) as caught:
        await breaker(fetch)()
    assert (breaker.state == "open") == counts
    assert not transient(caught.value)  # or retries around it would multiply
    if counts:
        assert await fallback(lambda error: "stand-in")(fetch)() == "stand-in"
