"""ls, --dry-run, and the flags that reach a store."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from cleanstop.testing import Fault

OBJECT = "<Contents><Key>{}</Key><Size>{}</Size><LastModified>2024-01-01T00:00:00Z</LastModified></Contents>"


@pytest.fixture
def public_bucket():
    """The flags for a store that lists two objects, to unsigned requests only."""

    class Store(BaseHTTPRequestHandler):
        def do_GET(self):
            body = f"<ListBucketResult>{OBJECT.format('set/a', 3)}{OBJECT.format('set/x/b', 4)}</ListBucketResult>"
            self.send_response(403 if "authorization" in self.headers else 200 if "list-type" in self.path else 404)
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Store) as store:
        thread = threading.Thread(target=store.serve_forever, args=[0.01])
        thread.start()
        settings = [f"endpoint=http://127.0.0.1:{store.server_port}", "region=us-east-1"]
        settings += ["access_key_id=dummy", "secret_access_key=dummy"]
        yield ["--no-sign-request", *(f"--store-option={each}" for each in settings)]
        store.shutdown()
        thread.join()


def test_ls_lists_a_prefix_typed_without_its_slash(cli, public_bucket):
    done = cli("ls", "s3://bucket/set", *public_bucket)
    assert done.stdout.split() == ["3", "s3://bucket/set/a", "4", "s3://bucket/set/x/b"], done.stderr


def test_a_dry_run_lists_a_prefix(cli, public_bucket, tmp_path):
    done = cli("fetch", "s3://bucket/set/", "-o", "out", "--dry-run", "--json", *public_bucket)
    planned = [(each["path"], each["size"]) for each in map(json.loads, done.stdout.splitlines())]
    assert planned == [(os.path.join("out", "a"), 3), (os.path.join("out", "x", "b"), 4)], done.stderr
    assert list(tmp_path.iterdir()) == []


def test_ls_looks_up_files_and_goes_on_after_a_missing_one(cli, server, tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set/a.csv").write_bytes(b"ab")
    done = cli("ls", server.url("absent"), server.url("a.csv"), "set", "--json")
    assert [json.loads(line)["size"] for line in done.stdout.splitlines()] == [5, 2]
    assert done.returncode == 1 and "404" in done.stderr


@pytest.mark.parametrize("command", [["fetch", "htps://127.0.0.1/a"], ["upload", "list", "htps://127.0.0.1/a"]])
def test_a_dry_run_checks_schemes(cli, tmp_path, command):
    (tmp_path / "list").write_text("htps://127.0.0.1/a\n")
    done = cli(*command, "--dry-run")
    assert done.returncode and "scheme" in done.stderr and not done.stdout.strip()


def test_a_dry_run_of_an_upload_sends_nothing(cli, server, tmp_path):
    (tmp_path / "a").write_bytes(b"ab")
    done = cli("upload", "a", server.url() + "up/", "--dry-run")
    assert (done.returncode, done.stdout, server.requests) == (0, f"{server.url()}up/a <- a\n", [])


def test_verify_reads_a_remote_manifest_with_the_options_of_fetch(cli, server):
    server.always("a.csv", Fault(status=503))
    done = cli("verify", ".", "-i", server.url("a.csv"), "-H", "X-Key: k", "--attempts", 1)
    assert done.returncode == 2
    assert [request.headers["x-key"] for request in server.requests] == ["k"]


def test_a_mirror_does_what_its_dry_run_says(cli, server, tmp_path):
    server.put("c.csv", b"id\n4\n")
    mirror = ["fetch", "--base-url", server.url(), "-o", "out", "--delete"]
    assert cli(*mirror, "a.csv", "b.csv", "c.csv").returncode == 0
    server.put("b.csv", b"id\n5\n")
    a, b, c = (os.path.join("out", f"{name}.csv") for name in "abc")
    planned = cli(*mirror, "a.csv", "b.csv", "--dry-run")
    assert planned.stdout.splitlines() == [f"skip {a}", f"{b} <- {server.url('b.csv')}", f"delete {c}"]
    assert (tmp_path / c).exists()
    done = cli(*mirror, "a.csv", "b.csv")
    assert "Deleted 1 file" in done.stderr and "1 already there" in done.stderr
    assert not (tmp_path / c).exists()


def test_a_dry_run_shows_the_names_that_a_clash_offers(cli, server):
    for name in "ab":
        server.put(f"{name}/get", b"1", headers={"Content-Disposition": f"attachment; filename={name}.bin"})
    urls = [server.url("a/get"), server.url("b/get")]
    assert "--server-names" in cli("fetch", *urls, "--dry-run").stderr
    assert cli("fetch", *urls, "-J", "--dry-run").stdout.splitlines() == [f"a.bin <- {urls[0]}", f"b.bin <- {urls[1]}"]
