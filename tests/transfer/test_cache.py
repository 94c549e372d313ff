"""The cache: one download, the right bytes whatever is done to it, and no more on the disk than was allowed."""

import gzip
import io
import json
import os
import pickle
import random
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import anyio
import pytest
from support import on_every_loop
from support.hub import Reply
from support.ingestion import QUICK, contents, sha256
from support.platforms import WINDOWS

import cleanstop
from cleanstop import Cache, IngestError, Source, SourceError, download, ingest
from cleanstop.testing import Fault, FlakyServer, cancel_everywhere

LARGE, SMALL = random.Random(1).randbytes(300_000), b"small"
both_sizes = pytest.mark.parametrize("data", [LARGE, SMALL], ids=["large", "small"])


@pytest.fixture
def cache(tmp_path):
    return Cache(tmp_path / "cache")


def served(server, name, data, *, checked=True):
    server.put(name, data)
    return Source(server.url(name), checksum=sha256(data) if checked else None)


def downloads(server):
    return sum("if-none-match" not in request.headers for request in server.requests)


async def read(cache, source, **options):
    async with cache.open(source, **options) as path:
        return path.read_bytes()


async def names(cache):
    return [entry.source.rpartition("/")[2] for entry in await cache.entries()]


@both_sizes
@on_every_loop
async def test_equal_content_is_fetched_once_whatever_its_url(server, cache, tmp_path, data):
    sources = [served(server, name, data) for name in "abc"]
    first = await ingest(sources, tmp_path / "one", cache=cache)
    await download(sources[0], tmp_path / "two" / "x", cache=cache)
    again = await ingest(sources, tmp_path / "one", cache=cache)
    assert contents(tmp_path / "one") == dict.fromkeys("abc", data)
    assert contents(tmp_path / "two") == {"x": data}
    assert {(result.source, result.size) for result in first.done} == {(source, len(data)) for source in sources}
    assert (len(server.requests), len(again.skipped)) == (1, 3)


@both_sizes
async def test_without_a_checksum_the_source_is_asked_whether_it_changed(server, cache, tmp_path, data):
    source = served(server, "a", data, checked=False)
    statuses = [(await download(source, tmp_path / name, cache=cache)).status for name in "xyy"]
    assert (statuses, downloads(server)) == (["done", "done", "skipped"], 1)
    server.put("a", data[::-1])
    await download(source, tmp_path / "y", cache=cache)
    assert ((tmp_path / "x").read_bytes(), (tmp_path / "y").read_bytes()) == (data, data[::-1])


async def test_a_current_file_in_the_destination_is_not_fetched_for_the_cache(server, cache, tmp_path):
    source = served(server, "a", LARGE, checked=False)
    await download(source, tmp_path / "a")
    assert (await download(source, tmp_path / "a", cache=cache)).status == "skipped"
    assert await cache.entries() == []


@on_every_loop
@pytest.mark.slow
async def test_it_works_offline_and_says_when_it_could_not_check(cache, tmp_path):
    with FlakyServer({}) as server:
        sources = [served(server, "a", LARGE), served(server, "b", SMALL, checked=False)]
        await ingest(sources, tmp_path / "one", cache=cache)
    report = await ingest(sources, tmp_path / "two", cache=cache)
    assert contents(tmp_path / "two") == {"a": LARGE, "b": SMALL}
    assert {result.path.name: len(result.notes) for result in report.done} == {"a": 0, "b": 1}


