import _thread
import inspect
import pickle
import signal
import subprocess
import sys
import threading
from urllib.parse import urlsplit

import pytest
from support import LOOPS, names_under, on_every_loop, open_files, open_sockets, run_on
from support.ingestion import contents, noise

import cleanstop
from cleanstop import IngestError, SpaceError, retrying, sync
from cleanstop.testing import Fault


@pytest.mark.parametrize("name", [name for name in sync.__all__ if name.islower()])
def test_each_takes_the_arguments_of_its_async_twin(name):
    def arguments(fn):
        return [(p.name, p.kind, p.default) for p in inspect.signature(fn).parameters.values()]

    assert arguments(getattr(sync, name)) == arguments(getattr(cleanstop, name, None) or getattr(cleanstop.hub, name))


def test_temp_files_are_ordinary_files(tmp_path):
    with sync.atomic_write(tmp_path / "a") as file:
        pickle.dump([1], file)
    assert file.committed
    with sync.atomic_write(tmp_path / "b", "w", newline="") as file, file:
        print("é", file=file)
    with sync.atomic_path(tmp_path / "c.pt") as path:
        path.write_bytes(b"c")
    with sync.atomic_dir(tmp_path / "d") as folder:
        (folder / "e").write_bytes(b"e")
    with sync.temp_dir(dir=tmp_path) as folder, sync.temp_file(dir=folder) as file:
        file.write(b"f")
        file.commit(tmp_path / "f")
    assert contents(tmp_path) == {"a": pickle.dumps([1]), "b": "é\n".encode(), "c.pt": b"c", "d/e": b"e", "f": b"f"}


@pytest.mark.parametrize("name", ["atomic_write", "atomic_path", "atomic_dir", "temp_file", "temp_dir"])
def test_ctrl_c_in_a_block_leaves_nothing(tmp_path, name):
    block = getattr(sync, name)(dir=tmp_path) if name.startswith("temp") else getattr(sync, name)(tmp_path / "f")
    with pytest.raises(KeyboardInterrupt), block as thing:
        if hasattr(thing, "write"):
            thing.write(noise(100_000))
        else:
            (thing / "f" if thing.is_dir() else thing).write_bytes(b"x")
        raise KeyboardInterrupt
    assert (names_under(tmp_path), open_files(tmp_path)) == ([], [])


def test_a_failed_write_that_is_caught_is_never_committed(tmp_path):
    with pytest.raises(OSError, match="incomplete"), sync.atomic_write(tmp_path / "f", max_bytes=10) as file:  # noqa: SIM117
        with pytest.raises(SpaceError):
            file.write(bytes(1_000_000))  # more than io buffers, which is 128 KiB from Python 3.14
    assert names_under(tmp_path) == []


def test_transfers_return_and_raise_as_the_async_ones_do(server, tmp_path):
    server.put("f", b"x")
    assert sync.download(server.url("f"), tmp_path / "g").size == 1
    with pytest.raises(IngestError, match="404"):
        sync.ingest(server.url("missing"), tmp_path)
    assert contents(tmp_path) == {"g": b"x"}


@on_every_loop
async def test_ingest_works_under_a_running_loop_and_takes_its_block(server, tmp_path):
    server.put("f", b"x")
    server.script("f", *[Fault(status=503)] * 6)
    async with retrying(attempts=7, wait=0):
        assert sync.ingest(server.url("f"), tmp_path).done[0].attempts == 7


@pytest.fixture
def stalling(server, tmp_path):
    """A download that has written part of its file when `server.stalled` is set."""
    server.put("f", noise(7_000_000))
    server.always("f", Fault(stall_after=6_000_000))
    yield lambda: sync.ingest(server.url("f"), tmp_path / "out")
    assert (names_under(tmp_path), open_files(tmp_path), open_sockets(urlsplit(server.url()).port)) == ([], [], [])


@pytest.mark.parametrize("loop_name", [None, *LOOPS])
def test_ctrl_c_in_ingest_leaves_no_partial_file(server, stalling, loop_name):
    def ingest():
        threading.Thread(target=lambda: server.stalled.wait(60) and _thread.interrupt_main(), daemon=True).start()
        stalling()

    async def main():
        ingest()

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            ingest() if loop_name is None else run_on(loop_name, main)
    finally:
        signal.signal(signal.SIGINT, previous)


def test_a_transfer_works_in_an_exit_hook(server, tmp_path):
    server.put("f", b"x")
    code = "import atexit, sys, cleanstop.sync; atexit.register(cleanstop.sync.ingest, *sys.argv[1:])"
    done = subprocess.run([sys.executable, "-c", code, server.url("f"), tmp_path], capture_output=True, text=True)
    assert (done.stderr, contents(tmp_path)) == ("", {"f": b"x"})
