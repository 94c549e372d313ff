import bz2
import gzip
import lzma
import shutil

import brotli
import cramjam
import pytest
from support import names_under, on_every_loop, open_files
from support.ingestion import QUICK, bomb, contents, noise, sha256
from support.scenes import leaves_only_whole_files

from cleanstop import IngestError, Source, SourceError, SpaceError, download, ingest
from cleanstop.testing import Fault, cancel_everywhere

MIB = 1 << 20
PACK = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lambda data: lzma.compress(data, preset=0),
    ".zst": lambda data: bytes(cramjam.zstd.compress(data)),
    ".sz": lambda data: bytes(cramjam.snappy.compress(data)),
    ".snappy": lambda data: bytes(cramjam.snappy.compress_raw(data)),
    ".br": lambda data: brotli.compress(data, quality=4),
}
CONTENT = noise(20_000) + bytes(20_000)


@pytest.mark.parametrize("suffix", PACK)
async def test_the_suffix_is_dropped_and_the_checksum_is_of_the_source(server, tmp_path, suffix):
    server.put(name := f"f.csv{suffix}", data := PACK[suffix](CONTENT))
    await ingest([Source(server.url(name), checksum=sha256(data))], tmp_path, decompress=True)
    assert contents(tmp_path) == {"f.csv": CONTENT}


@pytest.mark.parametrize("suffix", [".gz", ".bz2", ".xz", ".zst", ".sz"])
async def test_every_member_is_read_across_dropped_connections(server, tmp_path, suffix):
    server.put(name := f"f{suffix}", PACK[suffix](CONTENT) + PACK[suffix](b"more"))
    server.always(name, Fault(cut_after=9000))
    await ingest(server.url(name), tmp_path, decompress=True, retry=QUICK)
    assert contents(tmp_path) == {"f": CONTENT + b"more"}


@pytest.mark.parametrize("suffix", PACK)
async def test_a_cut_stream_is_an_error_and_leaves_nothing(server, tmp_path, suffix):
    server.put(name := f"f{suffix}", PACK[suffix](CONTENT)[:-1])
    with pytest.raises(IngestError, match=name) as raised:
        await ingest(server.url(name), tmp_path, decompress=True, retry=QUICK)
    assert isinstance(raised.value.__cause__, SourceError)
    assert names_under(tmp_path) == []


@pytest.mark.parametrize("limit", [{"quota": "6MiB"}, {"min_free": "8MiB"}], ids=["quota", "min_free"])
async def test_what_inflates_hugely_stops_at_the_limit(server, small_disk, limit):
    disk = small_disk(16 * MIB)
    server.put("f.zst", bomb(2 * MIB))
    with pytest.raises(SpaceError, match=next(iter(limit))):
        await download(server.url("f.zst"), disk / "f", decompress=True, **limit)
    assert names_under(disk) == open_files(disk) == []
    assert shutil.disk_usage(disk).used == 0


@on_every_loop
@pytest.mark.slow
async def test_cancelled_at_every_point_it_leaves_only_whole_files(server, tmp_path):
    server.put("f.gz", gzip.compress(CONTENT) * 2)
    check = leaves_only_whole_files(tmp_path, server, {"f": CONTENT * 2})
    url = server.url("f.gz")
    assert await cancel_everywhere(lambda: ingest(url, tmp_path, decompress=True, durable=False), check) > 10


@pytest.mark.parametrize("coding", ["br", "zstd", "deflate"])
async def test_other_content_encodings_are_undone_too(server, tmp_path, coding):
    import zlib

    import brotli
    import cramjam

    content = b"a,b\n" * 10_000
    packed = {"br": brotli.compress, "zstd": cramjam.zstd.compress, "deflate": zlib.compress}[coding](content)
    server.put("f.csv", bytes(packed), headers={"Content-Encoding": coding})
    await ingest(server.url("f.csv"), tmp_path)
    assert (tmp_path / "f.csv").read_bytes() == content
