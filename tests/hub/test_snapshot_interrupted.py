"""Cancellation, kills, and other clients at work in the same cache."""

import asyncio
import hashlib
import os
import shutil
import subprocess
import sys
import threading

import pytest
from support.hub_cache import read_offline, scanned, temp_names, their_client
from support.ingestion import contents, noise
from support.leaks import open_files
from support.loops import on_every_loop

from cleanstop import sync
from cleanstop.hub import snapshot_download
from cleanstop.testing import cancel_everywhere

REPO = "acme/tiny"
OLD = {"config.json": b"{}"}
NEW = {"config.json": b"{}", "sub/model.bin": noise(70_000)}  # large enough to have a partial
LARGE = {"model.bin": noise(3 << 20)}

KILL_AT_EACH_STEP = f"""
import itertools, os, shutil, signal, sys
import anyio._backends._asyncio, httpcore  # once, and not in each child
from cleanstop.sync import snapshot_download

def die_at(step, counter=itertools.count()):
    def hook(event, args):
        changes = event in ("os.mkdir", "os.rename", "os.link", "os.symlink", "os.remove", "os.rmdir")
        if changes and not (event == "os.mkdir" and os.path.isdir(args[0])) and next(counter) == step:
            os.kill(os.getpid(), signal.SIGKILL)
    sys.addaudithook(hook)

for step in itertools.count():
    cache = shutil.copytree(sys.argv[1], f"{{sys.argv[1]}}-{{step}}", symlinks=True)
    if not (child := os.fork()):
        die_at(step)
        snapshot_download({REPO!r}, cache_dir=cache, durable=False)
        os._exit(0)
    if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
        sys.exit(status)
"""


def assert_only_whole_snapshots(cache, commit):
    assert read_offline(REPO, cache) in (OLD, NEW)
    assert read_offline(REPO, cache, revision=commit) in (None, NEW)
    assert {files for each, (_, files) in scanned(cache).items() if each == commit} <= {len(NEW)}


@pytest.fixture
def update(hub, tmp_path, request):
    """For a storm: a cache with an old commit, which is to be copied, and the new commit's hash."""
    if not request.config.getoption("--full"):
        pytest.skip("it is slow; run with --full")
    hub.commit(REPO, OLD)
    sync.snapshot_download(REPO, cache_dir=tmp_path / "old")
    return tmp_path / "old", hub.commit(REPO, NEW)


@on_every_loop()
async def test_cancelled_at_any_point_it_leaves_the_old_snapshot_or_the_new(update, tmp_path):
    (old, commit), cache = update, tmp_path / "cache"

    def reset():
        shutil.rmtree(cache, ignore_errors=True)
        shutil.copytree(old, cache, symlinks=True)

    def check():
        assert open_files(cache) == []
        assert [name for name in temp_names(cache) if "/blobs/.cleanstop-partial-" not in name] == []
        assert_only_whole_snapshots(cache, commit)
        reset()

    reset()
    assert await cancel_everywhere(lambda: snapshot_download(REPO, cache_dir=cache, durable=False), check) > 10


@pytest.mark.storm
@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks, to spare starting a Python for each step")
@pytest.mark.parametrize("symlinks", [True, False])
def test_killed_before_any_change_to_the_disk_it_resumes(update, tmp_path, monkeypatch, symlinks):
    old, commit = update
    monkeypatch.setenv("HF_HUB_DISABLE_SYMLINKS", str(not symlinks))
    subprocess.run([sys.executable, "-B", "-c", KILL_AT_EACH_STEP, old], check=True)
    caches = list(tmp_path.glob("old-*"))
    assert len(caches) > 10
    for cache in caches:
        assert_only_whole_snapshots(cache, commit)
        sync.snapshot_download(REPO, cache_dir=cache, durable=False)
        assert read_offline(REPO, cache) == NEW
        assert temp_names(cache) == []


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


async def interrupt(hub, cache, way="cancel"):
    """Stop a download of `LARGE` once some of it is on the disk."""

    def has_written():
        return any(path.read_bytes().count(b"\n") > 1 for path in cache.glob("*/blobs/*.record"))

    hub.fail("storage", cut=2 << 20, hold=threading.Event())
    if way == "cancel":
        task = asyncio.create_task(snapshot_download(REPO, cache_dir=cache))
        await until(has_written)
        task.cancel()
        await asyncio.wait([task])
        return
    script = f"import sys, cleanstop; cleanstop.sync.snapshot_download({REPO!r}, cache_dir=sys.argv[1])"
    with subprocess.Popen([sys.executable, "-c", script, cache]) as child:
        try:
            await until(has_written)
        finally:
            child.kill()


