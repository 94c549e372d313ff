import gzip
import hashlib
import io
import json
import shutil
import zipfile

import pytest
from support.ingestion import contents

from cleanstop.testing import Fault, FlakyServer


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


def statuses(done):
    return {row["path"]: row["status"] for row in map(json.loads, done.stdout.splitlines())}


def test_a_written_manifest_verifies_a_copy_of_what_was_unpacked(cli, packed, tmp_path):
    cli("fetch", *packed, "--write-manifest", "lock")
    shutil.copytree(tmp_path / "out", tmp_path / "copy", copy_function=shutil.copyfile)  # without the records
    (tmp_path / "copy/d/.cleanstop-replaced").mkdir()
    (tmp_path / "copy/d/.cleanstop-replaced/inner").write_text("mine")
    done = cli("verify", "-i", "lock", "copy")
    assert (done.returncode, done.stderr) == (0, "Verified 4 of 4 files in copy.\n")
    (tmp_path / "copy/c").write_text("x")
    (tmp_path / "copy/d/inner").write_text("x")
    done = cli("verify", "-i", "lock", "copy", "--json")
    assert (done.returncode, statuses(done)) == (1, {"a.csv": "ok", "b.csv": "ok", "c": "wrong", "d": "wrong"})


def test_an_edited_output_is_not_recorded_as_the_right_one(cli, packed, tmp_path):
    cli("fetch", *packed)
    (tmp_path / "out/c").write_text("edited")
    (tmp_path / "out/d/inner").write_text("edited")
    cli("fetch", *packed, "--if-exists", "skip", "--write-manifest", "lock")
    done = cli("verify", "-q", "-i", "lock", "out")
    assert done.returncode == 1
    assert "wrong: c: " in done.stdout and "wrong: d: " in done.stdout


def test_a_compressed_file_is_verified_by_what_it_holds(cli, server, tmp_path):
    cli("fetch", *map(server.url, server.files), "--compress", "gzip", "-o", "out", "--write-manifest", "lock")
    (tmp_path / "out/a.csv.gz").write_bytes(gzip.compress(server.files["a.csv"], 1))
    (tmp_path / "out/b.csv.gz").write_bytes(gzip.compress(server.files["b.csv"])[:-3])
    assert statuses(cli("verify", "-i", "lock", "out", "--json")) == {"a.csv.gz": "ok", "b.csv.gz": "wrong"}


def test_verify_fails_for_an_entry_with_no_checksum(cli, tmp_path):
    (tmp_path / "a").write_text("a")
    (tmp_path / "list").write_text("http://127.0.0.1:1/a")
    done = cli("verify", "-q", "-i", "list", ".")
    assert (done.returncode, "no checksum" in done.stdout) == (1, True)


@pytest.mark.parametrize(
    "form",
    ["{}\nSee the notes\n{}", "url,size\n{},5\nx,big\n{},7", '{{"url": "{}"}}\n{{"url": \n{{"url": "{}"}}'],
)
def test_a_stray_line_fails_alone_when_the_run_keeps_going(cli, server, tmp_path, form):
    (tmp_path / "list").write_text(form.format(*map(server.url, server.files)))
    done = cli("fetch", "-i", "list", "-o", "out", "--keep-going")
    assert (done.returncode, contents(tmp_path / "out")) == (1, server.files)
    assert f"list, line {3 if 'big' in form else 2}: " in done.stderr


@pytest.mark.parametrize("words", [["data"], ["data/one"], ["a.csv"], ["part", "--base-url", "http://127.0.0.1:1/"]])
def test_a_source_is_not_taken_for_the_folder_of_the_cache(cli, server, tmp_path, words):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/one").write_text("1")
    done = cli("fetch", "--cache", *words, server.url("b.csv"))
    assert (done.returncode, "may be a source" in done.stderr) == (2, True)
    assert [path.name for path in tmp_path.rglob("*")] == ["data", "one"]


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


def test_a_written_manifest_keeps_what_names_a_file_and_no_secret(cli, server, tmp_path):
    queries = {"a.csv": "?key=set/a.csv&access_token=hunter2", "b.csv": "?X-Amz-Signature=hunter2&X-Amz-Date=1&v=2"}
    urls = [server.url(name).replace("//", "//me:hunter2@") + query for name, query in queries.items()]
    done = cli("fetch", *urls, "-o", "out", "--write-manifest", "lock")
    rows = map(json.loads, (tmp_path / "lock").read_text().splitlines()[1:])
    assert [row["url"] for row in rows] == [server.url("a.csv") + "?key=set/a.csv", server.url("b.csv") + "?v=2"]
    assert "were left out of lock" in done.stderr


def test_a_host_in_a_servers_manifest_needs_the_flag_to_get_a_header(cli, server):
    server.put("list", server.url("a.csv").replace("127.0.0.1", "localhost").encode())
    server.script("a.csv", Fault(status=401))
    command = "fetch", "-i", server.url("list"), "-H", "X-Own: hunter2", "-o", "out"
    assert "name localhost in --trusted-host" in cli(*command).stderr
    assert cli(*command, "--trusted-host", "localhost").returncode == 0
    assert [each.headers.get("x-own") for each in server.requests if each.name == "a.csv"] == [None, "hunter2"]


@pytest.mark.slow
def test_a_replay_withholds_credentials_where_the_first_run_did(cli, server, tmp_path):
    login = ("-H", "Authorization: secret")
    with FlakyServer({"theirs": b"2"}) as other:
        server.put("ours", b"1")
        server.put("list.txt", f"ours\n{other.url('theirs')}\n".encode())
        cli("fetch", "-i", server.url("list.txt"), *login, "-o", "first", "--write-manifest", "one")
        cli("fetch", "-i", "one", *login, "-o", "second", "--write-manifest", "two")
        cli("fetch", "-i", "two", *login, "-o", "third")
        cli("fetch", "-i", "two", *login, "-o", "fourth", "--trusted-host", "127.0.0.1")
        assert [each.headers.get("authorization") for each in other.requests] == [None, None, None, "secret"]
    assert {each.headers.get("authorization") for each in server.requests} == {"secret"}
