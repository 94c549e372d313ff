"""Other schemes, with a real FTP server."""

import itertools
import socket
import sys
import threading
import warnings

import anyio
import pytest
from support.cloud import folder_of
from support.ingestion import contents
from support.remote_folders import BIG, PASSWORD, QUOTED_PASSWORD, RemoteFolderTests, cut, new_server, once_midway

from cleanstop import ManifestError, Source, SourceError, download, ingest, read_manifest, run_in_thread
from cleanstop.testing import FlakyServer, cancel_everywhere

fsspec = pytest.importorskip("fsspec")


class Watched:
    """A file that tells the test of each read."""

    def __init__(self, file, server):
        self._file, self._server, self._is_new = file, server, True

    def __getattr__(self, name):
        return getattr(self._file, name)

    def read(self, size):
        if self._is_new:
            self._is_new = False
            self._server.offsets.append(self._file.tell())
        self._server.on_read(self._file.tell())
        return self._file.read(size)


class TestFtp(RemoteFolderTests):
    @pytest.fixture
    def server(self, tmp_path):
        with warnings.catch_warnings(action="ignore"):  # it uses asyncore
            pytest.importorskip("pyftpdlib")
            from pyftpdlib import authorizers, filesystems, handlers, ioloop, servers
        server = new_server(tmp_path / "served")

        class Files(filesystems.AbstractedFS):
            def open(self, name, mode):
                return Watched(open(name, mode, buffering=0), server)

        class Handler(handlers.FTPHandler):
            authorizer, abstracted_fs = authorizers.DummyAuthorizer(), Files
            use_sendfile, auth_failed_timeout = False, 0

        Handler.authorizer.add_user("me", PASSWORD, str(server.folder))
        ftp = servers.FTPServer(("127.0.0.1", 0), Handler, ioloop=ioloop.IOLoop())
        server.url, server.handler = f"ftp://me:{QUOTED_PASSWORD}@127.0.0.1:{ftp.address[1]}/", Handler

        def serve():
            while not server.release.is_set():
                ftp.ioloop.loop(0.005, blocking=False)
            ftp.close_all()

        (thread := threading.Thread(target=serve)).start()
        yield server
        server.release.set()
        thread.join()

    @pytest.mark.parametrize("lacks", [["REST"], ["MDTM"], ["SIZE", "MDTM", "MLSD"]])
    async def test_it_starts_again_where_it_cannot_resume_or_tell_the_version(self, server, via, tmp_path, lacks):
        server.handler.proto_cmds = {name: how for name, how in server.handler.proto_cmds.items() if name not in lacks}
        once_midway(server, cut)
        await ingest(server.url, tmp_path / "out", **via)
        assert contents(tmp_path / "out") == {"big.bin": BIG} and server.offsets == [0, 0]

    async def test_an_idle_connection_that_the_server_closed_costs_no_attempt(self, server, via, tmp_path):
        closed = threading.Event()
        server.handler.on_disconnect = lambda handler: closed.set()
        server.handler.ftp_MDTM = answer_then_close_after(2, server.handler.ftp_MDTM)

        async def sources():
            yield Source(server.url + "big.bin", "first")
            await run_in_thread(closed.wait, 20)
            await first_is_in.wait()
            yield Source(server.url + "big.bin", "second")

        first_is_in = anyio.Event()
        via["on_event"] = lambda event: event.kind == "done" and first_is_in.set()
        report = await ingest(sources(), tmp_path / "out", **via)
        assert closed.is_set() and [result.attempts for result in report.done] == [1, 1]

    async def test_cancelled_at_every_point_it_leaves_no_part_and_no_connection(self, server, via, tmp_path, request):
        if not request.config.getoption("--full"):
            pytest.skip("slow: run with --full")
        folder_of(server.folder, {"set/a": b"1"})
        clients = []
        server.handler.on_connect = lambda handler: clients.append(handler)

        async def check():
            assert contents(tmp_path / "out") in ({}, {"a": b"1"})
            with anyio.fail_after(10):
                while any(client.connected for client in clients):
                    await anyio.sleep(0.002)

        def fetch():
            return ingest(server.url + "set/", tmp_path / "out", if_exists="overwrite", **via)

        assert await cancel_everywhere(fetch, check) > 50


def answer_then_close_after(times, command):
    calls = itertools.count(1)

    def answer(handler, path):
        command(handler, path)
        if next(calls) == times:
            handler.close_when_done()

    return answer


async def test_cancelling_does_not_wait_for_a_greeting(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"ftp://127.0.0.1:{listener.getsockname()[1]}/a"
        async with anyio.create_task_group() as group:
            group.start_soon(lambda: download(url, tmp_path / "a", store_options={"timeout": 1000}))
            connection, _ = await run_in_thread(listener.accept)
            group.cancel_scope.cancel()
        with connection:
            assert await run_in_thread(connection.recv, 1) == b""


async def test_any_registered_filesystem_is_read_also_from_a_manifest(tmp_path):
    memory, top = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    memory.pipe({f"{top}/a": b"1", f"{top}/set/b": b"2", f"{top}/list": b"a\nset/\n"})
    sources = await run_in_thread(read_manifest, f"{top}/list")
    await ingest(sources, tmp_path)
    memory.pipe(f"{top}/a", b"3")
    assert len((await ingest(sources, tmp_path)).done) == 1
    assert contents(tmp_path) == {"a": b"3", "b": b"2"}
    memory.rm(top, recursive=True)


async def test_dbfs_takes_one_slash(tmp_path, monkeypatch):
    class Dbfs(fsspec.get_filesystem_class("memory")):
        protocol, store, pseudo_dirs = "dbfs", {}, [""]
        _strip_protocol = classmethod(lambda cls, path: path.removeprefix("dbfs://").rstrip("/"))

    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "dbfs", Dbfs)
    Dbfs().pipe({"/set/a": b"1", "/set/b.csv": b"2", "/c": b"3"})
    await ingest(["dbfs:/set/a", "dbfs:/set/*.csv", "dbfs:/c"], tmp_path)
    assert contents(tmp_path) == {"a": b"1", "b.csv": b"2", "c": b"3"}


@pytest.mark.parametrize(
    ("url", "missing", "advice"),
    [
        ("oci://a/b", "ocifs", "Install ocifs"),
        ("oci://a/b", "fsspec", r"cleanstop\[fsspec\]"),
        ("htps://a", "", "spell"),
    ],
)
async def test_the_error_says_what_to_install(tmp_path, monkeypatch, url, missing, advice):
    if missing:
        monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(SourceError, match=advice):
        await download(url, tmp_path / "a")


def test_a_manifest_from_a_server_cannot_reach_local_files_through_fsspec(tmp_path):
    files = {"list": f"local://{tmp_path.as_posix()}/a\n".encode()}
    with FlakyServer(files) as server, pytest.raises(ManifestError, match="may not name local://"):
        read_manifest(server.url("list"))
