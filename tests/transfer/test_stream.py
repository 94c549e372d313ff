import gzip

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import on_every_loop, run_on
from support.ingestion import QUICK, noise, sha256
from support.scenes import leaves_only_whole_files

from cleanstop import ChecksumError, Source, SourceChanged, SourceError, SpaceError, download, lines, stream
from cleanstop.testing import Fault, cancel_everywhere

DATA = noise(300_000)


async def read(source, into=None, **options):
    into = bytearray() if into is None else into
    async with stream(source, retry=QUICK, **options) as chunks:
        async for chunk in chunks:
            into += chunk
    return into


@on_every_loop
async def test_a_stream_resumes_unseen(server):
    server.put("f.gz", packed := gzip.compress(DATA))
    server.always("f.gz", Fault(cut_after=30_000))
    kinds = []
    source = Source(server.url("f.gz"), checksum=sha256(packed))
    assert await read(source, decompress=True, on_event=lambda event: kinds.append(event.kind)) == DATA
    assert (kinds[0], kinds.count("retry"), kinds[-1]) == ("started", 10, "done")


@pytest.mark.parametrize("how", ["changes", "ignores ranges", "has no validator"])
async def test_where_a_file_would_start_again_a_stream_raises(server, how):
    server.put(
        "f", DATA, ranges=how != "ignores ranges", **({"etag": None, "modified": None} if "no" in how.split() else {})
    )
    server.script("f", Fault(stall_after=1000, cut_after=2000))
    got = bytearray()
    with pytest.raises(SourceChanged, match="cannot be resumed"):
        async with stream(server.url("f"), retry=QUICK) as chunks:
            async for chunk in chunks:
                got += chunk
                if how == "changes":
                    server.put("f", DATA[::-1])
                server.release()
    assert got and DATA.startswith(got)


async def test_a_wrong_checksum_is_raised_after_the_last_chunk(server):
    server.put("f", DATA)
    with pytest.raises(ChecksumError):
        await read(Source(server.url("f"), checksum=sha256(b"")), got := bytearray())
    assert got == DATA


async def test_a_stream_goes_on_from_a_mirror_when_a_checksum_will_prove_it(server):
    server.put("f", DATA)
    server.put("mirror", DATA, etag='"another"')
    server.script("f", Fault(cut_after=1000), Fault(status=404))
    assert await read(Source(server.url("f"), checksum=sha256(DATA), mirrors=[server.url("mirror")])) == DATA
    assert server.requests[-1].headers["range"] == "bytes=1000-"


async def test_a_missing_source_is_a_source_error(server):
    with pytest.raises(SourceError, match="404"):
        await read(server.url("f"))


@on_every_loop
async def test_a_slow_reader_holds_the_source_back_and_leaving_closes_it():
    made, closed = 0, []

    async def endless(offset):
        nonlocal made
        try:
            while True:
                made += 1
                yield bytes(1 << 20)
        finally:
            closed.append(True)

    async with stream(Source.from_stream(endless, "f")) as chunks:
        await anext(chunks)
        await anyio.sleep(0.05)
    assert closed and made < 10
    with pytest.raises(RuntimeError, match="closed"):
        async for _ in chunks:
            pass


@on_every_loop
async def test_a_read_that_times_out_loses_nothing(server):
    server.put("f", DATA)
    server.always("f", Fault(rate=5_000_000))
    got, ended = bytearray(), False
    async with stream(server.url("f")) as chunks:
        while not ended:
            with anyio.move_on_after(0.001):
                ended = not (chunk := await anext(chunks, b""))
                got += chunk
    assert got == DATA


@on_every_loop("asyncio", "trio")
async def test_a_cancelled_stream_leaves_no_connection(server, tmp_path):
    server.put("f.gz", gzip.compress(b"x" * 5000))
    check = leaves_only_whole_files(tmp_path, server, {})
    assert await cancel_everywhere(lambda: read(server.url("f.gz"), decompress=True), check) > 20


async def cut(pieces, **options):
    async def chunks():
        for piece in pieces:
            yield piece

    return [line async for line in lines(chunks(), **options)]


@given(st.lists(st.lists(st.sampled_from([b"\n", b"\r", b"a", b"b" * 9000])).map(b"".join)))
def test_lines_do_not_depend_on_where_chunks_end(pieces):
    *whole, last = b"".join(pieces).split(b"\n")
    assert run_on("asyncio", lambda: cut(pieces)) == [line + b"\n" for line in whole] + [last] * bool(last)


async def test_a_line_past_the_limit_is_refused_without_reading_it_all():
    assert await cut([b"abc\n"], max_length=4) == [b"abc\n"]
    with pytest.raises(ValueError, match="line 2 is longer than max_length"):
        await cut([b"abc\nabcd\n"], max_length=4)
    with pytest.raises(ValueError, match="line 1 is longer"):
        await cut(iter(lambda: b"x" * 1000, None), max_length="1MB")


@on_every_loop
async def test_a_stream_can_be_the_source_of_a_download_that_stops_early(server, tmp_path):
    server.put("f", noise(5_000_000))

    async def relay(offset):
        async with stream(server.url("f")) as chunks:  # holds a task group across the yield
            async for chunk in chunks:
                yield chunk

    with pytest.raises(SpaceError):
        await download(Source.from_stream(relay, "f"), tmp_path / "f", quota=1000)
    await leaves_only_whole_files(tmp_path, server, {})()
