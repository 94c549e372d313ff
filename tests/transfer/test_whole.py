"""A download is checked against what its server says of it, and its end is confirmed."""

import base64
import gzip
import hashlib
import zlib

import pytest
from support.cloud_mock import STORED, mock_store
from support.ingestion import QUICK, noise, sha256
from support.web import ranges

from cleanstop import Cache, ChecksumError, Source, SourceChanged, SourceError, download, retrying, stream
from cleanstop.testing import Fault

DATA = noise(5000)
DAMAGED = DATA[:-1] + b"?"
DIGITS = b"123456789"  # whose CRCs are published
TWICE = retrying(attempts=2, wait=0)


def b64(algorithm, content=DIGITS):
    return base64.b64encode(hashlib.new(algorithm, content).digest()).decode()


def crc(digits):
    return base64.b64encode(bytes.fromhex(digits)).decode()


STATED = [
    {"x-amz-checksum-crc32": crc(f"{zlib.crc32(DIGITS):08x}")},
    {"x-amz-checksum-crc32c": crc("e3069283")},
    {"x-amz-checksum-crc64nvme": crc("ae8b14860a799888"), "x-amz-checksum-type": "FULL_OBJECT"},
    {"x-amz-checksum-sha1": b64("sha1")},
    {"x-amz-checksum-sha256": b64("sha256")},
    {"x-goog-hash": f"crc32c={crc('e3069283')}"},
    {"x-goog-hash": f"other=AAAA, md5={b64('md5')}"},
    {"x-ms-blob-content-md5": b64("md5")},
    {"content-md5": b64("md5")},
    {"repr-digest": f"sha-512=:{b64('sha512')}:"},
    {"content-digest": f"sha-256=:{b64('sha256')}:"},
    {"digest": f"SHA={b64('sha1')}"},
]


@pytest.mark.parametrize("headers", STATED, ids=lambda headers: next(iter(headers)))
async def test_a_stated_checksum_is_checked(server, tmp_path, headers):
    server.put("a", DIGITS)
    damaged = Fault(body=b"123456780", headers=headers)
    server.script("a", damaged, damaged, damaged, Fault(headers=headers))
    with pytest.raises(ChecksumError):
        await download(server.url("a"), tmp_path / "a")
    assert not list(tmp_path.iterdir())
    result = await download(server.url("a"), tmp_path / "a")
    assert ((tmp_path / "a").read_bytes(), result.checksum) == (DIGITS, sha256(DIGITS))


@pytest.mark.parametrize(
    "fault",
    [
        Fault(headers={"x-amz-checksum-sha256": b64("sha256") + "-2"}),
        Fault(headers={"x-amz-checksum-sha256": b64("sha256"), "x-amz-checksum-type": "COMPOSITE"}),
        Fault(headers={"x-amz-checksum-sha256": b64("sha256"), "etag": '"9f86-3"'}),
        Fault(headers={"x-amz-checksum-sha256": b64("sha256"), "etag": 'W/"recoded"'}),
        Fault(headers={"x-goog-hash": f"md5={b64('md5')}", "x-goog-stored-content-length": "9"}),
        Fault(headers={"x-goog-hash": f"md5={b64('md5')}", "x-goog-stored-content-encoding": "gzip"}),
        Fault(headers={"content-md5": b64("md5")}, gzip=True),
        Fault(headers={"content-md5": "é", "digest": "md5=AAAA", "repr-digest": "=:"}),
    ],
)
async def test_a_checksum_of_other_bytes_is_left_alone(server, get, fault):
    server.put("f.bin", DATA)
    server.always("f.bin", fault)
    assert await get() == DATA
    assert ranges(server) == [None]


async def test_a_given_checksum_outranks_the_servers(server, tmp_path):
    server.put("a", DATA, headers={"content-md5": b64("md5")})
    await download(Source(server.url("a"), checksum=sha256(DATA)), tmp_path / "a")
    assert len(server.requests) == 1


async def test_damage_to_a_stored_gzip_is_no_reason_to_decode_it(server, tmp_path):
    packed = gzip.compress(DATA)
    headers = {"content-encoding": "gzip", "content-md5": b64("md5", packed)}
    server.put("a.gz", packed, headers=headers)
    server.script("a.gz", Fault(body=packed[:-1] + b"?", headers=headers))
    await download(server.url("a.gz"), tmp_path / "a.gz")
    assert (tmp_path / "a.gz").read_bytes() == packed


async def test_the_stated_checksum_covers_what_an_earlier_run_kept(server, tmp_path):
    server.put("a", DAMAGED)
    server.script("a", Fault(cut_after=3000, headers={"content-md5": b64("md5", DATA)}))
    with pytest.raises(SourceError):
        await download(server.url("a"), tmp_path / "a", keep_partial=True, retry=retrying(attempts=1))
    server.script("a", None, Fault(body=DATA))
    await download(server.url("a"), tmp_path / "a", keep_partial=True)
    assert ((tmp_path / "a").read_bytes(), ranges(server)) == (DATA, [None, "bytes=3000-", None])


