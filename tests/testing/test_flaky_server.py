import gzip
import math
import random
import socket
import ssl
import struct
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import httpx
import pytest
import trustme

from cleanstop.testing import Fault, FlakyServer

DATA = random.Random(0).randbytes(600_000)
SIZE = len(DATA)
PATIENCE = 30


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture(params=["http", "https"])
def server(request, authority):
    context = None
    if request.param == "https":
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("127.0.0.1").configure_cert(context)
    with FlakyServer({"f": DATA}, ssl_context=context) as server:
        yield server


@pytest.fixture
def client(server, authority):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(context)
    with httpx.Client(base_url=server.url(), verify=context, trust_env=False, timeout=PATIENCE) as client:
        yield client


def connect(server, data):
    sock = socket.create_connection(("127.0.0.1", httpx.URL(server.url()).port), PATIENCE)
    sock.sendall(data)
    return sock


def read_all(sock):
    return b"".join(iter(lambda: sock.recv(65536), b""))


def reset_on_close(sock):
    linger = struct.pack("HH" if sys.platform == "win32" else "ii", 1, 0)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)


def server_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("FlakyServer")]


def test_requests_share_a_connection_and_are_recorded(server, client):
    server.put("a b/é?", b"odd", headers={"content-type": "text/csv"})
    odd = client.get(server.url("a b/é?") + "?k=%20", headers={"X-Token": "t"})
    assert (odd.content, odd.headers["content-type"]) == (b"odd", "text/csv")
    assert client.head("f", headers={"Range": "bytes=5-"}).headers["content-length"] == str(SIZE)
    assert client.get("missing").status_code == 404
    assert client.post("f", content=b"hi").status_code == 200
    assert client.get("f").content == DATA
    assert server.connections == 1
    assert server.requests[0].headers["x-token"] == "t"
    assert [(r.method, r.name, r.query, r.body, r.sent) for r in server.requests] == [
        ("GET", "a b/é?", "k=%20", b"", 3),
        ("HEAD", "f", "", b"", 0),
        ("GET", "missing", "", b"", 0),
        ("POST", "f", "", b"hi", 0),
        ("GET", "f", "", b"", SIZE),
    ]


@pytest.mark.parametrize(
    ("asked", "fault", "status", "span", "body"),
    [
        ("2-4", None, 206, "2-4", b"234"),
        ("7-", None, 206, "7-9", b"789"),
        ("7-99", None, 206, "7-9", b"789"),
        ("-2", None, 206, "8-9", b"89"),
        ("10-", None, 416, "*", b""),
        ("-0", None, 416, "*", b""),
        ("4-2", None, 200, None, b"0123456789"),
        ("0-1,4-5", None, 200, None, b"0123456789"),
        ("7-", Fault(ignore_range=True), 200, None, b"0123456789"),
        ("7-", Fault(status=200), 200, "7-9", b"789"),
        ("7-", Fault(range_from=5), 206, "5-9", b"56789"),
        ("7-", Fault(range_from=1, range_limit=2), 206, "1-2", b"12"),
        ("7-", Fault(body=b"login"), 200, None, b"login"),
    ],
)
def test_content_range_describes_the_bytes_sent(server, client, asked, fault, status, span, body):
    server.put("f", b"0123456789")
    server.script("f", fault)
    reply = client.get("f", headers={"Range": f"bytes={asked}"})
    assert (reply.status_code, reply.content) == (status, body)
    assert reply.headers.get("content-range") == (span and f"bytes {span}/10")


@pytest.mark.parametrize("validator", ["etag", "last-modified"])
def test_if_range_holds_only_for_the_same_content(server, client, validator):
    headers = {"Range": "bytes=1-", "If-Range": client.head("f").headers[validator]}
    server.put("f", DATA)
    assert client.get("f", headers=headers).status_code == 206
    server.put("f", b"new")
    assert client.get("f", headers=headers).content == b"new"
    server.put("f", b"new", if_range=False)
    assert client.get("f", headers=headers).content == b"ew"


