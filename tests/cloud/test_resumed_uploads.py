"""``upload(keep_partial=True)``."""

import json

import pytest
from support.cloud_servers import on_each_s3_server
from support.ingestion import sha256

from cleanstop import IngestError, upload


@pytest.mark.parametrize("changed", [False, True])
async def test_the_next_run_reuses_only_the_parts_of_the_same_file(
    bucket, proxy, via, big, tmp_path, monkeypatch, changed
):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    file = tmp_path / "own"
    file.write_bytes(big.read_bytes())
    proxy.script("complete", 403)
    with pytest.raises(IngestError):
        await upload(file, bucket.url("a"), keep_partial=True, **via)
    assert len(bucket.uploads()) == 1
    if changed:
        file.write_bytes(b"other" + file.read_bytes()[5:])
    else:
        proxy.script("part", 403)  # none may be sent
    await upload(file, bucket.url("a"), keep_partial=True, **via)
    assert (sha256(bucket.get("a")), bucket.uploads()) == (sha256(file.read_bytes()), [])
    assert not list(tmp_path.glob("state/**/*.json"))


@on_each_s3_server
async def test_an_upload_that_was_begun_without_checksums_is_finished(bucket, proxy, via, big, tmp_path, monkeypatch):
    """As 0.2.0 left it."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    proxy.script("part", None, 403)
    without = via | {"store_options": via["store_options"] | {"checksum_algorithm": "md5"}}
    with pytest.raises(IngestError):
        await upload(big, bucket.url("a"), keep_partial=True, **without)
    (record,) = tmp_path.glob("state/**/*.json")
    fields = json.loads(record.read_text())
    del fields["checksums"]
    record.write_text(json.dumps(fields))
    await upload(big, bucket.url("a"), keep_partial=True, **via)
    assert (sha256(bucket.get("a")), len(proxy.of("create"))) == (sha256(big.read_bytes()), 1)
    assert "content-md5" in proxy.of("part")[-1].headers
