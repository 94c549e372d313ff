import hashlib
import json
import math
import os
import subprocess
import sys

import pytest

from cleanstop.testing import Fault


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def records(done):
    return sorted(map(json.loads, done.stdout.splitlines()), key=lambda record: record["source"])


def test_urls_are_fetched_with_only_a_summary_off_a_terminal(cli, server, tmp_path):
    done = cli("fetch", server.url("a.csv"), server.url("b.csv"), "-o", "out", "-j", 1)
    assert (done.returncode, done.stdout) == (0, "")
    assert contents(tmp_path / "out") == server.files
    [summary] = done.stderr.splitlines()
    assert summary.startswith("Fetched 2 files (12 B) into out")


def test_a_second_run_skips_what_is_there(cli, server):
    cli("fetch", server.url("a.csv"))
    assert "1 already there" in cli("fetch", server.url("a.csv")).stderr


def test_a_list_may_have_a_bom_comments_and_relative_sources(cli, server, tmp_path):
    server.put("deep/c.csv", b"c")
    (tmp_path / "list").write_bytes(b"\xef\xbb\xbfa.csv\r\n\r\n# note\r\n deep/c.csv \r\n")
    assert cli("fetch", "b.csv", "-i", "list", "--base-url", server.url(), "-o", "out").returncode == 0
    assert contents(tmp_path / "out") == server.files


def test_a_list_may_come_from_stdin(start, finish, server, tmp_path):
    assert finish(start("fetch", "-i", "-", stdin=subprocess.PIPE), server.url("a.csv")).returncode == 0
    assert list(contents(tmp_path)) == ["a.csv"]


def test_a_local_folder_is_copied(cli, tmp_path):
    (tmp_path / "in/deep").mkdir(parents=True)
    (tmp_path / "in/deep/x").write_bytes(b"x")
    assert cli("fetch", "in", "-o", "out").returncode == 0
    assert contents(tmp_path / "out") == {"deep/x": b"x"}


def test_json_has_a_line_for_each_file_and_keep_going_passes_a_failure(cli, server):
    done = cli("fetch", server.url("missing"), server.url("a.csv"), "--keep-going", "--json", "-j", 1)
    good, bad = records(done)
    assert done.returncode == 1
    assert list(good) == ["source", "path", "status", "size", "checksum", "attempts", "error"]
    assert (good["source"], good["status"], good["size"], good["error"]) == (server.url("a.csv"), "done", 5, None)
    assert bad["status"] == "failed" and "404" in bad["error"]
    assert "1 failed" in done.stderr


def test_the_first_failure_stops_the_run_and_is_told_once(cli, server, tmp_path):
    done = cli("fetch", server.url("missing"), server.url("a.csv"), "--json", "-j", 1)
    assert done.returncode == 1
    assert [record["status"] for record in records(done)] == ["failed"]
    assert done.stderr.count(server.url("missing")) == 1 and "--keep-going" in done.stderr
    assert contents(tmp_path) == {}


def test_secrets_in_a_url_are_never_printed(cli, server):
    server.script("missing", Fault(status=503))
    url = server.url("missing").replace("//", "//me:hunter2@") + "?token=hunter2"
    done = cli("fetch", url, "--json", "-v")
    assert "404" in done.stderr
    assert "hunter2" not in done.stdout + done.stderr


def test_headers_are_sent(cli, server):
    cli("fetch", server.url("a.csv"), "-H", "X-Key:  a:b ", "-H", "X-Tag: 1", "-H", "x-tag: 2")
    assert server.requests[0].headers.items() >= {"x-key": "a:b", "x-tag": "1, 2"}.items()


@pytest.mark.parametrize(("content", "status", "left"), [(b"id\n1\n", 0, ["a.csv"]), (b"other", 1, [])])
def test_a_file_is_kept_only_if_its_checksum_matches(cli, server, tmp_path, content, status, left):
    done = cli("fetch", server.url("a.csv"), "--checksum", f"sha256:{hashlib.sha256(content).hexdigest()}")
    assert (done.returncode, list(contents(tmp_path))) == (status, left)


def test_attempts_bounds_the_requests(cli, server):
    server.always("a.csv", Fault(status=503))
    done = cli("fetch", server.url("a.csv"), "--attempts", 2)
    assert (done.returncode, len(server.requests)) == (1, 2)
    assert "503" in done.stderr


def test_timeout_ends_a_file_that_stalls(cli, server):
    server.always("a.csv", Fault(delay=math.inf))
    done = cli("fetch", server.url("a.csv"), "--timeout", 0.3)
    assert done.returncode == 1
    assert "--timeout 0.3" in done.stderr


