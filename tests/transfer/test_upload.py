import gc
import shutil
from functools import partial

import anyio
import pytest
from support.cloud import SMALL, folder_of
from support.ingestion import QUICK, contents, noise, sha256
from support.leaks import names_under, open_files, open_sockets
from support.loops import on_every_loop

from cleanstop import IngestError, ingest, read_manifest, sync, upload
from cleanstop.testing import Fault, cancel_everywhere

DATA = noise(100_000)


@pytest.fixture
def folder(tmp_path):
    return folder_of(tmp_path / "up", SMALL)


@pytest.fixture
def file(tmp_path):
    return folder_of(tmp_path / "lone", {"a": DATA}) / "a"


async def listed_by(marker, base_url=None):
    return await anyio.to_thread.run_sync(partial(read_manifest, marker, base_url=base_url))


def changes(server):
    return [(each.method, each.name) for each in server.requests if each.method != "GET"]


@on_every_loop
async def test_a_folder_goes_up_by_put_and_comes_back_by_its_marker(server, engine, folder, tmp_path):
    server.script("in/config.json", Fault(status=503), None, Fault(drop=True))
    report = await upload(folder, server.url("in"), marker="DONE", engine=engine, retry=QUICK)
    assert {each.checksum for each in report.done} == set(map(sha256, SMALL.values()))
    assert (changes(server)[0], changes(server)[-1]) == (("DELETE", "in/DONE"), ("PUT", "in/DONE"))
    (tmp_path / "DONE").write_bytes(server.files["in/DONE"])
    await ingest(await listed_by(tmp_path / "DONE", server.url("in/")), tmp_path / "down", engine=engine)
    assert contents(tmp_path / "down") == SMALL


@on_every_loop
async def test_a_rerun_puts_only_what_differs(server, engine, folder):
    await upload(folder, server.url(), marker="DONE", engine=engine)
    server.requests.clear()
    await upload(folder, server.url(), marker="DONE", engine=engine)
    assert changes(server) == []
    (folder / "config.json").write_bytes(b"[]")
    await upload(folder, server.url(), marker="DONE", engine=engine)
    assert changes(server) == [("DELETE", "DONE"), ("PUT", "config.json"), ("PUT", "DONE")]


@pytest.mark.parametrize(
    ("tail", "name", "query"),
    [("/b%20c?sig=%2F", "b c", "sig=%2F"), ("/in/?sig=1", "in/a", "sig=1"), ("", "a", ""), ("/in/#x", "in/a", "")],
)
async def test_a_lone_file_takes_one_request(server, engine, file, tail, name, query):
    await upload(file, server.url().removesuffix("/") + tail, headers={"X-Token": "t"}, engine=engine)
    (request,) = server.requests
    assert (request.query, request.headers["x-token"], server.files) == (query, "t", {name: DATA})


async def test_a_denial_is_not_retried_and_hides_the_signature(server, engine, file):
    server.always("a", Fault(status=403))
    with pytest.raises(IngestError, match="403") as caught:
        await upload(file, server.url("a") + "?sig=hunter2", engine=engine)
    assert len(server.requests) == 1 and "hunter2" not in str(caught.value)


async def test_nothing_changes_while_the_old_marker_cannot_be_reached(server, engine, folder):
    server.always("DONE", Fault(status=503))
    with pytest.raises(IngestError, match="503"):
        await upload(folder, server.url(), marker="DONE", engine=engine, retry=QUICK)
    assert server.files == {}


async def test_a_server_that_forbids_delete_gets_the_files_and_the_log_says_so(server, engine, file, caplog):
    server.script("DONE", Fault(status=405))
    await upload(file, server.url("a"), marker="DONE", engine=engine)
    assert sorted(server.files) == ["DONE", "a"] and "marker could not be removed" in caplog.text


async def test_a_marker_that_fails_is_reported(server, engine, file):
    server.script("DONE", None, Fault(status=403))
    report = await upload(file, server.url("a"), marker="DONE", engine=engine, errors="continue")
    assert [str(each.source) for each in report.failed] == ["DONE"]


@on_every_loop
@pytest.mark.parametrize(("size", "is_read_again"), [(1 << 20, False), ((1 << 20) + 1, True)])
async def test_a_file_that_changes_goes_with_the_hash_of_what_is_sent(server, engine, file, size, is_read_again):
    file.write_bytes(bytes(size))
    sent = b"new" if is_read_again else bytes(size)

    def change(event):
        if event.kind == "started":
            file.write_bytes(b"new")

    (result,) = (await upload(file, server.url("a"), engine=engine, retry=QUICK, on_event=change)).done
    assert (server.files, result.checksum) == ({"a": sent}, sha256(sent))


async def test_a_file_that_changes_is_not_copied_to_a_local_target(file, tmp_path):
    with pytest.raises(IngestError):
        await upload(file, tmp_path / "to/a", retry=QUICK, on_event=lambda _: file.write_bytes(DATA[::-1]))
    assert contents(tmp_path / "to") == {}


@pytest.mark.parametrize(("how", "expected"), [("skip", b"old"), ("update", DATA), ("overwrite", DATA)], ids=range(3))
async def test_if_exists_is_the_same_for_both_targets(server, engine, file, tmp_path, how, expected):
    server.put("a", b"old")
    target = folder_of(tmp_path / "to", {"a": b"old"})
    await upload(file, server.url("a"), if_exists=how, engine=engine)
    await upload(file, target, if_exists=how)
    assert server.files == contents(target) == {"a": expected}


