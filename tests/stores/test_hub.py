import gzip
import json
import os
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import anyio
import pytest
from support.hub import Reply
from support.ingestion import QUICK, contents, noise, sha256

import cleanstop
from cleanstop import ChecksumError, IngestError, Source, SourceError

pytestmark = pytest.mark.anyio

DATA = "hf://datasets/org/set"
FILES = {
    "README.md": b"# A set\n",
    "empty": b"",
    "data/a.csv": b"id\n1\n",
    "data/b.bin": noise(5000),
    "data/deep/c.csv": b"id\n2\n",
}
HELLO = "git_sha1:ce013625030ba8dba906f756967f9e9ca394464a"  # from `echo hello | git hash-object --stdin`


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def commit(hub):
    return hub.commit("org/set", FILES, repo_type="dataset")


@pytest.fixture
def fetch(tmp_path):
    """Ingests, and returns what the folder then holds."""

    async def fetch(sources=DATA, into="out", **options):
        try:
            fetch.report = await cleanstop.ingest(sources, tmp_path / into, retry=QUICK, durable=False, **options)
        except IngestError as error:
            raise error.report.failed[0].error from None
        return contents(tmp_path / into)

    return fetch


def tokens(hub, *kinds):
    return {request.headers.get("authorization") for request in hub.seen(*kinds)}


@pytest.mark.parametrize(
    ("repo_type", "prefix"), [("model", ""), ("model", "models/"), ("dataset", "datasets/"), ("space", "spaces/")]
)
async def test_a_repository_arrives_whole_and_a_rerun_fetches_nothing(hub, fetch, repo_type, prefix):
    hub.commit("org/set", FILES, repo_type=repo_type)
    assert await fetch(f"hf://{prefix}org/set") == FILES
    assert {result.checksum.partition(":")[0] for result in fetch.report.done} == {"git_sha1", "sha256"}
    hub.commit("org/set", FILES, repo_type=repo_type)
    hub.requests.clear()
    assert await fetch(f"hf://{prefix}org/set") == FILES
    assert [request.kind for request in hub.requests] == ["revision", "tree"]


async def test_a_new_commit_costs_only_what_changed_even_when_decompressed(hub, fetch):
    files = {"a.gz": gzip.compress(b"one"), "b": b"old"}
    hub.commit("org/net", files)
    await fetch("hf://org/net", decompress=True)
    hub.commit("org/net", files | {"b": b"new"})
    assert await fetch("hf://org/net", decompress=True) == {"a": b"one", "b": b"new"}
    assert len(hub.seen("resolve")) == 3


@pytest.mark.parametrize(
    ("source", "options", "names"),
    [
        (f"{DATA}/data", {}, "a.csv b.bin deep/c.csv"),
        (f"{DATA}/data/deep/", {}, "c.csv"),
        (f"{DATA}/data/deep", {"keep_paths": True}, "data/deep/c.csv"),
        (f"{DATA}/data/a.csv", {}, "a.csv"),
        (f"{DATA}/data/a.csv", {"keep_paths": True}, "data/a.csv"),
        ("data/a.csv", {"base_url": f"{DATA}@main"}, "data/a.csv"),
        (Source(f"{DATA}/data/deep", "mine"), {}, "mine/c.csv"),
        (Source(f"{DATA}/data/a.csv", "mine"), {}, "mine"),
        (DATA, {"include": "*.csv", "exclude": "data/deep/"}, "data/a.csv"),
        (f"{DATA}/data/*.csv", {}, "a.csv"),
        (f"{DATA}/data/*.csv", {"keep_paths": True}, "data/a.csv"),
        (f"{DATA}/**/*.csv", {}, "data/a.csv data/deep/c.csv"),
        (f"{DATA}/*/dee?", {}, "data/deep/c.csv"),
    ],
)
async def test_what_a_source_stands_for(commit, fetch, source, options, names):
    assert sorted(await fetch(source, **options)) == names.split()


async def test_a_glob_lists_only_the_folders_that_could_match(hub, commit, fetch):
    assert list(await fetch(f"{DATA}/*.md")) == ["README.md"]
    assert len(hub.seen("tree")) == 1