@pytest.mark.parametrize(
    ("how", "status", "content"), [("skip", 0, b"old"), ("error", 1, b"old"), ("overwrite", 0, b"id\n1\n")]
)
def test_if_exists_decides_about_a_file_that_is_there(cli, server, tmp_path, how, status, content):
    (tmp_path / "a.csv").write_bytes(b"old")
    assert cli("fetch", server.url("a.csv"), "--if-exists", how).returncode == status
    assert contents(tmp_path) == {"a.csv": content}


@pytest.mark.parametrize(
    ("flag", "size", "word"),
    [("--quota", "3", "quota"), ("--max-bytes", "3", "Raise --max-bytes"), ("--min-free", "1EB", "lower --min-free")],
)
def test_a_limit_on_space_fails_the_file(cli, server, tmp_path, flag, size, word):
    done = cli("fetch", server.url("a.csv"), flag, size)
    assert (done.returncode, contents(tmp_path)) == (1, {})
    assert word in done.stderr


def test_quiet_prints_only_errors(cli, server):
    server.script("a.csv", Fault(status=503))
    assert cli("fetch", "-q", server.url("a.csv")).stderr == ""
    [line] = cli("fetch", "-q", server.url("missing")).stderr.splitlines()
    assert line.startswith("error: ")


def test_verbose_prints_each_retry_and_file(cli, server):
    server.script("a.csv", Fault(status=503))
    retry, file, summary = cli("fetch", "-v", server.url("a.csv")).stderr.splitlines()
    assert "503" in retry and file.startswith("done: ") and summary.endswith(", 1 retry.")


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        ([], "nothing to fetch"),
        ([""], "empty"),
        (["x", "-j", "0"], "--jobs"),
        (["x", "--timeout", "nan"], "--timeout"),
        (["x", "--quota", "lots"], "--quota"),
        (["x", "-H", "no colon"], "Name: value"),
        (["x", "--checksum", "sha256:zz"], "checksum"),
        (["x", "y", "--checksum", "0" * 64], "one file"),
        (["x", "-q", "-v"], "not both"),
        (["-i", "absent"], "cannot read absent"),
        (["-i", "latin"], "latin, line 1: it is not UTF-8"),
        (["x", "--keep-partial", "--all-or-nothing"], "not both"),
        (["x", "--segments", "0"], "--segments"),
        (["x", "--max-rate", "0"], "--max-rate"),
        (["x", "--write-manifest", "absent/lock"], "no folder absent"),
        (["x{1..10000001}"], "10,000,000"),
        (["x{1..2}", "--checksum", "0" * 64], "one file"),
    ],
)
def test_wrong_usage_exits_with_2_and_names_the_cause(cli, tmp_path, arguments, told):
    (tmp_path / "latin").write_text("café", encoding="latin-1")
    done = cli("fetch", *arguments)
    assert done.returncode == 2
    assert told in done.stderr


def test_a_folder_that_cannot_be_made_is_named(cli, server, tmp_path):
    (tmp_path / "taken").touch()
    done = cli("fetch", server.url("a.csv"), "-o", "taken/out")
    assert done.returncode == 1
    assert "taken/out" in done.stderr and "-o" in done.stderr


def test_a_console_that_is_not_utf8_gets_escapes(cli, server):
    server.put("猫.csv", b"cat")
    done = cli("fetch", "-v", "--json", server.url("猫.csv"), env={"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0
    assert r"\u732b.csv" in done.stderr and records(done)[0]["path"].endswith("猫.csv")


@pytest.fixture
def broken_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


def test_a_broken_stdout_stops_the_run(cli, server, tmp_path, broken_pipe):
    server.always("b.csv", Fault(stall_after=2))
    done = cli("fetch", "--json", server.url("a.csv"), server.url("b.csv"), stdout=broken_pipe)
    assert (done.returncode, list(contents(tmp_path))) == (1, ["a.csv"])
    assert "standard output" in done.stderr and "Kept 1 whole file" in done.stderr


def test_a_broken_stderr_does_not_stop_the_run(cli, server, tmp_path, broken_pipe):
    assert cli("fetch", "-v", server.url("a.csv"), server.url("b.csv"), stderr=broken_pipe).returncode == 0
    assert contents(tmp_path) == server.files


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
@pytest.mark.slow
def test_a_terminal_gets_a_bar(start, finish, server):
    import termios

    server.put("big", bytes(4 * 2**20))
    server.script("big", Fault(status=503), Fault(stall_after=2 * 2**20, rate=2**22))
    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    with open(screen, "rb", buffering=0) as reader:
        process = start("fetch", server.url("a.csv"), server.url("big"), stderr=terminal)
        os.close(terminal)
        shown = b""
        while not any(all(part in frame for part in BAR) for frame in shown.split(b"\r")):
            shown += reader.read(4096)
        server.release()
        while b"Fetched 2 files" not in shown:
            shown += reader.read(4096)
        assert finish(process).returncode == 0


BAR = (b"%|", b"1/2 files", b"/4.0 MiB", b"/s", b" left", b"1 retry")
