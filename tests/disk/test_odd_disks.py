"""Disks that fold names, refuse to rename folders, or fail, and links that make two names one."""

import errno
import os
import pickle
import shutil
import subprocess

import pytest
from support import names_under
from support.archives import tar
from support.ingestion import contents

from cleanstop import IngestError, Source, SourceError, fs, ingest, sync

pytestmark = pytest.mark.skipif(os.name == "nt", reason="needs links and mounts")


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def error(number):
    return lambda call: OSError(number, os.strerror(number), "from", None, "to")


@pytest.fixture
def mount(tmp_path):
    def run(*arguments):
        (tmp_path / "mount").mkdir()
        if subprocess.run(["mount", *arguments, tmp_path / "mount"], capture_output=True, check=False).returncode:
            pytest.skip("this filesystem cannot be mounted here")
        return tmp_path / "mount"

    yield run
    if os.path.ismount(tmp_path / "mount"):
        subprocess.run(["umount", "--lazy", tmp_path / "mount"], check=True)


@pytest.fixture
def exfat(tmp_path, mount):
    if not shutil.which("mkfs.exfat"):
        pytest.skip("needs exfatprogs and exfat-fuse")
    with open(tmp_path / "image", "wb") as image:
        image.truncate(64 << 20)
    subprocess.run(["mkfs.exfat", tmp_path / "image"], check=True, capture_output=True)
    return mount("-o", "loop", "-t", "exfat-fuse", tmp_path / "image")


@pytest.fixture
def overlay(small_disk, mount):
    """Gives the image's folder, and a function that mounts a container over it."""
    disk = small_disk()
    for name in ("image", "upper", "work"):
        (disk / name).mkdir()
    layers = f"lowerdir={disk}/image,upperdir={disk}/upper,workdir={disk}/work,redirect_dir=off"
    return disk / "image", lambda: mount("-t", "overlay", "-o", layers, "overlay")


ALIKE = pytest.mark.parametrize("paths", [("A", "a"), ("D/a", "d/a"), ("F", "f/a"), ("\u00c4", "\u00e4")], ids=ascii)


@ALIKE
@pytest.mark.parametrize("lazy", [list, iter])
async def test_names_clash_on_a_disk_that_folds_them(server, exfat, paths, lazy):
    server.put("1", b"1")
    sources = [Source(server.url("1"), paths[0]), Source(server.url("2"), paths[1])]
    report = await ingest(lazy(sources), exfat, errors="continue")
    assert "need the name" in str(report.failed[0].error)
    assert contents(exfat) == {paths[0]: b"1"}


@ALIKE
def test_they_are_two_files_on_a_disk_that_does_not(small_disk, tmp_path, paths):
    fill(tmp_path, {"1": b"1", "2": b"2"})
    sync.ingest([Source(tmp_path / "1", paths[0]), Source(tmp_path / "2", paths[1])], disk := small_disk())
    assert contents(disk) == {paths[0]: b"1", paths[1]: b"2"}


def test_members_clash_on_a_disk_that_folds_their_names(exfat, tmp_path):
    fill(tmp_path, {"x.tar": tar(files={"A": b"1", "a": b"2"})})
    with pytest.raises(SourceError, match="does not tell its name"):
        sync.download(tmp_path / "x.tar", exfat / "x", extract=True)


def test_a_marker_never_replaces_a_file(exfat, tmp_path):
    with pytest.raises(IngestError, match="one file in the target"):
        sync.upload(fill(tmp_path / "in", {"done": b"1"}), exfat, marker="DONE")


