import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.hub import Reply
from support.hub_cache import read_offline, scanned, temp_names, their_client
from support.ingestion import contents, noise
from support.loops import on_every_loop
from support.platforms import WINDOWS

from cleanstop import ChecksumError, SourceError, SpaceError, retrying, sync
from cleanstop.hub import snapshot_download

REPO = "acme/tiny"
FILES = {
    ".gitattributes": b"*.bin filter=lfs\n",
    "config.json": b'{"layers": 2}',
    "copy/of config.json": b'{"layers": 2}',
    "deep/er/{1..3} 100%#.html": b"<!DOCTYPE html><html></html>",
    "empty": b"",
    "model.bin": noise(50_000),
}
ONCE = retrying(attempts=1)
needs_symlinks = pytest.mark.skipif(WINDOWS, reason="symlinks need a privilege there")


@pytest.fixture
def get(hub, tmp_path):
    hub.head = hub.commit(REPO, FILES)
    return lambda repo_id=REPO, **options: sync.snapshot_download(repo_id, **{"cache_dir": tmp_path} | options)


def refuse(*args, **kwargs):
    raise OSError(errno.EPERM, "Operation not permitted")


@on_every_loop()
async def test_their_client_reads_the_snapshot_offline(hub, tmp_path):
    commit = hub.commit(REPO, FILES)
    folder = await snapshot_download(REPO, cache_dir=tmp_path)
    assert folder == tmp_path.resolve() / "models--acme--tiny" / "snapshots" / commit
    assert contents(folder) == FILES
    assert len(hub.seen("resolve")) == len(set(FILES.values()))
    assert read_offline(REPO, tmp_path) == FILES
    found = their_client().hf_hub_download(REPO, "model.bin", cache_dir=tmp_path, local_files_only=True)
    assert Path(found) == folder / "model.bin"
    assert scanned(tmp_path)[commit][0] == {"main"}
    assert temp_names(tmp_path) == []


@needs_symlinks
def test_the_cache_is_the_one_that_their_client_makes(get, hub, tmp_path):
    def described(cache):
        files = [path for path in cache.glob("models--*/**/*") if not path.is_dir()]
        found = {path: os.readlink(path) if path.is_symlink() else path.read_bytes() for path in files}
        found |= {path: json.loads(found[path]) for path in files if path.parent.name == "trees"}
        return {path.relative_to(cache): value for path, value in found.items()}

    get(cache_dir=tmp_path / "ours")
    their_client().snapshot_download(REPO, cache_dir=tmp_path / "theirs", endpoint=hub.url, token=False)
    assert described(tmp_path / "ours") == described(tmp_path / "theirs")
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("ours/.locks/*/*.lock")} == {0o664}
    hub.requests.clear()
    get(cache_dir=tmp_path / "theirs")
    their_client().snapshot_download(REPO, cache_dir=tmp_path / "ours", endpoint=hub.url, token=False)
    assert [request.kind for request in hub.requests] == ["revision", "revision"]


def test_it_needs_no_huggingface_hub_and_finds_the_cache_in_the_environment(get):
    without = "import sys, cleanstop; sys.modules['huggingface_hub'] = None"
    subprocess.run([sys.executable, "-c", f"{without}; cleanstop.sync.snapshot_download({REPO!r})"], check=True)
    assert read_offline(REPO, Path(os.environ["HF_HOME"], "hub")) == FILES


@needs_symlinks
def test_a_new_commit_fetches_only_what_changed_and_keeps_the_old_snapshot(get, hub, tmp_path):
    old = get()
    hub.requests.clear()
    assert get(revision=hub.head) == old
    assert hub.requests == []
    new = hub.commit(REPO, changed := FILES | {"config.json": b"{}"})
    assert contents(get()) == read_offline(REPO, tmp_path) == changed
    assert contents(old) == FILES
    assert len(hub.seen("resolve")) == 1
    assert {commit: refs for commit, (refs, _) in scanned(tmp_path).items()} == {hub.head: set(), new: {"main"}}


def test_a_dataset_at_a_revision_with_slashes(get, hub, tmp_path):
    hub.commit(REPO, {"a.csv": b"1"}, repo_type="dataset", revision="refs/pr/7")
    where = {"repo_type": "dataset", "revision": "refs/pr/7"}
    assert contents(get(**where)) == read_offline(REPO, tmp_path, **where) == {"a.csv": b"1"}


def test_an_old_name_without_an_owner_is_cached_under_that_name(get, hub, tmp_path):
    commit = hub.commit(REPO, files := {"config.json": b"{}"}, private=True)
    for path in (
        "/api/models/{}/revision/main",
        f"/api/models/{{}}/tree/{commit}?recursive=true",
        f"/{{}}/resolve/{commit}/config.json",
    ):
        moved = Reply(307, {"Location": path.format(REPO)})
        for kind in ("other", "revision"):
            hub.fail(kind, match=path.format("old"), reply=moved)
    assert contents(get("old")) == read_offline("old", tmp_path) == files


