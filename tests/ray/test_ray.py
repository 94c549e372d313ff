import ast
import asyncio
import io
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tarfile
import threading
from pathlib import Path

import anyio
import httpx
import pytest
from support.ingestion import contents, noise, sha256

from cleanstop import (
    Cache,
    CleanstopError,
    IngestError,
    Source,
    SourceError,
    SpaceError,
    read_manifest,
    retrying,
    upload,
)
from cleanstop.testing import Fault

pytestmark = pytest.mark.usefixtures("cluster")


def serve(server, count, size=1000):
    for number in range(count):
        server.put(f"{number}.bin", noise(size, number))
    return [server.url(name) for name in server.files]


def signed():
    """Headers that tell the server which worker asks. A closure, so that it is pickled by value."""
    return lambda *_: {"x-node": os.environ["NODE"], "x-pid": str(os.getpid())}


def named_temp_files():
    """Headers that make a worker do without O_TMPFILE, as on a network filesystem, so that leftovers show."""

    def headers(*_):
        real = vars(os).setdefault("real_open", os.open)

        def refusing(path, flags, *args, **kwargs):
            if flags & os.O_TMPFILE == os.O_TMPFILE:
                raise OSError(95, "Operation not supported")
            return real(path, flags, *args, **kwargs)

        os.open = refusing
        return {"x-pid": str(os.getpid())}

    return headers


def temp_files(folder):
    return [path for path in folder.rglob(".cleanstop-*") if path.is_file()]


async def until(condition):
    with anyio.fail_after(60):
        while not condition():
            await anyio.sleep(0.02)


async def test_both_nodes_work_and_no_file_is_fetched_twice(ingest, server, tmp_path, capsys):
    urls, events = serve(server, 40), []
    report = await ingest(urls, tmp_path, concurrency=2, headers=signed(), on_event=events.append, progress=True)
    assert contents(tmp_path) == server.files
    assert sorted(os.listdir(tmp_path)) == sorted(request.name for request in server.requests) == sorted(server.files)
    assert {request.headers["x-node"] for request in server.requests} == {"a", "b"}
    assert (report.ok, report.bytes) == (True, 40_000)
    assert {result.path for result in report.done} == set(tmp_path.iterdir())
    for url in urls:
        assert [event.kind for event in events if event.source.url == url] == ["started", "progress", "done"]
    assert "/40 files" in capsys.readouterr().err
    assert len((await ingest(urls, tmp_path, workers=1)).skipped) == 40


async def test_a_stuck_worker_gets_no_more_files_and_an_index_waits_for_it(ingest, server, tmp_path):
    index, *urls = serve(server, 8)
    server.script("1.bin", Fault(stall_after=10))
    done = []

    def note(event):
        if event.kind == "done":
            done.append(event.result.path.name)
            if len(done) == 6:
                server.release()

    await ingest([Source(index)._replace(_last=True), *urls], tmp_path, concurrency=1, on_event=note)
    assert done[-2:] == ["1.bin", "0.bin"]


async def test_a_killed_worker_loses_nothing_and_is_swept_up_after(ingest, server, tmp_path):
    urls = serve(server, 6, 7 << 20)
    server.script("0.bin", Fault(stall_after=6 << 20))
    others = []
    task = asyncio.create_task(
        ingest(urls, tmp_path, concurrency=2, headers=named_temp_files(), on_event=lambda e: others.append(e.kind))
    )
    await until(lambda: others.count("done") == 5 and temp_files(tmp_path))
    [request] = [request for request in server.requests if request.name == "0.bin"]
    os.kill(int(request.headers["x-pid"]), signal.SIGKILL)
    report = await task
    assert (report.ok, len(report.done)) == (True, 6)
    assert contents(tmp_path) == server.files


async def test_losing_every_worker_is_an_error(ingest, server, tmp_path):
    urls = serve(server, 3)
    server.always("0.bin", Fault(stall_after=10))
    task = asyncio.create_task(ingest(urls, tmp_path, workers=1, concurrency=1, headers=signed(), errors="continue"))
    await until(server.stalled.is_set)
    os.kill(int(server.requests[0].headers["x-pid"]), signal.SIGKILL)
    with pytest.raises(CleanstopError, match="Every Ray worker was lost"):
        await task


