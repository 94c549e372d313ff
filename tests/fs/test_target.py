"""Paths that must not be written to: URLs, and open descriptors."""

import os
import sys
from pathlib import Path

import pytest
from support import names_under

import cleanstop
from cleanstop import fs, sync

URLS = ["s3://b/k", Path("gs://b/k"), b"https://user:hunter2@host/k", "file:///tmp/k", "simplecache::s3://b/k"]


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a").write_text("new")
    return tmp_path


def enter(block):
    with block:
        pytest.fail("entered")


@pytest.mark.parametrize("url", URLS, ids=repr)
def test_every_blocking_function_refuses_a_url(here, url):
    one = ["open", "remove", "rmdir", "rmtree", "makedirs", "listdir", "stat", "exists", "wait_for_file"]
    two = ["copy", "move", "rename", "replace"]
    assert sorted(one + two) == fs.sync.__all__
    calls = [(getattr(fs.sync, name), url) for name in one]
    calls += [(getattr(fs.sync, name), *paths) for name in two for paths in [("a", url), (url, "b")]]
    calls += [(enter, opener(url)) for opener in (sync.atomic_write, sync.atomic_path, sync.atomic_dir)]
    calls += [(enter, opener(dir=url)) for opener in (sync.temp_file, sync.temp_dir)]
    with sync.temp_file(dir=".") as file:
        if url == "s3://b/k":  # these take a cloud URL
            del calls[-5]
            calls = [
                each for each in calls if each[0].__name__ not in ("remove", "rmtree", "listdir", "stat", "exists")
            ]
        for call, *arguments in [*calls, (file.commit, url)]:
            with pytest.raises(ValueError, match="use upload") as caught:
                call(*arguments)
            assert "hunter2" not in str(caught.value)
    assert names_under(here) == ["a"]


async def test_the_async_functions_refuse_a_url(here):
    for call in (cleanstop.sweep, fs.wait_for_file, fs.open, lambda url: cleanstop.TempManager(url).__aenter__()):
        with pytest.raises(ValueError, match="use upload"):
            await call("s3://b/k")


def test_the_fsspec_filesystem_takes_only_local_urls(here):
    pytest.importorskip("fsspec", reason="testbed: fsspec is not installed")
    from cleanstop.integrations.fsspec import LocalFileSystem

    local = LocalFileSystem(auto_mkdir=True)
    for call in (local.makedirs, local.touch, lambda url: local.open(url, "wb")):
        with pytest.raises(ValueError, match="use upload"):
            call("s3://b/k")
    for call in (local.mv, local.copy, local.get, local.put, local.get_file):
        with pytest.raises(ValueError, match="use upload"):
            call("a", "s3://b/k")
    assert names_under(here) == ["a"]
    assert local.cat(f"file://{here / 'a'}") == local.cat("local://a") == b"new"


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("name", ["/dev/fd/{}", "/proc/self/fd/{}", "/proc/thread-self/fd/{}", "link", "fds/{}"])
def test_a_log_behind_a_descriptor_is_never_replaced(here, name):
    with open("log", "w") as log:
        print("earlier", file=log, flush=True)
        os.symlink(f"/dev/fd/{log.fileno()}", "stdout")
        os.symlink("stdout", "link")
        os.symlink("/dev/fd", "fds")
        dest = name.format(log.fileno())
        calls = [(enter, sync.atomic_write(dest)), (enter, sync.atomic_path(dest)), (sync.download, "a", dest)]
        for call, *arguments in [*calls, (fs.sync.copy, "a", dest), (fs.sync.move, "a", dest)]:
            with pytest.raises(OSError, match="open stream"):
                call(*arguments)
        print("later", file=log)
    assert (here / "log").read_text() == "earlier\nlater\n"


async def test_move_makes_the_parents_of_a_folder_but_not_of_a_file(here):
    (here / "run").mkdir()
    await fs.move("run", "old/2026/run")
    with pytest.raises(FileNotFoundError):
        await fs.move("a", "new/a")
    assert names_under(here) == ["a", "old", "old/2026", "old/2026/run"]


async def test_a_failed_move_removes_the_parents_that_it_made(here, small_disk):
    (here / "run").mkdir()
    (here / "run" / "big").write_bytes(bytes(2 << 20))
    with pytest.raises(cleanstop.SpaceError):
        await fs.move("run", (disk := small_disk(1 << 20)) / "old/2026/run")
    assert names_under(disk) == []
