"""What a run says when it is cut short, in a log and in a notebook."""

import asyncio
import shutil
import subprocess
import sys

import anyio
import pytest

from cleanstop import CleanstopError, Source, ingest


async def some_bytes(offset):
    yield b"abc"


async def test_a_run_whose_destination_was_deleted_is_not_complete(tmp_path):
    first_is_in = anyio.Event()

    async def sources():
        yield Source.from_stream(some_bytes, "a")
        await first_is_in.wait()
        await anyio.to_thread.run_sync(shutil.rmtree, tmp_path / "out")
        yield Source.from_stream(some_bytes, "b")

    with pytest.raises(CleanstopError, match=r"1 of the 2 files.*Run it again"):
        await ingest(sources(), tmp_path / "out", on_event=lambda event: event.result and first_is_in.set())


def test_a_log_gets_whole_lines(tmp_path, monkeypatch):
    log = tmp_path / "log"

    async def until_logged(offset):
        while not log.stat().st_size:
            await anyio.sleep(0.01)
        yield b"abc"

    with log.open("w") as stream, monkeypatch.context() as patch:
        patch.setattr("cleanstop._transfer.bar._FIRST_LINE", 0.01)
        patch.setattr(sys, "stderr", stream)
        asyncio.run(ingest([Source.from_stream(until_logged, "a")], tmp_path / "out", progress=True))
    text = log.read_bytes().decode().replace("\r\n", "\n")
    assert text.startswith("Progress after") and text.endswith("\n") and "\r" not in text


NOTEBOOK = """
import _thread, asyncio
from IPython.core.interactiveshell import InteractiveShell
import cleanstop, cleanstop.sync
from cleanstop.testing import Fault, FlakyServer

with FlakyServer({"a": b"abc", "b": b"abc"}) as server:
    server.always("b", Fault(stall_after=1))
    urls = [server.url("a"), server.url("b")]
    shell = InteractiveShell.instance(user_ns=globals().copy(), colors="nocolor")
    for cell in [
        "await cleanstop.ingest(server.url('absent'), 'out')",
        "cleanstop.sync.download(server.url('absent'), 'out/x')",
        "cleanstop.sync.ingest(urls, 'one', on_event=lambda e: e.result and _thread.interrupt_main())",
        "t = asyncio.current_task(); await cleanstop.ingest(urls, 'two', on_event=lambda e: e.result and t.cancel())",
    ]:
        shell.run_cell(cell)
        print("=====")
"""


def test_ipython_prints_a_screen_and_says_what_was_kept(tmp_path, monkeypatch):
    pytest.importorskip("IPython")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    done = subprocess.run([sys.executable, "-c", NOTEBOOK], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    cells = done.stdout.split("=====")[:-1]
    print(done.stdout, done.stderr)
    for cell, says in zip(cells, ["404", "404", "Kept 1 whole file", "Kept 1 whole file"], strict=True):
        assert says in cell and len(cell.splitlines()) < 15
