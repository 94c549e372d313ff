import errno
import inspect
import os
import shutil
import sys

import anyio
import pytest
from support import names_under, on_every_loop, on_virtual_clock, open_files
from support.ingestion import contents, noise
from support.locks import inject
from support.loops import cancel_from_thread
from support.sizes import size_of

from cleanstop import SpaceError, fs
from cleanstop.testing import cancel_everywhere

posix = pytest.mark.skipif(sys.platform == "win32", reason="POSIX modes and links")
TREE = {"a": b"a", "sub/b": b"b", "sub/deep/c": b"c"}


def make_tree(top):
    for name, content in TREE.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_bytes(content)
    return top


@pytest.fixture
def other_filesystem(monkeypatch, tmp_path):
    """Renames out of `tmp_path / "from"` fail as they do between two disks."""

    def crossing(source, target):
        return str(source).startswith(str(tmp_path / "from"))

    inject(monkeypatch, "replace", lambda: OSError(errno.EXDEV, "Cross-device link"), float("inf"), crossing)


def test_the_async_and_blocking_operations_take_the_same_arguments():
    assert set(fs.__all__) - {"sync", "Opening"} == set(fs.sync.__all__)
    for name in fs.sync.__all__:
        assert list(inspect.signature(getattr(fs, name)).parameters) == list(
            inspect.signature(getattr(fs.sync, name)).parameters
        )


@on_every_loop
async def test_each_operation_does_what_the_standard_librarys_does(tmp_path):
    await fs.makedirs(tmp_path / "a" / "b")
    async with fs.open(tmp_path / "a" / "f", "w", encoding="utf-8") as file:
        await file.write("één\n2")
    assert file.closed
    file = await fs.open(tmp_path / "a" / "f", encoding="utf-8")
    assert [line async for line in file] == ["één\n", "2"]
    await file.close()

    assert await fs.copy(tmp_path / "a" / "f", tmp_path) == str(tmp_path / "f")
    await fs.rename(tmp_path / "f", tmp_path / "g")
    await fs.replace(tmp_path / "g", tmp_path / "a" / "f")
    assert await fs.move(tmp_path / "a" / "f", tmp_path / "a" / "b") == str(tmp_path / "a" / "b" / "f")
    assert await fs.listdir(tmp_path / "a") == ["b"]
    assert (await fs.stat(tmp_path / "a" / "b" / "f")).st_size > 0
    await fs.remove(tmp_path / "a" / "b" / "f")
    await fs.rmdir(tmp_path / "a" / "b")
    await fs.rmtree(make_tree(tmp_path / "a"))
    assert names_under(tmp_path) == []


@pytest.mark.parametrize("remove", [fs.sync.remove, fs.sync.rmdir, fs.sync.rmtree])
def test_what_is_missing_is_an_error_unless_that_is_ok(tmp_path, remove):
    with pytest.raises(FileNotFoundError):
        remove(tmp_path / "no")
    remove(tmp_path / "no", missing_ok=True)


@posix
def test_rmtree_follows_no_link(tmp_path):
    make_tree(tmp_path / "precious")
    (make_tree(tmp_path / "tree") / "sub" / "link").symlink_to(tmp_path / "precious")
    (tmp_path / "link").symlink_to("precious")
    for path in (tmp_path / "link", f"{tmp_path}/link/"):
        with pytest.raises(NotADirectoryError):
            fs.sync.rmtree(path)
    fs.sync.rmtree(tmp_path / "tree")
    assert sorted(os.listdir(tmp_path)) == ["link", "precious"] and contents(tmp_path / "precious") == TREE


@posix
def test_nor_one_that_takes_a_folders_place_meanwhile(tmp_path, disk_faults):
    make_tree(tmp_path / "precious")
    make_tree(tree := tmp_path / "tree")

    def swap(call):
        if not tree.is_symlink():
            tree.rename(tmp_path / "moved")
            tree.symlink_to("precious")

    disk_faults.before("remove", swap)
    fs.sync.rmtree(tree, ignore_errors=True)
    assert tree.is_symlink()
    assert contents(tmp_path / "precious") == TREE


def test_rmtree_reports_each_failure_as_shutils_does(tmp_path, monkeypatch):
    tree, heard = make_tree(tmp_path / "tree"), []
    inject(monkeypatch, "unlink", lambda: OSError(errno.EIO, "broken", "b"), 99, lambda path: path.endswith("b"))
    with pytest.raises(OSError, match="broken") as raised:
        fs.sync.rmtree(tree)
    assert raised.value.filename == str(tree / "sub" / "b")
    fs.sync.rmtree(tree, onerror=lambda call, path, info: heard.append((path, info[0])))
    assert heard[0] == (str(tree / "sub" / "b"), OSError) and len(heard) == 3
    assert contents(tree) == {"sub/b": b"b"}


async def test_a_cancelled_rmtree_stops_between_entries(tmp_path, disk_faults):
    for number in range(20):
        (tmp_path / str(number)).touch()
    with anyio.CancelScope() as scope:
        disk_faults.hold("remove", then=cancel_from_thread(scope))
        await fs.rmtree(tmp_path)
    assert len(os.listdir(tmp_path)) == 19 and open_files(tmp_path) == []