async def test_a_repository_on_the_hub_works_offline(hub, cache, tmp_path, monkeypatch):
    hub.commit("o/n", files := {"config.json": SMALL, "sub/weights": LARGE})
    await ingest("hf://o/n", tmp_path / "one", cache=cache)
    await read(cache, "hf://o/n/config.json")
    once = QUICK.replace(attempts=1)
    hub.fail("revision", reply=Reply(503))
    with pytest.raises(IngestError, match="503"):  # a busy Hub can be reached
        await ingest("hf://o/n", tmp_path / "two", cache=cache, retry=once)

    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    before = len(hub.seen("tree", "resolve"))
    await ingest("hf://o/n", tmp_path / "two", cache=cache, retry=once)
    assert contents(tmp_path / "two") == files
    assert await read(cache, "hf://o/n/config.json", retry=once) == SMALL
    assert len(hub.seen("tree", "resolve")) == before
    monkeypatch.setenv("HF_TOKEN", "another")
    with pytest.raises(IngestError, match="OFFLINE"):
        await ingest("hf://o/n", tmp_path / "three", cache=cache, retry=once)
    await cache.prune(max_size=0)
    assert contents(cache.dir) == {}


async def test_a_source_that_is_gone_is_an_error_though_it_is_cached(server, cache):
    source = served(server, "a", SMALL, checked=False)
    await read(cache, source)
    server.always("a", Fault(status=404))
    with pytest.raises(SourceError, match="404"):
        await read(cache, source, retry=QUICK)


@both_sizes
@pytest.mark.parametrize("damage", ["edit", "edit, same time", "truncate", "delete", "records"])
async def test_damage_is_noticed(server, cache, tmp_path, data, damage):
    source = served(server, "a", data)
    async with cache.open(source) as path:
        before = path.stat()
    await anyio.sleep(0.02)  # a tick of the filesystem's clock
    if damage == "delete":
        path.unlink()
    elif damage == "records":
        for record in cache.dir.rglob("*.json"):
            record.write_bytes(b"\xff{")
    else:
        path.chmod(0o644)
        path.write_bytes(data[:3] if damage == "truncate" else data[::-1])
    if damage == "edit, same time":
        if WINDOWS and data is LARGE:
            pytest.skip("Windows has no status change time")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    await download(source, tmp_path / "a", cache=cache)
    assert (tmp_path / "a").read_bytes() == await read(cache, source) == data
    assert len(server.requests) == (1 if damage == "records" else 2)


async def test_editing_a_delivered_file_changes_no_other_copy(server, cache, tmp_path):
    source = served(server, "a", LARGE)
    for run in ("one", "two"):
        await ingest(source, tmp_path / run, cache=cache)
    with open(tmp_path / "one/a", "r+b") as file:
        file.write(b"mine")
    assert (tmp_path / "two/a").read_bytes() == await read(cache, source) == LARGE
    assert downloads(server) == 1


@pytest.mark.parametrize("status", [429, 500, 503])
async def test_a_busy_source_is_asked_again_and_no_old_copy_stands_in(server, cache, status):
    await read(cache, served(server, "a", b"old", checked=False))
    source = served(server, "a", b"new", checked=False)
    server.script("a", Fault(status=status))
    with pytest.raises(SourceError):
        await read(cache, source, retry=QUICK.replace(attempts=1))
    server.script("a", Fault(status=status))
    assert await read(cache, source, retry=QUICK) == b"new"


async def test_a_copy_that_stands_in_never_goes_over_a_newer_file(cache, tmp_path):
    async with FlakyServer() as server:
        await read(cache, served(server, "a", b"old", checked=False))
        source = served(server, "a", b"new", checked=False)
        await download(source, tmp_path / "a")
    result = await download(source, tmp_path / "a", cache=cache, retry=QUICK)
    assert result.status == "skipped" and "cannot be reached" in result.notes[0]
    with pytest.raises(SourceError):
        await download(source, tmp_path / "a", cache=cache, retry=QUICK, if_exists="overwrite")
    assert (tmp_path / "a").read_bytes() == b"new"


async def test_kept_partials_count_towards_the_limit(server, tmp_path):
    cache = Cache(tmp_path / "cache", max_size=450_000)
    for name in "abc":
        source = served(server, name, name.encode() + LARGE)
        server.always(name, Fault(cut_after=200_000))
        with pytest.raises(SourceError):
            await read(cache, source, keep_partial=True, retry=QUICK.replace(attempts=1))
    assert 400_000 <= sum(map(len, contents(cache.dir).values())) <= 450_000


