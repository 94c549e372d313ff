import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from contextlib import suppress

import anyio
import pytest
from support import names_under, on_every_loop
from support.platforms import WINDOWS

from cleanstop import ProcessError, SpaceError, run_in_process, run_in_thread, sync

# Both processes connect to the test, which sees the end of each as the end of its connection.
STUBBORN = """
import re, signal, socket, subprocess, sys, tempfile
from cleanstop import sync
signal.signal(signal.SIGTERM, signal.SIG_IGN)
connect = f"import socket, time; held = socket.create_connection(('127.0.0.1', {port}))"
tempfile.mkstemp()
with sync.atomic_dir(dest):
    subprocess.Popen([sys.executable, "-c", connect + "; time.sleep(300)"], start_new_session=sys.platform == "linux")
    exec(connect)
    re.match("(a*)*b", "a" * 60)  # never lets go of the GIL
"""


@pytest.fixture(autouse=True)
def temp(tmp_path, monkeypatch):
    (folder := tmp_path / "temp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(100)
        yield listener


def assert_ended(connections, within):
    for connection in connections:
        with connection, suppress(ConnectionResetError):
            connection.settimeout(within)
            assert connection.recv(1) == b""


def test_a_result_comes_back_in_the_callers_own_class(temp):
    class Point:
        def where(self):
            return os.getpid()

    async def make(a, *, fn):
        return Point(), Point().where(), a + fn

    method = Point.where
    point, pid, total = sync.run_in_process(make, bytes(2**20), fn=b"x")
    assert (type(point), Point.where, len(total), names_under(temp)) == (Point, method, 2**20 + 1, [])
    assert pid != os.getpid()


def test_an_error_comes_back_with_its_cause_and_traceback():
    class Refused(OSError):
        def __init__(self, *, status):
            super().__init__(f"status {status}")
            self.status = status

    def deep_inside():
        raise Refused(status=429) from KeyError("k")

    with pytest.raises(Refused, match=r"^status 429$") as caught:
        sync.run_in_process(deep_inside)
    assert (caught.value.status, type(caught.value.__cause__)) == (429, KeyError)
    assert "in deep_inside" in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("call", "message", "returncode"),
    [
        ((os._exit, 3), "exited with status 3", 3),
        ((lambda: threading.Lock(),), "returned a value that cannot be pickled", None),
        ((exec, "import _thread; raise KeyError(_thread.allocate_lock())", {}), "cannot be pickled .KeyError", None),
        *([] if WINDOWS else [((signal.raise_signal, signal.SIGKILL), "killed by SIGKILL", -9)]),
    ],
)
def test_a_process_without_an_outcome_is_a_clear_error(call, message, returncode, temp):
    with pytest.raises(ProcessError, match=message) as caught:
        sync.run_in_process(*call)
    assert (caught.value.returncode, names_under(temp)) == (returncode, [])


@pytest.mark.parametrize(("call", "message"), [((print, threading.Lock()), "cannot be pickled"), ((1,), "a function")])
def test_a_call_that_cannot_be_sent_is_refused(call, message, temp):
    with pytest.raises(TypeError, match=message):
        sync.run_in_process(*call)
    assert names_under(temp) == []


@on_every_loop("asyncio", "trio")
async def test_cancelling_ends_the_processes_and_removes_their_temp_files(tmp_path, listener):
    names = {"port": listener.getsockname()[1], "dest": tmp_path / "dest"}
    async with anyio.create_task_group() as group:
        group.start_soon(run_in_process, exec, STUBBORN, names)
        connections = [(await run_in_thread(listener.accept))[0] for _ in range(2)]
        assert len(await run_in_thread(os.listdir, tmp_path)) == 2
        group.cancel_scope.cancel()
    await run_in_thread(assert_ended, connections, 5 if WINDOWS else 0)
    assert await run_in_thread(names_under, tmp_path) == ["temp"]


def test_the_processes_do_not_outlive_a_killed_parent(tmp_path, listener, temp):
    names = {"port": listener.getsockname()[1], "dest": str(tmp_path / "dest")}
    script = f"from cleanstop import sync; sync.run_in_process(exec, {STUBBORN!r}, {names!r})"
    with subprocess.Popen([sys.executable, "-c", script]) as parent:
        try:
            connections = [listener.accept()[0] for _ in range(2)]
        finally:
            parent.kill()
    assert_ended(connections, 60)
    deadline = time.monotonic() + 60
    while not WINDOWS and os.listdir(temp):
        assert time.monotonic() < deadline
        time.sleep(0.01)


SCRIPT = """
import cleanstop, nearby
class Odd(Exception): pass
def check(n):
    raise Odd(n * nearby.FACTOR)
try:
    cleanstop.sync.run_in_process(check, 3)
except Odd as error:
    print(error)
"""


@pytest.mark.parametrize("how", [["main.py"], ["-m", "main"], ["-c", SCRIPT]], ids=["script", "module", "no file"])
def test_a_function_of_the_main_module_needs_no_guard(tmp_path, how):
    (tmp_path / "main.py").write_text(SCRIPT)
    (tmp_path / "nearby.py").write_text("FACTOR = 7")
    done = subprocess.run([sys.executable, *how], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("21\n", "")


@pytest.mark.slow
async def test_a_leftover_thread_or_child_does_not_hold_the_outcome_back(capfd):
    def leaves_process():
        import multiprocessing

        multiprocessing.Process(target=time.sleep, args=[300]).start()
        print("said before the end")
        return "result"

    def leaves_thread(error):
        threading.Thread(target=time.sleep, args=[300]).start()
        raise error

    async def returns():
        assert await run_in_process(leaves_process) == "result"

    async def raises(error, expected, match):
        with pytest.raises(expected, match=match):
            await run_in_process(leaves_thread, error)

    with anyio.fail_after(60):
        async with anyio.create_task_group() as group:
            group.start_soon(returns)
            group.start_soon(raises, KeyError("own"), KeyError, "own")
            group.start_soon(raises, SystemExit(3), ProcessError, "status 3")
    assert "said before the end" in capfd.readouterr().out


def test_arguments_and_results_keep_to_the_disks_floor(small_disk, monkeypatch):
    disk = small_disk(8 << 20)
    monkeypatch.setattr(tempfile, "tempdir", str(disk))
    nearly_all = (8 << 20) - (200 << 10)  # it would fit, but not above the floor

    def fill_disk():
        with suppress(OSError), open(disk / "filler", "wb") as file:
            file.write(bytes(9 << 20))

    assert len(sync.run_in_process(bytes, 2 << 20)) == 2 << 20
    for what, *call in [("arguments", len, bytes(nearly_all)), ("outcome", bytes, nearly_all), ("outcome", fill_disk)]:
        with pytest.raises(SpaceError, match=f"pass the {what}"):
            sync.run_in_process(*call)
    assert os.listdir(disk) == ["filler"]
