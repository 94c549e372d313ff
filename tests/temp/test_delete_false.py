import os
import sys

import anyio
import pytest
from support import names_under, on_every_loop

from cleanstop import TempManager, sweep, sync, temp_file
from cleanstop.testing import cancel_everywhere


@pytest.mark.parametrize("spool", [None, "1MiB"])
@on_every_loop("asyncio", "trio")
async def test_the_file_stays_whole_under_the_name_that_it_had(tmp_path, spool):
    async with temp_file("w", dir=tmp_path, prefix="rows", suffix=".csv", spool=spool, delete=False) as f:
        await f.write("id\n")
        during = f.path if spool is None else None
    assert list(tmp_path.iterdir()) == [during or f.path]
    assert f.path.name.endswith("-rows.csv") and f.path.read_text() == "id\n"
    assert f.committed


def test_an_error_removes_the_file(tmp_path):
    with pytest.raises(KeyError), sync.temp_file(dir=tmp_path, delete=False):
        raise KeyError
    assert not names_under(tmp_path)


def test_a_commit_still_moves_the_file(tmp_path):
    with sync.temp_file(dir=tmp_path, delete=False) as f:
        f.commit(tmp_path / "final")
    assert os.listdir(tmp_path) == ["final"]


@on_every_loop("asyncio", "trio")
async def test_a_cancellation_leaves_nothing_or_the_whole_file(tmp_path):
    files = []

    async def write():
        async with temp_file(dir=tmp_path, delete=False) as f:
            files.append(f)
            await f.write(b"whole")

    def check():
        assert set(tmp_path.iterdir()) == {f.path for f in files if f.committed}
        assert all(path.read_bytes() == b"whole" for path in tmp_path.iterdir())

    assert await cancel_everywhere(write, check) > 1


@pytest.mark.parametrize("end", ["sys.exit()", "os._exit(0)"])
async def test_exit_and_sweep_take_an_unfinished_file_and_not_one_that_stayed(tmp_path, end):
    program = f"""
import os, sys
from cleanstop import sync
with sync.temp_file(dir=sys.argv[1], delete=False) as f:
    f.write(b"whole")
with sync.temp_file(dir=sys.argv[1], prefix="a-b", delete=False):
    {end}
"""
    await anyio.run_process([sys.executable, "-c", program, tmp_path])
    assert not (await sweep(tmp_path, older_than=0)).kept
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"whole"]


@pytest.mark.parametrize("keep", [False, True])
async def test_the_file_outlives_its_manager(tmp_path, keep):
    async with TempManager(tmp_path, quota=10) as temps:
        async with temps.file(delete=False, keep=keep) as f:
            await f.write(b"whole")
        assert temps.used == 0
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"whole"]


async def test_a_manager_that_ends_first_takes_the_unfinished_file(tmp_path):
    temps = await TempManager(tmp_path).__aenter__()
    async with temps.file(delete=False) as f:
        await f.write(b"half")
        await temps.__aexit__(None, None, None)
    assert not names_under(tmp_path)