async def test_a_cached_file_counts_against_the_quota(server, cache, tmp_path):
    with pytest.raises(cleanstop.SpaceError):
        await download(served(server, "a", LARGE), tmp_path / "out" / "a", cache=cache, quota=1000)
    assert not (tmp_path / "out").exists()


async def test_it_holds_the_sources_own_bytes_and_each_run_makes_its_own_of_them(server, cache, tmp_path):
    async def upper(chunks):
        async for chunk in chunks:
            yield chunk.upper()

    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("empty"))
    packed = served(server, "a.gz", gzip.compress(SMALL), checked=False)
    tar = served(server, "b.tar", buffer.getvalue())
    await ingest(packed, tmp_path / "out", cache=cache, decompress=True, transform=upper, keep_partial=True)
    await ingest([packed, tar], tmp_path / "out", cache=cache)
    await ingest(tar, tmp_path / "out", cache=cache, extract=True)
    assert (tmp_path / "out/a").read_bytes() == b"SMALL"
    assert gzip.decompress((tmp_path / "out/a.gz").read_bytes()) == SMALL
    assert (tmp_path / "out/b/empty").exists()
    assert downloads(server) == 2


async def test_the_least_recently_used_goes_first_and_none_in_use(server, tmp_path):
    cache = Cache(tmp_path, max_size=250)
    a, b, c, d = (served(server, name, name.encode() * 100) for name in "abcd")
    for source in (a, b, a, c):
        await read(cache, source)
    assert await names(cache) == ["a", "c"]
    async with cache.open(a), cache.open(b), cache.open(d):
        await cache.prune(max_size=0)
        assert await names(cache) == ["a", "b", "d"]
    assert await names(cache) == ["a", "b"]
    assert await read(cache, served(server, "huge", LARGE)) == LARGE
    assert await names(cache) == ["a", "b"]


async def test_a_miss_looks_at_no_other_file_until_the_limit_is_passed(server, tmp_path, monkeypatch):
    looked_at, lstat = [], os.lstat
    cache = Cache(tmp_path, max_size=500)
    await read(cache, served(server, "a", b"a" * 100))
    (first,) = (file.name for file in tmp_path.rglob("sha256-*") if not file.suffix)
    monkeypatch.setattr(os, "lstat", lambda path, **rest: looked_at.append(Path(path).name) or lstat(path, **rest))
    for name in "bcde":
        await read(cache, served(server, name, name.encode() * 100))
    assert first not in looked_at
    await read(cache, served(server, "f", b"f" * 100))
    assert first in looked_at
    assert await names(cache) == list("bcdef")


@pytest.mark.parametrize("total", ["kept", "missing", "damaged", "old", "unwritable"])
async def test_the_limit_counts_what_others_added_whatever_became_of_the_total(server, tmp_path, total):
    cache = Cache(tmp_path, max_size=250)
    await read(cache, served(server, "a", b"a" * 100))
    await read(Cache(tmp_path, max_size=None), served(server, "b", b"b" * 100))
    (path,) = tmp_path.rglob("total.json")
    record = json.loads(path.read_text())
    assert (record["format"], record["size"]) == (1, 200)
    if total in ("missing", "unwritable"):
        path.unlink()
    if total == "unwritable":
        path.mkdir()
    elif total == "damaged":
        path.write_text("[")
    elif total == "old":
        path.write_text(json.dumps(record | {"size": 0, "listed_ns": 1}))
    await read(cache, served(server, "c", b"c" * 100))
    assert await names(cache) == ["b", "c"]


