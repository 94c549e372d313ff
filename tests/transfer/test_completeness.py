"""No run reports success, publishes or vouches for files that it does not have."""

import asyncio
import gc
import io
import shutil
import tarfile
import weakref

import anyio
import httpx
import pytest
from support.cloud import folder_of
from support.ingestion import QUICK, chunks_of, contents, noise

from cleanstop import CleanstopError, IngestError, Source, download, ingest, ingesting, mds, retrying, stream, upload
from cleanstop.testing import Fault

HOOKS = ["headers", "on_event", "on_done", "transform", "factory", "sources", "on_retry", "cleanup", "client"]


async def shared_task():
    future = asyncio.get_running_loop().create_future()
    future.cancel()
    await future


async def task_under_a_scope():
    raise asyncio.CancelledError("Cancelled via cancel scope 7f00")


async def own_task():
    asyncio.current_task().cancel()
    await asyncio.sleep(0)


def hooked(server, hook, fail):
    """A source and keywords with which `hook` awaits `fail()`."""
    server.put("a", b"new")

    async def call(*_):
        await fail()

    async def generate(*_):
        yield b"n"
        await fail()

    async def sources():
        yield server.url("a")
        await fail()

    async def on_done(event):
        if event.kind == "done":
            await fail()

    if hook in ("on_retry", "cleanup"):
        server.always("a", Fault(status=503))
        return server.url("a"), {"retry": retrying(wait=0, **{hook: call})}
    if hook == "client":
        return server.url("a"), {"client": httpx.AsyncClient(transport=httpx.MockTransport(call))}
    if hook == "factory":
        return Source.from_stream(generate, "a"), {}
    if hook == "sources":
        return sources(), {}
    return server.url("a"), {"on_event": on_done} if hook == "on_done" else {
        hook: generate if hook == "transform" else call
    }


@pytest.mark.parametrize("fail", [shared_task, task_under_a_scope])
@pytest.mark.parametrize("hook", HOOKS)
async def test_a_stray_cancellation_is_a_failure_and_publishes_nothing(server, tmp_path, hook, fail):
    dest = folder_of(tmp_path / "data", {"a": b"old"})
    source, keywords = hooked(server, hook, fail)
    with pytest.raises(IngestError, match=r"(hooked|AsyncClient).* raised CancelledError") as caught:
        await ingest(source, dest, all_or_nothing=True, if_exists="overwrite", **keywords)
    assert not caught.value.report.ok
    assert contents(tmp_path) == {"data/a": b"new" if hook == "on_done" else b"old"}


@pytest.mark.parametrize("fail", [shared_task, own_task])
@pytest.mark.parametrize("hook", [hook for hook in HOOKS if hook != "sources"])
async def test_a_stray_cancellation_fails_a_download_and_a_stream(server, tmp_path, hook, fail):
    source, keywords = hooked(server, hook, fail)
    with pytest.raises(CleanstopError, match="CancelledError"):
        await download(source, tmp_path / "a", **keywords)
    with pytest.raises(CleanstopError, match="CancelledError"):
        async with stream(source, **keywords) as chunks:
            async for _ in chunks:
                pass


async def test_other_files_go_on_after_a_stray_cancellation(server, tmp_path):
    server.put("a", b"a")
    sources = [Source(server.url("b"), headers=shared_task), server.url("a")]
    report = await ingest(sources, tmp_path, errors="continue", concurrency=1)
    assert (len(report.failed), contents(tmp_path)) == (1, {"a": b"a"})


async def test_a_stray_cancellation_in_an_extra_connection_fails_the_file(server, tmp_path):
    server.put("a", noise(4 << 20))

    async def headers():
        return await shared_task() if server.requests else {}

    with pytest.raises(CleanstopError, match="CancelledError"):
        await download(server.url("a"), tmp_path / "a", headers=headers, segments=2)


@pytest.mark.parametrize("hook", ["headers", "on_event"])
async def test_a_stray_cancellation_writes_no_marker(server, tmp_path, hook):
    _, keywords = hooked(server, hook, shared_task)
    with pytest.raises(IngestError, match="CancelledError"):
        await upload(folder_of(tmp_path, {"x": b"x"}), server.url(), marker="DONE", **keywords)
    assert "DONE" not in server.files


async def test_a_stray_cancellation_writes_no_index(server, tmp_path):
    with pytest.raises(CleanstopError, match="CancelledError"):
        await mds.merge_index([server.url("0/index.json")], tmp_path, headers=shared_task)
    assert contents(tmp_path) == {}


