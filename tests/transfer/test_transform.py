import gzip
from contextlib import suppress

import pytest
from support import names_under, on_every_loop
from support.ingestion import QUICK, contents, noise, sha256
from support.scenes import leaves_only_whole_files

from cleanstop import ChecksumError, Source, SourceError, SpaceError, download, ingest
from cleanstop.testing import Fault, cancel_everywhere

TEXT = noise(100_000).hex().encode()


async def upper(chunks):
    async for chunk in chunks:
        yield chunk.upper()


async def head(chunks):
    yield (await anext(chunks))[:1]


@on_every_loop
@pytest.mark.parametrize("keep_partial", [False, True])
async def test_a_transform_gets_decoded_bytes_and_the_result_describes_the_source(server, tmp_path, keep_partial):
    server.put("f.txt.gz", packed := gzip.compress(TEXT))
    server.always("f.txt.gz", Fault(cut_after=40_000))
    options = {"decompress": True, "transform": upper, "retry": QUICK, "keep_partial": keep_partial}
    for _ in range(2):  # there is no telling whether a transform's output is current
        (result,) = (await ingest(server.url("f.txt.gz"), tmp_path, **options)).done
        assert (result.size, result.checksum, contents(tmp_path)) == (
            len(packed),
            sha256(packed),
            {"f.txt": TEXT.upper()},
        )


async def test_a_transform_starts_afresh_when_the_source_must_even_if_it_swallows_errors(server, tmp_path):
    server.put("f", TEXT)
    server.script("f", Fault(stall_after=1000, cut_after=2000))

    async def careless(chunks):
        yield b"header:"
        with suppress(Exception):
            async for chunk in chunks:
                server.put("f", b"new")
                server.release()
                yield chunk

    await download(server.url("f"), tmp_path / "f", transform=careless, retry=QUICK)
    assert contents(tmp_path) == {"f": b"header:new"}

    server.script("f", Fault(status=404))
    with pytest.raises(SourceError):
        await download(server.url("f"), tmp_path / "g", transform=careless)
    assert names_under(tmp_path) == ["f"]


async def test_a_transform_that_stops_early_is_still_verified(server, tmp_path):
    server.put("f", noise(5_000_000))
    with pytest.raises(ChecksumError):
        await download(Source(server.url("f"), checksum=sha256(b"")), tmp_path / "f", transform=head)
    assert (names_under(tmp_path), len(server.requests)) == ([], 2)


async def test_with_nothing_to_verify_it_may_stop_the_download(server, tmp_path):
    server.put("f", TEXT)
    server.always("f", Fault(stall_after=10))
    result = await download(server.url("f"), tmp_path / "f", transform=head)
    assert (result.checksum, contents(tmp_path)) == (None, {"f": TEXT[:1]})


async def test_a_transforms_error_is_its_own_and_is_not_retried(server, tmp_path):
    server.put("f", TEXT)
    error = ConnectionError("mine")

    async def failing(chunks):
        yield b"x"
        raise error

    with pytest.raises(ConnectionError) as raised:
        await download(server.url("f"), tmp_path / "f", transform=failing)
    assert raised.value is error and len(server.requests) == 1 and names_under(tmp_path) == []


async def test_what_a_transform_makes_counts_against_the_quota(server, tmp_path):
    server.put("f", b"x")

    async def inflating(chunks):
        while True:
            yield bytes(100_000)

    with pytest.raises(SpaceError):
        await download(server.url("f"), tmp_path / "f", transform=inflating, quota="3MB")
    assert names_under(tmp_path) == []


async def test_a_transform_that_yields_text_is_told_so(server, tmp_path):
    server.put("f", b"x")

    async def text(chunks):
        yield "x"

    with pytest.raises(TypeError, match="transform must yield bytes"):
        await download(server.url("f"), tmp_path / "f", transform=text)


@on_every_loop("asyncio", "trio")
async def test_a_cancelled_pipeline_leaves_nothing(server, tmp_path):
    server.put("f.gz", gzip.compress(b"abc"))

    async def fn():
        await ingest(server.url("f.gz"), tmp_path, decompress=True, transform=upper, durable=False)

    assert await cancel_everywhere(fn, leaves_only_whole_files(tmp_path, server, {"f": b"ABC"})) > 20