async def test_pruning_touches_nothing_that_the_cache_did_not_make(server, cache):
    for name in "ab":
        await read(cache, served(server, name, name.encode()))
    for folder in [cache.dir, *(path for path in cache.dir.rglob("*") if path.is_dir())]:
        (folder / "notes.json").write_text("mine")
    assert await cache.prune(older_than=3600) == []
    assert len(await cache.prune(older_than=0, dry_run=True)) == len(await cache.prune(max_size=0)) == 2
    assert [path.name for path in cache.dir.rglob("*") if path.is_file()] == ["notes.json"] * 4


def test_it_can_be_pickled_and_opened_by_blocking_code(server, cache):
    with pickle.loads(pickle.dumps(cache)).open(served(server, "a", SMALL)) as path:
        assert anyio.run(lambda: cache.prune(max_size=0)) == []
        assert path.read_bytes() == SMALL
    assert len(anyio.run(lambda: cache.prune(max_size=0))) == 1


async def test_a_folder_in_place_of_a_cache_is_refused(tmp_path):
    with pytest.raises(TypeError, match=r"Cache\(folder\)"):
        await ingest([], tmp_path, cache=tmp_path)


async def test_the_stored_format_and_that_format_1_of_a_source_is_read(server, cache):
    source, digest = served(server, "a", SMALL, checked=False), sha256(SMALL).rpartition(":")[2]
    await read(cache, source)
    key, root = sha256(source.url.encode()).rpartition(":")[2][:32], cache.dir / "cleanstop-cache-1"
    found = contents(root)
    file = f"files/sha256-{digest}"
    assert set(found) == {file, f"{file}.json", f"{file}.lock", f"sources/{key}.json"}
    fields = {"format", "checksum", "source", "source_record", "size", "mtime_ns", "ctime_ns", "links"}
    assert set(json.loads(found[f"{file}.json"])) == fields
    (written,) = json.loads(found[f"sources/{key}.json"])["replies"]
    record = {"format": 1, "checksum": f"sha256:{digest}", "size": 5, "location": key, "fetched_ns": 1}
    record |= {name: written[name] for name in ("mtime_ns", "tag", "proof")}
    added = {"login": "", "private": False, "content_type": "application/octet-stream"}
    assert written | {"fetched_ns": 1, "format": 1} == record | added
    for suffix in (".json", ".lock"):
        (root / (file + suffix)).unlink()
    (root / f"sources/{key}.json").write_text(json.dumps(record))
    assert (await read(cache, source), downloads(server)) == (SMALL, 1)


@pytest.mark.storm
@pytest.mark.slow
async def test_cancelling_anywhere_leaves_nothing_held_or_partial(cache, tmp_path):
    (tmp_path / "a").write_bytes(LARGE)

    async def use():
        await ingest(tmp_path / "a", tmp_path / "out", cache=cache, durable=False)

    async def check():
        with anyio.CancelScope(shield=True):
            assert not (tmp_path / "out").exists() or contents(tmp_path / "out") in ({}, {"a": LARGE})
            shutil.rmtree(tmp_path / "out", ignore_errors=True)
            await cache.prune(max_size=0)
            assert [path for path in cache.dir.rglob("*") if path.is_file()] == []

    assert await cancel_everywhere(use, check)


def test_the_command_line_fills_lists_and_prunes_it(server, tmp_path):
    def command(*arguments):
        environment = os.environ | {"CLEANSTOP_CACHE": str(tmp_path / "cache")}
        line = [sys.executable, "-m", "cleanstop", *arguments]
        return subprocess.run(line, cwd=tmp_path, env=environment, check=True, capture_output=True, text=True).stdout

    url = served(server, "a", LARGE).url
    command("fetch", url + "?token=secret", "-o", "out", "--cache")
    listed = json.loads(command("cache", "ls", "cache", "--json"))
    assert listed["size"] == len(LARGE)
    assert listed["source"].startswith(url)
    assert not any(b"secret" in data for data in contents(tmp_path / "cache").values())
    assert url in command("cache", "prune", "--all")
    assert contents(tmp_path / "out") == {"a": LARGE}
