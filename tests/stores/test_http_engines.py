"""What an engine owes the process around it: its loop, memory, sockets, signals, forks and exit."""

import asyncio
import errno
import math
import os
import select
import socket
import socketserver
import ssl
import subprocess
import sys
import threading
from contextlib import asynccontextmanager, suppress
from hashlib import sha1
from pathlib import Path
from urllib.parse import urlsplit

import anyio
import pycurl
import pytest
from cryptography import x509
from support import on_every_loop, open_sockets
from support.ingestion import QUICK, noise

from cleanstop import Allow, NotAllowed, SourceError, download, upload
from cleanstop._stores.base import TransientError, Wanted
from cleanstop._stores.registry import Access, Stores
from cleanstop.testing import Fault

DATA = noise(3 << 20)
ONCE = QUICK.replace(attempts=1)


@asynccontextmanager
async def opener(engine):
    """`await open(url)` gives a body. All share one engine."""
    registry = Stores(Access(engine=engine))
    try:
        yield lambda url: registry.at(url).reader(url, Wanted("f")).open(0, None, None)
    finally:
        await registry.aclose()


async def read_all(body):
    chunks = []
    try:
        while chunk := await body.read():
            chunks.append(chunk)
    finally:
        await body.aclose()
    return b"".join(chunks)


