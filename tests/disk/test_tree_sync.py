"""A staged folder is synced with one call where that is quick and sure, and file by file elsewhere."""

import asyncio
import os

import pytest
from support import names_under, open_files

from cleanstop import sync
from cleanstop._disk import system

FILES = 200


@pytest.fixture
def syncfs(monkeypatch, tmp_path):
    """The results that the next calls give."""
    if os.name == "nt":
        pytest.skip("Windows cannot open a folder")
    results = []
    monkeypatch.setattr(system, "open_filesystem", lambda folder: os.open(folder, os.O_RDONLY))
    monkeypatch.setattr(system, "little_to_sync", lambda fd: True)
    monkeypatch.setattr(system, "sync_filesystem", lambda fd: results.pop(0) and not (tmp_path / "d").exists())
    return results


def publish(path, files=FILES):
    with sync.atomic_dir(path) as folder:
        for number in range(files):
            (folder / str(number)).write_bytes(b"x")


def test_many_files_take_one_call_before_the_rename(tmp_path, syncfs, disk_faults):
    syncfs.append(True)
    synced = disk_faults.watch("sync")
    publish(tmp_path / "d")
    assert syncfs == open_files(tmp_path) == []
    assert len(synced) <= 2


@pytest.mark.parametrize("why", ["few files", "busy", "failed", "unsupported"])
def test_otherwise_each_file_is_synced(tmp_path, syncfs, disk_faults, monkeypatch, why):
    if why == "busy":
        monkeypatch.setattr(system, "little_to_sync", lambda fd: False)
    elif why == "failed":
        syncfs += [False, True]  # a failure is reported once, so a second call would hide it
    elif why == "unsupported":
        monkeypatch.setattr(system, "open_filesystem", lambda folder: None)
    synced, files = disk_faults.watch("sync"), 3 if why == "few files" else FILES
    publish(tmp_path / "d", files)
    assert len(synced) >= files


def test_an_interrupted_sync_leaves_nothing(tmp_path, syncfs, monkeypatch):
    def cancelled(fd):
        raise asyncio.CancelledError

    monkeypatch.setattr(system, "sync_filesystem", cancelled)
    with pytest.raises(asyncio.CancelledError):
        publish(tmp_path / "d")
    assert names_under(tmp_path) == open_files(tmp_path) == []


def test_this_system_publishes_many_files(tmp_path):
    publish(tmp_path / "d")
    assert len(os.listdir(tmp_path / "d")) == FILES
