"""Fetching what a marker lists, and deleting what an upload's source lacks."""

import pytest

from cleanstop import IngestError, sync


def fill(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    return folder


def names(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def test_only_what_the_marker_lists_is_fetched(tmp_path):
    sync.upload(fill(tmp_path / "a", "x[1]", "sub/y z"), fill(tmp_path / "b", "stray"), marker="DONE")
    sync.ingest(tmp_path / "b", tmp_path / "c", marker="DONE")
    assert names(tmp_path / "c") == {"x[1]", "sub/y z"}


@pytest.mark.parametrize(("name", "content"), [("DONE", None), ("DONE", ""), ("DONE", "x"), ("x", None), ("x", "y")])
def test_a_missing_or_damaged_marker_or_file_fails(tmp_path, name, content):
    sync.upload(fill(tmp_path / "a", "x"), tmp_path / "b", marker="DONE")
    path = tmp_path / "b" / name
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(IngestError):
        sync.ingest(tmp_path / "b", tmp_path / "c", marker="DONE")
    assert not names(tmp_path / "c")


def test_delete_removes_what_its_dry_run_names_and_spares_what_is_excluded(tmp_path):
    source, target = fill(tmp_path / "a", "x"), fill(tmp_path / "b", "sub/old", "run.log")
    options = {"delete": True, "exclude": "*.log", "marker": "DONE"}
    planned = sync.upload(source, target, dry_run=True, **options)
    assert names(target) == {"sub/old", "run.log"}
    assert sync.upload(source, target, **options).deleted == planned.would_delete == [(target / "sub/old").as_posix()]
    assert names(target) == {"x", "DONE", "run.log"}


def test_nothing_is_deleted_after_a_failure(tmp_path):
    source, target = fill(tmp_path / "a", "x", "y"), fill(tmp_path / "b", "x", "old")
    assert not sync.upload(source, target, delete=True, if_exists="error", errors="continue").ok
    assert "old" in names(target)


def test_an_empty_source_deletes_nothing(tmp_path):
    (tmp_path / "a").mkdir()
    with pytest.raises(IngestError, match="holds no files"):
        sync.upload(tmp_path / "a", fill(tmp_path / "b", "old"), delete=True)
    assert names(tmp_path / "b") == {"old"}


def test_delete_refuses_a_target_that_holds_the_source(tmp_path):
    with pytest.raises(ValueError, match="inside the target"):
        sync.upload(fill(tmp_path / "a", "x"), tmp_path, delete=True)


def test_a_folder_without_its_marker_says_so(tmp_path):
    with pytest.raises(IngestError, match="has no DONE"):
        sync.ingest(fill(tmp_path / "a", "x"), tmp_path / "b", marker="DONE")