def test_an_empty_repository_has_an_empty_snapshot(get, hub, tmp_path):
    hub.commit(REPO, {})
    assert get().is_dir()
    assert read_offline(REPO, tmp_path) == {}


def test_a_part_of_a_repository_does_not_pass_for_all_of_it(get, tmp_path):
    patterns = {"allow_patterns": "*.json", "ignore_patterns": ["copy/"]}
    assert list(contents(get(**patterns))) == list(read_offline(REPO, tmp_path, **patterns)) == ["config.json"]
    assert read_offline(REPO, tmp_path) is None
    with pytest.raises(SourceError, match="lacks 5 of its files"):
        get(local_files_only=True)
    assert contents(get()) == read_offline(REPO, tmp_path) == FILES
    with pytest.raises(SourceError, match=r"No file .* allow_patterns=\['\*.txt'\]"):
        get(allow_patterns="*.txt")


def test_offline_it_sends_nothing(get, hub, monkeypatch):
    with pytest.raises(SourceError, match=r"is not in .*local_files_only"):
        get(local_files_only=True)
    assert hub.requests == []
    folder = get()
    hub.requests.clear()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert get() == folder
    assert hub.requests == []
    with pytest.raises(ValueError, match="force_download needs the Hub"):
        get(force_download=True)


def test_in_an_outage_it_returns_a_whole_snapshot_or_the_error(get, hub, caplog):
    folder = get(allow_patterns="*.json")
    hub.fail("revision", times=2, reply=Reply(503))
    assert get(allow_patterns="*.json", retry=ONCE) == folder
    assert "fetched earlier" in caplog.text
    with pytest.raises(SourceError, match="503"):
        get(retry=ONCE)
    with pytest.raises(SourceError, match="no branch, tag or commit"):
        get(revision="gone")


def test_a_gated_repository_needs_the_token(get, hub, tmp_path):
    hub.commit("acme/gated", FILES, gated=True)
    with pytest.raises(SourceError, match="is gated"):
        get("acme/gated")
    assert read_offline("acme/gated", tmp_path) is None
    assert scanned(tmp_path) == {}
    assert contents(get("acme/gated", token=hub.token)) == FILES
    assert not any("authorization" in request.headers for request in hub.seen("storage"))


@pytest.mark.parametrize(("kind", "match"), [("storage", ""), ("resolve", ".gitattributes")])
def test_wrong_bytes_leave_no_snapshot(get, hub, tmp_path, kind, match):
    hub.fail(kind, match=match, times=99, corrupt=True)
    with pytest.raises(ChecksumError):
        get()
    assert read_offline(REPO, tmp_path) is read_offline(REPO, tmp_path, revision=hub.head) is None


def test_a_quota_stops_it(get, tmp_path):
    with pytest.raises(SpaceError):
        get(quota="40kB")
    assert read_offline(REPO, tmp_path) is None


@pytest.mark.parametrize("damage", ["cut", "delete", "listing", "force"])
def test_damage_is_repaired(get, tmp_path, damage):
    folder = get()
    blob = (folder / "model.bin").resolve()
    if damage == "delete":
        blob.unlink()
    elif damage == "listing":
        (folder.parents[1] / "trees" / f"{folder.name}.json").write_text('{"format_version": 1, "files": [')
    else:
        blob.write_bytes(bytes(10 if damage == "cut" else 50_000))
    assert contents(get(force_download=damage == "force")) == read_offline(REPO, tmp_path) == FILES


@pytest.mark.parametrize("how", ["in place", "by rename", "without symlinks"])
@pytest.mark.parametrize("forced", [False, True])
def test_an_edited_file_is_set_aside_unless_the_download_is_forced(
    get, hub, tmp_path, monkeypatch, caplog, how, forced
):
    if how == "without symlinks":
        monkeypatch.setenv("HF_HUB_DISABLE_SYMLINKS", "1")
    path = get() / "model.bin"
    if how == "by rename":
        path.unlink()
    path.write_bytes(b"edited")
    assert contents(get(force_download=forced)) == read_offline(REPO, tmp_path) == FILES
    kept = [each.read_bytes() for each in tmp_path.glob("**/.cleanstop-replaced/*")]
    assert kept == ([] if forced else [b"edited"])
    assert ("is kept as" in caplog.text) != forced
    assert scanned(tmp_path) == {hub.head: ({"main"}, len(FILES))}


