import asyncio
import errno
import os
import shutil

import pytest
from support import names_under, open_files

from cleanstop import SpaceError, TempManager, atomic_write, temp_file
from cleanstop.testing import cancel_everywhere

MIB = 1 << 20


async def write(path, size, **options):
    async with atomic_write(path, **options) as f:
        await f.write(bytes(size))


@pytest.fixture
def free_after_each_write(disk_faults):
    def measure(call):
        info = os.fstatvfs(call.args[0])
        seen.append(info.f_bavail * info.f_frsize)

    seen = []
    disk_faults.after("write", measure)
    return seen


@pytest.mark.parametrize(("mode", "fits", "more"), [("wb", bytes(10), b"x"), ("w", "é" * 5, "x")])
async def test_max_bytes_is_exact_and_the_file_is_gone_before_the_error(tmp_path, naming, mode, fits, more):
    with pytest.raises(OSError, match="incomplete"):
        async with atomic_write(tmp_path / "a", mode, max_bytes=10) as f:
            await f.write(fits)
            with pytest.raises(SpaceError, match="Raise max_bytes") as caught:
                await f.write(more)
            assert names_under(tmp_path) == open_files(tmp_path) == []
    assert caught.value.errno == errno.ENOSPC
    await write(tmp_path / "a", 10, max_bytes=10)
    assert (tmp_path / "a").stat().st_size == 10


async def test_rewriting_is_free_and_truncating_is_counted(tmp_path):
    async with TempManager(tmp_path, quota=10) as temps, temps.file() as f:
        for _ in range(3):
            await f.seek(0)
            await f.write(bytes(10))
        await f.truncate(4)
        with pytest.raises(OSError, match="Invalid"):
            await f.truncate(-1)
        assert temps.used == 4
        with pytest.raises(SpaceError):
            await f.truncate(11)
        assert (temps.used, names_under(tmp_path)) == (0, [])


@pytest.mark.parametrize(("min_free", "says"), [(None, "disk is full"), ("auto", "Free .* or more"), (MIB, "min_free")])
async def test_more_than_the_disk_holds_leaves_the_old_file(small_disk, naming, min_free, says):
    disk = small_disk(4 * MIB)
    (disk / "a").write_bytes(b"old")
    free = shutil.disk_usage(disk).free
    with pytest.raises(SpaceError, match=says):
        await write(disk / "a", 5 * MIB, min_free=min_free)
    assert (names_under(disk), (disk / "a").read_bytes(), shutil.disk_usage(disk).free) == (["a"], b"old", free)


async def test_concurrent_writers_never_take_free_space_under_min_free(small_disk, naming, free_after_each_write):
    disk = small_disk(16 * MIB)

    async def endless(number):
        async with atomic_write(disk / str(number), min_free=4 * MIB) as f:
            while True:
                await f.write(bytes(600_001))

    results = await asyncio.gather(*map(endless, range(24)), return_exceptions=True)
    assert {type(result) for result in results} == {SpaceError}
    assert 4 * MIB <= min(free_after_each_write) < 5 * MIB
    assert names_under(disk) == []


async def test_too_much_data_leaves_nothing_wherever_it_is_cancelled(small_disk, naming, free_after_each_write):
    disk = small_disk(4 * MIB)

    async def run():
        with pytest.raises(SpaceError):
            await write(disk / "a", 5 * MIB, min_free=MIB)

    def check():
        assert (names_under(disk), shutil.disk_usage(disk).used) == ([], 0)

    assert await cancel_everywhere(run, check)
    assert min(free_after_each_write) >= MIB


async def test_a_commit_to_a_disk_that_is_too_small_leaves_nothing_there(tmp_path, small_disk, naming):
    disk = small_disk(2 * MIB)
    async with temp_file(dir=tmp_path) as f:
        await f.write(bytes(3 * MIB))
        with pytest.raises(SpaceError):
            await f.commit(disk / "a")
        assert (f.committed, names_under(disk), os.path.getsize(f.path)) == (False, [], 3 * MIB)


@pytest.mark.parametrize(("total", "floor"), [(2000 * MIB, 100 * MIB), (1 << 40, 1 << 30)])
async def test_auto_keeps_the_smaller_of_1_gib_and_5_percent_but_spares_a_small_file(
    tmp_path, disk_faults, total, floor
):
    disk_faults.free_space(floor + 2 * MIB, total)
    await write(tmp_path / "above", MIB)
    disk_faults.free_space(floor, total)
    await write(tmp_path / "small", MIB - 1)
    with pytest.raises(SpaceError):
        await write(tmp_path / "large", MIB)
    with pytest.raises(SpaceError):
        async with TempManager(tmp_path) as temps, temps.directory() as folder:
            for name in "ab":
                await write(folder / name, MIB - 1)
    assert names_under(tmp_path) == ["above", "small"]
