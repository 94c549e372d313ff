"""What the command line explains or works out by itself."""

import gzip
import hashlib
import io
import json
import os
import sys
import zipfile

import pytest
from support.ingestion import contents, noise

from cleanstop.testing import Fault

PAGE = b"<!DOCTYPE html><html><a href='a.csv'>a.csv</a></html>"


@pytest.mark.parametrize("command", ["fetch", "upload"])
def test_help_has_every_option_under_a_short_heading(cli, command):
    sections = [part for part in cli(command, "--help").stdout.split("\n\n") if "\n  -" in part]
    assert len(sections) > 5
    assert all(part.count("\n  -") < 9 and not part.startswith("Options") for part in sections)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
@pytest.mark.parametrize("command", ["fetch", "upload"])
def test_a_narrow_bar_says_why_it_retries(start, server, tmp_path, command):
    import termios

    (tmp_path / "f").write_text("f")
    server.always("new", Fault(status=503))
    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 40))
    with open(screen, "rb", buffering=0) as reader:
        start(command, *(["f"] if command == "upload" else []), server.url("new"), stderr=terminal)
        os.close(terminal)
        shown = b""
        while b"retrying: HTTP 503" not in shown:
            chunk = reader.read(4096)
            assert chunk
            shown += chunk
    assert max(map(len, shown.decode(errors="ignore").split("\r"))) < 40


@pytest.mark.parametrize("name", ["f", "deep/f"])
def test_a_rerun_takes_up_a_kept_partial_untold(cli, server, tmp_path, name):
    server.put(name, noise(200_000))
    server.script(name, Fault(cut_after=70_000), Fault(status=503))
    fetch = ("fetch", server.url(name), "--keep-paths", "-o", "out", "--attempts", 1)
    cli(*fetch, "--keep-partial")
    assert "partial files of an earlier run stay" in cli(*fetch).stderr
    assert cli(*fetch).returncode == 0
    assert server.requests[-1].headers["range"] == "bytes=70000-"
    assert contents(tmp_path / "out") == {name: server.files[name]}


def test_a_rerun_that_was_not_told_starts_no_partial(cli, server, tmp_path):
    server.put("f", noise(200_000))
    server.script("f", Fault(cut_after=70_000))
    cli("fetch", server.url("f"), "--attempts", 1, "--keep-partial")
    server.put("f", noise(300_000))
    server.script("f", Fault(cut_after=70_000), Fault(cut_after=70_000), Fault(status=404))
    assert cli("fetch", server.url("f")).returncode == 1
    assert contents(tmp_path) == {}


def write_list(server, tmp_path, files):
    rows = ["url,sha256"]
    for name, content in files.items():
        server.put(name, content)
        rows.append(f"{server.url(name)},{hashlib.sha256(content).hexdigest()}")
    (tmp_path / "list").write_text("\n".join(rows))


def verified(cli):
    rows = map(json.loads, cli("verify", "-i", "list", "out", "--json").stdout.splitlines())
    return {row["path"]: row["status"] for row in rows}


@pytest.mark.parametrize(
    ("flags", "made"),
    [
        ("--decompress --extract", ["c", "d"]),
        ("--compress xz --decompress", ["c.xz", "d.zip.xz"]),
        ("--keep-paths --extract", ["v1/x/c.gz", "v1/y/d"]),
        ("--base-url {}v1/ --decompress", ["x/c", "y/d.zip"]),
    ],
)
def test_verify_needs_none_of_the_flags_of_the_fetch(cli, server, tmp_path, flags, made):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as members:
        members.writestr("inner", "z")
    write_list(server, tmp_path, {"v1/x/c.gz": gzip.compress(b"c"), "v1/y/d.zip": archive.getvalue()})
    cli("fetch", "-i", "list", "-o", "out", *flags.format(server.url()).split())
    assert verified(cli) == dict.fromkeys(made, "ok")
    last = tmp_path / "out" / made[1]
    (last / "inner" if last.is_dir() else last).write_text("x")
    assert verified(cli) == {made[0]: "ok", made[1]: "wrong"}


def test_verify_does_not_take_a_namesake_for_a_missing_file(cli, server, tmp_path):
    write_list(server, tmp_path, {"v1/same": b"s", "v1/x/same": b"s", "v1/x/other": b"o"})
    cli("fetch", "-i", "list", "-o", "out", "--base-url", server.url("v1/"))
    (tmp_path / "out/x/same").unlink()
    assert verified(cli) == {"same": "ok", "x/same": "missing", "x/other": "ok"}


@pytest.mark.parametrize("command", ["fetch", "ls"])
def test_an_http_folder_or_glob_says_that_it_cannot_be_listed(cli, server, command):
    server.put("set/", PAGE)
    server.always("set", Fault(redirect=server.url("set/")))
    many = [server.url() + end for end in ("set/", "set", "none/", "*.csv", "part-?.csv", "[ab].csv")]
    others = [server.url() + end for end in ("typo.csv", "export?name=a.csv")]
    done = cli(command, *many, *others, *(["--keep-going"] if command == "fetch" else []))
    errors = [line for line in done.stderr.splitlines() if line.startswith("error:")]
    assert (done.returncode, len(errors)) == (1, 8)
    refused_by_name = command == "fetch" and sys.platform == "win32"  # no file there can be called *.csv
    assert sum("cannot be listed" in line for line in errors) == len(many) - refused_by_name


@pytest.mark.parametrize(("name", "end"), [("export/", "export/"), ("a*.csv", "a*.csv"), ("a.csv", "a.csv?v1.2")])
def test_a_real_file_that_looks_like_many_is_taken(cli, server, tmp_path, name, end):
    server.put(name, b"real")
    assert cli("ls", server.url() + end).stdout.split()[0] == "4"
    assert cli("fetch", server.url() + end, "-O", "saved").returncode == 0
    assert contents(tmp_path) == {"saved": b"real"}
