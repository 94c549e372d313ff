import json
import tempfile

import anyio
import pytest
from support.ingestion import QUICK
from support.mds import folders_in, partition, write_partitions

from cleanstop import IngestError, ManifestError, SourceError, ingest, read_manifest
from cleanstop.mds import merge_index
from cleanstop.testing import Fault, FlakyServer, cancel_everywhere


@pytest.fixture
def server():
    with FlakyServer() as running:
        yield running


def merged(root):
    return folders_in((root / "index.json").read_bytes())


async def test_nested_partitions_are_named_from_the_root(tmp_path):
    indexes = write_partitions(tmp_path, "a/w", "b/w", packed=True)
    index = await merge_index(tmp_path)
    assert index == json.loads((tmp_path / "index.json").read_bytes()) == await merge_index(indexes, tmp_path)
    assert merged(tmp_path) == ["a/w", "b/w"]
    assert index["shards"][1]["zip_data"]["basename"] == "b/w/shard.mds.gz"


async def test_a_root_gives_natural_order_and_a_list_its_own(tmp_path):
    folders = [str(number) for number in range(12)]
    indexes = write_partitions(tmp_path, *folders)
    await merge_index(tmp_path)
    assert merged(tmp_path) == folders
    await merge_index(indexes[::-1], tmp_path)
    assert merged(tmp_path) == folders[::-1]


@pytest.mark.parametrize("remote", [True, False])
async def test_keep_local_false_removes_only_the_merged_index(tmp_path, server, remote):
    write_partitions(tmp_path, "a", "b")
    before = set(tmp_path.rglob("*"))
    await merge_index(tmp_path)
    await merge_index((tmp_path, server.url("set")) if remote else tmp_path, False)
    assert set(tmp_path.rglob("*")) == before
    assert [folders_in(index) for index in server.files.values()] == [["a", "b"]] * remote


async def test_merging_again_changes_nothing_even_with_merged_folders_between(tmp_path):
    write_partitions(tmp_path, "a/0", "a/1", "b")
    first = await merge_index(tmp_path)
    await merge_index(tmp_path / "a")
    assert await merge_index(tmp_path) == first


async def test_other_json_files_are_ignored(tmp_path):
    write_partitions(tmp_path, "a")
    for name in ("meta.json", "a/meta.json", "a/old_index.json"):
        (tmp_path / name).write_text("{}")
    await merge_index(tmp_path)
    assert merged(tmp_path) == ["a"]


async def test_both_forms_take_keywords(tmp_path):
    indexes = write_partitions(tmp_path, "a", "b")
    expected = await merge_index(tmp_path, True, 60)
    assert await merge_index(out=str(tmp_path), keep_local=True, download_timeout=60) == expected
    assert await merge_index(indexes, out=tmp_path) == expected
    assert await merge_index(index_file_urls=indexes, out=tmp_path.as_uri()) == expected


async def test_partitions_from_elsewhere_keep_their_layout(tmp_path):
    await merge_index(write_partitions(tmp_path / "from", "a/w", "b/w"), tmp_path / "to")
    assert merged(tmp_path / "to") == ["a/w", "b/w"]


async def test_a_pair_is_read_from_the_server_only_without_its_local_file(tmp_path, server):
    write_partitions(tmp_path, "a")
    server.put("set/b c/index.json", partition()["index.json"])
    server.put("set/b c/shard.mds", partition()["shard.mds"])
    server.script("set/b c/index.json", Fault(status=503))
    pairs = [(tmp_path / name / "index.json", server.url(f"set/{name}/index.json")) for name in ("b c", "a")]
    await merge_index(pairs, (tmp_path, server.url("set")), retry=QUICK)
    assert merged(tmp_path) == folders_in(server.files["set/index.json"]) == ["b c", "a"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("2}", "", "not valid JSON"),
        ("2}", "3}", "version"),
        ("shards", "files", "not an MDS index"),
        ("shard.mds", "../x", "holds '..'"),
        ('"bytes"', '"b"', "must be an object"),
    ],
)
async def test_a_bad_index_is_named_and_the_old_merge_stays(tmp_path, old, new, cause):
    _, index = write_partitions(tmp_path, "a", "b")
    await merge_index(tmp_path)
    index.write_text(index.read_text().replace(old, new))
    with pytest.raises(ManifestError, match=rf"b.index\.json cannot be merged: .*{cause}"):
        await merge_index(tmp_path)
    assert merged(tmp_path) == ["a", "b"]


