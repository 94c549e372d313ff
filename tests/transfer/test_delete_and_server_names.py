"""``ingest(delete=True)``, ``server_names`` and ``write_manifest``."""

import gzip
import io
import json
import shutil
import subprocess
import sys
import zipfile

import pytest
from support.ingestion import contents

from cleanstop import IngestError, ManifestError, Source, ingest, read_manifest, sync
from cleanstop.testing import Fault


def fill(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    return folder


def zipped():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("in/x", "x")
    return buffer.getvalue()


def named(server, path, disposition):
    server.put(path, path.encode(), headers={"Content-Disposition": disposition})
    return server.url(path)


async def test_only_unchanged_files_of_this_source_go(tmp_path):
    source, out = fill(tmp_path / "a", "kept", "sub/gone", "edited", "moved", "run.log"), tmp_path / "out"
    await ingest(source, out)
    await ingest(fill(tmp_path / "b", "other"), out)
    fill(out, "mine")
    (out / "edited").write_text("EDITED")
    (out / "moved").rename(out / "renamed")
    for name in ("sub/gone", "edited", "moved", "run.log"):
        (source / name).unlink()
    assert not (await ingest(source, out)).deleted
    report = await ingest(source, out, delete=True, exclude="*.log")
    assert report.deleted == [str(out / "sub/gone")]
    assert {path.name for path in out.iterdir()} == {"kept", "edited", "renamed", "run.log", "other", "mine"}


SWAPS = [(["a"], ["a/x", "a/y", "a/sub/z"]), (["a/x", "a/sub/z"], ["a"]), (["d/a"], ["d/a/b/x"])]


def swapped(tmp_path, old, new):
    """A source that had the files `old` when it was fetched, and now has `new`."""
    source = fill(tmp_path / "source", "kept", *old)
    sync.ingest(source, tmp_path / "out")
    shutil.rmtree(source)
    return fill(source, "kept", *new), tmp_path / "out"


@pytest.mark.parametrize(("old", "new"), SWAPS)
@pytest.mark.parametrize("if_exists", ["update", "skip", "overwrite"])
def test_a_file_may_become_a_folder_and_a_folder_a_file(tmp_path, old, new, if_exists):
    source, out = swapped(tmp_path, old, new)
    report = sync.ingest(source, out, delete=True, if_exists=if_exists)
    assert contents(out) == contents(source)
    assert sorted(report.deleted) == sorted(str(out / name) for name in old)


@pytest.mark.parametrize(("old", "new"), SWAPS)
def test_an_edited_file_in_the_way_of_a_mirror_is_set_aside(tmp_path, caplog, old, new):
    source, out = swapped(tmp_path, old, new)
    (out / old[0]).write_text("EDITED")
    with pytest.raises(IngestError):
        sync.ingest(source, out, delete=True, if_exists="skip")
    assert (out / old[0]).read_text() == "EDITED"
    report = sync.ingest(source, out, delete=True)
    assert contents(out) == contents(source) | {f".cleanstop-replaced/{old[0]}": b"EDITED"}
    assert len([note for result in report.done for note in result.notes]) == 1
    assert "is kept as" in caplog.text


@pytest.mark.skipif(sys.platform == "win32", reason="symlinks need a privilege there")
def test_nothing_gives_way_behind_a_link_that_leads_out(tmp_path):
    source, out = swapped(tmp_path, ["d/a"], ["d/a/x"])
    (out / "d").rename(tmp_path / "elsewhere")
    (out / "d").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(IngestError, match="leads out"):
        sync.ingest(source, out, delete=True)
    assert contents(tmp_path / "elsewhere") == {"a": b"d/a"}


def test_a_file_may_become_an_archive_and_an_archive_a_file(tmp_path):
    source, out = fill(tmp_path / "source", "a"), tmp_path / "out"
    sync.ingest(source, out, extract=True)
    (source / "a").unlink()
    (source / "a.zip").write_bytes(zipped())
    sync.ingest(source, out, extract=True, delete=True)
    assert contents(out) == {"a/in/x": b"x"}
    (source / "a.zip").unlink()
    sync.ingest(fill(source, "a"), out, delete=True)
    assert contents(out) == {"a": b"a"}


@pytest.mark.parametrize(("old", "new"), SWAPS)
def test_a_dry_run_knows_that_the_old_files_give_way(tmp_path, old, new):
    source, out = swapped(tmp_path, old, new)
    before = contents(out)
    command = [sys.executable, "-m", "cleanstop", "fetch", source, "-o", out, "--delete", "--dry-run", "--json"]
    lines = map(json.loads, subprocess.run(command, capture_output=True, check=True).stdout.splitlines())
    assert {line["delete"] for line in lines if "delete" in line} == {str(out / name) for name in old}
    assert contents(out) == before


def test_one_file_is_no_list_of_its_folder(tmp_path):
    source = fill(tmp_path / "a", "one", "two", "sub/three")
    sync.ingest(source, tmp_path / "out")
    assert not sync.ingest(source / "one", tmp_path / "out", delete=True).deleted


def test_an_empty_source_loses_nothing_beside_one_that_is_not(tmp_path):
    sources, out = [fill(tmp_path / "a", "x"), fill(tmp_path / "b", "y")], tmp_path / "out"
    sync.ingest(sources, out)
    (tmp_path / "b/y").unlink()
    assert not sync.ingest(sources, out, delete=True).deleted
    assert not sync.ingest([], out, delete=True).deleted
    assert set(contents(out)) == {"x", "y"}


def test_a_list_loses_a_line_only_in_a_complete_run(server, tmp_path):
    for name in "abc":
        server.put(name, name.encode())
    sync.ingest(list("ab"), tmp_path, base_url=server.url())
    sync.download(server.url("c"), tmp_path / "c")
    sync.ingest(["a", "absent"], tmp_path, base_url=server.url(), delete=True, errors="continue")
    assert set(contents(tmp_path)) == set("abc")
    sync.ingest(iter("a"), tmp_path, base_url=server.url(), delete=True)
    assert set(contents(tmp_path)) == set("ac")


def test_a_glob_or_a_subfolder_loses_only_what_it_could_hold(tmp_path):
    source, out = fill(tmp_path / "a", "1.csv", "2.csv", "1.txt", "x/1", "x/2", "y/1"), tmp_path / "out"
    sync.ingest(source, out)
    for name in ("2.csv", "x/2"):
        (source / name).unlink()
    sync.ingest([source / "*.csv", Source(source / "x", "x")], out, delete=True)
    assert set(contents(out)) == {"1.csv", "1.txt", "x/1", "y/1"}


def test_what_was_unpacked_goes_whole_and_by_its_name_at_the_source(tmp_path):
    source, out = tmp_path / "a", tmp_path / "out"
    source.mkdir()
    for name in ("kept.zip", "gone.zip", "added.zip", "spared.zip"):
        (source / name).write_bytes(zipped())
    (source / "rows.gz").write_bytes(gzip.compress(b"1"))
    options = {"extract": True, "decompress": True}
    sync.ingest(source, out, **options)
    fill(out, "added/mine")
    for name in ("gone.zip", "added.zip", "spared.zip", "rows.gz"):
        (source / name).unlink()
    sync.ingest(source, out, delete=True, include=["*.zip", "*.gz"], exclude="spared.zip", **options)
    assert {path.name for path in out.iterdir()} == {"kept", "added", "spared"}


def test_a_mirror_follows_a_marker_and_no_link(tmp_path):
    source, middle, out = fill(tmp_path / "a", "x", "y", "sub/z"), tmp_path / "b", tmp_path / "out"
    sync.upload(source, middle, marker="DONE")
    sync.ingest(middle, out, marker="DONE")
    shutil.move(out / "sub", tmp_path / "elsewhere")
    (out / "sub").symlink_to(tmp_path / "elsewhere")
    sync.upload(source, middle, marker="DONE", include="x")
    assert sync.ingest(middle, out, marker="DONE", delete=True).deleted == [str(out / "y")]


@pytest.mark.parametrize(
    "options",
    [
        {"delete": True, "world_size": 2},
        {"delete": True, "all_or_nothing": True},
        {"write_manifest": "lock", "world_size": 2},
        {"write_manifest": "absent/lock"},
        {"write_manifest": "s3://bucket/lock"},
    ],
)
def test_what_cannot_work_is_refused_before_any_request(server, tmp_path, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        sync.ingest(server.url("a"), tmp_path / "out", **options)
    assert (server.requests, list(tmp_path.iterdir())) == ([], [])


@pytest.mark.parametrize(
    ("disposition", "name"),
    [
        ('attachment; filename="a; b.csv"', "a; b.csv"),
        ("attachment; filename*=UTF-8''%C3%A9.csv; filename=e.csv", "é.csv"),
        ('attachment; filename="../../up.csv"', "up.csv"),
        (r'attachment; filename="C:\\dir\\up.csv"', "up.csv"),
        ("inline", "content"),
    ],
)
async def test_the_server_names_a_file_and_a_rerun_skips_it(server, tmp_path, engine, disposition, name):
    url = named(server, "7/content", disposition)
    await ingest(url, tmp_path, server_names=True, engine=engine)
    assert contents(tmp_path) == {name: b"7/content"}
    assert len((await ingest(url, tmp_path, server_names=True, engine=engine)).skipped) == 1


@pytest.mark.parametrize("name", ["..", ".profile", "x" * 300])
def test_an_unsafe_name_is_refused(server, tmp_path, name):
    with pytest.raises(IngestError, match="cannot be saved as"):
        sync.ingest(named(server, "a", f'attachment; filename="{name}"'), tmp_path, server_names=True)
    assert not contents(tmp_path)


@pytest.mark.parametrize("kind", [list, iter])
def test_ranges_redirects_and_failures_among_server_names(server, tmp_path, kind):
    for number in (1, 2, 3):
        named(server, f"{number}/get", f"attachment; filename={min(number, 2)}.csv")
    server.put("cdn/b c.bin", b"b")
    server.put("login.html", b"<!DOCTYPE html><html>Log in</html>")
    server.always("latest", Fault(redirect=server.url("cdn/b c.bin")))
    server.always("private.csv", Fault(redirect=server.url("login.html")))
    urls = [server.url() + path for path in ("{1..3}/get", "latest", "private.csv", "absent")]
    report = sync.ingest(
        kind([*urls, Source(server.url("1/get"), "own")]), tmp_path, server_names=True, errors="continue"
    )
    assert contents(tmp_path) == {"1.csv": b"1/get", "2.csv": b"2/get", "b c.bin": b"b", "own": b"1/get"}
    assert {result.source.url for result in report.failed} == {server.url("3/get"), *urls[2:]}


def test_a_clash_offers_server_names_and_a_written_manifest_keeps_them(server, tmp_path):
    urls = [named(server, f"{name}/content", f"attachment; filename={name}.csv") + "?token=hunter2" for name in "ab"]
    (tmp_path / "list").write_text("\n".join(urls))
    with pytest.raises(IngestError, match="server_names=True"):
        sync.ingest(urls, tmp_path / "out")
    with pytest.raises(ManifestError, match="server_names=True"):
        read_manifest(tmp_path / "list")
    sources, lock = read_manifest(tmp_path / "list", server_names=True), tmp_path / "lock"
    sync.ingest(sources, tmp_path / "out", server_names=True, write_manifest=lock)
    assert [json.loads(line).get("path") for line in lock.read_text().splitlines()] == [None, "a.csv", "b.csv"]
    assert "hunter2" not in lock.read_text()
    sync.ingest(read_manifest(lock), tmp_path / "again")
    assert contents(tmp_path / "again") == contents(tmp_path / "out")


async def test_no_manifest_is_written_after_a_failure(server, tmp_path):
    await ingest(server.url("absent"), tmp_path / "out", write_manifest=tmp_path / "lock", errors="continue")
    assert not (tmp_path / "lock").exists()