@pytest.fixture
def linked(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/latest").symlink_to("v2")
    return tmp_path / "out"


@pytest.mark.parametrize("write", [sync.ingest, sync.upload])
@pytest.mark.parametrize("old", [{}, {"v2/a": b"old"}])
def test_no_write_goes_through_a_link_to_another_file_of_the_run(tmp_path, linked, write, old):
    fill(linked, old)
    with pytest.raises(IngestError, match="one file there"):
        write(fill(tmp_path / "in", {"latest/a": b"1", "v2/a": b"2"}), linked)
    assert {name: content for name, content in contents(linked).items() if name != "latest/a"} == old


def test_what_was_sent_through_a_link_is_no_extra(tmp_path, linked):
    fill(linked, {"v2/a": b"old", "v2/b": b"old"})
    sync.upload(fill(tmp_path / "in", {"latest/a": b"new"}), linked, delete=True)
    assert contents(linked / "v2") == {"a": b"new"}


def test_a_backup_may_have_the_links_of_its_source(tmp_path, linked):
    fill(linked, {"v2/a": b"old"})
    (fill(tmp_path / "in", {"v2/a": b"new"}) / "latest").symlink_to("v2")
    sync.upload(tmp_path / "in", linked)
    assert (linked / "latest").is_symlink() and contents(linked / "v2") == {"a": b"new"}


def replace_folder(path):
    with sync.atomic_dir(path, overwrite=True) as folder:
        (folder / "new").write_bytes(b"new")


def test_a_folder_of_an_image_is_replaced(overlay):
    image, start = overlay
    fill(image, {"d/sub/old": b"old"})
    replace_folder((root := start()) / "d")
    assert names_under(root) == ["d", "d/new"]


def test_it_comes_back_whole_if_its_removal_fails(overlay, disk_faults):
    image, start = overlay
    fill(image, old := {"d/a": b"1", "d/sub/b": b"2"})
    root = start()
    disk_faults.fail("remove", error(errno.EIO), times=1, when=lambda call: call.name == "rmdir")
    with pytest.raises(OSError, match="not in place"):
        replace_folder(root / "d")
    assert contents(root) == old


def test_an_edited_folder_of_an_image_is_set_aside(overlay, tmp_path):
    image, start = overlay
    sync.ingest(fill(tmp_path, {"x.tar": tar(files={"a": b"1"})}) / "x.tar", image, extract=True)
    fill(image, {"x/a": b"mine"})
    root = start()
    fill(root / ".cleanstop-replaced", {"earlier": b""})
    if not os.listxattr(root / "x"):
        pytest.skip("this tmpfs has no extended attributes")
    sync.ingest(fill(tmp_path, {"x.tar": tar(files={"a": b"22"})}) / "x.tar", root, extract=True)
    assert (contents(root / "x"), contents(root / ".cleanstop-replaced/x")) == ({"a": b"22"}, {"a": b"mine"})


def test_checkpoints_of_an_image_are_rotated_out(overlay):
    def save(folder, step):
        with sync.checkpoints(folder, keep=1) as run, run.save(step) as staged:
            (staged / "weights").write_text("1")

    image, start = overlay
    save(image, 1)
    save(root := start(), 2)
    assert [path.name[-1] for path in root.glob("step-*")] == ["2"]


@pytest.mark.parametrize("number", [errno.ENOTSUP, errno.EXDEV])
def test_a_mount_that_renames_no_folder_is_named_as_the_cause(tmp_path, disk_faults, number):
    fill(tmp_path, {"d/old": b"old"})
    disk_faults.without_exchange()
    disk_faults.fail("rename", error(number), when=lambda call: call.name != "exchange" and os.path.isdir(call.args[0]))
    with pytest.raises(OSError, match=r"cannot rename folders.*not in place"):
        replace_folder(tmp_path / "d")
    assert names_under(tmp_path) == ["d", "d/old"]


def by_write(source, dest):
    with sync.atomic_write(dest) as file:
        file.write(source.read_bytes())


@pytest.mark.parametrize("write", [by_write, sync.download])
@pytest.mark.parametrize(
    ("operation", "step"),
    [("write", "writing"), ("sync", "syncing the file"), ("rename", "its name"), ("sync folder", "syncing")],
)
def test_an_error_names_the_path_the_step_and_the_outcome(tmp_path, disk_faults, write, operation, step):
    fill(tmp_path, {"source": b"newer", "out/a": b"old"})
    disk_faults.fail(operation, error(errno.EIO))
    with pytest.raises(OSError, match=step) as caught:
        write(tmp_path / "source", tmp_path / "out/a")
    message = str(pickle.loads(pickle.dumps(caught.value)))
    assert caught.value.errno == errno.EIO and str(tmp_path / "out") in message
    assert ("is in place" if (tmp_path / "out/a").read_bytes() == b"newer" else "is not in place") in message


def test_a_move_says_that_only_the_removal_of_its_source_failed(tmp_path, small_disk, disk_faults):
    source = fill(tmp_path, {"a": b"1"}) / "a"
    disk_faults.fail("remove", error(errno.EIO), when=lambda call: call.args[0] == str(source))
    with pytest.raises(OSError, match="new content is in place"):
        fs.sync.move(source, small_disk())
