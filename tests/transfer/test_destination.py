"""Nothing is written anywhere but in the destination."""

import io
import json
import sys
import tarfile
from pathlib import Path

import pytest
from support.cloud import folder_of
from support.ingestion import contents, sha256

from cleanstop import IngestError, ManifestError, Source, ingesting, read_manifest, sync
from cleanstop.compat import streaming

posix = pytest.mark.skipif(sys.platform == "win32", reason="POSIX links")

CALLS = {
    "ingest": lambda url: sync.ingest("a", url),
    "ingesting": lambda url: ingesting("a", url),
    "download": lambda url: sync.download("a", url),
    "Source": lambda url: Source("a", url),
    "upload from": lambda url: sync.upload(url, "to"),
    "upload to a Path": lambda url: sync.upload("a", Path(url)),
    "marker": lambda url: sync.upload("a", "to/", marker=str(url)),
    "merge_index": lambda url: streaming.merge_index(["p/index.json"], Path(url)),
    "wait_for_file_to_exist": lambda url: streaming.wait_for_file_to_exist(url, 0, 0, ""),
}


@pytest.mark.parametrize("url", ["sftp://127.0.0.1/x", "hdfs://127.0.0.1/x", Path("gs://bucket/x")], ids=str)
@pytest.mark.parametrize("call", CALLS)
def test_a_url_is_not_taken_for_a_local_path(tmp_path, monkeypatch, call, url):
    monkeypatch.chdir(folder_of(tmp_path, {"a": b"a"}))
    with pytest.raises(ValueError, match="upload"):
        CALLS[call](url)
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_a_manifests_path_is_no_url(tmp_path):
    (tmp_path / "list.csv").write_text("url,path\nhttp://127.0.0.1/a,s3://bucket/a\n")
    with pytest.raises(ManifestError, match="upload"):
        read_manifest(tmp_path / "list.csv")


@posix
def test_a_folder_that_is_really_named_like_a_scheme_is_copied(tmp_path):
    sync.ingest(folder_of(tmp_path / "from", {"http:/host/a": b"a"}), tmp_path / "to")
    assert contents(tmp_path / "to") == {"http:/host/a": b"a"}


@pytest.fixture
def cache(tmp_path):
    """A folder outside the destination, which must not change."""
    files = {"blob": b"old", "folder/a": b"old"}
    yield folder_of(tmp_path / "cache", files)
    assert contents(tmp_path / "cache") == files


@pytest.fixture
def dest(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@posix
@pytest.mark.parametrize("behind", ["blob", "folder", "absent"])
@pytest.mark.parametrize("keywords", [{}, {"keep_partial": True}, {"if_exists": "overwrite"}, None], ids=str)
def test_a_link_that_leads_outside_is_replaced(server, tmp_path, cache, dest, behind, keywords):
    (cache / "blob").chmod(0o400)
    (dest / "a").symlink_to(cache / behind)
    server.put("a", b"newer")
    if keywords is None:
        sync.upload(folder_of(tmp_path / "up", {"a": b"newer"}), dest)
    else:
        sync.ingest(server.url("a"), dest, **keywords)
    assert (dest / "a").read_bytes() == b"newer" and not (dest / "a").is_symlink()
    assert (dest / "a").stat().st_mode & 0o200
    was_named = "if_exists" in (keywords or {})
    assert (dest / ".cleanstop-replaced/a").is_symlink() != was_named


@posix
@pytest.mark.parametrize("how", ["update", "skip"])
def test_a_link_to_the_right_content_stays(server, cache, dest, how):
    (dest / "a").symlink_to(cache / "blob")
    assert sync.ingest(Source(server.url("a"), checksum=sha256(b"old")), dest, if_exists=how).skipped
    assert (dest / "a").is_symlink()


@posix
@pytest.mark.parametrize("how", ["error", "skip"])
def test_a_dangling_link_is_neither_overwritten_nor_taken_for_the_file(server, cache, dest, how):
    (dest / "a").symlink_to(cache / "absent")
    with pytest.raises(IngestError, match="Already there"):
        sync.ingest(server.url("a"), dest, if_exists=how)
    assert (dest / "a").is_symlink()


def archive():
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
        tar.addfile(tarfile.TarInfo("new"))
    return buffer.getvalue()


@posix
@pytest.mark.parametrize("name", ["sub/a", "sub/deeper/a", "sub/x.tar"])
@pytest.mark.parametrize("keep_partial", [False, True])
def test_nothing_is_written_beneath_a_linked_folder(server, cache, dest, name, keep_partial):
    (dest / "sub").symlink_to(cache / "folder")
    server.put("a", archive())
    with pytest.raises(IngestError, match="leads out of the destination"):
        sync.ingest(Source(server.url("a"), name), dest, extract=True, keep_partial=keep_partial)
    assert [path.name for path in (cache / "folder").iterdir()] == ["a"]


@posix
@pytest.mark.parametrize("behind", ["blob", "folder", "absent"])
def test_an_archive_replaces_a_link_and_not_what_is_behind_it(server, cache, dest, behind):
    (dest / "x").symlink_to(cache / behind)
    server.put("x.tar", archive())
    sync.ingest(server.url("x.tar"), dest, extract=True, if_exists="overwrite")
    assert contents(dest) == {"x/new": b""} and [path.is_symlink() for path in dest.iterdir()] == [False]


@posix
def test_a_merged_index_replaces_a_link(cache, dest):
    folder_of(dest, {"0/index.json": b'{"version": 2, "shards": []}'})
    (dest / "index.json").symlink_to(cache / "blob")
    streaming.merge_index(dest)
    assert json.loads((dest / "index.json").read_bytes())["shards"] == []


@posix
def test_a_link_that_the_caller_names_is_followed(server, tmp_path, dest):
    server.put("a", b"new")
    (tmp_path / "folder").symlink_to(dest)
    (tmp_path / "file").symlink_to(dest / "b")
    sync.ingest(server.url("a"), tmp_path / "folder")
    sync.download(server.url("a"), tmp_path / "file")
    assert contents(dest) == {"a": b"new", "b": b"new"}
