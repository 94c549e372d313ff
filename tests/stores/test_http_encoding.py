"""Objects stored with a Content-Encoding arrive as their names and checksums say."""

import bz2
import gzip
import hashlib
import zlib

import pytest
from support.web import raw

from cleanstop import ChecksumError, Source, SourceError, stream

TEXT = b"id,label\n" * 500
PACKED = gzip.compress(TEXT, mtime=0)


def reply(body, *headers):
    return raw("200 OK", f"Content-Length: {len(body)}", *headers, body=body)


def md5(data):
    return "md5:" + hashlib.md5(data).hexdigest()


def packed(coding):
    if coding == "br":
        return pytest.importorskip("brotli").compress(TEXT)
    if coding == "zstd":
        return bytes(pytest.importorskip("cramjam").zstd.compress(TEXT))
    return {"gzip": PACKED, "deflate": zlib.compress(TEXT), "x-bzip2": bz2.compress(TEXT)}[coding]


def like_gcs(request):
    stored = "x-goog-stored-content-encoding: gzip"
    if "gzip" in request.headers["accept-encoding"]:
        return reply(PACKED, stored, "Content-Encoding: gzip")
    return reply(TEXT, stored)


@pytest.mark.parametrize(
    ("coding", "suffix"), [("gzip", ".GZ"), ("br", ".br"), ("zstd", ".zst"), ("deflate", ".zz"), ("x-bzip2", ".bz2")]
)
async def test_the_name_says_whether_the_coding_is_a_part_of_the_file(get, server, coding, suffix):
    for name, content in [("t.csv", TEXT), ("t.csv" + suffix, packed(coding))]:
        server.always(name, reply(packed(coding), f"Content-Encoding: {coding}"))
        assert await get(name) == content
    assert len(server.requests) == 2


async def test_a_gz_file_that_the_server_compressed_again_has_one_layer(get, server):
    server.always("t.csv.gz", reply(gzip.compress(PACKED), "Content-Encoding: gzip"))
    assert await get("t.csv.gz") == PACKED


async def test_a_character_set_is_no_coding(get, server):
    server.always("t.csv", reply(TEXT, "Content-Encoding: ISO-8859-1"))
    assert await get("t.csv") == TEXT


@pytest.mark.parametrize("answer", [like_gcs, reply(PACKED, "Content-Encoding: gzip")], ids=["gcs", "s3"])
@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz"])
async def test_a_checksum_or_size_may_describe_either_form(get, server, answer, name):
    server.always(name, answer)
    assert await get(name) == (PACKED if name.endswith(".gz") else TEXT)
    for content in (TEXT, PACKED):
        assert await get(Source(server.url(name), checksum=md5(content)), name) == content
        assert await get(Source(server.url(name), checksum=md5(content), size=len(content)), name) == content
    with pytest.raises(ChecksumError):
        await get(Source(server.url(name), checksum=md5(b"neither")), name)


async def test_a_transcoded_gz_can_be_streamed_and_decompressed(server):
    server.always("t.csv.gz", like_gcs)
    async with stream(server.url("t.csv.gz"), decompress=True) as chunks:
        assert b"".join([chunk async for chunk in chunks]) == TEXT


async def test_plain_text_is_never_saved_as_gz(get, server):
    server.always("t.csv.gz", reply(TEXT, "x-goog-stored-content-encoding: gzip"))
    with pytest.raises(SourceError, match="no-transform"):
        await get("t.csv.gz")
