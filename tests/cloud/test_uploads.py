import asyncio
import threading

import pytest
from support.cloud import MIB, SMALL, folder_of, large
from support.cloud_proxy import CUT, DROP, GATEWAY, LOSE
from support.cloud_servers import READER, on_each_s3_server
from support.ingestion import contents, sha256
from support.loops import on_every_loop
from support.storms import cancel_at_random, ctrl_c_at_random

from cleanstop import IngestError, download, ingest, read_manifest, retrying, sync, upload

CHANGES = ("put", "create", "part", "complete", "delete")


def digests(folder):
    return {name: sha256(content) for name, content in contents(folder).items()}


@on_every_loop("asyncio", "uvloop", "eager")
@pytest.mark.parametrize("faulty", [False, True])
@on_each_s3_server
async def test_a_checkpoint_goes_up_and_comes_back_by_its_marker(bucket, proxy, via, tmp_path, faulty):
    folder = folder_of(tmp_path / "up", SMALL | {"model.bin": large(), "one part": large()[: 8 * MIB]})
    via["retry"] = retrying(attempts=20, wait=0)
    if faulty:
        for kind in ("head", "get", "uploads", "abort", *CHANGES):
            proxy.script(kind, 503, DROP if kind == "complete" else LOSE, CUT)
        proxy.script("create", 503, DROP)
    await upload(folder, bucket.url("step"), marker="DONE", **via)
    await download(bucket.url("step/DONE"), tmp_path / "DONE", **via)
    sources = await asyncio.to_thread(read_manifest, tmp_path / "DONE", base_url=bucket.url("step/"))
    await ingest(sources, tmp_path / "down", **via)
    assert digests(tmp_path / "down") == digests(folder)
    assert bucket.uploads() == []


async def test_the_old_marker_goes_first_the_new_comes_last_and_only_changes_are_sent(bucket, proxy, via, tmp_path):
    folder = folder_of(tmp_path, SMALL | {"model.bin": large()})
    await upload(folder, bucket.url(), marker="DONE", **via)
    proxy.seen.clear()
    assert len((await upload(folder, bucket.url(), marker="DONE", **via)).skipped) == len(SMALL) + 1
    assert proxy.of(*CHANGES) == []

    (folder / "config.json").write_bytes(b"[]")
    bucket.call("DELETE", "empty")
    listed = []
    proxy.script("put", *[lambda _: listed.append("DONE" in bucket.names())] * 3)
    await upload(folder, bucket.url(), marker="DONE", **via)
    *files, last = [each.key for each in proxy.of("put", "create")]
    assert (sorted(files), last, listed) == (["config.json", "empty"], "DONE", [False] * 3)


async def test_a_failed_file_means_no_marker(bucket, proxy, via, tmp_path):
    proxy.script("put", 403)
    report = await upload(folder_of(tmp_path, SMALL), bucket.url(), marker="DONE", errors="continue", **via)
    assert len(report.failed) == 1
    assert len(bucket.names()) == len(SMALL) - 1 and "DONE" not in bucket.names()


@pytest.mark.parametrize(
    "faults",
    [
        {"create": [DROP]},
        {"create": [503]},
        {"part": [DROP]},
        {"part": [None, None, 503]},
        {"part": [LOSE]},
        {"complete": [503]},
        {"complete": [DROP]},
    ],
    ids=str,
)
async def test_no_failed_step_leaves_a_multipart_upload(bucket, proxy, via, big, faults):
    for kind, script in faults.items():
        proxy.script(kind, *script)
    (result,) = (await upload(big, bucket.url("a"), **via)).done
    assert (result.attempts, sha256(bucket.get("a")), bucket.uploads()) == (2, sha256(large()), [])


@on_each_s3_server
async def test_a_lost_reply_to_complete_does_not_send_the_file_again(bucket, proxy, via, big):
    proxy.script("complete", LOSE)
    await upload(big, bucket.url("a"), **via)
    assert len(proxy.of("create")) == 1


