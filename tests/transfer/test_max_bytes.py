"""`max_bytes` limits one file, whatever its way and its form."""

import errno
import gzip
import pickle

import pytest
from support.archives import tar, zipped
from support.cloud_memory import memory_store
from support.ingestion import QUICK, chunks_of, contents, noise

from cleanstop import Cache, Source, SpaceError, atomic_write, download, ingest, retrying, stream, sync
from cleanstop.testing import Fault

DATA = noise(100_000)
ZEROS = bytes(100_000)


async def refused(call):
    with pytest.raises(SpaceError, match="max_bytes") as caught:
        await call
    assert caught.value.limit == pickle.loads(pickle.dumps(caught.value)).limit == "max_bytes"


async def doubled(chunks):
    async for chunk in chunks:
        yield chunk * 2


async def discarded(chunks):
    async for _ in chunks:
        yield b""


@pytest.mark.parametrize("fault", [Fault(), Fault(framing="chunked"), Fault(framing="close"), Fault(cut_after=30_000)])
async def test_a_file_may_reach_the_limit_and_not_pass_it(get, server, fault):
    server.put("f.bin", DATA)
    server.always("f.bin", fault)
    assert await get(max_bytes="100kB") == DATA
    await refused(get(max_bytes=99_999))


@pytest.mark.parametrize("encoded", [False, True])
async def test_an_announced_size_is_refused_unread_and_never_tried_again(get, server, encoded):
    server.put("f.bin", DATA)
    server.put("mirror", DATA)
    server.always("f.bin", Fault(stall_after=40_000, gzip=encoded))
    source = get.source(mirrors=[server.url("mirror")])
    await refused(get(source, max_bytes=50_000, retry=retrying(on=Exception, wait=0)))
    assert len(server.requests) == 1


async def test_a_content_encoding_counts_decoded(get, server):
    server.put("f.bin", ZEROS)
    server.always("f.bin", Fault(gzip=True))
    await refused(get(max_bytes=50_000))


@pytest.mark.parametrize("keep_partial", [False, True])
@pytest.mark.parametrize(
    ("name", "content", "steps"),
    [
        ("f.gz", gzip.compress(ZEROS), {"decompress": True}),
        ("f.gz", gzip.compress(ZEROS), {"decompress": True, "compress": "gzip"}),
        ("f.gz", gzip.compress(ZEROS), {"decompress": True, "transform": discarded}),
        ("f.bin", DATA[:50_000], {"transform": doubled}),
        ("f.bin", DATA, {"transform": discarded}),
        ("f.bin", DATA[:99_990], {"compress": "gzip"}),
        ("f.zip", zipped({"a": ZEROS[:50_000], "b": ZEROS[:50_000]}), {"extract": True}),
        ("f.tgz", gzip.compress(tar(files={"a": ZEROS})), {"extract": True}),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
async def test_it_holds_before_and_after_each_step(server, tmp_path, name, content, steps, keep_partial):
    server.put(name, content)
    options = {"keep_partial": keep_partial, **steps}
    await refused(download(server.url(name), tmp_path / "out", max_bytes=99_999, **options))
    assert not (tmp_path / "out").exists()
    assert keep_partial or contents(tmp_path) == {}
    assert (await download(server.url(name), tmp_path / "out", max_bytes=100_100, **options)).status == "done"


async def test_it_is_for_each_file_and_not_for_the_run(server, tmp_path):
    files = {"a": DATA, "b": DATA, "large": DATA + b"!"}
    for name, content in files.items():
        server.put(name, content)
    report = await ingest(list(map(server.url, files)), tmp_path, max_bytes=len(DATA), errors="continue")
    assert contents(tmp_path) == {"a": DATA, "b": DATA}
    assert [result.error.limit for result in report.failed] == ["max_bytes"]


async def test_it_holds_on_the_way_into_a_cache_and_out_of_it(server, tmp_path):
    server.put("f", large := noise(2 << 20))
    cache = Cache(tmp_path / "cache")
    await refused(download(server.url("f"), tmp_path / "out/f", cache=cache, max_bytes="1MiB"))
    assert await cache.entries() == []
    await download(server.url("f"), tmp_path / "out/f", cache=cache)
    with pytest.raises(SpaceError, match=f"^{server.url('f')} has at least"):  # and not the cache's own path
        await download(server.url("f"), tmp_path / "out/again", cache=cache, max_bytes="1MiB")
    assert contents(tmp_path / "out") == {"f": large}


async def test_it_holds_for_local_files_and_generators(tmp_path):
    (tmp_path / "f").write_bytes(DATA)
    for source in (tmp_path / "f", Source.from_stream(chunks_of(DATA), "f")):
        await refused(download(source, tmp_path / "out", max_bytes=99_999))
    assert contents(tmp_path) == {"f": DATA}


def test_a_stream_is_refused_on_entering_or_else_before_the_limit(server):
    server.put("f", DATA)
    with pytest.raises(SpaceError), sync.stream(server.url("f"), max_bytes=50_000):
        pytest.fail("it was entered")

    server.put("f.gz", gzip.compress(bytes(20 << 20)))
    got = []
    with sync.stream(server.url("f.gz"), decompress=True, max_bytes="5MiB") as reply, pytest.raises(SpaceError):
        got.extend(reply)
    assert 0 < sum(map(len, got)) <= 5 << 20


@pytest.mark.parametrize("bad", [-1, "much", True])
def test_a_bad_limit_is_an_error_at_once(bad):
    with pytest.raises((TypeError, ValueError), match="max_bytes"):
        stream("f", max_bytes=bad)


async def test_an_error_names_its_limit(server, tmp_path, disk_faults):
    server.put("f", DATA)

    async def limit_of(**options):
        with pytest.raises(SpaceError) as caught:
            await download(server.url("f"), tmp_path / "f", retry=QUICK, **options)
        return pickle.loads(pickle.dumps(caught.value)).limit

    async def write():
        async with atomic_write(tmp_path / "f", max_bytes=10) as file:
            await file.write(DATA)

    await refused(write())
    assert await limit_of(quota=10, max_bytes="1MB") == "quota"
    assert await limit_of(min_free="1000PB") == "min_free"
    disk_faults.fail("write", lambda call: OSError(errno.ENOSPC, "No space left on device"))
    assert await limit_of() == "disk"


async def test_it_holds_into_a_bucket(server):
    server.put("f", DATA)
    server.put("f.gz", gzip.compress(ZEROS))
    with memory_store() as store:
        options = {"store_options": store.options("s3"), "decompress": True}
        for name in ("f", "f.gz"):
            await refused(download(server.url(name), "s3://bucket/f", max_bytes=99_999, **options))
        assert (store.objects, store.begun) == ({}, {})
        await download(server.url("f"), "s3://bucket/f", max_bytes=100_000, **options)
        assert store.objects["f"][0] == DATA
