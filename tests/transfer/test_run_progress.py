import dataclasses

import anyio
import pytest
from support import on_every_loop
from support.ingestion import noise

from cleanstop import Progress, Source, ingest, ingesting
from cleanstop.testing import Fault


async def reaching(run, files, size):
    with anyio.fail_after(30):
        while ((now := run.progress).files_done, now.bytes_done) != (files, size):
            await anyio.sleep(0.005)
    return now


@on_every_loop
@pytest.mark.parametrize("size", [None, 500])
async def test_it_counts_bytes_in_flight_with_no_option_set(server, tmp_path, size):
    for name, length in {"a": 1000, "b": 300_000, "c": 500}.items():
        server.put(name, noise(length))
    server.script("b", Fault(stall_after=100_000))
    sources = [server.url("a"), server.url("b"), Source(server.url("c"), size=size)]
    async with ingesting(sources, tmp_path, concurrency=1) as run:
        await anext(run)
        now = await reaching(run, 1, 101_000)
        assert (now.files_total, now.bytes_total) == (3, size and 301_500)
        assert now.seconds_left * now.rate == pytest.approx(200_000 + (size or 150_500))
        server.release()
        await run.wait()
    assert run.progress == Progress(3, 3, 301_500, 301_500, 0, 0)
    with pytest.raises(dataclasses.FrozenInstanceError):
        now.files_done = 0


async def test_skipped_and_failed_files_are_done_and_add_nothing_to_the_rate(server, tmp_path):
    server.put("a", noise(1000))
    await ingest(server.url("a"), tmp_path)
    listed = anyio.Event()

    async def sources():
        for source in (server.url("a"), server.url("missing"), Source(server.url("a"), "../outside")):
            yield source
        await listed.wait()

    async with ingesting(sources(), tmp_path, errors="continue") as run:
        assert await reaching(run, 3, 1000) == Progress(3, None, 1000, None, 0, None)
        listed.set()
        await run.wait()
    assert run.progress == Progress(3, 3, 1000, 1000, 0, 0)


async def test_a_stopped_run_counts_what_it_kept_and_resumed_bytes_are_no_part_of_the_rate(server, tmp_path):
    server.put("a", noise(300_000))
    server.script("a", Fault(stall_after=100_000), Fault(stall_after=0))
    for resumes in (False, True):
        async with ingesting(server.url("a"), tmp_path, keep_partial=True) as run:
            assert ((await reaching(run, 0, 100_000)).rate == 0) == resumes
        assert run.progress == Progress(0, 1, 0, None, 0, None)
