"""What users of `tempfile` expect of a file with a path."""

import asyncio
import gzip
import io
import os
import shutil
import wave
import zipfile
from contextlib import suppress

import pytest
from support import names_under, on_every_loop, open_files
from support.leaks import TEMP_NAME

from cleanstop import SpaceError, TempManager, atomic_write, fs, run_in_thread, sync, temp_dir, temp_file
from cleanstop.testing import cancel_everywhere

posix = pytest.mark.skipif(os.name == "nt", reason="Windows cannot move an open file")


@posix
@pytest.mark.parametrize("move", [os.replace, os.link, shutil.move])
@pytest.mark.parametrize("fails", [False, True])
async def test_a_file_that_is_moved_in_the_block_gets_all_its_writes(tmp_path, move, fails):
    def blocking():
        with suppress(KeyError), sync.temp_file("w", dir=tmp_path) as g:
            g.write("one")
            move(g.path, tmp_path / "g")
            g.write("two")
            if fails:
                raise KeyError

    await run_in_thread(blocking)
    with suppress(KeyError):
        async with temp_file(dir=tmp_path) as f:
            await f.write(b"one")
            move(f.path, tmp_path / "f")
            await f.write(b"two")
            if fails:
                raise KeyError
    assert {name: (tmp_path / name).read_text() for name in names_under(tmp_path)} == {"f": "onetwo", "g": "onetwo"}


@pytest.mark.parametrize("name", ["move", "copy", "replace", "rename"])
async def test_our_operations_flush_it_first(tmp_path, name):
    async with temp_file(dir=tmp_path) as f:
        await f.write(b"new")
        await getattr(fs, name)(f.path, tmp_path / "a")
        assert (tmp_path / "a").read_bytes() == b"new"
    assert names_under(tmp_path) == ["a"]


async def test_it_is_whole_when_moved_to_another_filesystem_with_its_folder(tmp_path, small_disk):
    disk = small_disk()
    async with temp_dir(dir=tmp_path) as folder, temp_file(dir=folder) as f:
        await f.write(b"new")
        await fs.move(folder, disk / "d")
    assert (disk / "d" / f.path.name).read_bytes() == b"new"


async def test_a_copy_by_other_code_gets_a_large_write_and_is_warned_of_a_small_one(tmp_path, small_disk):
    disk = small_disk()
    async with temp_file(dir=tmp_path) as f:
        await f.write(bytes(20_000))
        shutil.move(f.path, disk / "a")
    assert (disk / "a").stat().st_size == 20_000
    with pytest.warns(RuntimeWarning, match="flush it first"):
        async with temp_file(dir=tmp_path) as f:
            await f.write(b"x")
            shutil.move(f.path, disk / "b")


def test_a_blocking_file_warns_of_a_copy_that_lacks_its_last_write(tmp_path, small_disk):
    disk = small_disk()
    with pytest.warns(RuntimeWarning, match="flush it first"), sync.temp_file(dir=tmp_path) as g:
        g.write(b"x")
        shutil.move(g.path, disk / "b")


async def test_a_closed_file_can_be_moved_on_every_system(tmp_path):
    async with temp_file("w", dir=tmp_path) as f:
        await f.write("new")
        await f.close()
        os.replace(f.path, tmp_path / "a")
    assert (tmp_path / "a").read_text() == "new"


def test_no_temp_name_ends_up_inside_an_archive(tmp_path, naming):
    with sync.atomic_write(tmp_path / "a.csv.gz") as f, gzip.GzipFile(fileobj=f, mode="wb") as packed:
        packed.write(b"x")
    with sync.atomic_path(tmp_path / "b.csv.gz") as path, gzip.open(path, "wb"):
        pass
    with sync.atomic_path(tmp_path / "c.csv.zip") as path, zipfile.ZipFile(path, "w") as archive:
        archive.writestr(path.stem, "")
    assert [(tmp_path / f"{name}.csv.gz").read_bytes()[10:16] for name in "ab"] == [b"a.csv\0", b"b.csv\0"]
    assert archive.namelist() == ["c.csv"]


def test_mode_is_what_open_would_report(tmp_path):
    with sync.atomic_write(tmp_path / "a.wav") as f, wave.open(f) as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
    with sync.atomic_write(tmp_path / "b", "w") as f, sync.temp_file(dir=tmp_path) as g:
        assert (f.mode, f.buffer.mode, g.mode) == ("w", "wb", "rb+")


