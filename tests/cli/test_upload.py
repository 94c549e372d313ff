import json
import sys

import pytest
from support.ingestion import contents

from cleanstop.testing import Fault


@pytest.fixture(autouse=True)
def checkpoint(tmp_path):
    (tmp_path / "ckpt").mkdir()
    (tmp_path / "ckpt/x").write_bytes(b"xx")
    (tmp_path / "ckpt/y").write_bytes(b"y")


def test_a_folder_goes_up_with_its_marker_last(cli, server):
    done = cli("upload", "ckpt", server.url("up/"), "--marker", "DONE", "--json", "-H", "X-A: b", "--engine", "httpx")
    assert done.returncode == 0
    assert [json.loads(line)["status"] for line in done.stdout.splitlines()] == ["done", "done"]
    assert done.stderr.startswith("Sent 2 files (3 B)")
    assert (server.files["up/x"], server.files["up/y"]) == (b"xx", b"y")
    assert [request.name for request in server.requests if request.method == "PUT"][-1] == "up/DONE"
    assert {request.headers["x-a"] for request in server.requests} == {"b"}


def test_a_rerun_sends_only_what_is_missing(cli, tmp_path):
    assert cli("upload", "ckpt/x", "copy/", "-q").stderr == ""
    assert "1 already there" in cli("upload", "ckpt", "copy").stderr
    assert contents(tmp_path / "copy") == contents(tmp_path / "ckpt")


def test_a_failure_keeps_the_marker_back(cli, server):
    server.always("up/x", Fault(status=503))
    done = cli("upload", "ckpt", server.url("up/"), "--marker", "DONE", "--keep-going", "--attempts", 1)
    assert (done.returncode, "up/y" in server.files, "up/DONE" in server.files) == (1, True, False)
    assert done.stderr.endswith("1 failed. DONE was not written.\n")


def test_a_signed_url_is_not_printed(cli, server):
    done = cli("upload", "ckpt/x", server.url("x") + "?sig=secret", "-v")
    assert (done.returncode, "secret" in done.stderr) == (0, False)


def test_a_missing_path_fails(cli):
    done = cli("upload", "nothing", "copy")
    assert (done.returncode, "nothing is not there" in done.stderr) == (1, True)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM")
def test_a_signal_stops_it(start, finish, server, pytestconfig):
    if not pytestconfig.getoption("full"):
        pytest.skip("it waits 10 s for the answer: run with --full")
    server.always("x", Fault(status=503, delay=600))
    process = start("upload", "ckpt/x", server.url("x"))
    while not server.requests and process.poll() is None:
        server.stalled.wait(0.02)
    process.terminate()
    assert (finish(process).returncode, "x" in server.files) == (143, False)


@pytest.mark.parametrize(
    "arguments", [["ckpt"], ["ckpt", ""], ["ckpt", "to", "-q", "-v"], ["ckpt", "to", "--marker", "../x"]]
)
def test_wrong_usage(cli, arguments):
    assert cli("upload", *arguments).returncode == 2


@pytest.mark.slow
def test_delete_removes_what_the_source_lacks_and_a_marker_limits_a_fetch(cli, tmp_path):
    (tmp_path / "copy").mkdir()
    (tmp_path / "copy/stale").write_bytes(b"old")
    assert "stale" in cli("upload", "ckpt", "copy", "--delete", "--dry-run").stdout
    assert contents(tmp_path / "copy") == {"stale": b"old"}
    assert cli("fetch", "copy", "--marker", "DONE", "-o", "back").returncode == 1
    assert cli("upload", "ckpt", "copy", "--delete", "--marker", "DONE").returncode == 0
    assert sorted(contents(tmp_path / "copy")) == ["DONE", "x", "y"]
    (tmp_path / "copy/unlisted").write_bytes(b"z")
    assert cli("fetch", "copy", "--marker", "DONE", "-o", "back").returncode == 0
    assert contents(tmp_path / "back") == {"x": b"xx", "y": b"y"}