@pytest.mark.parametrize("hook", [hook for hook in HOOKS if hook != "on_done"])
async def test_any_other_base_exception_comes_through_and_publishes_nothing(server, tmp_path, hook):
    class Halt(BaseException):
        pass

    async def fail():
        raise Halt

    source, keywords = hooked(server, hook, fail)
    with pytest.raises(Halt):
        await ingest(source, tmp_path / "data", all_or_nothing=True, **keywords)
    assert list(tmp_path.iterdir()) == []


async def test_a_hooks_stop_async_iteration_is_not_the_end(server, tmp_path):
    async def fail():
        raise StopAsyncIteration

    source, keywords = hooked(server, "on_event", fail)
    with pytest.raises(StopAsyncIteration):
        await ingest(source, tmp_path, **keywords)
    for block in (ingesting(source, tmp_path, **keywords), stream(source, headers=fail), stream(source, **keywords)):
        with pytest.raises(RuntimeError, match="StopAsyncIteration"):
            async with block as items:
                async for _ in items:
                    pass


@pytest.mark.parametrize("hook", ["headers", "transform", "factory", "on_retry", "client"])
async def test_the_users_file_exists_error_is_not_a_skip(server, tmp_path, hook):
    error = FileExistsError("mine")

    async def fail():
        raise error

    source, keywords = hooked(server, hook, fail)
    report = await ingest(source, tmp_path, if_exists="skip", errors="continue", **keywords)
    assert [each.error for each in report.failed] == [error]


@pytest.mark.parametrize("removed", [".cleanstop-*", ".cleanstop-*/sub", ".cleanstop-*/sub/a"])
@pytest.mark.parametrize("more", [False, True])
async def test_nothing_is_published_after_staged_files_vanish(tmp_path, removed, more):
    dest = folder_of(tmp_path / "data", {"old": b"old"})

    def remove():
        (path,) = tmp_path.glob(removed)
        shutil.rmtree(path) if path.is_dir() else path.unlink()

    async def sources():
        yield Source.from_stream(chunks_of(b"a"), "sub/a")
        await anyio.to_thread.run_sync(remove)
        if more:
            yield Source.from_stream(chunks_of(b"b"), "sub/b")

    with pytest.raises(CleanstopError, match="vanished"):
        await ingest(sources(), dest, all_or_nothing=True, if_exists="overwrite", concurrency=1)
    assert contents(tmp_path) == {"data/old": b"old"}


@pytest.mark.parametrize("removed", [".cleanstop-*", ".cleanstop-*/sub"])
async def test_an_archive_whose_files_vanish_is_not_committed(tmp_path, disk_faults, removed):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name in ("sub/a", "b"):
            archive.addfile(tarfile.TarInfo(name))

    def tidy_up(call):
        if any(tmp_path.glob(".cleanstop-*/sub/a")):
            shutil.rmtree(next(path for path in tmp_path.glob(removed) if path.is_dir()))

    disk_faults.after("close", tidy_up)
    with pytest.raises(IngestError):
        await ingest(Source.from_stream(chunks_of(buffer.getvalue()), "x.tar"), tmp_path, extract=True)
    assert list(tmp_path.iterdir()) == []


async def test_no_marker_vouches_for_a_local_file_that_vanished(tmp_path):
    async def remove(event):
        if event.kind == "done":
            await anyio.to_thread.run_sync(event.result.path.unlink)

    with pytest.raises(CleanstopError, match="vanished"):
        await upload(folder_of(tmp_path / "up", {"a": b"a"}), tmp_path / "to", marker="DONE", on_event=remove)
    assert contents(tmp_path / "to") == {}


async def test_a_failure_frees_its_own_frames_and_leaves_a_suspended_one_alone(server, tmp_path):
    class Buffer:
        pass

    def bystander():
        try:
            raise PermissionError
        except PermissionError as error:
            yield error
        yield "alive"

    generator, buffers = bystander(), []

    def headers():
        buffer = Buffer()
        buffers.append(weakref.ref(buffer))
        raise RuntimeError from next(generator)

    report = await ingest(server.url("a"), tmp_path, headers=headers, errors="continue", retry=QUICK)
    gc.collect()
    assert (len(report.failed), next(generator), buffers[0]()) == (1, "alive", None)