async def test_a_cancelled_copy_stops_at_the_next_chunk_and_leaves_the_old_file(tmp_path, disk_faults):
    (tmp_path / "big").write_bytes(noise(3 * size_of("write_chunk")))
    (tmp_path / "copy").write_bytes(b"old")
    writes = disk_faults.watch("write")
    with anyio.CancelScope() as scope:
        disk_faults.hold("write", then=cancel_from_thread(scope))
        await fs.copy(tmp_path / "big", tmp_path / "copy")
    assert (len(writes), (tmp_path / "copy").read_bytes(), names_under(tmp_path)) == (1, b"old", ["big", "copy"])


@posix
def test_copy_keeps_the_mode_and_can_copy_a_link(tmp_path):
    (tmp_path / "f").write_bytes(b"x")
    (tmp_path / "f").chmod(0o751)
    (tmp_path / "link").symlink_to("f")
    fs.sync.copy(tmp_path / "link", tmp_path / "g")
    fs.sync.copy(tmp_path / "link", tmp_path / "h", follow_symlinks=False)
    assert ((tmp_path / "g").lstat().st_mode, os.readlink(tmp_path / "h")) == (0o100751, "f")


def test_mistakes_are_refused_and_change_nothing(tmp_path):
    tree = make_tree(tmp_path / "tree")
    with pytest.raises(shutil.SameFileError):
        fs.sync.copy(tree / "a", tree)
    with pytest.raises(IsADirectoryError):
        fs.sync.copy(tree / "sub", tmp_path / "x")
    with pytest.raises(shutil.Error, match="into itself"):
        fs.sync.move(tree, tree / "sub")
    with pytest.raises(shutil.Error, match="already exists"):
        fs.sync.move(tree / "a", tree)
    with pytest.raises(ValueError, match="lock_timeout"):
        fs.sync.remove(tree / "a", lock_timeout=-1)
    assert contents(tree) == TREE and os.listdir(tmp_path) == ["tree"]


def test_move_takes_a_tree_to_a_real_other_disk_or_leaves_it(tmp_path, small_disk):
    disk, tree = small_disk(4 << 20), make_tree(tmp_path / "tree")
    (tree / "link").symlink_to("a")
    os.utime(tree / "a", ns=(5, 10**18))
    (tree / "big").write_bytes(bytes(5 << 20))
    for min_free in ("auto", 0):
        with pytest.raises(SpaceError):
            fs.sync.move(tree, disk, min_free=min_free)
        assert names_under(disk) == []
    (tree / "big").unlink()
    fs.sync.move(tree, disk)
    assert contents(disk / "tree") == TREE | {"link": b"a"} and (disk / "tree" / "link").is_symlink()
    assert (disk / "tree" / "a").stat().st_mtime_ns == 10**18 and names_under(tmp_path) == []


@on_every_loop
async def test_a_move_cancelled_anywhere_leaves_one_whole_tree(tmp_path, other_filesystem):
    make_tree(tmp_path / "from")

    def check():
        (name,) = os.listdir(tmp_path)
        assert contents(tmp_path / name) == TREE and open_files(tmp_path) == []
        os.rename(tmp_path / name, tmp_path / "from")

    assert await cancel_everywhere(lambda: fs.move(tmp_path / "from", tmp_path / "to"), check)


@on_every_loop
async def test_an_open_cancelled_anywhere_leaves_no_handle(tmp_path):
    async def fn():
        async with fs.open(tmp_path / "f", "wb") as file:
            await file.write(b"x")
        file = await fs.open(tmp_path / "f", "rb")
        try:
            await file.read()
        finally:
            await file.close()

    def check():
        assert open_files(tmp_path) == []

    assert await cancel_everywhere(fn, check)


@on_virtual_clock(patience=0.02)
async def test_wait_for_file_returns_when_it_appears_or_times_out(tmp_path):
    with pytest.raises(TimeoutError, match="late did not appear"):
        await fs.wait_for_file(tmp_path / "late", timeout=0.2)

    async def write():
        await anyio.sleep(0.3)
        (tmp_path / "late").touch()

    async with anyio.create_task_group() as group:
        group.start_soon(write)
        await fs.wait_for_file(tmp_path / "late")
        assert (tmp_path / "late").exists()


def test_wait_for_file_looks_once_even_with_no_time(tmp_path):
    fs.sync.wait_for_file(tmp_path, timeout=0)
    with pytest.raises(TimeoutError):
        fs.sync.wait_for_file(tmp_path / "never", timeout=0.01)


@posix
@pytest.mark.parametrize(("source", "dest"), [("a", "a"), ("sub", "sub/deep/new")])
def test_a_move_onto_itself_through_a_second_mount_loses_nothing(tmp_path, other_filesystem, monkeypatch, source, dest):
    make_tree(tmp_path / "from")
    (tmp_path / "again").symlink_to("from")
    monkeypatch.setattr(os.path, "realpath", os.path.abspath)  # no path shows that two mounts are of one folder
    with pytest.raises(shutil.Error, match="itself"):
        fs.sync.move(tmp_path / "from" / source, tmp_path / "again" / dest)
    assert contents(tmp_path / "from") == TREE