async def test_if_exists_error_keeps_what_is_there(server, engine, file):
    server.put("a", b"old")
    with pytest.raises(IngestError, match="if_exists"):
        await upload(file, server.url("a"), if_exists="error", engine=engine)
    assert changes(server) == []


@on_every_loop
async def test_a_local_target_loses_its_marker_while_it_changes(folder, tmp_path):
    target, marked = tmp_path / "to", []
    await upload(folder, target, marker="DONE")
    (folder / "config.json").write_bytes(b"[]")

    def watch(event):
        if event.kind == "done":
            marked.append((target / "DONE").exists())

    await upload(folder, target, marker="DONE", on_event=watch)
    assert marked == [False]
    await ingest(await listed_by(target / "DONE", target), tmp_path / "down")
    assert contents(tmp_path / "down") == contents(folder)


async def test_neither_a_target_nor_a_marker_inside_the_folder_is_sent(folder):
    (folder / "DONE").write_bytes(b"from an earlier fetch")
    for _ in range(2):
        await upload(folder, folder / "copy", marker="DONE")
    assert sorted(contents(folder / "copy")) == sorted([*SMALL, "DONE"])
    assert len(await listed_by(folder / "copy/DONE")) == len(SMALL)


async def test_a_missing_path_fails_and_leaves_nothing(tmp_path):
    with pytest.raises(IngestError, match="is not there"):
        await upload(tmp_path / "none", tmp_path / "to/a", marker="DONE")
    assert names_under(tmp_path) == []


@pytest.mark.parametrize("options", [{"marker": "../x"}, {"marker": "a"}, {"marker": "x", "if_exists": "skip"}])
async def test_an_unusable_marker_is_refused(file, tmp_path, options):
    with pytest.raises(ValueError, match="marker"):
        await upload(file, f"{tmp_path}/to/", **options)
    assert not (tmp_path / "to").exists()


@on_every_loop
async def test_a_cancelled_put_leaves_no_partial_file_and_nothing_open(server, engine, file):
    port = int(server.url().rpartition(":")[2].strip("/"))

    def check():
        assert server.files in ({}, {"a": DATA})
        assert open_files(file.parent) == open_sockets(port) == []

    assert await cancel_everywhere(lambda: upload(file, server.url("a"), engine=engine), check)


@on_every_loop
@pytest.mark.slow
async def test_a_cancelled_local_upload_never_leaves_a_marker_that_lies(file, tmp_path):
    target, old = tmp_path / "to", {"a": b"old", "DONE": b"vouches for old"}

    def check():
        found = contents(target)
        assert found == old or (found.keys() <= old.keys() and found["a"] in (b"old", DATA))
        if found != old and "DONE" in found:
            assert found["a"] == DATA and sha256(DATA).partition(":")[2] in found["DONE"].decode()
        assert open_files(tmp_path) == []
        shutil.rmtree(target)
        folder_of(target, old)

    folder_of(target, old)
    assert await cancel_everywhere(lambda: upload(file.parent, target, marker="DONE", durable=False), check)


def test_sync_upload_takes_a_url_or_a_relative_path(server, engine, file, monkeypatch):
    monkeypatch.chdir(file.parent)
    sync.upload("a", server.url("b"), engine=engine)
    sync.upload("a", "b")
    assert server.files["b"] == (file.parent / "b").read_bytes() == DATA


def conditional(server, *, readable):
    """Makes the server honour If-None-Match on a PUT."""

    def fault(request):
        if request.method == "GET":
            return None if readable() else Fault(status=403)
        taken = request.headers.get("if-none-match") == "*" and request.name in server.files
        return Fault(status=412) if taken else None

    return fault


@pytest.mark.parametrize("how", ["error", "skip"])
async def test_a_put_does_not_overwrite_what_the_look_could_not_see(server, engine, file, how):
    server.put("a", b"precious")
    server.always("a", conditional(server, readable=lambda: False))
    report = await upload(file, server.url("a"), if_exists=how, errors="continue", engine=engine)
    assert server.files == {"a": b"precious"}
    assert report.skipped if how == "skip" else isinstance(report.failed[0].error, FileExistsError)


@pytest.mark.parametrize("readable", [True, False])
async def test_a_conditional_put_whose_reply_was_lost(server, engine, file, readable):
    def store_and_drop(request):
        server.put("a", request.body)
        return Fault(drop=True)

    server.script("a", None, store_and_drop)
    server.always("a", conditional(server, readable=lambda: readable and len(server.requests) > 3))
    report = await upload(file, server.url("a"), if_exists="error", errors="continue", engine=engine, retry=QUICK)
    assert report.done if readable else "reply was lost" in report.failed[0].to_dict()["error"]


async def test_if_exists_error_keeps_an_earlier_marker_and_sends_nothing(server, file, tmp_path):
    server.put("DONE", b"old")
    for target in (server.url(), folder_of(tmp_path / "to", {"DONE": b"old"})):
        with pytest.raises(IngestError, match="Already there"):
            await upload(file, target, marker="DONE", if_exists="error")
    assert server.files == contents(tmp_path / "to") == {"DONE": b"old"}


@on_every_loop
async def test_a_file_that_was_sent_from_memory_does_not_wait_for_the_collector(server, engine, file):
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        await upload(file, server.url("a"), engine=engine)
        gc.collect()
        held = [each for each in gc.get_referents(*gc.garbage) if isinstance(each, bytes)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert held.count(DATA) == 0
