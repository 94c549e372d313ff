"""What version 0.2.0 wrote is still read. `samples_0_2.py` made `7adba04.json`."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from stored import samples_0_2 as samples
from support.cloud import large
from support.cloud_memory import memory_store
from support.cloud_mock import mock_store
from support.ingestion import contents

from cleanstop import Cache, sync, upload

STORED = json.loads(Path(__file__).with_name("7adba04.json").read_bytes())
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the sample has Linux's attributes or paths")


@on_linux
@pytest.mark.parametrize(("tag", "skipped"), [("1", 3), ("2", 1)], ids=["unchanged", "changed"])
async def test_a_rerun_goes_by_the_record_on_each_file(tmp_path, tag, skipped):
    try:
        os.setxattr(tmp_path, "user.probe", b"")
    except OSError:
        pytest.skip("this filesystem has no extended attributes")
    samples.restore(STORED["records"], tmp_path, records=True)
    async with samples.origin(tag) as client:
        report = await samples.fetch(client, tmp_path)
    # The sizes and dates are the same, so only the record's ETag can tell of a change.
    assert len(report.skipped) == skipped
    assert client.bodies == 3 - skipped
    assert contents(tmp_path) == samples.FETCHED


async def test_a_hit_in_the_cache_needs_no_download(tmp_path):
    samples.restore(STORED["cache"], tmp_path / "cache")
    cache = Cache(tmp_path / "cache")
    entries = await cache.entries()
    assert {entry.source for entry in entries} == {source.url for source in samples.SOURCES}
    async with samples.origin() as client:
        await samples.fetch(client, tmp_path / "out", cache=cache)
    assert client.bodies == 0
    assert contents(tmp_path / "out") == samples.FETCHED


def test_a_run_goes_on_from_its_checkpoints_and_keeps_the_best(tmp_path):
    samples.restore(STORED["checkpoints"], tmp_path)
    with sync.checkpoints(tmp_path, keep=1, best=("loss", "min")) as run:
        found = run.latest()
        assert (found.step, found.metrics) == (3, {"loss": 0.5})
        assert (found.path / "rank 0" / "state.txt").read_text() == "step 3"
        with run.save(4, metrics={"loss": 1.0}) as folder:
            (folder / "state.txt").write_text("step 4")
    assert sorted(path.name for path in tmp_path.glob("step-*")) == ["step-00000001", "step-00000004"]


async def test_a_rerun_skips_fetched_and_uploaded_objects(tmp_path):
    (tmp_path / "uploaded.txt").write_bytes(b"delta")
    with memory_store() as store:
        options = store.options("s3")
        for key, stored in STORED["objects"].items():
            store.objects[key] = stored["text"].encode(), stored["metadata"]
        async with samples.origin() as client:
            fetched = await samples.fetch(client, "s3://bucket/", store_options=options)
        uploaded = await upload(tmp_path / "uploaded.txt", "s3://bucket/uploaded.txt", store_options=options)
    assert (len(fetched.skipped), len(uploaded.skipped)) == (3, 1)
    assert set(store.seen) == {"head"}


@pytest.fixture
def uploaded_file():
    """The file of the kept upload, at the path that it had. Tests that run at once take turns."""
    import fcntl

    parent = os.open(samples.UPLOADED.parent.parent, os.O_RDONLY)
    fcntl.flock(parent, fcntl.LOCK_EX)
    try:
        samples.UPLOADED.parent.mkdir(exist_ok=True)
        samples.UPLOADED.write_bytes(large())
        yield samples.UPLOADED
    finally:
        shutil.rmtree(samples.UPLOADED.parent)
        os.close(parent)


@on_linux
def test_a_kept_upload_is_completed_from_the_parts_that_it_has(uploaded_file, tmp_path, monkeypatch):
    kept = STORED["kept_upload"]
    samples.restore(kept["state"], tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    parts = "".join(
        f'<Part><PartNumber>{number}</PartNumber><ETag>"{part["md5"]}"</ETag><Size>{part["size"]}</Size></Part>'
        for number, part in enumerate(kept["parts"], start=1)
    )
    replies = {
        "HEAD": (404, ""),
        "GET": (200, f"<ListPartsResult><IsTruncated>false</IsTruncated>{parts}</ListPartsResult>"),
        "POST": (200, "<CompleteMultipartUploadResult></CompleteMultipartUploadResult>"),
    }
    with mock_store() as store:
        store.answer = lambda request: replies.get(request.method, (403, ""))
        options = store.options["s3"] | {"region": "us-east-1"}
        sync.upload(uploaded_file, "s3://bucket/large.bin", keep_partial=True, store_options=options)
    changes = [(each.method, each.query.get("uploadId")) for each in store.seen if each.method in ("PUT", "POST")]
    assert changes == [("POST", kept["id"])]
    assert not list(tmp_path.rglob("*.json"))
