import threading

import pytest
from support.cloud import SMALL, large
from support.cloud_proxy import CUT, DROP
from support.cloud_servers import KEY, SECRET, on_each_s3_server
from support.ingestion import contents, noise, sha256
from support.leaks import names_under
from support.loops import on_every_loop
from support.storms import cancel_at_random

from cleanstop import IngestError, Source, SourceError, download, ingest, retrying, upload

DATA = noise(400_000)


@on_every_loop()
async def test_a_prefix_keeps_relative_names_and_a_rerun_skips(bucket, via, tmp_path):
    for name, content in SMALL.items():
        bucket.put(f"set/{name}", content)
    bucket.put("settings", b"not beneath the prefix")
    await ingest(bucket.url("set/"), tmp_path, **via)
    assert contents(tmp_path) == SMALL
    assert len((await ingest(bucket.url("set/"), tmp_path, **via)).skipped) == len(SMALL)


async def test_a_whole_bucket_is_a_prefix_and_its_listing_is_retried(bucket, proxy, via, tmp_path):
    bucket.put("a/b", b"1")
    proxy.script("list", 503, CUT, DROP)
    await ingest(Source(bucket.url().removesuffix("/"), "in"), tmp_path, **via)
    assert contents(tmp_path) == {"in/a/b": b"1"}


@pytest.mark.parametrize("status", [None, 404], ids=["as SeaweedFS answers", "as a flat store answers"])
async def test_objects_that_mark_folders_are_not_files(bucket, proxy, via, tmp_path, status):
    proxy.otherwise = lambda seen: status if seen.key == "set/hollow" else None
    for key in ("set/", "set/full/", "set/hollow/", "set/nothing"):
        bucket.put(key, b"")
    bucket.put("set/full/a", b"1")
    await ingest(bucket.url("set/"), tmp_path, **via)
    assert contents(tmp_path) == {"full/a": b"1", "nothing": b""}


@pytest.mark.parametrize(("key", "message"), [("none/", "holds no objects"), ("none", "a prefix must end in /")])
async def test_what_is_missing_fails_at_once(bucket, proxy, via, tmp_path, key, message):
    with pytest.raises(IngestError, match=message):
        await ingest(bucket.url(key), tmp_path, **via)
    assert len(proxy.seen) == 1


@on_each_s3_server
async def test_a_cut_body_resumes_from_the_same_version(bucket, proxy, via, tmp_path):
    bucket.put("a", DATA)
    proxy.script("get", CUT)
    await download(bucket.url("a"), tmp_path / "a", **via)
    assert contents(tmp_path) == {"a": DATA}
    _, resumed = proxy.of("get")
    assert resumed.headers["if-match"] and not resumed.headers["range"].startswith("bytes=0-")


@pytest.mark.parametrize("size", [len(DATA), 10, 0])
async def test_an_object_replaced_midway_is_never_mixed(bucket, proxy, via, tmp_path, size):
    bucket.put("a", DATA)
    proxy.script("get", CUT, lambda _: bucket.put("a", noise(size, 1)))
    await download(bucket.url("a"), tmp_path / "a", **via)
    assert contents(tmp_path) == {"a": noise(size, 1)}


async def test_segments_of_two_versions_are_never_mixed(bucket, proxy, via, tmp_path):
    old, new = large(1) * 4, large(2) * 4
    bucket.put("a", old)
    replaced = threading.Event()
    proxy.script("get", CUT, lambda _: bucket.put("a", new) or replaced.set())
    proxy.otherwise = lambda _: replaced.wait(60) and None
    await download(bucket.url("a"), tmp_path / "a", segments=2, **via)
    assert sha256((tmp_path / "a").read_bytes()) == sha256(new)


async def test_an_object_that_keeps_changing_fails(bucket, proxy, via, tmp_path):
    proxy.otherwise = lambda _: bucket.put("a", noise(len(DATA), len(proxy.seen))) or CUT
    with pytest.raises(SourceError, match="Gave up"):
        await download(bucket.url("a"), tmp_path / "a", **via)
    assert names_under(tmp_path) == []


@pytest.mark.parametrize(("status", "requests"), [(429, 3), (503, 3), (403, 1)])
@pytest.mark.parametrize("key", ["a", "a/"])
async def test_throttling_is_retried_by_our_policy_alone_and_a_denial_is_not(
    bucket, proxy, tmp_path, status, requests, key
):
    proxy.otherwise = status
    with pytest.raises(IngestError, match=f"HTTP {status}") as caught:
        await ingest(
            bucket.url(key), tmp_path, store_options=bucket.options(proxy.port), retry=retrying(attempts=3, wait=0)
        )
    assert (caught.value.__cause__.status, len(proxy.seen)) == (status, requests)