@pytest.mark.parametrize(("replies", "kept"), [([DAMAGED, DATA], DATA), ([DIGITS, DIGITS], DIGITS), ([DATA], DATA)])
async def test_an_objects_label_reveals_damage_but_may_be_stale(tmp_path, replies, kept):
    left = list(replies)
    with mock_store() as store:
        store.answer = lambda _: (200, left.pop(0), STORED | {"x-amz-meta-sha256": hashlib.sha256(DATA).hexdigest()})
        await download("s3://box/a", tmp_path / "a", store_options=store.options["s3"])
    assert ((tmp_path / "a").read_bytes(), left) == (kept, [])


def closed(content=DATA, **fields):
    """A reply with no length, validator or ranges."""
    head = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in fields.items())
    return Fault(raw=f"HTTP/1.0 200 OK\r\n{head}\r\n".encode() + content)


@pytest.mark.parametrize(
    "replies",
    [
        [closed(), closed()],
        [closed(b""), closed(), closed()],
        [closed(DATA[:100]), closed(DATA[:2000]), closed(), closed()],
        [closed(), closed(DATA[:100]), closed()],
        [closed(), Fault(status=503), closed()],
        [closed(), closed(DAMAGED)],  # as when it holds the time
        [closed(DATA[:100]), closed(content_length=5000)],
        [
            closed(gzip.compress(DATA[:100]), content_encoding="gzip"),
            *[closed(gzip.compress(DATA[:100]) + gzip.compress(DATA[100:]), content_encoding="gzip")] * 2,
        ],
    ],
)
async def test_an_end_that_is_only_a_closed_connection_is_confirmed(server, get, engine, replies):
    server.script("f.bin", *replies, *replies)
    assert await get() == DATA
    async with stream(server.url("f.bin"), engine=engine, retry=QUICK) as chunks:
        assert b"".join([chunk async for chunk in chunks]) == DATA
    assert len(server.requests) == 2 * len(replies)


async def test_a_longer_reply_with_other_bytes_is_not_joined_to_the_first(server, get):
    replies = closed(b"an older file"), closed(), closed(), closed()
    server.script("f.bin", *replies, *replies)
    assert await get() == DATA
    with pytest.raises(SourceChanged):
        async with stream(server.url("f.bin"), retry=QUICK) as chunks:
            async for _ in chunks:
                pass


@pytest.mark.parametrize(
    "later", [lambda count: Fault(status=410), lambda count: closed(DATA[: 100 + count]), lambda count: closed(b"")]
)
async def test_an_end_that_cannot_be_confirmed_is_an_error(server, tmp_path, later):
    server.script("a", closed(DATA[:100]))
    server.always("a", lambda _: later(len(server.requests)))
    with pytest.raises(SourceError) as caught:
        await download(server.url("a"), tmp_path / "a", retry=TWICE)
    assert "Give its size" in " ".join([str(caught.value), *getattr(caught.value, "__notes__", [])])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("known", [{"size": 5000}, {"checksum": sha256(DATA)}])
async def test_a_size_or_checksum_confirms_the_end(server, tmp_path, known):
    server.script("a", closed(DATA[:100]), closed())
    await download(Source(server.url("a"), **known), tmp_path / "a")
    assert ((tmp_path / "a").read_bytes(), len(server.requests)) == (DATA, 2)


async def test_an_object_with_no_length_is_confirmed_too(server, tmp_path):
    server.script("box/a", closed(DATA[:100]), closed(), closed())
    await download("s3://box/a", tmp_path / "a", store_options={"endpoint": server.url(""), "skip_signature": True})
    assert (tmp_path / "a").read_bytes() == DATA


@pytest.mark.parametrize("size", [0, 4999, 5001])
@pytest.mark.parametrize("cached", [False, True])
async def test_a_matching_checksum_outranks_the_size(server, tmp_path, size, cached):
    server.put("a", DATA)
    source = Source(server.url("a"), checksum=f"md5:{hashlib.md5(DATA).hexdigest()}", size=size)
    cache = Cache(tmp_path / "cache") if cached else None
    results = [await download(source, tmp_path / "a", cache=cache) for _ in range(2)]
    assert [(result.status, result.size) for result in results] == [("done", 5000), ("skipped", 5000)]
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("first", "asked"), [(DATA, [None, "bytes=3000-"]), (bytes(5000), [None, "bytes=3000-", None])]
)
async def test_with_a_checksum_a_download_goes_on_under_another_etag(server, tmp_path, first, asked):
    server.put("a", DATA)
    server.script("a", Fault(body=first, cut_after=3000, headers={"etag": '"another node"'}))
    await download(Source(server.url("a"), checksum=sha256(DATA)), tmp_path / "a", retry=QUICK)
    assert ((tmp_path / "a").read_bytes(), ranges(server)) == (DATA, asked)
