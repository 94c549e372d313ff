"""`include`, `exclude` and globs."""

import json

import pytest
from support.cloud import folder_of
from support.cloud_mock import error, is_listing, mock_store, page
from support.ingestion import QUICK, contents

from cleanstop import IngestError, Source, ingest, read_manifest, run_in_thread, upload
from cleanstop.testing import FlakyServer

NAMES = ["a.json", "b.CSV", "b1.txt", "b[1].txt", "logs/x.json", "set/1/c.json", "set/d.json", "set/e.txt"]
FILES = dict.fromkeys(NAMES, b"data")
PATTERNS = [
    ({"include": "*.json"}, ["a.json", "logs/x.json", "set/1/c.json", "set/d.json"]),
    ({"include": ["set/", "a.*"], "exclude": ["*.txt", "set/1/"]}, ["a.json", "set/d.json"]),
    ({"exclude": ("*.json", "*.csv", "b*.txt")}, ["b.CSV", "set/e.txt"]),
]
GLOBS = {
    "*.json": ["a.json"],
    "**/*.json": ["a.json", "logs/x.json", "set/1/c.json", "set/d.json"],
    "*/?.json": ["logs/x.json", "set/d.json"],
    "set/*": ["1/c.json", "d.json", "e.txt"],
    "set/*/": ["1/c.json"],
    "set/**/[cd].json": ["1/c.json", "d.json"],
    "b[0-9].txt": ["b1.txt"],
    "b[1].txt": ["b[1].txt"],
    "set/{1..1}/*.json": ["c.json"],
}


@pytest.fixture
def folder(tmp_path):
    return folder_of(tmp_path / "from", FILES)


@pytest.fixture
def dest(tmp_path):
    return tmp_path / "to"


@pytest.fixture(scope="module")
def bucket():
    def answer(request):
        if is_listing(request):
            return page("s3", [name for name in NAMES if name.startswith(request.query.get("prefix", ""))])
        return None if request.path.removeprefix("/data/") in FILES else error(404, "NoSuchKey")

    with mock_store() as store:
        store.answer = answer
        yield store


@pytest.fixture(params=["folder", "bucket", "fsspec"])
def place(request, folder):
    """The files' location with a slash, and the keywords that reach it."""
    if request.param == "bucket":
        return "s3://data/", {"store_options": request.getfixturevalue("bucket").options["s3"], "durable": False}
    if request.param == "fsspec":
        pytest.importorskip("fsspec")
        return f"local://{folder.as_posix()}/", {"durable": False}
    return f"{folder}/", {"durable": False}


@pytest.mark.parametrize(("patterns", "expected"), PATTERNS)
async def test_patterns_choose_among_a_folders_files(place, dest, patterns, expected):
    await ingest(place[0], dest, **patterns, **place[1])
    assert sorted(contents(dest)) == expected


@pytest.mark.parametrize("glob", GLOBS)
async def test_a_glob_stands_for_its_matches_unless_a_file_has_that_name(place, dest, glob):
    await ingest(place[0] + glob, dest, **place[1])
    assert sorted(contents(dest)) == GLOBS[glob]


async def test_a_glob_keeps_paths_below_the_base_url(place, dest):
    await ingest("set/*.json", dest, base_url=place[0], **place[1])
    assert sorted(contents(dest)) == ["set/d.json"]


@pytest.mark.parametrize("patterns", [{"include": "*.JSON"}, {"include": []}, {"exclude": "*"}])
async def test_patterns_that_leave_nothing_are_an_error(place, dest, patterns):
    with pytest.raises(IngestError, match=r"is selected by ..clude="):
        await ingest(place[0], dest, **patterns, **place[1])


async def test_a_glob_that_matches_nothing_fails_alone(place, dest):
    report = await ingest([place[0] + "*.tar", place[0] + "a.*"], dest, errors="continue", **place[1])
    assert "matches no file" in str(report.failed[0].error) and list(contents(dest)) == ["a.json"]


async def test_a_folder_with_brackets_in_its_name_is_literal(tmp_path, dest):
    folder_of(tmp_path, {"v[1]/a.json": b"right", "v1/a.json": b"wrong"})
    await ingest(tmp_path / "v[1]" / "*.json", dest)
    assert contents(dest) == {"a.json": b"right"}


async def test_a_key_with_brackets_needs_no_right_to_list(dest):
    with mock_store() as store:
        store.answer = lambda request: error(403, "AccessDenied") if is_listing(request) else None
        await ingest("s3://data/b[1].txt", dest, store_options=store.options["s3"], retry=QUICK)
    assert contents(dest) == {"b[1].txt": b"data"}


@pytest.mark.parametrize("lazily", [False, True])
async def test_what_a_manifest_lists_but_patterns_leave_out_is_not_asked_for(tmp_path, dest, lazily):
    (manifest := tmp_path / "list.json").write_text(json.dumps(["a.json", "absent.txt", "set/d.json"]))
    with FlakyServer(FILES) as server:
        sources = await run_in_thread(read_manifest, manifest, base_url=server.url())
        await ingest(iter(sources) if lazily else sources, dest, exclude=iter(["*.txt"]))
    assert sorted(contents(dest)) == ["a.json", "set/d.json"]


async def test_names_that_are_left_out_can_neither_clash_nor_be_refused(folder, dest):
    twins = [Source(folder / "a.json", "x"), Source(folder / "b1.txt", "x"), Source(folder / "a.json", "../x")]
    await ingest([*twins, folder / "a.json"], dest, exclude="*x")
    assert list(contents(dest)) == ["a.json"]


async def test_ranks_share_what_is_selected_and_one_may_get_nothing(folder, tmp_path):
    reports = [await ingest(folder, tmp_path / "to", include="*.txt", rank=rank, world_size=4) for rank in range(4)]
    assert [len(report.done) for report in reports] == [1, 1, 1, 0]


async def test_an_upload_and_its_marker_hold_only_what_is_selected(folder, dest):
    await upload(folder, dest, include="set/", exclude="*.txt", marker="DONE")
    assert sorted(contents(dest)) == ["DONE", "set/1/c.json", "set/d.json"]
    listed = await run_in_thread(read_manifest, dest / "DONE")
    assert [source.path for source in listed] == ["set/1/c.json", "set/d.json"]


async def test_an_upload_takes_a_glob(folder, dest):
    await upload(folder / "set" / "*.txt", dest)
    assert list(contents(dest)) == ["e.txt"]


@pytest.mark.parametrize("what", ["", "a.json"])
async def test_an_upload_of_nothing_fails_and_writes_no_marker(folder, dest, what):
    with pytest.raises(IngestError, match="is selected by"):
        await upload(folder / what, dest / "x", include="*.tar", marker="DONE")
    assert not list(dest.rglob("DONE"))


@pytest.mark.parametrize("bad", [b"*.json", 3, [None]])
async def test_a_pattern_must_be_text(folder, dest, bad):
    with pytest.raises(TypeError, match="include must be a pattern"):
        await ingest(folder, dest, include=bad)
