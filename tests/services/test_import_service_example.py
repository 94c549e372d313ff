"""examples/import_service.py under uvicorn. It may reach 127.0.0.1, where the test's server is, and nothing else."""

import asyncio
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote
from uuid import UUID

import httpx
import pytest
from support.ingestion import contents, noise, sha256
from support.shared_limits import until

from cleanstop.testing import Fault

for package in ("fastapi", "uvicorn"):
    pytest.importorskip(package, reason=f"testbed: {package} is not installed; .ci/bed-services.sh installs it")

EXAMPLES = Path(__file__).parents[2] / "examples"
DATA = noise(300_000)
NAME = str(UUID(int=1))
JOB = f"/imports/{NAME}"


@contextmanager
def service(folder, **settings):
    """Gives a client, which has the service's process id as `pid`."""
    env = os.environ | {"DEST": str(folder / "data"), "NETWORKS": "127.0.0.1", "MAX_BYTES": "1MB"} | settings
    log = folder / "log"
    with socket.create_server(("127.0.0.1", 0), backlog=512) as listener, log.open("w") as output:
        options = ["--app-dir", EXAMPLES, "--fd", str(listener.fileno()), "--no-access-log"]
        command = [sys.executable, "-m", "uvicorn", "import_service:app", *options]
        with (
            subprocess.Popen(command, env=env, stderr=output, pass_fds=[listener.fileno()]) as process,
            httpx.Client(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=60) as client,
        ):
            client.pid = process.pid
            try:
                yield client
            finally:
                process.terminate()
    assert "Traceback" not in log.read_text()
    assert "Application shutdown complete" in log.read_text()


def test_it_shows_progress_stops_for_the_button_and_then_imports_and_proxies(server, tmp_path):
    server.put("f", DATA, headers={"Content-Type": "text/csv", "Set-Cookie": "id=1"})
    server.script("f", Fault(stall_after=100_000))
    asked = {"url": server.url("f")}
    with service(tmp_path) as client, ThreadPoolExecutor() as pool:
        assert "Cancel" in client.get("/").text
        stalled = pool.submit(client.put, JOB, params=asked)
        until(lambda: client.get(JOB).json().get("done"))
        assert client.get(JOB).json()["total"] == len(DATA)
        assert client.delete(JOB).status_code == 204
        assert stalled.result().status_code == 409
        assert (client.get(JOB).status_code, contents(tmp_path / "data")) == (404, {})

        done = client.put(JOB, params=asked)
        assert done.json() == {"size": len(DATA), "checksum": sha256(DATA), "content_type": "text/csv"}
        assert contents(tmp_path / "data") == {NAME: DATA}

        proxied = client.get("/proxy", params=asked)
        assert (proxied.content, proxied.headers["content-type"], dict(proxied.cookies)) == (DATA, "text/csv", {})


def test_each_failure_has_its_status(server, tmp_path):
    server.put("f", DATA)
    server.put("large", DATA * 4)
    statuses = {server.url("large"): 413, server.url("missing"): 502, str(tmp_path / "log"): 422}
    with service(tmp_path) as client:
        for url, status in statuses.items():
            assert client.put(JOB, params={"url": url}).status_code == status
            assert client.get("/proxy", params={"url": url}).status_code == status
        server.always("large", Fault(framing="chunked"))
        assert client.put(JOB, params={"url": server.url("large")}).status_code == 413
        server.always("large", Fault(framing="chunked", stall_after=100_000))
        with client.stream("GET", "/proxy", params={"url": server.url("large")}) as begun:
            server.release()
            with pytest.raises(httpx.RemoteProtocolError):  # too late for a status
                begun.read()
    with service(tmp_path, MIN_FREE="1000PB") as client:
        assert client.put(JOB, params={"url": server.url("f")}).status_code == 507
    server.requests.clear()
    with service(tmp_path, NETWORKS="") as client:
        assert client.put(JOB, params={"url": server.url("f")}).status_code == 403
        assert client.get("/proxy", params={"url": server.url("f")}).status_code == 403
    assert (server.requests, contents(tmp_path / "data")) == ([], {})


def descriptors(pid):
    found = set()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            found.add(os.readlink(link))
    return found


def idle_connections(pid, port):
    """Those to `port`, which the session keeps for its next calls."""
    rows = [line.split() for line in Path(f"/proc/{pid}/net/tcp").read_text().splitlines()[1:]]
    return {f"socket:[{row[9]}]" for row in rows if row[2].endswith(f":{port:04X}")}


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_200_clients_of_which_some_leave_get_whole_files_and_leave_no_descriptor(server, tmp_path):
    # Each waits in the middle of its file until all are there. The last kind leaves just as its file goes on.
    kinds = [(method, way) for method in ("PUT", "GET") for way in ("stays", "stays", "leaves", "races")]
    clients = {str(UUID(int=number + 2)): kinds[number % len(kinds)] for number in range(200)}
    files = {name: name.encode() + DATA for name in clients}
    for name, content in files.items():
        server.put(name, content)
        server.script(name, Fault(stall_after=100_000))
    server.put("warm", DATA)

    async def call(port, name, method):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        path = f"/imports/{name}" if method == "PUT" else "/proxy"
        writer.write(f"{method} {path}?url={quote(server.url(name))} HTTP/1.1\r\n".encode())
        writer.write(b"Host: service\r\nConnection: close\r\n\r\n")
        return reader, writer

    async def storm(port):
        calls = {name: await call(port, name, method) for name, (method, _) in clients.items()}

        def leave(way):
            for name, (_, writer) in calls.items():
                if clients[name][1] == way:
                    writer.transport.abort()

        await asyncio.to_thread(until, lambda: len(server.requests) == 200)
        leave("leaves")
        await asyncio.to_thread(until, lambda: server.connections == 150)
        server.release()
        leave("races")
        replies = {name: await reader.read() for name, (reader, _) in calls.items() if clients[name][1] == "stays"}
        for _, writer in calls.values():
            writer.close()
        return replies

    with service(tmp_path) as client:
        closing = {"params": {"url": server.url("warm")}, "headers": {"connection": "close"}}
        assert client.put(JOB, **closing).status_code == 201
        (tmp_path / "data" / NAME).unlink()
        server.requests.clear()
        before = descriptors(client.pid)

        replies = asyncio.run(storm(client.base_url.port))

        port = httpx.URL(server.url("")).port
        until(lambda: descriptors(client.pid) - idle_connections(client.pid, port) <= before)
        saved = contents(tmp_path / "data")

    assert saved.items() <= files.items()
    for name, kind in clients.items():
        if kind == ("PUT", "stays"):
            assert replies[name].startswith(b"HTTP/1.1 201") and name in saved
        elif kind == ("GET", "stays"):
            assert replies[name].partition(b"\r\n\r\n")[2] == files[name]
        elif kind != ("PUT", "races"):
            assert name not in saved
