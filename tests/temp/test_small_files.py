"""Many small files take whole blocks, and an inode each."""

import os
import shutil
import zipfile

import pytest
from support import names_under

from cleanstop import IngestError, Source, SpaceError, TempManager, fs, ingest, sync

MIB = 1 << 20


def sources(folder, name, size, count):
    (folder / "source").write_bytes(bytes(size))
    return [Source(folder / "source", name.format(number)) for number in range(count)]


@pytest.mark.slow
async def test_a_run_of_tiny_files_stops_at_the_floor(tmp_path, small_disk):
    disk = small_disk(8 * MIB)
    (disk / "other").write_bytes(bytes(6 * MIB))
    with pytest.raises(IngestError, match="min_free"):
        await ingest(sources(tmp_path, "{}", 40, 600), disk / "data", durable=False)
    assert shutil.disk_usage(disk).free >= 8 * MIB // 20


@pytest.mark.parametrize("name", ["{}", "{}/a/b/c"])
async def test_a_run_leaves_inodes_and_says_so(tmp_path, small_disk, naming, name):
    disk = small_disk(64 * MIB, inodes=200)
    with pytest.raises(IngestError, match="inode"):
        await ingest(sources(tmp_path, name, 0, 250), disk / "data", durable=False)
    assert os.statvfs(disk).f_favail >= 9


async def test_a_batch_leaves_inodes_though_tmpfs_counts_records_among_them(tmp_path, small_disk):
    disk = small_disk(64 * MIB, inodes=400)
    with pytest.raises(IngestError, match=r"inode.*min_free"):
        await ingest(sources(tmp_path, "{}", 0, 400), disk / "data")
    assert os.statvfs(disk).f_favail >= 15


async def test_an_archive_and_a_moved_tree_stop_before_the_last_inode(tmp_path, small_disk):
    disk = small_disk(64 * MIB, inodes=100)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for number in range(96):
            archive.writestr(str(number), "")
        archive.extractall(tmp_path / "tree")
    with pytest.raises(IngestError, match=r"inode.*min_free"):
        await ingest(tmp_path / "a.zip", disk, extract=True)
    with pytest.raises(SpaceError, match=r"97 inodes.*min_free"):
        await fs.move(tmp_path / "tree", disk)
    assert names_under(disk) == []


async def test_a_managers_files_leave_inodes(small_disk):
    disk = small_disk(64 * MIB, inodes=100)
    async with TempManager(disk) as temps:
        with pytest.raises(SpaceError, match="inode"):
            while True:
                async with temps.file(keep=True):
                    pass
        assert os.statvfs(disk).f_favail == 5


@pytest.mark.parametrize("inodes", [None, 50])
@pytest.mark.parametrize("by", ["atomic_write", "copy"])
def test_lone_files_one_after_another_never_take_the_last_block_or_inode(tmp_path, small_disk, inodes, by):
    disk = small_disk(MIB, inodes)
    (tmp_path / "a").write_bytes(b"x")
    with pytest.raises(SpaceError, match="min_free"):
        for number in range(300):
            if by == "copy":
                fs.sync.copy(tmp_path / "a", disk / str(number))
            else:
                with sync.atomic_write(disk / str(number)) as f:
                    f.write(b"x")
    assert os.statvfs(disk).f_bavail > 0
    assert os.statvfs(disk).f_favail > 0


def test_without_a_floor_the_error_still_says_that_inodes_ran_out(small_disk, naming):
    disk = small_disk(MIB, inodes=10)
    with pytest.raises(SpaceError, match="no inodes left"):
        for number in range(10):
            with sync.atomic_write(disk / str(number), min_free=None):
                pass