async def test_what_cannot_be_merged_is_refused(tmp_path, server):
    (index,) = write_partitions(tmp_path, "a")
    for arguments, cause in [
        ((index.parent,), "no folder beneath"),
        ((server.url("set"),), "cannot be searched"),
        (([], tmp_path), "is empty"),
        (([index, index], tmp_path), "both the partition"),
        (([index], index.parent), "in out itself"),
    ]:
        with pytest.raises(ValueError, match=cause):
            await merge_index(*arguments)
    with pytest.raises(SourceError, match="404"):
        await merge_index([index, server.url("b/index.json")], tmp_path)
    assert not (tmp_path / "index.json").exists()


async def test_a_stalled_index_times_out(tmp_path, server):
    server.put("a/index.json", partition()["index.json"])
    server.always("a/index.json", Fault(stall_after=1))
    with pytest.raises(TimeoutError, match="download_timeout"):
        await merge_index([server.url("a/index.json")], tmp_path, True, 0.05)


def test_cancelling_anywhere_leaves_a_whole_index_or_none(tmp_path, monkeypatch):
    write_partitions(root := tmp_path / "set", "a")
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    (copy := tmp_path / "copy").mkdir()
    before = set(tmp_path.rglob("*"))

    def check():
        for folder in (root, copy):
            if (folder / "index.json").exists():
                assert merged(folder) == ["a"]
                (folder / "index.json").unlink()
        assert set(tmp_path.rglob("*")) == before

    assert anyio.run(cancel_everywhere, lambda: merge_index((root, copy)), check, backend="trio")


@pytest.mark.parametrize("damage", ["gone", "cut"])
async def test_a_partition_that_lacks_a_shard_is_not_merged(tmp_path, damage):
    write_partitions(tmp_path, "a", "b")
    shard = tmp_path / "b/shard.mds"
    shard.unlink() if damage == "gone" else shard.write_bytes(b"")
    with pytest.raises(ManifestError, match=r"shard\.mds is missing or has another size"):
        await merge_index(tmp_path)
    assert not (tmp_path / "index.json").exists()


async def dataset(root, *, packed=False):
    write_partitions(root, "a", "b", "c", packed=packed)
    await merge_index(root)
    return await anyio.to_thread.run_sync(read_manifest, root / "index.json")


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("ranks", [(0, 1, 2), (2, 1, 0)])
async def test_the_last_rank_to_finish_writes_the_index(tmp_path, ranks, packed):
    sources = await dataset(tmp_path / "set", packed=packed)
    for rank in ranks:
        assert not (tmp_path / "out/index.json").exists()
        await ingest(sources, tmp_path / "out", rank=rank, world_size=3, decompress=packed)
    assert merged(tmp_path / "out") == ["a", "b", "c"]


async def test_an_index_fails_while_a_shard_is_left_out_or_is_an_old_one(tmp_path):
    sources = await dataset(tmp_path / "set")
    out = tmp_path / "out"
    (out / "b").mkdir(parents=True)
    (out / "b/shard.mds").write_bytes(b"x")
    with pytest.raises(IngestError, match=r"lists 'b/shard\.mds', which was left out"):
        await ingest(sources, out, exclude="b/")
    assert not (out / "index.json").exists()
    await ingest(sources, out, include=["b/", "index.json"])
    assert merged(out) == ["a", "b", "c"]