@pytest.mark.parametrize("way", ["task", "task again and again", "scope", "failing hook"])
async def test_a_cancelled_driver_returns_once_no_partial_file_is_left(ingest, server, tmp_path, way):
    urls, scope, stop = serve(server, 4, 7 << 20), anyio.CancelScope(), asyncio.Event()
    for name in server.files:
        server.always(name, Fault(stall_after=6 << 20))

    async def hook(event):
        await stop.wait()
        raise LookupError

    async def drive():
        with scope:
            sources = [Source(url, f"deep/er/{number}") for number, url in enumerate(urls)]
            await ingest(sources, tmp_path, headers=named_temp_files(), on_event=hook)

    task = asyncio.create_task(drive())
    await until(lambda: len(temp_files(tmp_path)) == 4)
    {"scope": scope.cancel, "failing hook": stop.set}.get(way, task.cancel)()
    while way == "task again and again" and task.cancel():
        await asyncio.sleep(0.001)
    await asyncio.wait([task])
    assert os.listdir(tmp_path) == []
    assert isinstance(task.exception(), LookupError) if stop.is_set() else task.cancelled() or scope.cancelled_caught


async def test_a_failure_comes_back_as_itself_after_the_callers_retries(ingest, server, tmp_path):
    server.always("busy", Fault(status=503))
    with pytest.raises(IngestError) as raised:
        await ingest(server.url("busy"), tmp_path, workers=1, retry=retrying(attempts=2, wait=0))
    assert isinstance(raised.value.__cause__, SourceError)
    assert (raised.value.__cause__.status, len(server.requests)) == (503, 2)


@pytest.mark.parametrize("extract", [False, True])
async def test_the_quota_is_for_all_workers_together(ingest, server, tmp_path, extract):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        member = tarfile.TarInfo("zeros")
        member.size = 100_000
        archive.addfile(member, io.BytesIO(bytes(member.size)))
    for number in range(6):
        server.put(f"{number}.tar.gz", packed.getvalue() if extract else bytes(100_000))
    urls = map(server.url, server.files)
    report = await ingest(urls, tmp_path, concurrency=1, quota=350_000, errors="continue", extract=extract)
    assert len(report.done) == len(contents(tmp_path)) == 3
    assert [type(result.error) for result in report.failed] == [SpaceError] * 3


