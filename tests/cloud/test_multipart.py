"""Uploads in parts against a small store in memory, which speaks for S3, GCS and Azure."""

import os
import subprocess
import sys

import pytest
from support.cloud_memory import HANG, LOSE, memory_store
from support.ingestion import noise
from support.loops import on_every_loop

from cleanstop import retrying, upload
from cleanstop._stores.buckets import sink
from cleanstop.testing import instant_retries

PART = 1000
DATA = noise(6 * PART + 1)
every_store = pytest.mark.parametrize("scheme", ["s3", "gs", "az"])


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setattr(sink, "part_size", lambda size: PART)
    monkeypatch.setattr(sink, "_IN_FLIGHT", 3 * PART)
    with memory_store() as store:
        yield store


@pytest.fixture
def send(store, tmp_path):
    async def send(scheme="s3", content=DATA, options=None, **more):
        (tmp_path / "a").write_bytes(content)
        options = store.options(scheme) | (options or {})
        with instant_retries():
            report = await upload(tmp_path / "a", f"{scheme}://box/a", store_options=options, errors="continue", **more)
        return (*report.done, *report.skipped, *report.failed)[0]

    return send


@on_every_loop("asyncio", "trio")
@every_store
async def test_a_failed_part_is_sent_again_alone_and_a_rerun_sends_nothing(store, send, scheme):
    store.faults["part"] += [None, 503, LOSE, None, 500]
    result = await send(scheme)
    assert (result.status, result.attempts, store.objects["a"][0]) == ("done", 4, DATA)
    assert (await send(scheme)).status == "skipped"
    assert (len(store.seen["part"]), store.begun) == (7 + 3, {})


@pytest.mark.parametrize(("size", "parts"), [(0, 0), (PART, 0), (PART + 1, 2), (2 * PART, 2)])
async def test_no_part_is_empty(store, send, size, parts):
    await send(content=DATA[:size])
    assert (store.objects["a"][0], len(store.seen["part"])) == (DATA[:size], parts)


async def test_a_spell_of_throttling_is_outlasted(store, send):
    store.faults["complete"] += [503] * 8
    assert ((await send()).status, len(store.seen["part"])) == ("done", 7)


async def test_attempts_are_not_multiplied_and_the_upload_is_aborted(store, send):
    store.faults["complete"] += [503] * 9
    gave_up = []
    result = await send(retry=retrying(on=Exception, attempts=3, on_giveup=gave_up.append))
    assert (result.status, result.attempts, len(store.seen["complete"]), len(gave_up)) == ("failed", 3, 3, 1)
    assert store.objects == store.begun == {}


async def test_a_part_that_stalls_is_sent_again(store, send, sizes):
    sizes(stall_window=0.3)
    store.faults["part"] += [HANG]
    await send(retry=retrying(attempts=20))
    assert (store.objects["a"][0], len(store.seen["create"])) == (DATA, 1)


@pytest.mark.parametrize(
    ("code", "status", "creates"),
    [("InternalError", "done", 1), ("NoSuchUpload", "done", 2), ("InvalidPart", "failed", 1)],
)
async def test_an_error_inside_a_200_is_an_error(store, send, code, status, creates):
    store.faults["complete"] += [(200, f"  <Error><Code>{code}</Code></Error>")]
    assert ((await send()).status, len(store.seen["create"]), store.begun) == (status, creates, {})
    assert ("a" in store.objects) == (status == "done")


@every_store
@pytest.mark.parametrize("how", ["overwrite", "error"])
async def test_a_lost_last_reply_does_not_send_the_parts_again(store, send, scheme, how):
    store.faults["complete"] += [LOSE]
    store.faults["put"] += [LOSE]
    assert ((await send(scheme, if_exists=how)).status, store.objects["a"][0]) == ("done", DATA)
    assert len(store.seen["part"]) <= 7


@every_store
@pytest.mark.parametrize("size", [1, len(DATA)])
async def test_an_object_that_the_look_missed_survives(store, send, scheme, size):
    store.objects["a"] = b"precious", {}
    store.faults["head"] += [403]
    result = await send(scheme, DATA[:size], if_exists="skip")
    assert (result.status, store.objects["a"][0], store.begun) == ("skipped", b"precious", {})


@every_store
@pytest.mark.parametrize("size", [1, len(DATA)])
async def test_the_default_content_type_is_the_objects(store, send, scheme, size):
    await send(scheme, DATA[:size], {"default_content_type": "text/csv"})
    (headers,) = store.seen["put"] or store.seen["create"] or store.seen["complete"]
    assert headers["x-ms-blob-content-type" if scheme == "az" else "content-type"] == "text/csv"


async def test_encryption_settings_reach_the_request_that_begins(store, send):
    await send(options={"server_side_encryption": "aws:kms", "sse_kms_key_id": "k"}, if_exists="error")
    assert store.seen["create"][0]["x-amz-server-side-encryption-aws-kms-key-id"] == "k"


@pytest.mark.skipif(sys.platform != "linux", reason="other systems cannot make such names")
async def test_a_name_that_cannot_be_a_key_fails_alone(store, tmp_path):
    fine = ["é", "a b+%2F?#", "end.", "<&>", "new\nline"]
    (tmp_path / "/".join(["d" * 250] * 4)).mkdir(parents=True)
    for name in [*fine, os.fsdecode(b"caf\xe9"), "/".join(["d" * 250] * 5)]:
        (tmp_path / name).write_bytes(b"x")
    report = await upload(tmp_path, "s3://box/", store_options=store.options("s3"), errors="continue")
    assert sorted(store.objects) == sorted(fine)
    assert ["Rename it" in str(each.error) for each in report.failed] == [True, True]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_uploads_after_its_parent_has(store, tmp_path):
    (tmp_path / "a").write_bytes(DATA)
    script = f"""
import os, signal, cleanstop.sync
def send(name):
    for scheme, options in { {scheme: store.options(scheme) for scheme in ("s3", "gs", "az")} }.items():
        cleanstop.sync.upload("a", f"{{scheme}}://box/{{name}}-{{scheme}}", store_options=options)
send("parent")
if os.fork() == 0:
    signal.alarm(50)
    send("child")
else:
    assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", script], cwd=tmp_path, check=True, timeout=60)
    assert [content for content, _ in store.objects.values()] == [DATA] * 6
