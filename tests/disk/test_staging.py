import errno
import os
import sys

import pytest
from support import names_under

from cleanstop._disk import leftovers, system
from cleanstop._disk.staging import StagedFile, StagedFolder
from cleanstop._disk.target import file_target, folder_target


def failing(code):
    def fail(*args):
        raise OSError(code, os.strerror(code))

    return fail


def test_short_and_unordered_writes_make_a_whole_file(tmp_path, monkeypatch):
    real = StagedFile.write_some
    monkeypatch.setattr(StagedFile, "write_some", lambda file, offset, data: real(file, offset, data[:2]))
    with StagedFile() as file:
        file.create_for(target := file_target(tmp_path / "a"))
        file.write_at(5, b"world")
        file.write_at(0, b"hello")
        assert file.read_at(3, 4) == b"lowo"
        file.commit(target, mtime_ns=10**18)
    assert ((tmp_path / "a").read_bytes(), (tmp_path / "a").stat().st_mtime_ns) == (b"helloworld", 10**18)


def test_a_failed_sync_commits_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "sync", failing(errno.EIO))
    with pytest.raises(OSError, match=os.strerror(errno.EIO)), StagedFile() as file:
        file.create_for(target := file_target(tmp_path / "a"))
        file.commit(target)
    assert (file.committed, names_under(tmp_path)) == (False, [])


@pytest.mark.parametrize("links", [True, False])
def test_a_filesystem_without_rename_flags_still_does_not_overwrite(tmp_path, monkeypatch, links):
    monkeypatch.setattr(system, "_libc", lambda name: None)
    if not links:
        monkeypatch.setattr(os, "link", failing(errno.EPERM))
    for name in "ab":
        (tmp_path / name).write_text(name)
    with pytest.raises(FileExistsError):
        system.rename_new(str(tmp_path / "a"), str(tmp_path / "b"))
    system.rename_new(str(tmp_path / "a"), str(tmp_path / "c"))
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"b": "b", "c": "a"}


def replace_by_setting_aside(dest, monkeypatch):
    monkeypatch.setattr(system, "exchange", lambda first, second: False)
    (dest / "old").mkdir(parents=True)
    with StagedFolder() as folder:
        folder.create(str(dest.parent))
        folder.commit(folder_target(dest), overwrite=True, durable=True)


def test_the_old_folder_comes_back_if_the_new_one_cannot_take_its_place(tmp_path, monkeypatch):
    monkeypatch.setattr(system, "rename_new", failing(errno.EIO))
    with pytest.raises(OSError, match=os.strerror(errno.EIO)):
        replace_by_setting_aside(tmp_path / "d", monkeypatch)
    assert names_under(tmp_path) == ["d", "d/old"]


def test_the_old_folder_goes_only_once_the_rename_is_synced(tmp_path, monkeypatch):
    old_at_sync = {}
    monkeypatch.setattr(system, "sync_folder", lambda path: old_at_sync.update({path: any(tmp_path.rglob("old"))}))
    replace_by_setting_aside(tmp_path / "d", monkeypatch)
    assert old_at_sync[str(tmp_path)]
    assert names_under(tmp_path) == ["d"]


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX modes and links")
def test_discard_removes_read_only_folders_and_follows_no_link(tmp_path):
    (tmp_path / "mine" / "data").mkdir(parents=True)
    with StagedFolder() as folder:
        os.mkdir(inner := os.path.join(folder.create(str(tmp_path)), "inner"))
        os.symlink(tmp_path / "mine", os.path.join(inner, "link"))
        os.chmod(inner, 0)
    assert names_under(tmp_path) == ["mine", "mine/data"]


def test_a_failed_clean_up_warns_with_the_path_and_hides_no_error(tmp_path, monkeypatch):
    monkeypatch.setattr(leftovers, "remove_any", failing(errno.EIO))
    with pytest.warns(RuntimeWarning, match=r"\.cleanstop-1-t-"), pytest.raises(KeyError), StagedFolder() as folder:
        folder.create(str(tmp_path))
        raise KeyError
    monkeypatch.undo()
    folder.discard()
    assert names_under(tmp_path) == []


@pytest.mark.skipif(sys.platform != "linux", reason="needs renameat2")
def test_a_folder_is_exchanged_with_no_moment_at_which_its_name_is_missing(small_disk, monkeypatch):
    disk = small_disk()
    (disk / "d" / "old").mkdir(parents=True)
    monkeypatch.setattr(os, "rename", failing(errno.EIO))
    with StagedFolder() as folder:
        folder.create(str(disk))
        folder.commit(folder_target(disk / "d"), overwrite=True, durable=True)
    assert (folder.committed, names_under(disk)) == (True, ["d"])