@pytest.mark.parametrize("fault", [LOSE, GATEWAY, CUT, DROP])
async def test_an_upload_begun_by_somebody_else_at_the_same_moment_is_left_alone(bucket, proxy, via, big, fault):
    theirs = []

    def cross(_):
        bucket.call("POST", "a", "uploads=")
        theirs.extend(bucket.uploads())
        return fault

    proxy.script("create", cross)
    with pytest.warns(RuntimeWarning, match="may have left") as caught:
        await upload(big, bucket.url("a"), **via)
    assert theirs[0] in bucket.uploads() and proxy.of("abort") == []
    assert all(each in str(caught[0].message) for each in bucket.uploads())
    assert sha256(bucket.get("a")) == sha256(large())


async def test_an_abort_is_retried(bucket, proxy, via, big):
    proxy.script("part", 403)
    proxy.script("abort", 503, DROP, 503)
    with pytest.raises(IngestError, match="403"):
        await upload(big, bucket.url("a"), **via)
    assert bucket.uploads() == bucket.names() == []


@pytest.mark.parametrize("fault", [DROP, 403])
async def test_an_upload_that_cannot_be_aborted_is_named_in_a_warning(bucket, proxy, big, fault):
    def fail(_):
        proxy.otherwise = fault
        return fault

    proxy.script("part", fail)
    with pytest.warns(RuntimeWarning, match="could not abort") as caught, pytest.raises(IngestError):
        await upload(big, bucket.url("a"), store_options=bucket.options(proxy.port), retry=retrying(attempts=1))
    (orphan,) = bucket.uploads()
    assert orphan in str(caught[0].message)


async def test_a_cancellation_ends_though_the_store_hangs_and_the_warning_has_the_id(bucket, proxy, via, big):
    hanging, over = threading.Event(), threading.Event()

    def hang(_):
        hanging.set()
        over.wait()
        return DROP

    proxy.script("part", *[hang] * 3)
    proxy.script("abort", *[hang] * 9)
    task = asyncio.create_task(upload(big, bucket.url("a"), **via))
    try:
        assert await asyncio.to_thread(hanging.wait, 60)
        task.cancel()
        with pytest.warns(RuntimeWarning, match="could not abort") as caught, pytest.raises(asyncio.CancelledError):
            await task
    finally:
        over.set()
    assert bucket.uploads()[0] in str(caught[0].message)


async def test_a_store_that_was_never_reached_gives_no_warning(bucket, proxy, big):
    proxy.shutdown()
    proxy.server_close()
    with pytest.raises(IngestError, match="Gave up after 2"):
        await upload(
            big,
            bucket.url("a"),
            if_exists="overwrite",
            store_options=bucket.options(proxy.port),
            retry=retrying(attempts=2, wait=0),
        )


async def test_a_denial_is_not_retried(bucket, proxy, big):
    with pytest.raises(IngestError, match="HTTP 403"):
        await upload(big, bucket.url("a"), store_options=bucket.options(proxy.port, access_key_id=READER))
    assert len(proxy.of("create")) == 1


@on_each_s3_server
async def test_a_failed_part_is_sent_again_alone(bucket, proxy, big):
    proxy.script("part", 503)
    await upload(big, bucket.url("a"), store_options=bucket.options(proxy.port))
    assert (len(proxy.of("create")), len(proxy.of("part")), sha256(bucket.get("a"))) == (1, 4, sha256(large()))


async def test_a_file_that_changes_during_its_upload_is_sent_again(bucket, proxy, via, big):
    def rewrite(_):
        big.write_bytes(large(1))

    proxy.script("create", rewrite)
    (result,) = (await upload(big, bucket.url("a"), **via)).done
    assert result.checksum == sha256(bucket.get("a")) == sha256(large(1))
    assert bucket.uploads() == []


@pytest.fixture
def storm(bucket, big):
    whole = sha256(large())

    def check():
        assert bucket.uploads() == []
        for key in bucket.names():
            assert sha256(bucket.get(key)) == whole
            bucket.call("DELETE", key)

    return lambda: upload(big, bucket.url("a"), store_options=bucket.options()), check


async def test_random_cancellations_leave_no_multipart_upload_and_no_partial_object(bucket, storm):
    await cancel_at_random(*storm, trials=50)
    assert bucket.uploads() == []


def test_nor_does_ctrl_c(bucket, storm):
    ctrl_c_at_random(*storm, trials=10)
    assert bucket.uploads() == []


def test_sync_upload(bucket, via, big):
    sync.upload(big, bucket.url("in/"), **via)
    assert bucket.names() == ["in/big"]