def python(code, *arguments):
    command = [sys.executable, "-c", f"if True:{code}", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@on_every_loop
async def test_a_large_file_goes_up_and_comes_down_over_tls(tls_server, tmp_path, engine):
    (tmp_path / "up").write_bytes(DATA)
    await upload(tmp_path / "up", tls_server.url("f"), engine=engine, retry=ONCE)
    await download(tls_server.url("f"), tmp_path / "down", engine=engine, retry=ONCE)
    assert (tmp_path / "down").read_bytes() == DATA


@on_every_loop
async def test_the_fast_engine_has_one_thread_which_ends_with_it(server):
    def ours():
        return [thread for thread in threading.enumerate() if thread.name == "cleanstop-curl"]

    server.put("f", DATA)
    server.script("f", None, Fault(stall_after=50_000))
    before = len(ours())
    async with opener("fast") as open:
        bodies = [await open(server.url("f")) for _ in range(3)]
        assert len(ours()) == before + 1
        assert await read_all(bodies[0]) == DATA
    assert len(ours()) == before
    assert open_sockets(urlsplit(server.url()).port) == []
    with pytest.raises(TransientError, match="the run has ended"):
        await read_all(bodies[1])


async def test_where_no_thread_can_start_the_other_engine_stands_in(server, monkeypatch):
    real = threading.Thread.start

    def start(thread):
        if thread.name == "cleanstop-curl":
            raise RuntimeError("can't create new thread at interpreter shutdown")
        real(thread)

    monkeypatch.setattr(threading.Thread, "start", start)
    server.put("f", b"data")
    async with opener("fast") as open:
        assert await read_all(await open(server.url("f"))) == b"data"


@on_every_loop
async def test_a_cancelled_request_has_closed_its_connection(server, engine):
    server.put("f", b"data")
    server.always("f", Fault(delay=math.inf))
    async with opener(engine) as open:
        async with anyio.create_task_group() as group:
            group.start_soon(open, server.url("f"))
            while not server.requests:
                await anyio.sleep(0.001)
            group.cancel_scope.cancel()
        assert open_sockets(urlsplit(server.url()).port) == []


@pytest.mark.skipif(not hasattr(select, "poll"), reason="it patches poll")
async def test_sockets_that_cannot_be_watched_are_a_transient_error(server, monkeypatch):
    real = select.poll

    def poll():
        if threading.current_thread().name == "cleanstop-curl":  # and not the server's
            raise OSError(errno.ENOMEM, "too many watches")
        return real()

    server.put("f", b"data")
    server.script("f", None, Fault(delay=math.inf))
    async with opener("fast") as open:
        assert await read_all(await open(server.url("f"))) == b"data"
        with monkeypatch.context() as patch, pytest.raises(TransientError, match="too many watches"):
            patch.setattr(select, "poll", poll)
            await open(server.url("f"))


@on_every_loop
async def test_closing_a_body_midway_closes_its_connection(server, engine):
    server.put("f", DATA)
    server.script("f", Fault(stall_after=100))
    async with opener(engine) as open:
        body = await open(server.url("f"))
        assert await body.read()
        await body.aclose()
        await body.aclose()
        assert await anyio.to_thread.run_sync(server.idle.wait, 30)
        assert open_sockets(urlsplit(server.url()).port) == []
        assert await read_all(await open(server.url("f"))) == DATA


async def test_closing_a_body_does_not_read_the_rest_of_it(engine):
    hung_up = asyncio.Event()

    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 500000\r\n\r\n" + bytes(50_000))  # and never the rest
        with suppress(ConnectionError):
            await reader.read()
        writer.transport.abort()
        hung_up.set()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as listener, opener(engine) as open:
        body = await open(f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}/f")
        await body.read()
        await body.aclose()
        await hung_up.wait()


@on_every_loop
async def test_the_loop_runs_while_libcurl_is_busy(server, monkeypatch):
    inside, go_on, waits = threading.Event(), threading.Event(), []

    class Slow(pycurl.CurlMulti):
        def socket_action(self, fd, events):
            inside.set()
            waits.append(go_on.wait(30))
            return super().socket_action(fd, events)

    async def release():
        await anyio.to_thread.run_sync(inside.wait, 30)
        go_on.set()

    monkeypatch.setattr(pycurl, "CurlMulti", Slow)
    server.put("f", b"data")
    async with opener("fast") as open, anyio.create_task_group() as group:
        group.start_soon(release)
        assert await read_all(await open(server.url("f"))) == b"data"
    assert set(waits) == {True}


async def test_the_fast_engine_gives_what_has_piled_up_in_pieces_and_lets_other_tasks_run(server):
    server.put("f", large := bytes(24 << 20))
    server.script("f", Fault(stall_after=20 << 20))
    async with opener("fast") as open:
        body = await open(server.url("f"))
        assert await read_all(await open(server.url("f"))) == large  # time enough for the first to get ahead
        await body.read()  # what was looked at ahead
        for _ in range(6):
            turns = []
            asyncio.get_running_loop().call_soon(turns.append, None)
            assert 0 < len(await body.read()) < 600 << 10
            assert turns
        await body.aclose()


async def test_a_connection_is_reused_and_a_request_that_it_loses_is_not_repeated(server, engine):
    server.put("f", b"data")
    server.script("f", None, None, Fault(drop=True))
    async with opener(engine) as open:
        connections = []
        for _ in range(2):
            assert await read_all(await open(server.url("f"))) == b"data"
            connections.append(open_sockets(urlsplit(server.url()).port))
        assert connections[0] == connections[1]
        with pytest.raises(TransientError, match="no reply"):
            await open(server.url("f"))
        assert len(server.requests) == 3
        assert await read_all(await open(server.url("f"))) == b"data"


async def test_a_body_that_nobody_reads_is_not_buffered(server, engine):
    server.put("f", large := bytes(48 << 20))
    async with opener(engine) as open:
        waiting = await open(server.url("f"))
        for _ in range(2):  # time enough for all of the first to come
            assert await read_all(await open(server.url("f"))) == large
        first = await waiting.read()
        assert len(first) < 4 << 20
        assert first + await read_all(waiting) == large


async def test_a_small_response_has_arrived_when_it_is_opened(server):
    server.always("f", Fault(raw=b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\ndata"))
    async with opener("fast") as open:
        body = await open(server.url("f"))
        assert body.content == await read_all(body) == b"data"


async def test_a_slow_look_up_neither_blocks_the_loop_nor_delays_a_cancellation(engine, monkeypatch):
    asked, answer = threading.Event(), threading.Event()

    def getaddrinfo(*args, **kwargs):
        asked.set()
        answer.wait(60)
        raise socket.gaierror(socket.EAI_AGAIN, "later")

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    try:
        async with opener(engine) as open, anyio.create_task_group() as group:
            group.start_soon(open, "http://files.test/f")
            assert await anyio.to_thread.run_sync(asked.wait, 30)
            group.cancel_scope.cancel()
    finally:
        answer.set()


@pytest.mark.parametrize(("code", "asked"), [(socket.EAI_NONAME, 1), (socket.EAI_AGAIN, 2)])
async def test_only_a_look_up_that_may_pass_is_retried(get, monkeypatch, code, asked):
    hosts = []

    def getaddrinfo(host, *args, **kwargs):
        hosts.append(host)
        raise socket.gaierror(code, "no")

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    with pytest.raises(SourceError, match="not known" if asked == 1 else "no reply"):
        await get("http://files.test/f.bin", retry=QUICK.replace(attempts=2))
    assert hosts == ["files.test"] * asked


async def test_paths_and_headers_are_sent_as_they_are(get, server):
    server.put("f.bin", b"data")
    assert await get(server.url("f.bin") + "?a=/../[1]", headers={"X-Empty": ""}) == b"data"
    assert server.requests[0].query == "a=/../[1]"
    assert server.requests[0].headers.keys() == {"host", "user-agent", "accept", "accept-encoding", "x-empty"}


@pytest.mark.parametrize("framing", ["length", "chunked", "close"])
async def test_each_framing_works_over_tls(get, tls_server, framing):
    tls_server.put("f.bin", DATA)
    tls_server.always("f.bin", Fault(framing=framing))
    assert await get(tls_server.url("f.bin"), retry=ONCE) == DATA


@pytest.mark.parametrize("as_on_windows", [False, True])
async def test_ssl_cert_dir_is_trusted(get, tls_server, monkeypatch, tmp_path_factory, as_on_windows):
    if as_on_windows:
        monkeypatch.setattr("cleanstop._stores.http.engines.curl.engine.can_set_authorities", lambda: False)
    pem = Path(os.environ["SSL_CERT_FILE"]).read_bytes()
    # OpenSSL looks for a file named by a hash of the subject, in lower case and without its outer header.
    subject = x509.load_pem_x509_certificate(pem).subject
    lowered = x509.Name([x509.NameAttribute(each.oid, each.value.lower()) for each in subject]).public_bytes()
    name = f"{int.from_bytes(sha1(lowered[2:]).digest()[:4], 'little'):08x}.0"
    ((folder := tmp_path_factory.mktemp("authorities")) / name).write_bytes(pem)
    monkeypatch.delenv("SSL_CERT_FILE")
    monkeypatch.setenv("SSL_CERT_DIR", str(folder))
    tls_server.put("f.bin", b"data")
    assert await get(tls_server.url("f.bin")) == b"data"


async def test_a_certificate_file_that_holds_none_is_named(get, tls_server, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", __file__)
    with pytest.raises(SourceError, match=r"no certificates can be loaded from .*test_http_engines"):
        await get(tls_server.url("f.bin"))


@pytest.mark.skipif(sys.platform == "win32", reason="there it leaves TLS to httpcore")
async def test_the_fast_engine_makes_no_ssl_context(tls_server, monkeypatch):
    monkeypatch.setattr(ssl, "create_default_context", None)
    tls_server.put("f", b"data")
    async with opener("fast") as open:
        assert await read_all(await open(tls_server.url("f"))) == b"data"


async def test_a_socks_proxy_is_left_to_look_the_name_up(monkeypatch):
    asked = []

    class Socks(socketserver.StreamRequestHandler):
        def handle(self):
            self.rfile.read(self.rfile.read(2)[1])
            self.wfile.write(b"\5\0")
            asked.append(self.rfile.read(self.rfile.read(5)[4] + 2)[:-2])
            self.wfile.write(b"\5\0\0\1" + bytes(6))
            while self.rfile.readline().strip():
                pass
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\ndata")

    with socketserver.TCPServer(("127.0.0.1", 0), Socks) as proxy:
        proxy.timeout = 30
        monkeypatch.setenv("ALL_PROXY", f"socks5://127.0.0.1:{proxy.server_address[1]}")
        async with opener("fast") as open, anyio.create_task_group() as group:
            group.start_soon(anyio.to_thread.run_sync, proxy.handle_request)
            assert await read_all(await open("http://localhost:1/f")) == b"data"
    assert asked == [b"localhost"]


async def test_an_old_pycurl_is_passed_over_unless_it_is_asked_for(server, monkeypatch):
    monkeypatch.setattr("pycurl.version", "PycURL/7.45.2 libcurl/7.88.1")
    monkeypatch.setattr(pycurl, "CurlMulti", None)
    server.put("f", b"data")
    async with opener("auto") as open:
        assert await read_all(await open(server.url("f"))) == b"data"
    async with opener("fast") as open:
        with pytest.raises(ImportError, match=r"cleanstop\[fast\]"):
            await open(server.url("f"))


@pytest.mark.parametrize("presses", [1, 2, 3])
def test_the_process_exits_cleanly_after_ctrl_c_with_a_transfer_open(server, presses):
    server.put("f", DATA)
    server.always("f", Fault(stall_after=100))
    code = """
        import asyncio, sys, cleanstop

        def press(left):
            if left > 1:
                asyncio.get_running_loop().call_soon(press, left - 1)
            raise KeyboardInterrupt

        async def main():
            async with cleanstop.stream(sys.argv[1], engine="fast") as chunks:
                async for chunk in chunks:
                    asyncio.get_running_loop().call_soon(press, int(sys.argv[2]))

        try:
            asyncio.run(main())
        except KeyboardInterrupt:
            print("interrupted")
    """
    done = python(code, server.url("f"), presses)
    assert (done.returncode, done.stdout.strip()) == (0, "interrupted")
    assert "curl" not in done.stderr


def test_any_exit_hook_can_use_a_session_that_is_open(server, tmp_path):
    server.put("f", b"data")
    code = """
        import asyncio, atexit, sys

        loop = asyncio.new_event_loop()

        @atexit.register
        def last():
            loop.run_until_complete(session.download(sys.argv[1], sys.argv[2] + "/last"))

        import cleanstop

        session = loop.run_until_complete(cleanstop.Session(engine="fast").__aenter__())
        loop.run_until_complete(session.download(sys.argv[1], sys.argv[2] + "/first"))
    """
    done = python(code, server.url("f"), tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert (tmp_path / "last").read_bytes() == b"data"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
def test_a_fork_in_the_midst_of_a_download_harms_neither_side(tls_server, tmp_path, engine):
    tls_server.put("f", DATA)
    code = """
        import asyncio, gc, os, sys, threading, warnings
        from cleanstop import stream, sync

        url, folder, engine = sys.argv[1:]
        warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
        started, forked = threading.Event(), threading.Event()

        async def parent():
            async with stream(url, engine=engine) as chunks:
                with open(folder + "/parent", "wb", buffering=0) as file:
                    async for chunk in chunks:
                        file.write(chunk)
                        started.set()
                        forked.wait()

        threading.Thread(target=asyncio.run, args=[parent()]).start()
        assert started.wait(60)
        if (child := os.fork()) == 0:
            sync.download(url, folder + "/child", engine=engine)
            gc.collect()
            sys.exit()
        status = os.waitpid(child, 0)[1]
        forked.set()
        sys.exit(status != 0)
    """
    done = python(code, tls_server.url("f"), tmp_path, engine)
    assert (done.returncode, done.stderr, len(tls_server.requests)) == (0, "", 2)
    assert (tmp_path / "parent").read_bytes() == (tmp_path / "child").read_bytes() == DATA


def test_the_process_exits_cleanly_though_a_daemon_thread_is_downloading(server):
    server.put("f", DATA)
    server.always("f", Fault(stall_after=100))
    code = """
        import asyncio, sys, threading, cleanstop

        async def main():
            async with cleanstop.stream(sys.argv[1], engine="fast") as chunks:
                async for chunk in chunks:
                    started.set()

        started = threading.Event()
        threading.Thread(target=asyncio.run, args=[main()], daemon=True).start()
        assert started.wait(60)
    """
    done = python(code, server.url("f"))
    assert (done.returncode, done.stderr) == (0, "")


async def test_an_engine_has_the_last_word_on_an_address(get, server, monkeypatch):
    monkeypatch.setattr("cleanstop._stores.http.connections.permits_host", lambda *args, **kwargs: True)
    server.put("f.bin", b"inside")
    with pytest.raises(NotAllowed):
        await get(allow=Allow())
    assert not server.requests
