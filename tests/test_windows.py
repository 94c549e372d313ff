"""Paths, names and consoles as only Windows has them."""

import io
import os
import subprocess
import sys
import zipfile

import pytest
from support.ingestion import QUICK, contents, noise
from support.platforms import WINE, only_windows

from cleanstop import IngestError, Source, SpaceError, TempManager, atomic_dir, atomic_path, atomic_write, ingest, sweep
from cleanstop.testing import Fault

pytestmark = only_windows


@pytest.fixture
def deep(tmp_path, monkeypatch):
    """A folder with room for short names only. Wine knows no MAX_PATH, so the limit is put on here."""

    def limited(call):
        def checked(*args, **kwargs):
            for path in (os.fspath(arg) for arg in args if isinstance(arg, str | os.PathLike)):
                if len(path) >= 260 and not path.startswith("\\\\?\\"):
                    raise OSError(0, "The system cannot find the path specified", path, 3)
            return call(*args, **kwargs)

        return checked

    (folder := tmp_path / ("d" * (229 - len(str(tmp_path))))).mkdir()
    for name in ("open", "mkdir", "rename", "replace", "lstat", "listdir", "unlink", "rmdir"):
        monkeypatch.setattr(os, name, limited(getattr(os, name)))
    return folder


async def test_a_final_name_that_fits_max_path_is_enough(deep):
    async with atomic_write(deep / "a") as f:
        await f.write(b"a")
    async with atomic_path(deep / "b.pt") as path:
        path.write_bytes(b"b")
    for content in (b"old", b"new"):
        async with atomic_dir(deep / "c", overwrite=True) as folder:
            (folder / "d").write_bytes(content)
    assert contents(deep) == {"a": b"a", "b.pt": b"b", "c/d": b"new"}


async def test_an_archive_is_extracted_close_to_max_path(deep, server):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("sub/f", b"x")
    server.put("a.zip", data.getvalue())
    await ingest(server.url("a.zip"), deep, extract=True)
    assert contents(deep) == {"a/sub/f": b"x"}


@pytest.mark.parametrize("then", ["resumed", "swept"])
async def test_a_partial_is_kept_close_to_max_path(deep, server, then):
    server.put("f", noise(9000))
    server.always("f", Fault(cut_after=5000))
    options = {"keep_partial": True, "retry": QUICK.replace(attempts=1)}
    with pytest.raises(IngestError):
        await ingest(server.url("f"), deep, **options)
    assert len(os.listdir(deep)) == 2
    if then == "resumed":
        await ingest(server.url("f"), deep, **options)  # the rest is shorter than the cut
    else:
        await sweep(deep, partials=True)
    assert os.listdir(deep) == (["f"] if then == "resumed" else [])


async def test_a_quota_holds_however_the_path_is_spelled(tmp_path):
    async with TempManager(tmp_path, quota=1) as temps, temps.directory() as folder:
        for spelling in (rf"\\?\{folder}\a", str(folder / "a").upper()):
            with pytest.raises(SpaceError):
                async with atomic_write(spelling) as f:
                    await f.write(b"too much")


@pytest.mark.parametrize("spell", [str, lambda path: path.as_posix(), lambda path: path.as_uri()])
async def test_a_path_with_a_drive_letter_is_a_source(tmp_path, spell):
    (folder := tmp_path / "in put").mkdir()
    (folder / "sub").mkdir()
    (folder / "sub/a").write_bytes(b"1\n\x1a2\r\n")
    await ingest(spell(folder / "sub/a"), tmp_path / "one")
    await ingest("sub\\a", tmp_path / "based", base_url=str(folder))
    assert contents(tmp_path / "one") == {"a": b"1\n\x1a2\r\n"}
    assert contents(tmp_path / "based") == {"sub/a": b"1\n\x1a2\r\n"}


@pytest.mark.parametrize("name", ["ab:stream", "a?", "a*", "a|b", 'a"', "a.", "a ", "sub./a", "\U0001f600" * 128])
async def test_a_name_that_windows_forbids_is_refused_before_any_download(server, tmp_path, name):
    with pytest.raises(IngestError, match="cannot be saved as"):
        await ingest(Source(server.url("f"), name), tmp_path)
    assert (os.listdir(tmp_path), server.requests) == ([], [])


@pytest.mark.parametrize("names", [("a", "A"), ("Sub", "sub/a")])
async def test_names_that_windows_takes_for_one_collide(server, tmp_path, names):
    with pytest.raises(IngestError, match="need the name"):
        await ingest([Source(server.url(str(index)), name) for index, name in enumerate(names)], tmp_path)


def command(*arguments, **options):
    return subprocess.run(
        [sys.executable, *arguments], stdin=subprocess.DEVNULL, capture_output=True, timeout=120, **options
    )


def test_a_legacy_code_page_shows_escapes_for_what_it_lacks(tmp_path):
    (tmp_path / "a").write_bytes(b"x")
    env = {**os.environ, "PYTHONIOENCODING": "cp437"}
    done = command("-m", "cleanstop", "fetch", "a", "-o", "\u6570", cwd=tmp_path, env=env)
    assert (done.returncode, contents(tmp_path / "\u6570")) == (0, {"a": b"x"})
    assert b"\\u6570" in done.stdout + done.stderr


@pytest.mark.parametrize("name", ["CTRL_C_EVENT", "CTRL_BREAK_EVENT"])
def test_ctrl_c_and_ctrl_break_stop_the_command_and_leave_nothing(tmp_path, name):
    press = f"os.kill(0, signal.{name})"
    if WINE and name == "CTRL_BREAK_EVENT":  # its console cannot send this one
        press = "signal.raise_signal(signal.SIGBREAK)"
    script = f"""
import ctypes, os, runpy, signal, sys, threading
from cleanstop.testing import Fault, FlakyServer

kernel = ctypes.WinDLL("kernel32")
assert kernel.GetConsoleProcessList((ctypes.c_uint32 * 2)(), 2) == 1  # the key reaches all who share the console
kernel.SetConsoleCtrlHandler(None, False)  # a background job inherits an ignored Ctrl-C
with FlakyServer({{"f": bytes(2**23)}}) as server:
    server.always("f", Fault(stall_after=2**22))
    threading.Thread(target=lambda: server.stalled.wait() and {press}, daemon=True).start()
    sys.argv[1:] = ["fetch", server.url("f"), "-o", "out"]
    runpy.run_module("cleanstop", run_name="__main__")
"""
    done = command("-c", script, cwd=tmp_path, creationflags=subprocess.CREATE_NO_WINDOW)
    assert (done.returncode, contents(tmp_path)) == (130, {}), done.stderr
    # Wine's sockets now and then refuse the byte with which Python wakes the loop, and Python says so first.
    printed = done.stderr.rpartition(b"Windows Error 0x2733\r\n")[2] if WINE else done.stderr
    assert printed.startswith(b"Interrupted."), done.stderr
