"""``upload(keep_partial=True)``."""

import pytest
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
