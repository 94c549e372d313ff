"""`if_exists="error"` and `"skip"` never overwrite, whatever the look before the put said."""

import asyncio

import pytest
from support.cloud import folder_of, large
from support.cloud_proxy import LOSE
from support.cloud_servers import on_each_s3_server
from support.ingestion import sha256

from cleanstop import IngestError, upload

both_sizes = pytest.mark.parametrize("in_parts", [False, True])
NAME = "a é+%41#&=.bin"


def file_of(tmp_path, in_parts):
    return folder_of(tmp_path, {NAME: large() if in_parts else b"new"}) / NAME


@both_sizes
@pytest.mark.parametrize("how", ["error", "skip"])
@pytest.mark.parametrize("look", [403, 404])
@on_each_s3_server
async def test_an_object_that_the_look_missed_survives(bucket, proxy, via, tmp_path, in_parts, how, look):
    bucket.put(NAME, b"precious")
    proxy.script("head", look)
    report = await upload(file_of(tmp_path, in_parts), bucket.url(), if_exists=how, errors="continue", **via)
    assert (bucket.get(NAME), bucket.uploads()) == (b"precious", [])
    assert report.skipped if how == "skip" else isinstance(report.failed[0].error, FileExistsError)


@both_sizes
@on_each_s3_server
async def test_a_put_whose_reply_was_lost_is_done(bucket, proxy, via, tmp_path, engine, in_parts):
    file = file_of(tmp_path, in_parts)
    proxy.script("complete" if in_parts else "put", LOSE)
    (result,) = (await upload(file, bucket.url(), if_exists="error", engine=engine, **via)).done
    assert (sha256(bucket.get(NAME)), bucket.uploads()) == (result.checksum, [])


@pytest.mark.parametrize(("kind", "fault"), [("create", 503), ("part", 503), ("complete", 503)])
async def test_a_failed_attempt_leaves_no_multipart_upload(bucket, proxy, via, big, kind, fault):
    proxy.script(kind, fault)
    (result,) = (await upload(big, bucket.url("a"), if_exists="skip", **via)).done
    assert (sha256(bucket.get("a")), result.attempts, bucket.uploads()) == (result.checksum, 2, [])


@pytest.mark.parametrize("seen", [False, True])
@on_each_s3_server
async def test_an_earlier_marker_survives(bucket, proxy, via, tmp_path, seen):
    bucket.put("DONE", b"precious")
    proxy.script("head", *[] if seen else [403] * 3)
    with pytest.raises(IngestError, match="Already there"):
        await upload(folder_of(tmp_path, {"a": b"a"}), bucket.url(), marker="DONE", if_exists="error", **via)
    assert (bucket.get("DONE"), "a" in bucket.names()) == (b"precious", not seen)


@both_sizes
@pytest.mark.parametrize("options", [{}, {"checksum_algorithm": "sha256"}, {"unsigned_payload": True}], ids=str)
@on_each_s3_server
async def test_a_later_update_knows_the_object_by_its_checksum(bucket, proxy, via, tmp_path, in_parts, options):
    via["store_options"] |= options
    file = file_of(tmp_path, in_parts)
    (result,) = (await upload(file, bucket.url(), if_exists="error", **via)).done
    assert [each.headers["if-none-match"] for each in proxy.of("put", "complete")] == ["*"]
    assert sha256(bucket.get(NAME)) == result.checksum
    assert (await upload(file, bucket.url(), **via)).skipped


@both_sizes
async def test_a_store_without_conditional_puts_is_refused(bucket, via, tmp_path, in_parts):
    via["store_options"]["conditional_put"] = "disabled"
    with pytest.raises(IngestError):
        await upload(file_of(tmp_path, in_parts), bucket.url(), if_exists="skip", **via)
    assert bucket.names() == []


@pytest.mark.parametrize("kind", ["create", "part", "complete"])
async def test_a_cancelled_upload_is_whole_or_gone(bucket, proxy, via, big, kind):
    loop = asyncio.get_running_loop()
    task = asyncio.create_task(upload(big, bucket.url("a"), if_exists="error", **via))
    proxy.script(kind, lambda _: loop.call_soon_threadsafe(task.cancel) and None)
    with pytest.raises(asyncio.CancelledError):
        await task
    assert (bucket.names(), bucket.uploads()) == (["a"] if kind == "complete" else [], [])
