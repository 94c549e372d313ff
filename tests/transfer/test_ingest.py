import asyncio
import os
import pickle

import anyio
import httpx
import pytest
from support import names_under, on_every_loop
from support.ingestion import QUICK, chunks_of, contents, noise, sha256

from cleanstop import ChecksumError, IngestError, Source, SourceError, download, ingest, ingesting, retrying, transient
from cleanstop.testing import Fault

FILES = {"a.csv": b"x,y\n1,2\n", "empty": b"", "deep/er/b.bin": noise(3_000_000)}


def serve(server, files=FILES):
    for name, content in files.items():
        server.put(name, content)
    return list(files)


@on_every_loop
async def test_files_arrive_whole_and_nothing_else_is_in_the_folder(server, tmp_path):
    report = await ingest(serve(server), tmp_path / "new" / "data", base_url=server.url())

    assert contents(tmp_path / "new" / "data") == FILES
    assert report.ok and report.bytes == sum(map(len, FILES.values()))
    assert {(r.source.url, r.path, r.status, r.size, r.checksum, r.attempts, r.error) for r in report.done} == {
        (server.url(name), tmp_path / "new" / "data" / name, "done", len(content), sha256(content), 1, None)
        for name, content in FILES.items()
    }
    assert len(server.requests) == len(FILES)


@on_every_loop
async def test_local_files_folders_and_streams_are_sources(tmp_path):
    (tmp_path / "in" / "sub").mkdir(parents=True)
    (tmp_path / "in" / "sub" / "50%.bin").write_bytes(noise(2_500_000))
    (tmp_path / "one file.txt").write_bytes(b"one")
    (tmp_path / "two.txt").write_bytes(b"two")
    stream = Source.from_stream(chunks_of(noise(9000)), "s/rows", checksum=sha256(noise(9000)))

    await ingest(
        [tmp_path / "in", (tmp_path / "one file.txt").as_uri(), str(tmp_path / "two.txt"), stream], tmp_path / "out"
    )

    expected = {"sub/50%.bin": noise(2_500_000), "one file.txt": b"one", "two.txt": b"two", "s/rows": noise(9000)}
    assert contents(tmp_path / "out") == expected
    assert (tmp_path / "out" / "two.txt").stat().st_mtime_ns == (tmp_path / "two.txt").stat().st_mtime_ns


async def test_a_destination_inside_its_source_is_not_copied_into_itself(tmp_path):
    (tmp_path / "a").write_bytes(b"a")
    for _ in range(2):
        await ingest(tmp_path, tmp_path / "out")
    assert contents(tmp_path) == {"a": b"a", "out/a": b"a"}


async def test_no_sources_make_an_empty_folder(tmp_path):
    assert (await ingest([], tmp_path / "out")).ok
    assert names_under(tmp_path) == ["out"]


@on_every_loop
async def test_sources_are_read_only_as_slots_come_free(tmp_path):
    started, peak, pulled = set(), 0, 0
    full = anyio.Event()

    def source(number):
        async def factory(offset):
            nonlocal peak
            started.add(number)
            peak = max(peak, len(started))
            if peak == 3:
                full.set()
            await full.wait()
            yield b"x"
            started.remove(number)

        return Source.from_stream(factory, str(number))

    async def endless():
        nonlocal pulled
        while True:
            pulled += 1
            yield source(pulled)

    async with ingesting(endless(), tmp_path, concurrency=3) as run:
        taken = 0
        async for result in run:
            taken += 1
            assert result.path.read_bytes() == b"x"
            await anyio.sleep(0.002)
            assert pulled <= taken + 3
            if taken == 10:
                break

    assert peak == 3
    assert not run.report.ok
    assert sorted(os.listdir(tmp_path)) == sorted(result.path.name for result in run.report.done)


@on_every_loop
async def test_a_failure_stops_the_rest_and_is_raised_with_the_report(server, tmp_path):
    serve(server, {"good": b"good", "slow": noise(100_000)})
    server.always("slow", Fault(stall_after=10))

    with pytest.raises(IngestError, match="missing: HTTP 404") as raised:
        await ingest(["good", "slow", "missing"], tmp_path, base_url=server.url(), concurrency=2)

    cause, report = raised.value.__cause__, raised.value.report
    assert isinstance(cause, SourceError) and cause.status == 404 and not transient(cause)
    assert [result.error for result in report.failed] == [cause]
    assert contents(tmp_path) == {"good": b"good"}
    assert pickle.loads(pickle.dumps(raised.value)).report.failed[0].error.status == 404


async def test_continue_returns_the_report(server, tmp_path):
    serve(server, {"good": b"good"})
    report = await ingest(["sub/missing", "good"], tmp_path, base_url=server.url(), errors="continue", concurrency=1)
    assert (len(report.done), len(report.failed), report.ok) == (1, 1, False)
    assert names_under(tmp_path) == ["good"]


async def test_download_raises_the_files_own_error_and_keeps_the_old_file(server, tmp_path):
    serve(server, {"f": b"new"})
    (tmp_path / "f").write_bytes(b"old")
    with pytest.raises(ChecksumError) as raised:
        await download(Source(server.url("f"), checksum=sha256(b"other")), tmp_path / "f")
    assert (raised.value.expected, raised.value.actual) == (sha256(b"other"), sha256(b"new"))
    assert contents(tmp_path) == {"f": b"old"}


@pytest.mark.parametrize("path", ["", "sub/"])
async def test_download_refuses_a_folder(server, tmp_path, path):
    serve(server, {"f": b"new"})
    with pytest.raises(IsADirectoryError):
        await download(server.url("f"), f"{tmp_path}{path and '/'}{path}")
    assert names_under(tmp_path) == []


