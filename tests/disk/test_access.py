"""No write, copy or extraction lets anybody read what they could not."""

import errno
import os
import stat
import struct
import sys
import tarfile

import pytest
from support.archives import entry, tar

from cleanstop import Cache, IngestError, fs, sync

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs POSIX modes and access lists")

ACL = "system.posix_acl_access"
ANYONE = 0xFFFFFFFF
# User 1234 may read, and the group may not, though the mode is 0o640.
ENTRIES = [(1, 6, ANYONE), (2, 4, 1234), (4, 0, ANYONE), (16, 4, ANYONE), (32, 0, ANYONE)]
ONE_MORE_USER = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *each) for each in ENTRIES)


@pytest.fixture(autouse=True)
def usual_umask():
    previous = os.umask(0o022)
    yield
    os.umask(previous)


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def made(path, mode, content=b"old"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    path.chmod(mode)
    return path


def give_list(path, name=ACL):
    try:
        os.setxattr(path, name, ONE_MORE_USER)
    except OSError:
        pytest.skip("this filesystem has no access lists")


def by_write(source, dest):
    with sync.atomic_write(dest) as file:
        file.write(source.read_bytes())


def by_path(source, dest):
    with sync.atomic_path(dest) as path:
        path.write_bytes(source.read_bytes())


COPIES = {
    "copy": fs.sync.copy,
    "upload": sync.upload,
    "download": sync.download,
    "partial": lambda source, dest: sync.download(source, dest, keep_partial=True),
    "ingest": lambda source, dest: sync.ingest(source, dest.parent),
}
each_copy = pytest.mark.parametrize("write", COPIES.values(), ids=COPIES)
each_write = pytest.mark.parametrize("write", [by_write, by_path, *COPIES.values()], ids=["write", "path", *COPIES])


@pytest.fixture
def source(tmp_path):
    return made(tmp_path / "in/a", 0o644, b"newer")


@pytest.fixture
def dest(tmp_path):
    return made(tmp_path / "out/a", 0o640)


@each_write
def test_an_access_list_is_kept(source, dest, write, naming):
    give_list(dest)
    write(source, dest)
    assert (dest.read_bytes(), os.getxattr(dest, ACL)) == (b"newer", ONE_MORE_USER)


@each_write
def test_the_folders_list_is_not_added(source, dest, write):
    give_list(dest.parent, "system.posix_acl_default")
    write(source, dest)
    assert ACL not in os.listxattr(dest) and mode_of(dest) == 0o640


@each_write
def test_another_group_gains_nothing(source, dest, write, monkeypatch):
    if os.geteuid() != 0:
        pytest.skip("only root can give a file to any group")
    os.chown(dest, -1, 4321)

    def refuse(*args):
        raise PermissionError(errno.EPERM, "not a member")

    monkeypatch.setattr(os, "chown", refuse)
    write(source, dest)
    assert mode_of(dest) == 0o600


@each_copy
@pytest.mark.parametrize("replacing", [False, True])
def test_a_copy_is_as_private_as_its_original_all_along(source, dest, write, replacing, naming, disk_faults):
    source.chmod(0o600)
    dest.chmod(0o644) if replacing else dest.unlink()
    modes = []
    disk_faults.before("write", lambda call: call.name == "pwrite" and modes.append(mode_of(call.args[0])))
    write(source, dest)
    assert set(modes) == {mode_of(dest)} == {0o600}


@each_copy
def test_a_copy_gets_the_list_of_its_original(source, dest, write):
    give_list(source)
    dest.unlink()
    write(source, dest)
    assert os.getxattr(dest, ACL) == ONE_MORE_USER


def test_private_folders_are_uploaded_as_such(tmp_path):
    made(tmp_path / "in/keys/a", 0o644).parent.chmod(0o700)
    made(tmp_path / "in/open/a", 0o644)
    (tmp_path / "in").chmod(0o750)
    sync.upload(tmp_path / "in", tmp_path / "out")
    assert [mode_of(tmp_path / "out" / name) for name in ("", "keys", "open")] == [0o750, 0o700, 0o755]


def test_a_marker_keeps_its_mode(source, dest):
    marker = made(dest.parent / "DONE", 0o600)
    sync.upload(source.parent, dest.parent, marker="DONE")
    assert marker.read_bytes() != b"old" and mode_of(marker) == 0o600


@pytest.mark.parametrize("changes_more", [False, True])
def test_a_marker_keeps_its_mode_through_a_run_that_fails(source, dest, disk_faults, changes_more):
    marker = made(dest.parent / "DONE", 0o600)
    disk_faults.fail("write", lambda call: OSError(errno.EIO, "Input/output error"), 1)
    with pytest.raises(IngestError):
        sync.upload(source.parent, dest.parent, marker="DONE")
    assert not marker.exists()
    if not changes_more:
        sync.upload(source.parent, dest.parent)
    sync.upload(source.parent, dest.parent, marker="DONE")
    assert mode_of(marker) == 0o600
    assert sorted(os.listdir(dest.parent)) == sorted(["DONE", dest.name])


@pytest.mark.parametrize("if_exists", ["overwrite", "append"])
def test_a_marker_of_shards_keeps_its_mode_through_a_run_that_fails(tmp_path, if_exists):
    def write(if_exists, error=None):
        with sync.shard_writer(tmp_path / "{}.txt", max_bytes=4, marker="DONE", if_exists=if_exists) as out:
            for number in range(3):
                out.write(b"row\n", state=number)
            if error:
                raise error

    write("overwrite")
    (tmp_path / "DONE").chmod(0o600)
    with pytest.raises(KeyError):
        write(if_exists, KeyError())
    assert not (tmp_path / "DONE").exists()
    write(if_exists)
    assert mode_of(tmp_path / "DONE") == 0o600
    assert not list(tmp_path.glob(".cleanstop-*"))


def test_members_are_as_private_as_in_the_archive_and_as_before(tmp_path):
    members = [entry("d", tarfile.DIRTYPE, mode=0o700), entry("key", mode=0o600), entry("a"), entry("b")]
    archive = made(tmp_path / "x.tar", 0o644, tar(*members))
    made(tmp_path / "x/a", 0o600).parent.chmod(0o750)
    sync.download(archive, tmp_path / "x", extract=True, if_exists="overwrite")
    modes = {name: mode_of(tmp_path / "x" / name) for name in ("", "d", "key", "a", "b")}
    assert modes == {"": 0o750, "d": 0o700, "key": 0o600, "a": 0o600, "b": 0o644}


def test_a_folder_that_replaces_a_private_one_is_private_while_it_is_filled(source, dest, disk_faults):
    dest.parent.chmod(0o700)
    modes = []
    disk_faults.before("write", lambda call: modes.extend(map(mode_of, dest.parents[1].glob(".cleanstop-1-*"))))
    sync.ingest(source, dest.parent, all_or_nothing=True, if_exists="overwrite")
    assert (set(modes), mode_of(dest.parent), mode_of(dest)) == ({0o700}, 0o700, 0o640)


@pytest.fixture
def closed(tmp_path):
    (tmp_path / "closed/sub").mkdir(parents=True)
    made(tmp_path / "closed/sub/a", 0o644)
    (tmp_path / "closed").chmod(0o700)
    return tmp_path / "closed"


@pytest.mark.parametrize("copy", [sync.ingest, sync.upload])
def test_a_private_folder_guards_its_copy_or_else_the_files_do(tmp_path, closed, copy):
    copy(closed, tmp_path / "new")
    assert (mode_of(tmp_path / "new"), mode_of(tmp_path / "new/sub/a")) == (0o700, 0o644)
    (tmp_path / "open").mkdir()
    copy(closed, tmp_path / "open")
    assert (mode_of(tmp_path / "open"), mode_of(tmp_path / "open/sub/a")) == (0o755, 0o600)


def test_a_private_folder_is_not_opened_by_all_or_nothing_or_a_cache(tmp_path, closed):
    sync.ingest(closed, tmp_path / "whole", all_or_nothing=True)
    assert mode_of(tmp_path / "whole/sub/a") == 0o600
    sync.ingest(closed / "sub", tmp_path / "out", cache=Cache(tmp_path / "cache"))
    assert [mode_of(path) for path in tmp_path.glob("cache/*/files/*") if not path.suffix] == [0o400]
