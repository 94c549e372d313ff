import gzip
import hashlib
import io
import json
import zipfile

import pytest
from support.ingestion import contents


def recorded(path):
    return {row["path"]: (row["size"], row["sha256"]) for row in map(json.loads, path.read_text().splitlines()[1:])}


def served(server):
    return {name: (len(data), hashlib.sha256(data).hexdigest()) for name, data in server.files.items()}


def md5sums(server, path):
    path.write_text("".join(f"{hashlib.md5(data).hexdigest()}  {name}\n" for name, data in server.files.items()))


@pytest.fixture
def packed(server):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as members:
        members.writestr("inner", "z")
    server.put("c.gz", gzip.compress(b"c"))
    server.put("d.zip", archive.getvalue())
    return [*map(server.url, server.files), "--decompress", "--extract", "-o", "out"]


@pytest.mark.parametrize(("line", "cause"), [("htps://example.com/x", "not supported"), ("b.csv", "--base-url")])
def test_a_bad_line_stops_everything_before_any_download(cli, server, tmp_path, line, cause):
    (tmp_path / "list").write_text(f"{server.url('a.csv')}\n{line}\n")
    done = cli("fetch", "-i", "list")
    assert (done.returncode, len(server.requests)) == (2, 0)
    assert "list, line 2: " in done.stderr and cause in done.stderr


def test_a_dry_run_lists_names_and_touches_nothing(cli, server, tmp_path):
    done = cli("fetch", server.url() + "s{1..2}.gz?key=hunter2", "--decompress", "--dry-run", "--write-manifest", "m")
    assert done.stdout.splitlines() == [f"s{n} <- {server.url()}s{n}.gz?key=***" for n in (1, 2)]
    assert (done.returncode, len(server.requests), list(tmp_path.iterdir())) == (0, 0, [])


@pytest.mark.parametrize("flags", [[], ["--json"], ["--base-url", "http://127.0.0.1:1/"]])
def test_a_dry_run_of_a_manifest_is_that_of_its_lines(cli, tmp_path, flags):
    urls = [f"http://127.0.0.1:1/d/{name}" for name in ("a", "b%20c", "d?key=hunter2", 0, *range(1001))]
    (tmp_path / "list").write_text("\n".join(urls))
    (tmp_path / "rest").write_text("\n".join(urls[1:]))
    listed = cli("fetch", "-i", "list", "--dry-run", "-o", "out", *flags)
    given = cli("fetch", urls[0], "-i", "rest", "--dry-run", "-o", "out", *flags)
    assert (listed.returncode, listed.stdout, listed.stderr) == (0, given.stdout, given.stderr)
    assert len(listed.stdout.splitlines()) == 1004 and "hunter2" not in listed.stdout


def test_a_dry_run_fails_on_what_a_run_would_refuse(cli, server):
    done = cli("fetch", server.url("x/a"), server.url("y/a"), "absent", "--dry-run", "--json")
    assert [json.loads(line)["status"] for line in done.stdout.splitlines()] == ["planned", "failed", "failed"]
    assert done.returncode == 1


def test_a_written_manifest_repeats_the_fetch_or_fails(cli, server, tmp_path):
    server.put("deep/c {1..2}%", b"c")
    md5sums(server, tmp_path / "sums")
    assert cli("fetch", "-i", "sums", "--base-url", server.url(), "-o", "1", "--write-manifest", "lock").returncode == 0
    assert recorded(tmp_path / "lock") == served(server)
    assert cli("fetch", "-i", "lock", "-o", "2").returncode == 0
    assert contents(tmp_path / "2") == server.files
    server.put("a.csv", b"id\n9\n")
    assert cli("fetch", "-i", "lock", "-o", "3", "--attempts", 1).returncode == 1


def test_skipped_files_are_recorded_with_their_sources_bytes(cli, server, tmp_path, packed):
    assert cli("fetch", *packed, "--write-manifest", "first").returncode == 0
    assert "4 already there" in cli("fetch", *packed, "--write-manifest", "second").stderr
    (tmp_path / "out/a.csv").write_text("edited")
    cli("fetch", *packed, "--if-exists", "skip", "--write-manifest", "third")
    assert [recorded(tmp_path / name) for name in ("first", "second", "third")] == [served(server)] * 3


def test_a_run_with_a_failure_leaves_the_old_manifest(cli, server, tmp_path):
    (tmp_path / "lock").write_text("old")
    done = cli("fetch", server.url("a.csv"), server.url("missing"), "--keep-going", "--write-manifest", "lock")
    assert (done.returncode, (tmp_path / "lock").read_text()) == (1, "old")
    assert "lock was not written" in done.stderr


def test_verify_says_what_it_cannot_check(cli, packed):
    cli("fetch", *packed, "--write-manifest", "lock")
    done = cli("verify", "-i", "lock", "out")
    assert (done.returncode, done.stderr) == (0, "Verified 2 of 4 files in out, 2 unchecked.\n")
    assert "c: it was decompressed" in done.stdout and "d: it was extracted" in done.stdout


def test_verify_finds_changed_and_missing_files(cli, server, tmp_path):
    server.put("deep/c", b"c")
    md5sums(server, tmp_path / "sums")
    cli("fetch", "-i", "sums", "--base-url", server.url(), "-o", "out")
    (tmp_path / "out/a.csv").write_bytes(b"id\n9\n")
    (tmp_path / "out/b.csv").unlink()
    done = cli("verify", "-i", "sums", "out", "--json")
    found = {row["path"]: row["status"] for row in map(json.loads, done.stdout.splitlines())}
    assert (done.returncode, found) == (1, {"a.csv": "wrong", "b.csv": "missing", "deep/c": "ok"})


@pytest.mark.parametrize("extra", [[], ["--keep-going"]])
def test_all_or_nothing_says_that_nothing_was_kept(cli, server, tmp_path, extra):
    done = cli("fetch", server.url("a.csv"), server.url("missing"), "-j", 1, "--all-or-nothing", "-o", "out", *extra)
    assert (done.returncode, list(tmp_path.iterdir())) == (1, [])
    assert done.stderr.endswith("Nothing was kept, and out is as it was.\n")


def test_all_or_nothing_explains_a_folder_in_the_way(cli, server):
    arguments = ("fetch", server.url("a.csv"), "--all-or-nothing", "-o", "out", "--segments", 2, "--max-rate", "1MB")
    assert cli(*arguments).returncode == 0
    done = cli(*arguments)
    assert done.returncode == 1 and "--if-exists overwrite" in done.stderr


def test_keep_partial_does_not_claim_that_nothing_partial_stays(cli, server):
    done = cli("fetch", server.url("a.csv"), server.url("missing"), "-j", 1, "--keep-partial")
    assert done.stderr.endswith("Any partial files stay, for the same command to resume.\n")


def test_an_ordinary_fetch_loads_nothing_that_it_does_not_use(cli, server, tmp_path):
    (tmp_path / "list").write_text(server.url("a.csv"))
    done = cli("fetch", "-q", "-i", "list", env={"PYTHONPROFILEIMPORTTIME": "1"})
    loaded = [line.rpartition("|")[2].strip() for line in done.stderr.splitlines()]
    unused = (
        "tqdm",
        "botocore",
        ".archives",
        ".buckets.store",
        ".documents",
        ".stored",
        ".pipeline",
        ".upload",
        "._temp",
    )
    assert (done.returncode, "click" in loaded) == (0, True)
    assert [name for name in loaded if any(part in name for part in unused)] == []
