import asyncio

import pytest
from support import names_under, on_every_loop, open_files

from cleanstop import SpaceError, TempManager, atomic_path, atomic_write


async def keep(temps, size):
    async with temps.file(suffix=".csv", keep=True) as f:
        await f.write(bytes(size))
    return f


async def write(path, size):
    async with atomic_write(path) as f:
        await f.write(bytes(size))


@on_every_loop
async def test_a_kept_file_lives_closed_for_as_long_as_the_manager(tmp_path):
    async with TempManager(tmp_path) as temps:
        f = await keep(temps, 5)
        assert (f.path.read_bytes(), temps.used, open_files(tmp_path)) == (bytes(5), 5, [])
    assert (temps.used, names_under(tmp_path)) == (0, [])


async def test_an_unfinished_file_is_not_kept(tmp_path):
    async with TempManager(tmp_path) as temps:
        with pytest.raises(KeyError):
            async with temps.file(keep=True) as f:
                await f.write(b"x")
                raise KeyError
        assert (temps.used, names_under(tmp_path)) == (0, [])


async def test_used_counts_bytes_whether_or_not_they_are_flushed(tmp_path):
    async with TempManager(tmp_path) as temps:
        async with temps.file("w") as f:
            await f.write("éé")
            assert temps.used == 4
            await f.seekable()
            assert temps.used == 4
        assert temps.used == 0


async def test_our_writes_beneath_a_folder_count(tmp_path):
    async with TempManager(tmp_path, quota=100) as temps:
        async with temps.directory() as folder:
            await write(folder / "a", 40)
            await write(folder / "a", 30)
            async with atomic_path(folder / "b") as path:
                path.write_bytes(bytes(20))
            assert temps.used == 50
            with pytest.raises(SpaceError, match="quota"):
                await write(folder / "c", 51)
            assert names_under(folder) == ["a", "b"]
        assert (temps.used, names_under(tmp_path)) == (0, [])


async def test_a_deleted_file_makes_room(tmp_path):
    async with TempManager(tmp_path, quota=100) as temps:
        (await keep(temps, 80)).path.unlink()
        await keep(temps, 90)
        assert temps.used == 90


async def test_the_bytes_of_a_kept_file_follow_its_commit(tmp_path):
    async with TempManager(tmp_path, quota=100) as temps:
        await (await keep(temps, 80)).commit(tmp_path / "out")
        assert temps.used == 0
        async with temps.directory() as folder:
            await (await keep(temps, 80)).commit(folder / "in")
            assert temps.used == 80
        assert temps.used == 0
    assert names_under(tmp_path) == ["out"]


async def test_concurrent_files_share_the_quota(tmp_path):
    async with TempManager(tmp_path, quota=100) as temps:
        results = await asyncio.gather(*(keep(temps, 30) for _ in range(10)), return_exceptions=True)
        assert sum(isinstance(result, SpaceError) for result in results) == 7
        assert (temps.used, len(names_under(tmp_path))) == (90, 3)


async def test_a_manager_in_anothers_folder_is_bound_by_both_quotas(tmp_path):
    async with TempManager(tmp_path, quota=100) as outer, outer.directory() as folder, TempManager(folder) as inner:
        await keep(inner, 60)
        assert (outer.used, inner.used) == (60, 60)
        async with inner.directory() as deeper:
            with pytest.raises(SpaceError):
                await write(deeper / "a", 60)


async def test_a_file_that_outlives_its_block_goes_with_the_manager(tmp_path):
    async with TempManager(tmp_path) as temps:
        block = temps.file()
        f = await block.__aenter__()
    assert (f.closed, names_under(tmp_path)) == (True, [])
    await block.__aexit__(None, None, None)


async def test_a_manager_that_is_not_open_says_how_to_open_it(tmp_path):
    with pytest.raises(RuntimeError, match="async with TempManager"):
        await keep(TempManager(tmp_path), 1)