@pytest.mark.parametrize("lacking", ["switch", "symlink", "symlink link"])
def test_without_symlinks_the_snapshot_holds_the_only_copy(get, hub, tmp_path, monkeypatch, disk_faults, lacking):
    if lacking == "switch":
        monkeypatch.setenv("HF_HUB_DISABLE_SYMLINKS", "1")
    else:
        disk_faults.without_unnamed_files()
        for name in lacking.split():
            monkeypatch.setattr(os, name, refuse)
    get(allow_patterns="config.json")
    folder = get()
    assert read_offline(REPO, tmp_path) == FILES
    assert not any(path.is_symlink() for path in folder.rglob("*"))
    assert os.listdir(folder.parents[1] / "blobs") == temp_names(tmp_path) == []
    assert scanned(tmp_path) == {hub.head: ({"main"}, len(FILES))}
    hub.requests.clear()
    get()
    assert hub.seen("resolve") == []


def test_a_blob_that_another_snapshot_links_to_is_not_moved_away(get, hub, monkeypatch):
    old = get()
    hub.commit(REPO, FILES | {"new": b"1"})
    monkeypatch.setenv("HF_HUB_DISABLE_SYMLINKS", "1")
    assert contents(get()) == FILES | {"new": b"1"}
    assert contents(old) == FILES


def test_a_blob_that_vanishes_before_it_is_linked_is_fetched_again(get):
    removed = []

    def remove_one(event):
        if event.kind == "done" and not removed:
            removed.append(event.result.path.unlink())

    assert contents(get(on_event=remove_one)) == FILES
    assert removed


def test_local_dir_gets_plain_files_and_knows_offline_whether_they_are_whole(get, hub, tmp_path):
    local = tmp_path / "local"
    assert get(local_dir=local) == get(local_dir=local, local_files_only=True) == local.resolve()
    assert {name: data for name, data in contents(local).items() if not name.startswith(".cache/")} == FILES
    assert os.listdir(tmp_path) == ["local"]
    (local / "config.json").write_bytes(b'{"layers": 3}')
    with pytest.raises(SourceError, match=r"lacks 1 of its files, such as 'config\.json'"):
        get(local_dir=local, local_files_only=True)
    hub.requests.clear()
    assert (get(local_dir=local) / "config.json").read_bytes() == FILES["config.json"]
    assert len(hub.seen("resolve")) == 1


@pytest.mark.parametrize("name", ["../escape", "/escape", "a\\b", "a//b", ".cleanstop-1"])
def test_a_name_that_cannot_be_saved_is_refused_unless_it_is_ignored(get, hub, tmp_path, name):
    hub.commit(REPO, {name: b"1", "good": b"2"})
    with pytest.raises(SourceError, match=r"cannot be saved.*ignore_patterns"):
        get()
    assert os.listdir(tmp_path) == []
    assert contents(get(ignore_patterns=name)) == {"good": b"2"}


@pytest.mark.parametrize(
    "wrong",
    [
        {"repo_id": "datasets/acme/tiny"},
        {"repo_id": "a--b/c"},
        {"repo_id": "../x"},
        {"repo_id": None},
        {"repo_type": "datasets"},
        {"revision": "../../x"},
        {"revision": ""},
        {"token": 1},
        {"max_workers": 0},
        {"allow_patterns": [1]},
        {"cache_dir": "s3://bucket/cache"},
    ],
    ids=str,
)
def test_a_wrong_argument_is_named_before_anything_happens(get, hub, tmp_path, wrong):
    with pytest.raises((TypeError, ValueError), match=next(iter(wrong))):
        get(**wrong)
    assert hub.requests == os.listdir(tmp_path) == []


@pytest.mark.parametrize("lacking", ["listing", "blob"])
def test_offline_a_snapshot_that_may_lack_a_file_is_refused(get, lacking):
    folder = get(allow_patterns="*.json" if lacking == "listing" else None)
    if lacking == "listing":
        (folder.parents[1] / "trees" / f"{folder.name}.json").unlink()
    else:
        (folder / "model.bin").resolve().unlink()
    with pytest.raises(SourceError, match=r"no list of its files|lacks 1 of its files"):
        get(local_files_only=True)
    assert contents(get()) == FILES


def test_a_file_that_vanishes_from_local_dir_during_the_call_is_fetched_again(get, tmp_path):
    removed = []

    def remove_one(event):
        if event.kind == "done" and not removed:
            removed.append(event.result.path.unlink())

    assert FILES.items() <= contents(get(local_dir=tmp_path / "local", on_event=remove_one)).items()
    assert removed


def test_a_blob_of_another_client_is_checked_by_its_bytes(get):
    blob = (get() / "model.bin").resolve()
    blob.with_name("theirs").write_bytes(bytes(len(FILES["model.bin"])))
    blob.with_name("theirs").replace(blob)
    assert contents(get()) == FILES
