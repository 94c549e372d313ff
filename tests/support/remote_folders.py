"""The tests that every server reached through fsspec must pass.

A subclass has a fixture `server` with `url` (login included, ending in a slash), `folder` (what it serves), `offsets`
(where each read of a file began), and `on_read`, which is called in the server with the offset of each block.
"""

import os
import threading
import traceback
from types import SimpleNamespace

import anyio
import pytest

from cleanstop import IngestError, Source, SourceError, download, ingest, retrying

from .cloud import folder_of
from .ingestion import QUICK, contents, noise, sha256
from .loops import on_every_loop
from .platforms import WINDOWS

PASSWORD, QUOTED_PASSWORD = "hush/@?1", "hush%2F%40%3F1"
BIG = noise(400_000)


def new_server(folder):
    folder_of(folder, {"big.bin": BIG})
    os.utime(folder / "big.bin", (1e9, 1e9))
    return SimpleNamespace(folder=folder, offsets=[], on_read=lambda offset: None, release=threading.Event())


def once_midway(server, action):
    def on_read(offset):
        if offset >= 200_000:
            server.on_read = lambda offset: None
            action()

    server.on_read = on_read


def cut():
    raise ConnectionResetError


class RemoteFolderTests:
    options = {}  # noqa: RUF012

    @pytest.fixture
    def via(self):
        return {"store_options": self.options, "retry": QUICK, "durable": False}

    async def test_a_folder_arrives_and_is_then_skipped(self, server, via, tmp_path):
        files = {"a b#1.txt": b"a", "empty": b"", "x/y/%41.bin": BIG, "logs/l": b"l"}
        folder_of(server.folder / "set", files)
        await ingest(server.url + "set/", tmp_path / "out", exclude="logs/", concurrency=2, **via)
        del files["logs/l"]
        assert contents(tmp_path / "out") == files
        server.offsets.clear()
        again = await ingest(server.url + "set/", tmp_path / "out", exclude="logs/", concurrency=1, **via)
        assert len(again.skipped) == 3
        assert server.offsets == [] or WINDOWS  # with no extended attribute to hold its tag, each file is opened

    @pytest.mark.skipif(WINDOWS, reason="it needs links, and a name with a question mark")
    async def test_links_are_followed_but_not_in_circles_and_globs_match(self, server, via, tmp_path):
        top = folder_of(server.folder / "set", {"x/a?.txt": b"a", "x/b.csv": b"b"})
        (top / "y").symlink_to("x")
        (top / "x" / "up").symlink_to("..")
        await ingest(server.url + "set/**/*.txt", tmp_path / "out", **via)
        assert contents(tmp_path / "out") == {"x/a?.txt": b"a", "y/a?.txt": b"a"}

    async def test_a_broken_transfer_resumes(self, server, via, tmp_path):
        once_midway(server, cut)
        result = await download(Source(server.url + "big.bin", checksum=sha256(BIG)), tmp_path / "out", **via)
        assert result.attempts == 2 and len(server.offsets) == 2 and server.offsets[1] > 0

    @pytest.mark.parametrize("breaks", [True, False])
    async def test_two_versions_are_never_joined(self, server, via, tmp_path, breaks):
        other = noise(len(BIG), 1)

        def change():
            with open(server.folder / "big.bin", "r+b") as file:
                file.write(other)
            if breaks:
                cut()

        once_midway(server, change)
        await download(server.url + "big.bin", tmp_path / "out", **via)
        assert (tmp_path / "out").read_bytes() == other

    @on_every_loop("asyncio", "trio")
    async def test_cancelling_does_not_wait_for_a_silent_server(self, server, via, tmp_path):
        silent, gave_up = threading.Event(), threading.Event()
        once_midway(server, lambda: (silent.set(), server.release.wait(20), gave_up.set()))
        async with anyio.create_task_group() as group:
            group.start_soon(lambda: ingest(server.url + "big.bin", tmp_path / "out", **via))
            await anyio.to_thread.run_sync(silent.wait, 20)
            group.cancel_scope.cancel()
        assert silent.is_set() and not gave_up.is_set() and not list(tmp_path.glob("out/*"))

    async def test_a_stall_is_noticed(self, server, via, tmp_path, sizes):
        sizes(stall_window=0.3)
        server.on_read = lambda offset: server.release.wait(20)
        with pytest.raises(SourceError, match="less than min_rate"):
            await download(server.url + "big.bin", tmp_path / "out", **via | {"retry": retrying(attempts=1)})

    async def test_the_login_may_be_in_store_options(self, server, via, tmp_path):
        via["store_options"] = self.options | {"username": "me", "password": PASSWORD, "timeout": "20"}
        await download(server.url.replace(f"me:{QUOTED_PASSWORD}@", "") + "big.bin", tmp_path / "out", **via)
        assert (tmp_path / "out").read_bytes() == BIG

    @pytest.mark.parametrize(
        ("password", "name", "cause"),
        [
            ("hush-wrong", "big.bin", "Authentication failed"),
            ("hush/not-quoted", "big.bin", "Percent-encode"),
            (QUOTED_PASSWORD, "absent", "is not there"),
            (QUOTED_PASSWORD, "absent/", "is not there"),
            (QUOTED_PASSWORD, "set", "end it with a slash"),
        ],
    )
    async def test_an_error_has_its_cause_and_no_password(self, server, via, tmp_path, password, name, cause):
        (server.folder / "set").mkdir()
        url = server.url.replace(QUOTED_PASSWORD, password) + name
        with pytest.raises(IngestError, match=cause) as caught:
            await ingest(url, tmp_path / "out", **via)
        assert "hush" not in "".join(traceback.format_exception(caught.value)) + repr(caught.value.report.failed)
        assert caught.value.report.failed[0].attempts <= 1