async def test_a_glob_over_many_folders_takes_one_listing(hub, fetch):
    hub.commit("org/net", {f"{number}/{name}": b"x" for number in range(9) for name in "ab"})
    assert sorted(await fetch("hf://org/net/*/a")) == [f"{number}/a" for number in range(9)]
    assert len(hub.seen("tree")) == 3


async def test_odd_names_are_taken_literally(hub, fetch):
    files = {"a b%20#@é/x[1].txt": b"1", "a b%20#@é/x1.txt": b"2", "{0..1}": b"3", "x.html": b"<!DOCTYPE html>"}
    hub.commit("org/net", files)
    assert await fetch("hf://org/net") == files
    assert await fetch("hf://org/net/a b%20#@é/x[1].txt", into="one") == {"x[1].txt": b"1"}


async def test_a_name_that_leads_outside_fails_alone(hub, fetch, tmp_path):
    hub.commit("org/net", {"../evil": b"1", "good": b"2"})
    await fetch("hf://org/net", errors="continue")
    assert "cannot be saved" in str(fetch.report.failed[0].error)
    assert contents(tmp_path) == {"out/good": b"2"}


async def test_files_of_one_folder_share_a_listing(hub, fetch):
    hub.commit("org/net", files := {f"s-{number}": b"%d" % number for number in range(8)})
    assert await fetch(["hf://org/net/s-{0..5}", "hf://org/net/s-6", "hf://org/net/s-7"]) == files
    assert len(hub.seen("revision", "tree")) == 2
    assert all(result.source.checksum for result in fetch.report.done)


@pytest.mark.parametrize(("revision", "written"), [("v1", "v1"), ("refs/pr/3", "refs/pr/3"), ("a/b", "a%2Fb")])
async def test_a_revision_is_a_branch_a_ref_or_a_commit(hub, commit, fetch, revision, written):
    other = hub.commit("org/set", {"d/x": b"other"}, repo_type="dataset", revision=revision)
    assert await fetch(f"{DATA}@{written}/d") == await fetch(f"{DATA}@{other}/d", into="two") == {"x": b"other"}
    assert len(hub.seen("revision")) == 1


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_push_during_the_run_changes_nothing(hub, commit, fetch, anyio_backend):
    async def sources():
        yield f"{DATA}/README.md"
        hub.commit("org/set", dict.fromkeys(FILES, b"pushed"), repo_type="dataset")
        yield f"{DATA}/data/deep"
        yield Source(f"{DATA}/data/a.csv", checksum=sha256(b"id\n1\n"))

    assert await fetch(sources()) == {"README.md": b"# A set\n", "c.csv": b"id\n2\n", "a.csv": b"id\n1\n"}


async def test_ranks_share_a_repository(commit, fetch):
    first, second = [await fetch(into=str(rank), rank=rank, world_size=2) for rank in (0, 1)]
    assert (len(first), len(second), first | second) == (3, 2, FILES)


@pytest.mark.parametrize("how", [{"cut": 9}, {"reply": Reply(503)}, {"reply": Reply(body=b'[{"pa')}])
async def test_a_listing_goes_on_from_the_page_that_failed(hub, commit, fetch, how):
    hub.page_size = 3
    hub.fail("tree", skip=1, **how)
    assert await fetch() == FILES
    assert [request.target.partition("cursor=")[2] for request in hub.seen("tree")] == ["", "3", "3", "6"]


