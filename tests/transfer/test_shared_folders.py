"""Runs that share a folder, with each other and with what dead runs left."""

import asyncio
import io
import subprocess
import sys
import tarfile
import threading

import pytest
from support import names_under
from support.ingestion import QUICK, contents, noise

from cleanstop import IngestError, Source, download, ingest, ingesting, sync
from cleanstop.testing import Fault


def tar_of(content):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        member = tarfile.TarInfo("a.bin")
        member.size = len(content)
        archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


@pytest.mark.parametrize("stage", ["before its first byte", "while it writes"])
async def test_a_failed_run_may_remove_the_new_folder_that_another_is_filling(tmp_path, naming, stage, sizes):
    sizes(batch=10)
    dest, begun, removed = tmp_path / "new" / "data", asyncio.Event(), asyncio.Event()

    async def healthy(offset):
        if stage == "while it writes":
            for _ in range(3):
                yield bytes(100)
        begun.set()
        await removed.wait()
        yield b"end"

    async def failing(offset):
        others.append(asyncio.create_task(ingest(Source.from_stream(healthy, "sub/good"), dest)))
        await begun.wait()
        raise KeyError
        yield

    others = []
    with pytest.raises(IngestError):
        await ingest(Source.from_stream(failing, "sub/bad"), dest)
    removed.set()
    assert (await others[0]).ok
    assert contents(dest)["sub/good"].endswith(b"end")


@pytest.mark.parametrize("served", [{}, {"modified": None}])
@pytest.mark.parametrize("keep_partial", [False, True])
@pytest.mark.parametrize("if_exists", ["update", "skip", "overwrite"])
async def test_two_runs_extract_one_archive_at_once(server, tmp_path, served, keep_partial, if_exists, sizes):
    sizes(holder_timeout=0.02)  # so the second run gives up waiting for the first
    both = threading.Barrier(2, timeout=60)
    server.put("set.tar", tar_of(content := noise(100_000)), **served)
    server.script("set.tar", *[lambda request: Fault(delay=0 * both.wait())] * 2)
    options = {"extract": True, "keep_partial": keep_partial, "if_exists": if_exists, "durable": False}
    reports = await asyncio.gather(*(ingest(server.url("set.tar"), tmp_path, **options) for _ in range(2)))
    assert all(report.ok for report in reports)
    assert contents(tmp_path) == {"set/a.bin": content}


async def test_another_folder_that_appears_meanwhile_is_kept_and_reported(server, tmp_path):
    def appear(request):
        (tmp_path / "set").mkdir()
        (tmp_path / "set" / "a.bin").write_bytes(b"mine")

    server.put("set.tar", tar_of(b"data"))
    server.script("set.tar", appear)
    with pytest.raises(FileExistsError):
        await download(server.url("set.tar"), tmp_path / "set", extract=True)
    assert contents(tmp_path) == {"set/a.bin": b"mine"}


async def test_a_kept_partial_of_a_folder_that_is_current_is_dropped(server, tmp_path):
    server.put("set.tar", tar_of(content := noise(100_000)))
    server.script("set.tar", Fault(cut_after=50_000))
    url, options = server.url("set.tar"), {"extract": True, "retry": QUICK.replace(attempts=1), "errors": "continue"}
    assert not (await ingest(url, tmp_path, keep_partial=True, **options)).ok
    partial = contents(tmp_path)
    assert (await ingest(url, tmp_path, **options)).done
    for name, data in partial.items():  # as if a run beside that one had left it
        (tmp_path / name).write_bytes(data)
    assert len(contents(tmp_path)) == 3
    assert (await ingest(url, tmp_path, keep_partial=True, **options)).skipped
    assert contents(tmp_path) == {"set/a.bin": content}


def leave_a_dead_temp_folder(path):
    code = "import os, sys, cleanstop; block = cleanstop.sync.atomic_dir(sys.argv[1]); "
    code += "(block.__enter__() / 'half').touch(); os._exit(0)"
    subprocess.run([sys.executable, "-c", code, path], check=True)


@pytest.mark.parametrize("all_or_nothing", [False, True])
def test_a_run_removes_what_dead_runs_left_where_it_writes_and_nothing_else(tmp_path, all_or_nothing):
    (tmp_path / "a").write_bytes(b"a")
    dest = tmp_path / "top" / "data"
    folders = [dest.parent] if all_or_nothing else [dest, dest / "sub"]
    for folder in folders:
        folder.mkdir(parents=True)
        leave_a_dead_temp_folder(folder / "x")
    with sync.atomic_dir(folders[0] / "alive") as alive:
        (alive / "file").touch()
        sync.ingest(Source(tmp_path / "a", "sub/a"), dest, all_or_nothing=all_or_nothing)
    assert not [name for name in names_under(tmp_path) if ".cleanstop-" in name]
    assert (folders[0] / "alive" / "file").exists()


async def test_one_error_for_many_files_is_not_walked_again_for_each(tmp_path, monkeypatch):
    error, looks = KeyError("shared"), []
    monkeypatch.setattr("gc.is_tracked", lambda frame: looks.append(1))

    def fail(offset):
        raise error

    async with ingesting([Source.from_stream(fail, f"{n}") for n in range(300)], tmp_path, errors="continue") as run:
        assert len((await run.wait()).failed) == 300
    assert 300 < len(looks) < 300 * 30
