import json
import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest
from support.platforms import WINDOWS, WINE

from cleanstop.testing import Fault

LARGE = 64 * 2**20
posix = pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send this signal to one process")
linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has files without a name")
windows = pytest.mark.skipif(not WINDOWS or WINE, reason="only Windows has Ctrl-Break, and Wine cannot send it")


@pytest.fixture
def midway(start, server):
    """Starts a fetch, and returns once a.csv is whole and a large file has stalled for good, partly written."""

    def midway(**options):
        server.put("large", bytes(LARGE), ranges=False)
        server.always("large", Fault(stall_after=LARGE * 3 // 4))
        process = start("fetch", server.url("a.csv"), server.url("large"), "-o", "out", "--json", **options)
        assert json.loads(process.stdout.readline())["status"] == "done"
        assert server.stalled.wait(60)
        return process

    return midway


@pytest.mark.parametrize(
    ("names", "status", "word"),
    [
        pytest.param(["SIGINT"], 130, "Interrupted", marks=posix),
        pytest.param(["SIGINT"] * 3, 130, "Interrupted", marks=posix),
        pytest.param(["SIGTERM"], 143, "Terminated", marks=posix),
        pytest.param(["SIGHUP"], 129, "Hung up", marks=posix),
        pytest.param(["CTRL_BREAK_EVENT"], 130, "Interrupted", marks=windows),
    ],
)
def test_a_signal_leaves_whole_files_only_and_says_so(midway, finish, tmp_path, names, status, word):
    process = midway()
    for name in names:
        process.send_signal(getattr(signal, name))
    done = finish(process)
    assert done.returncode == status
    assert done.stderr == f"{word}. Kept 1 whole file (5 B) in out, and nothing partial.\n"
    assert os.listdir(tmp_path / "out") == ["a.csv"]


@posix
def test_ctrl_c_held_down_until_the_exit_changes_nothing(midway, finish, tmp_path):
    process = midway()
    while process.poll() is None:
        process.send_signal(signal.SIGINT)
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.001)
    done = finish(process)
    assert (done.returncode, os.listdir(tmp_path / "out")) == (130, ["a.csv"])
    assert "Kept 1 whole file" in done.stderr


@linux
def test_sigkill_leaves_no_partial_file(midway, finish, tmp_path):
    process = midway()
    process.kill()
    assert finish(process).returncode == -signal.SIGKILL
    assert os.listdir(tmp_path / "out") == ["a.csv"]


@posix
def test_nohup_is_respected(midway, finish, server, tmp_path):
    process = midway(preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    process.send_signal(signal.SIGHUP)
    server.release()
    assert finish(process).returncode == 0
    assert (tmp_path / "out/large").stat().st_size == LARGE


@posix
def test_ctrl_c_ends_a_wait_for_the_list(start, finish, tmp_path):
    os.mkfifo(tmp_path / "list")
    process = start("fetch", "-i", "list")
    with open(tmp_path / "list", "w"):  # returns when the command has opened it
        process.send_signal(signal.SIGINT)
        done = finish(process)
    assert (done.returncode, done.stderr) == (130, "Interrupted.\n")


@posix
def test_a_full_pipe_does_not_hold_up_a_stop(start, finish, server):
    reader, writer = os.pipe()
    with open(reader, "rb"), open(writer, "wb"):
        os.set_blocking(writer, False)
        with suppress(BlockingIOError):
            while True:
                os.write(writer, bytes(4096))
        os.set_blocking(writer, True)
        process = start("fetch", "--json", server.url("missing"), stdout=writer)
        assert "404" in process.stderr.readline()  # its JSON line comes next
        process.terminate()
        assert finish(process).returncode == 143
