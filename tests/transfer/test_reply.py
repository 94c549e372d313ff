"""What a handler can see of a reply: of a stream, of a result and of an error."""

import gzip
import hashlib
import importlib
import pickle

import anyio
import httpx
import pytest
from support import on_every_loop
from support.cloud_memory import memory_store
from support.ingestion import QUICK, contents, noise
from support.platforms import WINE
from support.web import PAGE, raw

from cleanstop import (
    Cache,
    Source,
    SourceError,
    atomic_write,
    download,
    fs,
    ingest,
    read_manifest,
    retrying,
    stream,
    sync,
    upload,
)
from cleanstop.testing import Fault

DATA = noise(100_000)
CSV = {"Content-Type": "text/csv"}


async def read(source, **options):
    async with stream(source, retry=QUICK, **options) as reply:
        content = b"".join([chunk async for chunk in reply])
    assert reply.size in (None, len(content))
    assert reply.headers.get("Content-Length") == (None if reply.size is None else str(reply.size))
    assert "content-encoding" not in reply.headers
    return reply, content


@on_every_loop
async def test_entering_raises_for_a_404(server):
    with pytest.raises(SourceError) as caught:
        async with stream(server.url("missing")):
            pytest.fail("it was entered")
    assert caught.value.status == 404


def test_the_blocking_form_has_the_same_reply(server):
    server.put("f", DATA, headers=CSV)
    with sync.stream(server.url("f")) as reply:
        assert (reply.size, reply.headers["CONTENT-TYPE"]) == (len(DATA), "text/csv")
        assert next(reply) + b"".join(reply) == DATA
    with pytest.raises(SourceError, match="404"), sync.stream(server.url("missing")):
        pytest.fail("it was entered")


async def test_headers_are_fit_to_be_sent_on(server, engine):
    ours = ["Connection: X-Hop", "X-Hop: 1", "Keep-Alive: timeout=5", "Set-Cookie: id=1", "Server: theirs"]
    server.always("f", raw("200 OK", "Content-Length: 4", 'ETag: "1"', "X-Kept: yes", *ours, body=b"data"))
    reply, _ = await read(server.url("f"), engine=engine)
    assert dict(reply.headers) == {"content-length": "4", "etag": '"1"', "x-kept": "yes"}


@pytest.mark.parametrize(
    ("fault", "size"),
    [(Fault(cut_after=30_000), len(DATA)), (Fault(framing="chunked"), None), (Fault(gzip=True), None)],
)
async def test_the_size_is_that_of_the_chunks(server, engine, fault, size):
    server.put("f", DATA, headers=CSV)
    server.always("f", fault)
    reply, content = await read(server.url("f"), engine=engine)
    assert (content, reply.size, reply.headers["content-type"]) == (DATA, size, "text/csv")
    assert ("etag" in reply.headers) != fault.gzip


async def test_what_a_step_makes_untrue_is_left_out(server):
    server.put("f.gz", gzip.compress(DATA), headers={"Content-Type": "application/gzip"})
    reply, content = await read(server.url("f.gz"), decompress=True)
    assert (content, reply.size) == (DATA, None)
    assert {"content-type", "etag"}.isdisjoint(reply.headers)


async def test_the_headers_are_those_of_the_reply_whose_bytes_come(server):
    server.put("f", DATA, headers=CSV)
    server.script("f", Fault(status=503), raw("200 OK", "Content-Length: 7", "Content-Type: text/old"))
    reply, content = await read(server.url("f"))
    assert (content, reply.size, reply.headers["content-type"]) == (DATA, len(DATA), "text/csv")


@pytest.mark.parametrize("content", [b"", DATA], ids=len)
async def test_a_local_file_has_only_a_size(tmp_path, content):
    (tmp_path / "f").write_bytes(content)
    reply, _ = await read(tmp_path / "f")
    assert dict(reply.headers) == {"content-length": str(len(content))}


async def test_entering_waits_for_no_transform_and_no_generator(server):
    entered = anyio.Event()

    async def late(_):
        await entered.wait()
        yield b"late"

    server.put("f", DATA)
    for source, transform in ((server.url("f"), late), (Source.from_stream(late, "f"), None)):
        entered = anyio.Event()
        async with stream(source, transform=transform) as reply:
            entered.set()
            assert [chunk async for chunk in reply] == [b"late"]


@pytest.mark.parametrize("cached", [False, True])
async def test_a_result_has_the_content_type(server, tmp_path, cached):
    server.put("f", DATA, headers=CSV)
    server.script("f", Fault(cut_after=30_000), Fault(headers={"Content-Type": None}))
    cache = Cache(tmp_path / "cache") if cached else None
    result = await download(server.url("f"), tmp_path / "f", retry=QUICK, cache=cache)
    assert result.content_type == "text/csv"


@pytest.mark.parametrize("checksum", [None, "sha256:" + hashlib.sha256(DATA).hexdigest()])
async def test_a_cache_hit_has_the_content_type_of_its_own_url(server, tmp_path, checksum):
    types = {"f": "text/csv", "g": "text/plain"}
    cache = Cache(tmp_path / "cache")
    for name, kind in types.items():
        server.put(name, DATA, headers={"Content-Type": kind})
        await download(server.url(name), tmp_path / "first" / name, cache=cache)
    for name, kind in types.items():
        result = await download(Source(server.url(name), checksum=checksum), tmp_path / name, cache=cache)
        assert (result.status, result.content_type) == ("done", kind)


