import io
import shutil
import zipfile

import pytest
from support.ingestion import chunks_of

from cleanstop import IngestError, Source, TempManager, ingesting


def shards(content, suffix="", size=None):
    return [Source.from_stream(chunks_of(content), f"{number}{suffix}", size=size) for number in range(10)]


@pytest.mark.parametrize("size", [None, 1000])
@pytest.mark.parametrize("options", [{}, {"keep_partial": True}])
async def test_a_deleted_file_stops_counting(tmp_path, size, options):
    async with ingesting(shards(bytes(1000), size=size), tmp_path, quota=4000, concurrency=2, **options) as run:
        async for result in run:
            result.path.unlink()
    assert len(run.report.done) == 10


async def test_a_deleted_folder_stops_counting(tmp_path):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/b", bytes(10_000))
    async with ingesting(shards(packed.getvalue(), ".zip"), tmp_path, quota="50kB", concurrency=1, extract=True) as run:
        async for result in run:
            shutil.rmtree(result.path)
    assert len(run.report.done) == 10


@pytest.mark.parametrize("whose", ["run", "manager"])
async def test_kept_files_still_count_and_none_is_credited_twice(tmp_path, whose):
    quotas = {"run": 5000, "manager": 6000} | {whose: 4000}
    async with TempManager(tmp_path, quota=quotas["manager"]) as manager, manager.directory() as folder:
        with pytest.raises(IngestError, match="quota"):
            async with ingesting(shards(bytes(1000)), folder, quota=quotas["run"], concurrency=1) as run:
                async for result in run:
                    if result.path.name in "012":
                        result.path.unlink()
        assert len(run.report.done) == 7
