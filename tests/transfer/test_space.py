import shutil

import pytest
from support import names_under, on_every_loop, open_files
from support.ingestion import contents, noise

from cleanstop import IngestError, Source, SpaceError, TempManager, download, ingest
from cleanstop.testing import Fault

MIB = 1 << 20


@on_every_loop
@pytest.mark.parametrize("size_is", ["given", "announced", "unknown"])
async def test_a_dataset_larger_than_the_disk_stops_above_min_free(server, small_disk, disk_faults, size_is):
    disk, content, lowest = small_disk(16 * MIB), noise(3 * MIB), []
    disk_faults.after("write", lambda call: lowest.append(shutil.disk_usage(disk).free))
    for number in range(8):
        server.put(str(number), content)
        server.always(str(number), Fault(framing="chunked" if size_is == "unknown" else "length"))
    sources = [Source(server.url(name), size=len(content) if size_is == "given" else None) for name in server.files]

    with pytest.raises(IngestError, match=r"needs at least .* min_free") as raised:
        await ingest(sources, disk / "data", min_free="4MiB")

    assert isinstance(raised.value.__cause__, SpaceError)
    assert contents(disk) == {f"data/{result.path.name}": content for result in raised.value.report.done}
    assert open_files(disk) == []
    assert not server.requests if size_is == "given" else min(lowest) >= 4 * MIB


async def test_an_announced_size_is_checked_before_the_first_byte(server, small_disk, disk_faults):
    disk = small_disk(4 * MIB)
    server.put("f", noise(6 * MIB))
    writes = disk_faults.watch("write")
    with pytest.raises(SpaceError, match=r"6\.0 MiB"):
        await download(server.url("f"), disk / "sub" / "f")
    assert writes == names_under(disk) == []


async def test_a_really_full_disk_is_a_space_error(server, small_disk):
    disk = small_disk(2 * MIB)
    server.put("f", noise(3 * MIB))
    with pytest.raises(SpaceError, match="disk is full"):
        await download(server.url("f"), disk / "f", min_free=0)
    assert shutil.disk_usage(disk).used == 0


async def test_an_endless_stream_stops_at_the_quota(tmp_path):
    async def endless(offset):
        while True:
            yield bytes(100_000)

    with pytest.raises(SpaceError, match="quota"):
        await download(Source.from_stream(endless, "f"), tmp_path / "f", quota="5MB")
    assert names_under(tmp_path) == []


async def test_the_quota_counts_what_this_run_keeps(server, tmp_path):
    for name in "abc":
        server.put(name, bytes(400))
    sources = [Source(server.url(name), size=400) for name in "abc"]
    report = await ingest(sources, tmp_path, quota=1000, errors="continue", concurrency=1)
    assert [type(result.error) for result in report.failed] == [SpaceError]
    assert len((await ingest(sources, tmp_path, quota=400)).done) == 1


async def test_ingestion_beneath_a_managers_folder_counts_towards_it(server, tmp_path):
    server.put("f", bytes(600))
    async with TempManager(tmp_path, quota=1000) as temps, temps.directory() as folder:
        await download(server.url("f"), folder / "a")
        assert temps.used == 600
        with pytest.raises(SpaceError):
            await download(server.url("f"), folder / "b")
