import anyio
import pytest
from support.mds import folders_in, write_partitions

from cleanstop import ManifestError, read_manifest, sync
from cleanstop.mds import merge_index


def test_partitions_in_a_bucket_are_merged_and_fetched(bucket, via, tmp_path):
    root = f"s3://{bucket.name}/set"
    write_partitions(tmp_path / "set", "10/w", "9/w", packed=True)
    sync.upload(tmp_path / "set", root, **via)
    write_partitions(tmp_path / "node", "9/w", packed=True)  # this machine has only its own
    first = anyio.run(lambda: merge_index((tmp_path / "node", root), **via))
    assert anyio.run(lambda: merge_index(root, **via)) == first

    sync.ingest(read_manifest(f"{root}/index.json", **via), tmp_path / "out", decompress=True, **via)
    index = (tmp_path / "out/index.json").read_bytes()
    assert index == (tmp_path / "node/index.json").read_bytes()
    assert [(tmp_path / "out" / name / "shard.mds").read_text() for name in folders_in(index)] == ["9/w", "10/w"]


async def test_an_empty_prefix_has_no_partitions(bucket, via):
    with pytest.raises(ManifestError, match="no folder beneath"):
        await merge_index(f"s3://{bucket.name}/set", **via)