@on_every_loop
@pytest.mark.parametrize("where", ["sources", "on_event", "body", "stream"])
async def test_the_callers_own_exception_comes_through_as_itself(tmp_path, where):
    error = KeyError(where)

    def fail_in(place):
        if place == where:
            raise error

    async def chunks(offset):
        yield b"x"
        fail_in("stream")

    def sources():
        yield Source.from_stream(chunks, "f")
        fail_in("sources")

    with pytest.raises(KeyError) as raised:
        if where == "stream":
            await download(Source.from_stream(chunks, "f"), tmp_path / "f")
        async with ingesting(sources(), tmp_path, on_event=lambda event: fail_in("on_event")) as run:
            await run.wait()
            fail_in("body")
    assert raised.value is error


async def test_events_tell_each_files_story(server, tmp_path):
    serve(server, {"f": noise(5000)})
    server.script("f", Fault(cut_after=1000))
    events = []

    async def on_event(event):
        events.append((event.kind, event.bytes_done, event.bytes_total, (tmp_path / "f").exists()))

    for _ in range(2):
        await ingest(Source(server.url("f"), checksum=sha256(noise(5000))), tmp_path, retry=QUICK, on_event=on_event)

    assert events[1][0] == "progress"
    assert [event for event in events if event[0] != "progress"] == [
        ("started", 0, None, False),
        ("retry", 1000, 5000, False),
        ("done", 5000, 5000, True),
        ("skipped", 5000, 5000, True),
    ]


async def test_a_transfer_takes_the_policy_of_its_block(server, tmp_path):
    serve(server, {"f": b"x"})
    server.script("f", *[Fault(status=503)] * 7)
    retries = []
    async with retrying(attempts=8, wait=0, on=KeyError, on_retry=retries.append):
        result = await download(server.url("f"), tmp_path / "f")
    assert (result.attempts, len(retries)) == (8, 7)


async def test_giving_up_is_not_transient_so_outer_policies_do_not_multiply(server, tmp_path):
    server.always("f", Fault(status=503))
    with pytest.raises(SourceError, match=r"HTTP 503.*2 attempts") as raised:
        await QUICK.call(download, server.url("f"), tmp_path / "f", retry=QUICK.replace(attempts=2))
    assert (raised.value.status, len(server.requests)) == (503, 2)


@on_every_loop
async def test_the_policys_timeouts_apply_to_each_file(server, tmp_path):
    serve(server, {"f": noise(5000)})
    server.script("f", Fault(stall_after=1000))
    await download(server.url("f"), tmp_path / "f", retry=QUICK.replace(attempt_timeout=0.3, attempts=None))
    assert contents(tmp_path) == {"f": noise(5000)}

    server.always("f", Fault(stall_after=1000))
    with pytest.raises(SourceError, match=r"timeout=0\.1"):
        await download(server.url("f"), tmp_path / "g", retry=QUICK.replace(timeout=0.1))


@pytest.mark.parametrize(("resumable", "offsets"), [(True, [0, 4]), (False, [0, 0])])
async def test_a_failed_stream_is_made_again(tmp_path, resumable, offsets):
    asked = []

    async def factory(offset):
        asked.append(offset)
        yield b"abcdefgh"[offset:4]
        if len(asked) == 1:
            raise ConnectionError
        yield bytearray(b"efgh")

    await download(Source.from_stream(factory, "f", resumable=resumable), tmp_path / "f", retry=QUICK)
    assert (asked, contents(tmp_path)) == (offsets, {"f": b"abcdefgh"})


async def test_a_stream_that_never_awaits_can_be_cancelled_and_is_closed(tmp_path):
    closed, running = [], asyncio.Event()

    async def factory(offset):
        try:
            while True:
                running.set()
                yield b"x"
        finally:
            await asyncio.sleep(0)
            closed.append(True)

    task = asyncio.create_task(ingest(Source.from_stream(factory, "f"), tmp_path / "out"))
    await running.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert closed and names_under(tmp_path) == []


async def test_the_users_client_is_used_and_left_open(server, tmp_path):
    serve(server, {"f": b"x"})
    async with httpx.AsyncClient(headers={"X-Key": "k"}, auth=("u", "p"), params={"v": "1"}) as client:
        await download(server.url("f") + "?own=2", tmp_path / "f", client=client)
        assert not client.is_closed
    (request,) = server.requests
    assert (request.headers["x-key"], request.headers["authorization"]) == ("k", "Basic dTpw")
    assert sorted(request.query.split("&")) == ["own=2", "v=1"]


async def test_a_client_on_a_mock_transport_works(tmp_path):
    async with httpx.AsyncClient(transport=httpx.MockTransport(lambda _: httpx.Response(200, content=b"x"))) as client:
        await download("http://127.0.0.1:1/f", tmp_path / "f", client=client)
    assert contents(tmp_path) == {"f": b"x"}


@pytest.mark.parametrize(
    "bad",
    [
        {"concurrency": 0},
        {"segments": "many"},
        {"if_exists": "replace"},
        {"errors": "ignore"},
        {"quota": "lots"},
        {"min_free": -1},
        {"retry": 3},
        {"client": object()},
        {"headers": {"X": "a\nb"}},
        {"on_event": "print"},
        {"engine": "curl"},
    ],
    ids=lambda bad: next(iter(bad)),
)
async def test_a_bad_argument_is_named_at_once(tmp_path, bad):
    with pytest.raises((TypeError, ValueError), match=next(iter(bad)).rstrip("s")):
        await ingest([], tmp_path / "out", **bad)
    assert names_under(tmp_path) == []