async def test_the_token_goes_only_to_the_hub(hub, commit, fetch, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert await fetch() == FILES
    assert tokens(hub, "revision", "tree", "resolve") == {f"Bearer {hub.token}"}
    assert tokens(hub, "storage") == {None}


async def test_a_mirror_is_asked_for_the_pages_that_it_links_to_elsewhere(hub, commit, fetch, server):
    hub.page_size = 4
    hub.pages_at = server.url("").rstrip("/")
    assert await fetch() == FILES
    assert not server.requests


async def test_a_very_large_file_is_asked_for_in_bounded_ranges(hub, commit, fetch, sizes):
    sizes(hub_reply=2000)
    assert await fetch(f"{DATA}/data/b.bin") == {"b.bin": FILES["data/b.bin"]}
    ranges = [request.headers.get("range") for request in hub.seen("storage")]
    assert ranges[:2] == ["bytes=0-1999", "bytes=2000-3999"]


@pytest.fixture
def expired_login(hub):
    home = Path(os.environ["HF_HOME"])
    (home / "token").write_text("hf_old")
    (home / "stored_tokens").write_text("[me]\nhf_token = hf_old\nrefresh_token = r\nexpires_at = 1\n")


async def test_a_browser_login_is_renewed_by_huggingface_hub(hub, commit, fetch, expired_login, monkeypatch):
    def get_token():
        return hub.token if hub.seen("revision") else hub.other_token

    monkeypatch.setitem(sys.modules, "huggingface_hub", SimpleNamespace(get_token=get_token))
    assert await fetch() == FILES
    assert tokens(hub, "revision") == {f"Bearer {hub.other_token}"}
    assert tokens(hub, "tree", "resolve") == {f"Bearer {hub.token}"}


async def test_an_expired_browser_login_names_the_package_that_renews_it(commit, fetch, expired_login, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(SourceError, match="pip install huggingface_hub"):
        await fetch()


async def test_where_the_token_is_found(hub, commit, fetch, monkeypatch, tmp_path):
    async def sent(**options):
        hub.requests.clear()
        await fetch(**options)
        return tokens(hub, "revision", "tree")

    reader, stranger = {f"Bearer {hub.token}"}, {f"Bearer {hub.other_token}"}
    await anyio.Path(os.environ["HF_HOME"], "token").write_text(f" {hub.token}\n")
    assert await sent() == reader
    await anyio.Path(tmp_path, "other").write_text(hub.other_token)
    monkeypatch.setenv("HF_TOKEN_PATH", str(tmp_path / "other"))
    assert await sent() == stranger
    monkeypatch.setenv("HUGGING_FACE_HUB_TOKEN", hub.token)
    assert await sent() == reader
    monkeypatch.setenv("HF_TOKEN", hub.other_token)
    assert await sent() == stranger
    assert await sent(headers={"Authorization": f"Bearer {hub.token}"}) == reader
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    assert await sent() == {None}


async def test_a_sources_own_headers_serve_all_its_files(hub, fetch):
    hub.commit("org/net", FILES, private=True)
    assert await fetch(Source("hf://org/net", headers={"authorization": f"Bearer {hub.token}"})) == FILES


async def test_a_renamed_repository_is_followed(hub, commit, fetch):
    hub.renamed["org/old"] = "org/set"
    assert await fetch("hf://datasets/org/old") == FILES


@pytest.mark.parametrize(
    ("source", "token", "advice"),
    [
        ("hf://org/set", "", "does not exist, or is private.*hf://datasets/.*HF_TOKEN"),
        ("hf://org/private", "", "is private.*HF_TOKEN"),
        ("hf://org/private/*", "hf_stranger", "is private.*the token may read it"),
        ("hf://org/gated", "", r"is gated. Ask for access at http://\S+/org/gated.*HF_TOKEN"),
        ("hf://org/gated/a", "hf_stranger", "is gated"),
        (DATA, "hf_expired", "refuses the token.*hf auth login"),
        (DATA, "hf_two\nlines", "not one line"),
        (f"{DATA}@nope", "", "no branch, tag or commit 'nope'"),
        (f"{DATA}@{'0' * 40}/data", "", "no branch, tag or commit '000"),
        (f"{DATA}/data/nope", "", "no such file or folder.*cleanstop ls"),
        (f"{DATA}/nope/a.csv", "", "no such file or folder"),
        (f"{DATA}/*.csv", "", "matches no file"),
        (f"{DATA}/data/../README.md", "", r"'\.\.'"),
        ("hf://gpt2", "", "write hf://OWNER/NAME"),
        ("hf://dataset/org/set", "", "write hf://datasets/"),
        ("hf://buckets/org/set", "", "not buckets"),
    ],
)
async def test_errors_give_the_way_out(hub, commit, fetch, monkeypatch, source, token, advice):
    hub.commit("org/private", {"a": b"1"}, private=True)
    hub.commit("org/gated", {"a": b"1"}, gated=True)
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(SourceError, match=advice) as caught:
        await fetch(source)
    assert "hf_" not in str(caught.value)
    assert len({request.target for request in hub.seen("resolve")}) == len(hub.seen("resolve"))


def page(**entry):
    return json.dumps([{"type": "file", "path": "a", "size": 1, "oid": "0" * 40} | entry]).encode()


@pytest.mark.parametrize(
    ("kind", "reply", "advice"),
    [
        ("revision", Reply(body=b"<html>Sign in</html>"), "HF_ENDPOINT"),
        ("revision", Reply(body=b'{"sha": "../x"}'), "HF_ENDPOINT"),
        ("tree", Reply(body=b'{"error": 1}'), "HF_ENDPOINT"),
        ("tree", Reply(body=page(oid="../x")), "HF_ENDPOINT"),
        ("tree", Reply(body=page(size=-1)), "HF_ENDPOINT"),
        ("tree", Reply(body=page(lfs="yes")), "HF_ENDPOINT"),
        ("tree", Reply(body=page(lfs={"oid": "*" * 64, "size": 1})), "is gated"),
        ("tree", Reply(headers={"Link": '<?cursor=1>; rel="next"'}, body=b"[]"), "circle"),
        ("tree", Reply(body=b"[]"), "holds no files"),
    ],
)
async def test_a_strange_reply_is_an_error(hub, commit, fetch, kind, reply, advice):
    hub.fail(kind, reply=reply, times=9)
    with pytest.raises(SourceError, match=advice):
        await fetch()


@pytest.mark.parametrize("source", [DATA, Source(f"{DATA}@{'0' * 40}/a", checksum=HELLO, size=6)])
async def test_offline_sends_nothing(hub, fetch, monkeypatch, source):
    monkeypatch.setenv("HF_HUB_OFFLINE", "yes")
    with pytest.raises(SourceError, match="HF_HUB_OFFLINE"):
        await fetch(source)
    assert not hub.requests


async def test_offline_a_rerun_of_pinned_sources_succeeds(hub, commit, fetch, monkeypatch):
    await fetch()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert await fetch([result.source for result in fetch.report.done]) == FILES


async def test_prefetching_reads_a_folder(commit, tmp_path):
    async with cleanstop.prefetching(f"{DATA}/data", budget="1MB", dir=tmp_path) as files:
        assert [result.path.name async for result in files] == ["a.csv", "b.bin", "c.csv"]


@pytest.mark.slow
async def test_the_rate_limit_is_waited_out(hub, commit, fetch):
    hub.limit(4, seconds=1)
    assert await fetch(concurrency=1) == FILES
    assert hub.refused == 0


async def test_a_rate_limit_too_long_to_wait_for_suggests_a_token(hub, commit, fetch):
    hub.fail("tree", reply=Reply(429, {"RateLimit": '"api";r=0;t=9000'}))
    with pytest.raises(SourceError, match=r"429.*HF_TOKEN"):
        await fetch()


@pytest.mark.parametrize(("kind", "name"), [("resolve", "data/a.csv"), ("storage", "data/b.bin")])
async def test_wrong_bytes_are_refused_by_ingest_download_and_stream(hub, commit, fetch, tmp_path, kind, name):
    hub.fail(kind, corrupt=True, times=9)
    with pytest.raises(ChecksumError):
        await fetch(f"{DATA}/{name}")
    with pytest.raises(ChecksumError):
        await cleanstop.download(f"{DATA}/{name}", tmp_path / "one")
    with pytest.raises(ChecksumError):
        async with cleanstop.stream(f"{DATA}/{name}") as chunks:
            async for _ in chunks:
                pass
    assert contents(tmp_path) == {}


async def test_a_cut_file_resumes_at_the_storage_host(hub, commit, fetch):
    hub.fail("storage", cut=2000)
    assert await fetch(f"{DATA}/data/b.bin") == {"b.bin": FILES["data/b.bin"]}
    assert [request.headers.get("range") for request in hub.seen("storage")] == [None, "bytes=2000-"]
    assert len(hub.seen("resolve")) == 1


async def test_download_and_stream_take_a_file_and_refuse_a_folder(hub, commit, tmp_path):
    for status in ("done", "skipped"):
        assert (await cleanstop.download(f"{DATA}/data/a.csv", tmp_path / "one")).status == status
    hub.requests.clear()
    await cleanstop.download(f"{DATA}/README.md", tmp_path / "one", if_exists="skip")
    assert not hub.requests
    async with cleanstop.stream(f"{DATA}/data/b.bin") as chunks:
        assert b"".join([chunk async for chunk in chunks]) == FILES["data/b.bin"]
    with pytest.raises(SourceError, match="is a folder"):
        await cleanstop.download(f"{DATA}/data", tmp_path / "two")
    with pytest.raises(SourceError, match="is a folder"):
        async with cleanstop.stream(DATA) as chunks:
            await anext(chunks)
    assert contents(tmp_path) == {"one": b"id\n1\n"}


async def test_a_mirror_serves_what_the_hub_lacks(commit, fetch):
    assert await fetch(Source("hf://org/gone/a.csv", mirrors=[f"{DATA}/data/a.csv"])) == {"a.csv": b"id\n1\n"}


async def test_a_stalled_listing_can_be_cancelled(hub, commit, fetch, tmp_path):
    reached = hub.fail("tree", cut=5, hold=threading.Event())
    async with anyio.create_task_group() as group:
        group.start_soon(fetch)
        assert await cleanstop.run_in_thread(reached.wait, 30)
        group.cancel_scope.cancel()
    assert contents(tmp_path) == {}


async def test_gits_hash_checks_any_source_whose_size_is_given(fetch, tmp_path):
    await anyio.Path(path := tmp_path / "hello").write_bytes(b"hello\n")
    assert await fetch(Source(path, checksum=HELLO.replace("_", "-"), size=6)) == {"hello": b"hello\n"}
    with pytest.raises(ValueError, match="give the size"):
        await fetch(Source(path, checksum=HELLO), into="other")


async def test_manifests_name_the_hub_and_live_on_it(hub, commit, fetch, tmp_path):
    await anyio.Path(local := tmp_path / "list.txt").write_text(f"{DATA}\n{DATA}/data/*.bin\n")
    sources = await cleanstop.run_in_thread(lambda: list(cleanstop.read_manifest(local)))
    assert await fetch(sources) == FILES | {"b.bin": FILES["data/b.bin"]}
    hub.commit("org/net", {"list.txt": b"d/a.csv\n", "d/a.csv": b"1"})
    sources = await cleanstop.run_in_thread(lambda: list(cleanstop.read_manifest("hf://org/net/list.txt")))
    hub.commit("org/net", {"list.txt": b"d/b.csv\n", "d/b.csv": b"2"})
    assert await fetch(sources, into="two") == {"d/a.csv": b"1"}


@pytest.mark.slow
def test_the_command_lists_previews_and_records_a_commit(hub, commit, tmp_path):
    def run(*arguments):
        program = "import sys; sys.modules['huggingface_hub'] = None; import cleanstop.__main__ as m; exit(m.main())"
        done = subprocess.run([sys.executable, "-c", program, *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert run("ls", f"{DATA}/data/deep").split() == ["5", f"{DATA}@{commit}/data/deep/c.csv"]
    assert run("fetch", DATA, "-o", "out", "--dry-run").count(commit) == len(FILES)
    assert (hub.seen("resolve"), contents(tmp_path)) == ([], {})
    run("fetch", DATA, "-o", "out", "--write-manifest", "lock.json")
    hub.commit("org/set", {"other": b""}, repo_type="dataset")
    run("fetch", "-i", "lock.json", "-o", "again")
    assert contents(Path(tmp_path, "out")) == contents(Path(tmp_path, "again")) == FILES


async def test_a_mirror_follows_a_repository_from_commit_to_commit(hub, commit, fetch):
    await fetch()
    fewer = {name: content for name, content in FILES.items() if "deep" not in name}
    hub.commit("org/set", fewer, repo_type="dataset")
    assert await fetch(delete=True) == fewer