def test_files_can_lack_ranges_and_strong_validators(server, client):
    server.put("f", b"abc", etag='W/"1"')
    assert client.get("f", headers={"Range": "bytes=1-", "If-Range": 'W/"1"'}).content == b"abc"
    server.put("f", b"abc", etag=None, modified=None, ranges=False)
    reply = client.get("f", headers={"Range": "bytes=1-"})
    assert reply.content == b"abc"
    assert not {"etag", "last-modified", "accept-ranges"} & set(reply.headers)


def test_a_script_runs_in_order_before_the_standing_fault(server, client):
    server.always("f", Fault(status=429))
    busy = Fault(status=503, headers={"Retry-After": "1", "DATE": None}, body=b"busy")
    server.script("f", busy, None, Fault(redirect="/g"), lambda request: server.put("f", b"new"))
    replies = [client.get("f") for _ in range(6)]
    assert [reply.status_code for reply in replies] == [503, 200, 302, 200, 429, 429]
    assert (replies[0].content, replies[0].headers["retry-after"]) == (b"busy", "1")
    assert "date" not in replies[0].headers
    assert (replies[2].headers["location"], replies[3].content) == ("/g", b"new")
    server.always("f", None)
    assert client.get("f").status_code == 200


@pytest.mark.parametrize(
    ("fault", "marks"),
    [
        (Fault(framing="chunked"), {"transfer-encoding"}),
        (Fault(framing="close"), {"connection"}),
        (Fault(headers={"Content-Length": None}), set()),
        (Fault(cut_after=SIZE, stall_after=SIZE), {"content-length"}),
    ],
)
def test_every_framing_delivers_the_whole_file(server, client, fault, marks):
    server.script("f", fault)
    reply = client.get("f")
    assert reply.content == DATA
    assert {"content-length", "transfer-encoding", "connection"} & set(reply.headers) == marks


@pytest.mark.parametrize("framing", ["length", "chunked"])
def test_a_cut_delivers_exactly_the_bytes_before_it(server, client, framing):
    server.script("f", Fault(cut_after=1000, framing=framing))
    received = b""
    with pytest.raises(httpx.RemoteProtocolError), client.stream("GET", "f") as reply:
        for piece in reply.iter_raw():
            received += piece
    assert (received, server.requests[0].sent) == (DATA[:1000], 1000)


def test_gzip_raw_and_drop(server, client):
    raw = b"HTTP/1.1 418 Tea\r\nConnection: close\r\n\r\nleaves"  # or httpx may try this connection again
    server.script("f", Fault(gzip=True), Fault(raw=raw), Fault(drop=True))
    with client.stream("GET", "f", headers={"Accept-Encoding": "identity"}) as reply:
        assert reply.headers["content-encoding"] == "gzip"
        assert gzip.decompress(b"".join(reply.iter_raw())) == DATA
    assert client.get("f").content == b"leaves"
    with pytest.raises(httpx.RemoteProtocolError, match="without sending"):
        client.get("f")


@pytest.mark.parametrize("fault", [Fault(delay=0.1), Fault(rate=SIZE * 10)])
def test_a_slowed_reply_is_never_early(server, client, fault):
    server.script("f", fault)
    began = time.monotonic()
    assert client.get("f").content == DATA
    assert time.monotonic() - began >= 0.099


@pytest.mark.parametrize("fault", [Fault(stall_after=1000), Fault(delay=math.inf)])
def test_each_release_lets_a_stalled_reply_finish(server, client, fault):
    server.always("f", fault)
    with ThreadPoolExecutor() as pool:
        for _ in range(2):
            reply = pool.submit(client.get, "f")
            assert server.stalled.wait(PATIENCE)
            assert server.requests[-1].sent == (fault.stall_after or 0)
            server.release()
            assert reply.result().content == DATA
            assert not server.stalled.is_set()


