import stat
import uuid

import anyio
import pytest
from support.cloud import large

from cleanstop import SpaceError, atomic_write, download, fs, sync


@pytest.fixture(params=["s3", "az"])
def place(request):
    if request.param == "s3":
        bucket = request.getfixturevalue("bucket")
        return bucket.url("run"), {"store_options": bucket.options()}
    container = request.getfixturevalue("container")
    url, options = container.url(), container.options()
    return url + uuid.uuid4().hex, {"store_options": options}


async def test_objects_are_written_listed_and_removed(place, tmp_path):
    url, options = place
    for name in ("step-1/a b", "step-1/deep/b", "step-10/a", "note"):
        async with atomic_write(f"{url}/{name}", "w", **options) as f:
            await f.write("é")
        assert f.committed
    assert await fs.listdir(url, **options) == ["note", "step-1", "step-10"]
    assert fs.sync.stat(f"{url}/note", **options).st_size == 2
    assert stat.S_ISDIR((await fs.stat(f"{url}/step-1", **options)).st_mode)
    with pytest.raises(FileExistsError), sync.atomic_write(f"{url}/note", overwrite=False, **options):
        pass
    with pytest.raises(IsADirectoryError):
        await fs.remove(f"{url}/step-1", **options)
    with pytest.raises(NotADirectoryError):
        await fs.rmtree(f"{url}/note", **options)
    await fs.rmtree(f"{url}/step-1", **options)
    fs.sync.remove(f"{url}/note", **options)
    with pytest.raises(FileNotFoundError):
        await fs.stat(f"{url}/step-1/a b", **options)
    assert fs.sync.listdir(f"{url}/step-10", **options) == ["a"]
    assert await fs.listdir(url, **options) == ["step-10"]
    with sync.atomic_write(f"{url}/big", **options) as f:
        f.write(b"x")
        f.write(content := large())
    await download(f"{url}/big", tmp_path / "big", **options)
    assert (tmp_path / "big").read_bytes() == b"x" + content


async def test_a_stopped_write_leaves_the_old_object_and_no_upload(bucket):
    bucket.put("k", b"old")
    options = {"store_options": bucket.options()}
    with anyio.CancelScope() as scope:
        async with atomic_write(bucket.url("k"), **options) as f:
            await f.write(bytes(30 << 20))
            assert bucket.uploads()
            scope.cancel()
    with pytest.raises(SpaceError), sync.atomic_write(bucket.url("k"), max_bytes=20 << 20, **options) as g:
        g.write(bytes(20 << 20))
        with pytest.raises(SpaceError):
            g.write(b"x")
    with pytest.raises(ValueError, match="whole bucket"):
        await fs.rmtree(bucket.url(), **options)
    assert (f.committed, bucket.get("k"), bucket.uploads()) == (False, b"old", [])


def test_shards_and_their_marker_go_to_a_bucket(bucket):
    with sync.shard_writer(bucket.url("d/{}.txt"), max_records=1, marker="DONE", store_options=bucket.options()) as out:
        out.write("a")
        out.write("b")
    assert out.paths == [bucket.url("d/0.txt"), bucket.url("d/1.txt")]
    assert (bucket.names(), bucket.get("d/1.txt")) == (["d/0.txt", "d/1.txt", "d/DONE"], b"b")