@pytest.mark.parametrize("way", ["cancel", "kill"])
async def test_a_large_file_goes_on_where_it_stopped(hub, tmp_path, way):
    hub.commit(REPO, LARGE)
    await interrupt(hub, tmp_path, way)
    assert scanned(tmp_path) == {}
    assert contents(await snapshot_download(REPO, cache_dir=tmp_path)) == LARGE
    assert not hub.seen("storage")[-1].headers["range"].startswith("bytes=0-")
    assert temp_names(tmp_path) == []


async def test_a_partial_goes_once_their_client_has_fetched_the_file(hub, tmp_path):
    hub.commit(REPO, LARGE)
    await interrupt(hub, tmp_path)
    their_client().snapshot_download(REPO, cache_dir=tmp_path, endpoint=hub.url, token=False)
    await snapshot_download(REPO, cache_dir=tmp_path)
    assert temp_names(tmp_path) == []


@pytest.mark.parametrize("first", ["ours", "theirs"])
async def test_both_clients_at_once_make_one_download(hub, tmp_path, first):
    hub.commit(REPO, LARGE | OLD)
    reached = hub.fail("storage", cut=1000, hold=(go_on := threading.Event()))
    options = {"cache_dir": tmp_path, "endpoint": hub.url, "token": False}
    clients = {"ours": sync.snapshot_download, "theirs": their_client().snapshot_download}
    try:
        calls = [asyncio.create_task(asyncio.to_thread(clients.pop(first), REPO, **options))]
        await until(reached.is_set)
        calls += [asyncio.create_task(asyncio.to_thread(other, REPO, **options)) for other in clients.values()]
        await until(lambda: len(hub.seen("revision")) == 2)
        assert not (await asyncio.wait(calls, timeout=0.2))[0]
    finally:
        go_on.set()
    await asyncio.gather(*calls)
    assert len(hub.seen("storage")) == 1
    assert read_offline(REPO, tmp_path) == LARGE | OLD


@pytest.mark.parametrize("symlinks", [True, False])
async def test_many_calls_at_once_fetch_each_file_once(hub, tmp_path, monkeypatch, symlinks):
    monkeypatch.setenv("HF_HUB_DISABLE_SYMLINKS", str(not symlinks))
    hub.commit(REPO, files := {f"{number % 3}/{number}": noise(100, number) for number in range(20)})
    folders = await asyncio.gather(*(snapshot_download(REPO, cache_dir=tmp_path, durable=False) for _ in range(4)))
    assert [contents(folder) for folder in folders] == [files] * 4
    assert len(hub.seen("resolve")) == len(files)
    assert temp_names(tmp_path) == []


async def test_calls_that_share_a_local_dir_make_one_download(hub, tmp_path):
    hub.commit(REPO, LARGE)
    await asyncio.gather(*(snapshot_download(REPO, local_dir=tmp_path, durable=False) for _ in range(3)))
    assert (tmp_path / "model.bin").read_bytes() == LARGE["model.bin"]
    assert len(hub.seen("storage")) == 1


async def test_a_holder_that_hangs_is_not_waited_for_without_end(hub, tmp_path, monkeypatch, caplog):
    hub.commit(REPO, LARGE)
    name = hashlib.sha256(LARGE["model.bin"]).hexdigest()
    (locks := tmp_path / ".locks" / "models--acme--tiny").mkdir(parents=True)
    loop, skipped = asyncio.get_running_loop(), 0
    clock = loop.time
    monkeypatch.setattr(loop, "time", lambda: clock() + skipped)
    with their_client().utils.WeakFileLock(locks / f"{name}.lock"):
        task = asyncio.create_task(snapshot_download(REPO, cache_dir=tmp_path))
        await until(lambda: list(tmp_path.glob("*/trees/*.json")))
        while "going on without" not in caplog.text and not task.done():
            skipped += 5
            await asyncio.sleep(0.01)
        assert skipped >= 30
        assert contents(await task) == LARGE
