import sys

import pytest
from support.ingestion import contents

from cleanstop import ingest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="records are kept on Linux")


async def test_a_rerun_asks_only_for_objects_that_the_listing_shows_to_have_changed(bucket, proxy, via, tmp_path):
    for name in "abc":
        bucket.put(f"set/{name}.bin", b"one")
    await ingest(bucket.url("set/"), tmp_path, **via)
    bucket.put("set/b.bin", b"two")  # of the same size, and most likely in the same second
    proxy.seen.clear()
    assert len((await ingest(bucket.url("set/"), tmp_path, **via)).skipped) == 2
    assert [seen.key for seen in proxy.seen if seen.kind != "list"] == ["set/b.bin"]
    assert contents(tmp_path) == {"a.bin": b"one", "b.bin": b"two", "c.bin": b"one"}


async def test_a_lone_object_is_asked_for_on_a_condition(bucket, proxy, via, tmp_path):
    bucket.put("a.bin", b"one")
    await ingest(bucket.url("a.bin"), tmp_path, **via)
    proxy.seen.clear()
    assert len((await ingest(bucket.url("a.bin"), tmp_path, **via)).skipped) == 1
    [asked] = proxy.seen
    assert "if-none-match" in map(str.lower, asked.headers)