@pytest.mark.parametrize(("name", "kind"), [("f.csv.gz", "application/gzip"), ("f.csv", "text/csv")])
@pytest.mark.parametrize("size", [10, len(DATA)])
async def test_the_content_type_is_that_of_the_bytes_that_are_kept(server, engine, tmp_path, name, kind, size):
    server.put(name, gzip.compress(DATA[:size]), headers=CSV | {"Content-Encoding": "gzip"})
    result = await download(server.url(name), tmp_path / name, engine=engine)
    reply, _ = await read(server.url(name), engine=engine)
    assert result.content_type == reply.headers["content-type"] == kind


@pytest.mark.parametrize("status", [404, 503])
@pytest.mark.parametrize("encoded", [False, True])
async def test_an_error_has_its_reply_and_does_not_show_it(get_any, server, status, encoded):
    body = b"private " * 10_000
    headers = {"X-Request-Id": "7", "Set-Cookie": "id=1", "Content-Encoding": "gzip" if encoded else None}
    server.always("f.bin", Fault(status=status, headers=headers, body=gzip.compress(body) if encoded else body))
    with pytest.raises(SourceError) as caught:
        await get_any()
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert (error.status, error.headers["X-REQUEST-ID"], error.body) == (status, "7", body[:4096])
        assert {"set-cookie", "content-length", "content-encoding"}.isdisjoint(error.headers)
        assert "private" not in f"{error} {error!r}"


@pytest.mark.slow
async def test_a_body_that_stalls_or_breaks_does_not_hide_the_status(server, tmp_path, engine):
    server.always("stalls", Fault(status=403, body=b"private" * 100, stall_after=7))
    server.always("breaks", Fault(status=403, body=b"private" * 100, cut_after=7))
    report = await ingest([server.url("stalls"), server.url("breaks")], tmp_path, errors="continue", engine=engine)
    assert [(result.error.status, result.error.body) for result in report.failed] == [(403, b"private")] * 2
    assert "private" not in str(report.to_dict())


async def test_a_refused_upload_and_a_page_in_place_of_a_file_have_theirs(server, tmp_path):
    server.put("page.csv", PAGE, headers={"Content-Type": "text/html"})
    with pytest.raises(SourceError) as caught:
        await download(server.url("page.csv"), tmp_path / "f")
    assert (caught.value.headers["content-type"], caught.value.body) == ("text/html", PAGE)

    (tmp_path / "f").write_bytes(b"data")
    server.always("f", Fault(status=403, body=b"read only"))
    report = await upload(tmp_path / "f", server.url("f"), if_exists="overwrite", errors="continue")
    assert report.failed[0].error.body == b"read only"


@pytest.fixture
def kind(request):
    if request.param == "URL":
        return httpx.URL
    if WINE:
        pytest.skip("Wine 8 cannot load pydantic")
    return getattr(importlib.import_module("pydantic"), request.param)


@pytest.mark.parametrize("kind", ["URL", "HttpUrl", "AnyUrl"], indirect=True)
async def test_url_objects_are_urls(server, tmp_path, kind):
    server.put("a b", DATA)
    server.put("list.txt", b"a%20b\n")
    url = kind(server.url("a b"))
    assert (await read(url))[1] == DATA
    await download(Source(kind(server.url("missing")), mirrors=url), tmp_path / "mirrored")
    await ingest(url, tmp_path / "one")
    await ingest([url], tmp_path / "list")
    await ingest("a%20b", tmp_path / "base", base_url=kind(server.url("")))
    assert contents(tmp_path) == dict.fromkeys(["mirrored", "one/a b", "list/a b", "base/a b"], DATA)
    await upload(tmp_path / "mirrored", kind(server.url("sent")))
    assert (await read(server.url("sent")))[1] == DATA
    assert len(await anyio.to_thread.run_sync(read_manifest, kind(server.url("list.txt")))) == 1


@pytest.mark.parametrize("kind", ["URL", "AnyUrl"], indirect=True)
async def test_url_objects_name_what_is_in_a_bucket(server, kind):
    server.put("f", DATA)
    with memory_store() as store:
        settings = store.options("s3")
        options = {"store_options": settings | {"endpoint": kind(settings["endpoint"])}}
        await download(server.url("f"), kind("s3://bucket/a é"), **options)
        await ingest(server.url("f"), kind("s3://bucket/all/"), **options)
        async with atomic_write(kind("s3://bucket/written"), **options) as file:
            await file.write(b"data")
        assert set(store.objects) == {"a é", "all/f", "written"}
        await fs.remove(kind("s3://bucket/a é"), **options)
        assert set(store.objects) == {"all/f", "written"}


async def test_a_bucket_s_error_has_its_reply_after_the_last_retry(server):
    server.put("f", DATA)
    with memory_store() as store:
        store.faults["put"] += [(503, "<Code>SlowDown</Code>")] * 2
        options = {"store_options": store.options("s3"), "retry": retrying(attempts=2, wait=0)}
        with pytest.raises(SourceError, match="Gave up") as caught:
            await download(server.url("f"), "s3://bucket/f", **options)
    assert (caught.value.code, caught.value.body) == ("SlowDown", b"<Code>SlowDown</Code>")


@on_every_loop("asyncio", "uvloop")  # under a cancelled scope of trio's, no `finally` can await
async def test_a_hook_that_runs_for_a_resume_can_clean_up_when_the_block_is_left(server):
    server.put("f", DATA)
    server.script("f", Fault(cut_after=30_000))
    resuming = anyio.Event()
    cleaned = []

    async def on_event(event):
        if event.kind == "retry":
            try:
                resuming.set()
                await anyio.sleep_forever()
            finally:
                await anyio.lowlevel.checkpoint()
                cleaned.append(True)

    async with stream(server.url("f"), retry=QUICK, on_event=on_event):
        await resuming.wait()
    assert cleaned