def test_a_stall_ends_when_the_client_leaves(server, client):
    server.script("f", Fault(stall_after=0))
    with client.stream("GET", "f"):
        assert server.stalled.wait(PATIENCE)
        assert not server.idle.is_set()
    assert server.idle.wait(PATIENCE)
    assert server.connections == 0


def test_put_stores_unless_refused(server, client):
    server.script("refused", Fault(status=503))
    client.put("length", content=DATA, headers={"Expect": "100-continue"})
    client.put("chunked", content=iter([b"a", DATA]))
    client.put("refused", content=b"x")
    assert server.files == {"f": DATA, "length": DATA, "chunked": b"a" + DATA}


@pytest.mark.parametrize("rest", [b"Content-Length: 9\r\n\r\nabc", b"Transfer-Encoding: chunked\r\n\r\n3\r\nabc\r\n"])
def test_a_broken_upload_is_recorded_but_not_stored(rest):
    with FlakyServer() as server, connect(server, b"PUT /f HTTP/1.1\r\nHost: x\r\n" + rest) as sock:
        sock.shutdown(socket.SHUT_WR)
        assert read_all(sock) == b""
    assert server.files == {}
    assert [(request.body, request.complete) for request in server.requests] == [(b"abc", False)]


@pytest.mark.parametrize("data", [b"hello\r\n\r\n", b"PUT /f HTTP/1.1\r\nHost: x\r\nContent-Length: -1\r\n\r\n"])
def test_a_malformed_request_gets_400(data):
    with FlakyServer() as server, connect(server, data) as sock:
        assert read_all(sock).startswith(b"HTTP/1.1 400 ")


def test_a_reset_is_quiet(capfd):
    with FlakyServer({"f": bytes(30_000_000)}) as server:
        with connect(server, b"GET /f HTTP/1.1\r\nHost: x\r\n\r\n") as sock:
            sock.recv(1)
            reset_on_close(sock)
        assert server.idle.wait(PATIENCE)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("fault", [None, Fault(stall_after=1), Fault(rate=0.001), Fault(status=204)])
def test_exit_ends_blocked_stalled_slow_and_idle_connections(fault):
    with FlakyServer({"f": bytes(30_000_000)}) as server:
        server.script("f", fault)
        sock = connect(server, b"GET /f HTTP/1.1\r\nHost: x\r\n\r\n")
        sock.recv(1)
    with sock:
        assert (server.connections, server_threads()) == (0, [])
        assert len(read_all(sock)) < 30_000_000


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize("before_entry", [True, False])
def test_a_cancelled_async_block_leaves_no_thread(backend, before_entry):
    async def main():
        with anyio.CancelScope() as scope:
            if before_entry:
                scope.cancel()
            async with FlakyServer():
                assert server_threads()
                scope.cancel()
                await anyio.sleep_forever()
        assert scope.cancelled_caught
        assert server_threads() == []

    anyio.run(main, backend=backend)


def test_an_error_in_a_fault_function_is_raised_at_exit():
    with pytest.raises(ZeroDivisionError), FlakyServer() as server:
        server.script("f", lambda request: 1 / 0)
        with connect(server, b"GET /f HTTP/1.1\r\nHost: x\r\n\r\n") as sock:
            read_all(sock)


@pytest.mark.parametrize("options", [{"rate": 0}, {"cut_after": -1}, {"status": 99}, {"framing": "x"}])
def test_a_bad_fault_names_its_field(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Fault(**options)


def test_misuse_is_explained():
    server = FlakyServer()
    with pytest.raises(RuntimeError, match="until it starts"):
        server.url()
    with pytest.raises(TypeError, match="not 503"):
        server.script("f", 503)
    with server, pytest.raises(RuntimeError, match="already running"), server:
        pass


def test_clients_that_leave_before_speaking_do_no_harm(server, client):
    for _ in range(20):
        with connect(server, b"") as sock:
            reset_on_close(sock)
    assert client.get("f").content == DATA
    client.close()
    assert server.idle.wait(PATIENCE)
