"""Helpers for the tests of HTTP transfers."""

import importlib
import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from cleanstop import Source, download
from cleanstop.testing import Fault

from .ingestion import QUICK, contents

PAGE = b"<!DOCTYPE html><html><body>Please sign in</body></html>"


class Getter:
    """`await get(source)` downloads into an empty folder and returns the bytes. A failure must leave nothing."""

    def __init__(self, folder, server, **options):
        self.folder, self.server, self.options = Path(folder), server, options

    async def __call__(self, source="f.bin", name="f.bin", **options):
        if isinstance(source, str) and "/" not in source:
            source, name = self.server.url(source), source
        try:
            options = {"retry": QUICK, "durable": False, **self.options, **options}
            self.result = await download(source, self.folder / name, **options)
        except Exception:
            assert contents(self.folder) == {}
            raise
        found = contents(self.folder)
        assert list(found) == [name]
        (self.folder / name).unlink()
        return found[name]

    def source(self, **known):
        return Source(self.server.url("f.bin"), **known)


@pytest.fixture
def get(tmp_path, server, engine):
    return Getter(tmp_path, server, engine=engine)


@pytest.fixture(params=["own", "httpx", "httpx2"])
async def get_any(request, tmp_path, server, engine):
    """`get`, also through the user's client."""
    if request.param == "own":
        yield Getter(tmp_path, server, engine=engine)
    else:
        async with importlib.import_module(request.param).AsyncClient(verify=False) as client:
            yield Getter(tmp_path, server, client=client)


def ranges(server):
    return [request.headers.get("range") for request in server.requests]


def raw(status, *headers, body=b""):
    """A reply exactly as written. The connection closes after it."""
    return Fault(raw="\r\n".join([f"HTTP/1.1 {status}", *headers, "Connection: close", "", ""]).encode() + body)


@contextmanager
def tunnel(port, status=200):
    """A CONNECT proxy that leads only to `port` on loopback. Gives its address and the request heads that it saw."""
    heads = []

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError):
                head = b""
                while not head.endswith(b"\r\n\r\n") and (data := self.request.recv(1)):
                    head += data
                heads.append(head.decode())
                self.request.sendall(b"HTTP/1.1 %d Proxy\r\n\r\n" % status)
                if status == 200:
                    with socket.create_connection(("127.0.0.1", port)) as far:
                        other = {far: self.request, self.request: far}
                        while data := (ready := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                            other[ready].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as proxy:
        thread = threading.Thread(target=proxy.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield f"127.0.0.1:{proxy.server_address[1]}", heads
        finally:
            proxy.shutdown()
            thread.join()