async def test_a_prefix_follows_our_own_part_of_the_name(tmp_path):
    name = {"prefix": "up_", "suffix": ".csv"}
    async with (
        TempManager(tmp_path) as temps,
        temps.file(**name),
        temps.directory(**name),
        temp_file(dir=tmp_path, **name),
        temp_dir(dir=tmp_path, **name),
    ):
        assert [TEMP_NAME.sub("", each) for each in names_under(tmp_path)] == ["-up_.csv"] * 4


async def test_errors_and_the_update_modes_and_readinto1(tmp_path):
    async with temp_file("r+", dir=tmp_path, encoding="ascii", errors="replace") as f:
        await f.write("é!")
        await f.seek(0)
        assert (await f.read(), f.errors, f.mode) == ("?!", "replace", "r+")
    async with temp_file("r+b", dir=tmp_path) as f:
        await f.write(b"abc")
        await f.seek(1)
        assert (await f.readinto1(buffer := bytearray(3)), buffer) == (2, b"bc\0")
    with pytest.raises(ValueError, match="starts empty"):
        async with atomic_write(tmp_path / "a", "r+b"):
            pytest.fail("entered")


@pytest.mark.parametrize("waited", [True, False])
async def test_a_write_whose_task_was_cancelled_before_it_began_is_no_mistake(tmp_path, waited):
    async with atomic_write(tmp_path / "a") as f:
        await f.write(b"a")
        (task := asyncio.ensure_future(f.write(b""))).cancel()
        if waited:
            await asyncio.wait([task])
    assert (tmp_path / "a").read_bytes() == b"a"


@on_every_loop
async def test_a_spooled_file_goes_to_the_disk_once_it_is_larger_than_spool(tmp_path):
    async with temp_file(dir=tmp_path, spool=10) as f:
        await f.write(b"0123456789")
        await f.seek(8)
        assert (names_under(tmp_path), f.name) == ([], None)
        with pytest.raises(AttributeError, match="rollover"):
            _ = f.path
        with pytest.raises(io.UnsupportedOperation, match="rollover"):
            f.fileno()
        await f.write(b"abc")
        await f.flush()
        assert (f.path.read_bytes(), await f.tell(), f.name) == (b"01234567abc", 11, str(f.path))
    assert names_under(tmp_path) == open_files(tmp_path) == []


@pytest.mark.parametrize("closed", [False, True])
async def test_a_spooled_file_can_be_committed_or_kept(tmp_path, closed):
    async with TempManager(tmp_path) as temps:
        for keep in (False, True):
            async with temps.file("w", spool="1MiB", keep=keep) as f:
                await f.write("é")
                if closed:
                    await f.close()
                if not keep:
                    await f.commit(tmp_path / "a")
        assert (f.path.read_bytes(), (tmp_path / "a").read_bytes(), temps.used) == ("é".encode(), "é".encode(), 2)


async def test_bytes_in_memory_count_towards_the_quota(tmp_path):
    async with TempManager(tmp_path, quota=10) as temps, temps.file(spool=100) as f:
        await f.write(b"abcdefgh")
        await f.truncate(2)
        await f.truncate(4)
        await f.seek(0)
        assert (await f.read(), temps.used) == (b"ab\0\0", 4)
        with pytest.raises(SpaceError):
            await f.write(bytes(7))
        with pytest.raises(OSError, match="incomplete"):
            await f.commit(tmp_path / "a")
        assert temps.used == 0


def test_a_blocking_spooled_file_rolls_over_when_its_path_or_descriptor_is_needed(tmp_path):
    with sync.temp_file(dir=tmp_path, spool=100) as f, sync.temp_file("w+", dir=tmp_path, spool=100) as g:
        f.write(b"abc"), g.write("ab"), g.flush()
        assert names_under(tmp_path) == []
        assert (f.path.read_bytes(), os.fstat(g.fileno()).st_size) == (b"abc", 2)


async def test_a_spooled_file_leaves_nothing_wherever_it_is_cancelled(tmp_path):
    async def run():
        async with temp_file(dir=tmp_path, spool=10) as f:
            await f.write(bytes(5))
            await f.write(bytes(50))

    def check():
        assert names_under(tmp_path) == open_files(tmp_path) == []

    assert await cancel_everywhere(run, check)
