import pytest
from support.ingestion import QUICK
from support.mds import partition, write_partitions

from cleanstop import ChecksumError, ManifestError, read_manifest, sync


def serve(server, files):
    for name, content in files.items():
        server.put(f"set/{name}", content)
    return server.url("set/index.json")


def test_shards_come_from_beside_the_index_which_lands_last(tmp_path):
    (index,) = write_partitions(tmp_path, "set", packed=True)
    report = sync.ingest(read_manifest(index)[::-1], tmp_path / "out", decompress=True)
    assert [result.path.name for result in report.done] == ["shard.mds", "index.json"]
    assert [result.path.read_bytes() for result in report.done] == [b"set", index.read_bytes()]


def test_with_a_base_url_the_index_is_still_the_one_that_was_read(tmp_path, server):
    (index,) = write_partitions(tmp_path, "set")
    serve(server, partition(b"set") | {"index.json": b"another"})
    (tmp_path / "set/shard.mds").unlink()
    sync.ingest(read_manifest(index, base_url=server.url("set")), tmp_path / "out")
    assert (tmp_path / "out/index.json").read_bytes() == index.read_bytes()


@pytest.mark.parametrize(("changed", "left"), [("shard.mds", []), ("index.json", ["shard.mds"])])
def test_a_changed_file_keeps_the_index_out(tmp_path, server, changed, left):
    sources = read_manifest(serve(server, files := partition()))
    serve(server, {changed: files[changed].upper()})
    (tmp_path / "out").mkdir()
    report = sync.ingest(sources, tmp_path / "out", errors="continue", retry=QUICK)
    assert [type(result.error) for result in report.failed] == [ChecksumError]
    assert [path.name for path in (tmp_path / "out").iterdir()] == left


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [("2}", "1}", "version"), ("shard.mds", "../x", "holds '..'"), ("shard.mds", "index.json", "both need the name")],
)
def test_a_bad_index_is_refused(tmp_path, old, new, cause):
    (index,) = write_partitions(tmp_path, "set")
    index.write_text(index.read_text().replace(old, new))
    with pytest.raises(ManifestError, match=cause):
        read_manifest(index)


def test_a_remote_manifest_lends_its_folder_and_query(server):
    server.put("set/list", b"a/b.csv\n")
    (source,) = read_manifest(server.url("set/list") + "?sig=x/y")
    assert (source.url, source.path) == (server.url("set/a/b.csv") + "?sig=x/y", "a/b.csv")


def test_a_remote_manifest_may_not_name_a_local_file(tmp_path, server):
    server.put("list", (tmp_path / "private").as_uri().encode())
    with pytest.raises(ManifestError, match="may not name local files"):
        read_manifest(server.url("list"))


def test_a_remote_manifest_that_is_missing_or_huge_is_refused_without_its_secret(server, sizes):
    sizes(remote_manifest=10)
    server.put("huge", b"a" * 11)
    for name, cause in [("missing", "404"), ("huge", "larger than")]:
        with pytest.raises(ManifestError, match=cause) as caught:
            read_manifest(server.url(name) + "?sig=secret")
        assert "secret" not in str(caught.value)