async def test_relative_paths_are_the_drivers(ingest, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a").write_bytes(b"a")
    [result] = (await ingest("a", "out", workers=1)).done
    assert (result.source.url, result.path, contents(tmp_path / "out")) == ("a", Path("out/a"), {"a": b"a"})


async def test_it_mirrors_what_a_marker_lists_and_writes_a_manifest(ingest, tmp_path):
    ours, theirs, copy = (tmp_path / name for name in ("ours", "theirs", "copy"))
    ours.mkdir()
    for names in ("ab", "a"):
        for name in names:
            (ours / name).write_text(name)
        await upload(ours, theirs, marker="DONE", delete=True)
        (theirs / "stray").write_text("not listed")
        await ingest(theirs, copy, marker="DONE", delete=True, write_manifest=tmp_path / "list", workers=1)
        assert sorted(contents(copy)) == list(names)
        assert [source.path for source in await asyncio.to_thread(read_manifest, tmp_path / "list")] == list(names)
        (ours / "b").unlink(missing_ok=True)


async def test_workers_use_the_cache_and_the_ranks_share(ingest, server, tmp_path):
    sources = [
        Source(url, checksum=sha256(data)) for url, data in zip(serve(server, 6), server.files.values(), strict=True)
    ]
    for folder in ("first", "second"):
        await ingest(sources, tmp_path / folder, cache=Cache(tmp_path / "cache"), rank=1, world_size=2)
        assert contents(tmp_path / folder) == {name: server.files[name] for name in ("1.bin", "3.bin", "5.bin")}
    assert len(server.requests) == 3


async def test_what_cannot_work_is_refused(ingest, tmp_path):
    with pytest.raises(ValueError, match="all_or_nothing"):
        await ingest([], tmp_path, all_or_nothing=True)
    async with httpx.AsyncClient() as client:
        with pytest.raises(ValueError, match="client cannot"):
            await ingest([], tmp_path, client=client)
    with pytest.raises(ValueError, match="must be a folder"):
        await ingest([], "s3://bucket/")
    lock = threading.Lock()
    with pytest.raises(TypeError, match="must pickle"):
        await ingest([], tmp_path, headers=lambda: {"a": str(lock)})
    with pytest.raises(ValueError, match="workers"):
        await ingest([], tmp_path, workers=0)
    with pytest.raises(ValueError, match="HOST:PORT"):
        await ingest([], tmp_path, address="local")
    with pytest.raises(ValueError, match="is connected to Ray at"):
        await ingest([], tmp_path, address="127.0.0.1:1")


def test_trio_is_refused(ingest, tmp_path):
    with pytest.raises(RuntimeError, match="asyncio only"):
        anyio.run(ingest, [], tmp_path, backend="trio")


def command(*arguments):
    return [sys.executable, "-m", "cleanstop", "fetch", *map(str, arguments)]


def test_a_folder_that_only_the_driver_has_is_refused(cluster, server, tmp_path):
    private = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs tmpfs "$0" && exec "$@"', tmp_path]
    fetch = command(*serve(server, 1), "-o", tmp_path, "--ray", cluster.address)
    done = subprocess.run([*private, *fetch], capture_output=True, text=True)
    assert (done.returncode, server.requests) == (1, [])
    assert "is not shared" in done.stderr


def test_the_command_fetches_on_the_cluster(cluster, server, tmp_path):
    fetch = command(*serve(server, 4), "-o", tmp_path, "--ray", cluster.address, "--json")
    done = subprocess.run(fetch, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [json.loads(line)["status"] for line in done.stdout.splitlines()] == ["done"] * 4
    assert contents(tmp_path) == server.files


def test_a_signal_stops_the_command_cleanly(cluster, server, tmp_path):
    server.always("0.bin", Fault(stall_after=10))
    fetch = command(*serve(server, 1), "-o", tmp_path, "--ray", cluster.address)
    with subprocess.Popen(fetch, stderr=subprocess.PIPE, text=True) as process:
        stalled = server.stalled.wait(60)
        process.terminate()
        said = process.stderr.read()
    assert (stalled, process.returncode, os.listdir(tmp_path)) == (True, 143, [])
    ours = [line for line in said.splitlines() if "network_util" not in line]  # Ray remarks on the missing network
    assert ours == ["Terminated. No file was finished, and nothing partial was kept."]


def test_an_address_where_nothing_listens_is_an_error_at_once(tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        fetch = command("a", "-o", tmp_path, "--ray", f"127.0.0.1:{unused.getsockname()[1]}")
        done = subprocess.run(fetch, capture_output=True, text=True)
    assert (done.returncode, "No Ray cluster answers" in done.stderr) == (1, True)


async def test_the_example_in_the_docs_runs(server, tmp_path):
    page = (Path(__file__).parents[2] / "docs/training-data.md").read_text(encoding="utf-8")
    [code] = re.findall(r"^```py\n(.*?)^```$", page, re.M | re.S)
    for number in range(4):
        server.put(f"shard-{number:03}.tar", b"shard")
    code = code.replace("https://example.com/", server.url("")).replace("/mnt/shared", str(tmp_path))
    await eval(compile(code, "training-data.md", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), {})
    assert contents(tmp_path / "data") == server.files


async def test_a_stray_cancellation_on_a_worker_fails_its_file(ingest, server, tmp_path):
    def headers():
        raise asyncio.CancelledError

    with pytest.raises(IngestError, match="headers raised CancelledError"):
        await ingest(serve(server, 3), tmp_path, headers=headers, workers=1)


async def test_a_url_is_refused_as_the_destination(ingest):
    with pytest.raises(ValueError, match="upload"):
        await ingest("a", "s3://bucket/out")