async def test_a_cancelled_fetch_leaves_only_whole_files(bucket, tmp_path):
    bucket.put("set/a", DATA)

    def check():
        assert contents(tmp_path) in ({}, {"a": DATA})
        (tmp_path / "a").unlink(missing_ok=True)

    await cancel_at_random(lambda: ingest(bucket.url("set/"), tmp_path, store_options=bucket.options()), check, 50)


async def test_the_usual_environment_variables_are_enough(bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", bucket.options()["endpoint"])
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    (tmp_path / "a").write_bytes(DATA)
    await upload(tmp_path / "a", bucket.url())
    await download(bucket.url("a"), tmp_path / "b")
    assert (tmp_path / "b").read_bytes() == DATA


@on_each_s3_server
async def test_a_wrong_secret_is_a_denial_and_is_not_shown(bucket, tmp_path):
    with pytest.raises(SourceError, match=r"HTTP 403.*credentials") as caught:
        await download(bucket.url("a"), tmp_path / "a", store_options=bucket.options(secret_access_key="hunter2"))
    assert "hunter2" not in str(caught.value)


async def test_an_unknown_option_points_to_store_options(bucket, tmp_path):
    with pytest.raises(SourceError, match=r"colour.*store_options"):
        await download(bucket.url("a"), tmp_path / "a", store_options=bucket.options(colour="red"))


@pytest.mark.parametrize("key", ["latest/meta-data.json", "metadata/identity.csv", "InvalidCertificate"])
@pytest.mark.parametrize("fault", [503, DROP])
async def test_a_key_is_not_mistaken_for_the_cause_of_an_error(bucket, proxy, via, tmp_path, key, fault):
    bucket.put(key, b"1")
    proxy.script("get", fault)
    await download(bucket.url(key), tmp_path / "a", **via)
    assert contents(tmp_path) == {"a": b"1"}


async def test_a_long_key_does_not_hide_a_broken_connection(bucket, proxy, via, tmp_path):
    bucket.put(key := "/".join(["x" * 100] * 6), b"1")
    proxy.script("get", DROP)
    await download(bucket.url(key), tmp_path / "a", **via)
    assert contents(tmp_path) == {"a": b"1"}


@pytest.mark.parametrize("engine", ["fast", "httpx"])
@on_each_s3_server
async def test_any_key_is_signed_and_listed_as_the_store_has_it(bucket, tmp_path, engine):
    names = ["a b+c", "100%25", "é&<'>", "q?x=1#y", "[(*,;=:@!$~^|)]"]
    for name in names:
        bucket.put(f"a +é/{name}", name.encode())
    await ingest(bucket.url("a +é/"), tmp_path, engine=engine, store_options=bucket.options())
    assert contents(tmp_path) == {name: name.encode() for name in names}


async def test_a_rerun_makes_no_request_for_a_listed_object_until_it_changes(bucket, proxy, via, tmp_path):
    bucket.put("set/a", b"1")
    bucket.put("set/b", b"1")
    await ingest(bucket.url("set/"), tmp_path, **via)
    bucket.put("set/b", b"2")
    proxy.seen.clear()
    await ingest(bucket.url("set/"), tmp_path, **via)
    assert contents(tmp_path) == {"a": b"1", "b": b"2"}
    assert [seen.key for seen in proxy.of("get", "head")] == ["set/b"]


@pytest.mark.parametrize("fault", [None, 503, CUT])
@on_each_s3_server
async def test_small_objects_come_by_the_batch(bucket, proxy, via, tmp_path, by_the_batch, fault):
    objects = {f"{number:02}": noise(number, number) for number in range(80)}
    for name, content in objects.items():
        bucket.put(f"set/{name}", content)
    proxy.script("get", *[None] * 50, fault)
    await ingest(bucket.url("set/"), tmp_path, engine="fast", concurrency=4, **via)
    assert contents(tmp_path) == objects
    assert len(proxy.of("get")) == len(objects) + bool(fault)
    assert len(by_the_batch) > 30
    assert len((await ingest(bucket.url("set/"), tmp_path, **via)).skipped) == len(objects)
