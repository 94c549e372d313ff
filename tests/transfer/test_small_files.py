"""A long run of small files ends most of them by the batch. Each must fare as it would have in a task of its own."""

import asyncio
import itertools
import math
import threading
import time
from collections import Counter

import pytest
from support import open_files
from support.ingestion import QUICK, contents, noise, sha256
from support.leaks import open_sockets
from support.web import PAGE

from cleanstop import IngestError, Session, Source, SpaceError, ingest, ingesting
from cleanstop.testing import Fault

FILES = {f"{number // 50}/{number:03}.bin": noise(number, number) for number in range(100)}
ODD = "1/060.bin"
OPTIONS = {"engine": "fast", "concurrency": 4, "retry": QUICK, "durable": False}

pytestmark = pytest.mark.usefixtures("by_the_batch")


@pytest.fixture
def listed(server):
    for name, content in FILES.items():
        server.put(name, content)
    return [Source(server.url(name), name) for name in FILES]


def asked(server):
    return Counter(request.name for request in server.requests)


def outcomes(report, folder):
    return {
        result.source.path: (
            result.status,
            result.size,
            result.checksum,
            result.attempts,
            result.content_type,
            type(result.error),
            result.path and result.path.relative_to(folder),
        )
        for result in report.done + report.skipped + report.failed
    }


def port_of(server):
    return int(server.url().split(":")[2].strip("/"))


MISHAPS = {
    "none": [],
    "missing": [Fault(status=404)],
    "busy": [Fault(status=503), Fault(status=503)],
    "throttled": [Fault(status=429, headers={"Retry-After": "0"})],
    "dropped": [Fault(drop=True)],
    "cut": [Fault(cut_after=20)],
    "moved": [Fault(redirect="/0/001.bin")],
    "large": [Fault(body=noise(3 << 20))],
    "just too large": [Fault(body=noise((64 << 10) + 1))],
    "gzip": [Fault(gzip=True)],
    "chunked": [Fault(framing="chunked")],
    "ended by a close": [Fault(framing="close")],
    "login page": [Fault(body=PAGE, headers={"Content-Type": "text/html"})],
    "wrong digest": [Fault(headers={"Content-MD5": "AAAAAAAAAAAAAAAAAAAAAA=="})],
    "no content": [Fault(status=204, body=b"")],
    "no HTTP": [Fault(raw=b"nonsense\r\n\r\n")],
}


@pytest.mark.parametrize("mishap", MISHAPS)
async def test_a_file_fares_as_in_a_task(tmp_path, server, listed, by_the_batch, mishap):
    async def run(folder, **options):
        server.requests.clear()
        server.script(ODD, *MISHAPS[mishap])
        report = await ingest(listed, folder, errors="continue", **OPTIONS, **options)
        return outcomes(report, folder), contents(folder), asked(server), report.bytes

    in_tasks = await run(tmp_path / "tasks", on_event=lambda event: None)
    assert by_the_batch == []
    assert await run(tmp_path / "batches") == in_tasks
    assert len(by_the_batch) > 40


async def test_wrong_bytes_are_fetched_again(tmp_path, server, listed, by_the_batch):
    server.script(ODD, Fault(body=bytes(len(FILES[ODD]))))
    sources = [Source(server.url(name), name, checksum=sha256(content)) for name, content in FILES.items()]
    report = await ingest(sources, tmp_path, **OPTIONS)
    assert contents(tmp_path) == FILES
    assert asked(server) == Counter([*FILES, ODD])
    assert [result.source.path for result in report.done if result.attempts == 2] == [ODD]
    assert by_the_batch


async def test_a_rerun_knows_the_files(tmp_path, server, listed, by_the_batch):
    await ingest(listed, tmp_path, **OPTIONS)
    assert by_the_batch
    assert len((await ingest(listed, tmp_path, **OPTIONS)).skipped) == len(FILES)


@pytest.mark.parametrize("comes", ["before the run", "with its request"])
async def test_a_file_of_the_users_is_set_aside(tmp_path, server, listed, by_the_batch, comes):
    def write(request=None):
        (tmp_path / ODD).parent.mkdir(exist_ok=True)
        (tmp_path / ODD).write_bytes(b"mine")

    write() if comes == "before the run" else server.script(ODD, write)
    await ingest(listed, tmp_path, **OPTIONS)
    found = contents(tmp_path)
    assert {name: found.pop(name) for name in FILES} == FILES
    assert list(found.values()) == [b"mine"]
    assert by_the_batch


async def test_no_more_than_concurrency_are_asked_for_at_once(tmp_path, server, listed, by_the_batch):
    under_way, peaks = set(), []

    def linger(request):
        under_way.add(request)
        peaks.append(len(under_way))
        time.sleep(0.002)
        under_way.remove(request)

    for name in FILES:
        server.always(name, lambda request: linger(id(request)))
    server.script(ODD, Fault(redirect=server.url(ODD)))
    await ingest(listed, tmp_path, **OPTIONS)
    assert max(peaks) <= 4
    assert by_the_batch


async def test_a_stalled_reply_holds_up_no_other_file(tmp_path, server, listed, sizes):
    sizes(slow_reply=0.05)
    server.script(ODD, Fault(stall_after=10))
    async with ingesting(listed, tmp_path, **OPTIONS) as run:
        waiting = asyncio.ensure_future(run.wait())
        while len(run.report.done) < len(FILES) - 1:
            await asyncio.sleep(0.005)
        server.release()
        await waiting
    assert contents(tmp_path) == FILES
    assert asked(server) == Counter(list(FILES))


@pytest.mark.parametrize("rate", [None, 100], ids=["prompt", "with a slow body"])
@pytest.mark.slow
async def test_no_request_starts_once_a_host_has_said_to_wait(tmp_path, server, listed, by_the_batch, rate):
    told = threading.Event()
    told_at, times = [], []

    def refuse(request):
        told_at.append(time.monotonic())
        told.set()
        return Fault(status=429, headers={"Retry-After": "1"}, body=bytes(70), rate=rate)

    def answer_after_the_refusal(request):
        times.append(time.monotonic())
        told.wait()
        return Fault(delay=0.3 if len(times) <= 3 else 0)

    server.script(ODD, refuse)
    for name in list(FILES)[61:]:
        server.always(name, answer_after_the_refusal)
    await ingest(listed, tmp_path, **OPTIONS)
    assert min(times[3:]) > told_at[0] + 0.9
    assert by_the_batch


async def test_a_cookie_from_a_batch_is_kept(tmp_path, server, listed, by_the_batch):
    server.script("0/020.bin", Fault(headers={"Set-Cookie": "visit=1; Path=/"}))
    server.script("1/099.bin", Fault(status=503))
    await ingest(listed, tmp_path, **OPTIONS)
    assert server.requests[-1].headers["cookie"] == "visit=1"
    assert by_the_batch


async def test_a_secret_goes_with_each_request_of_a_batch(tmp_path, server, listed, by_the_batch):
    await ingest(listed, tmp_path, headers={"Authorization": "Bearer key"}, **OPTIONS)
    assert {request.headers["authorization"] for request in server.requests} == {"Bearer key"}
    assert by_the_batch


async def test_max_bytes_holds_for_each_file(tmp_path, listed, by_the_batch):
    report = await ingest(listed, tmp_path, max_bytes=97, errors="continue", **OPTIONS)
    assert [type(result.error) for result in report.failed] == [SpaceError] * 2
    assert contents(tmp_path) == {name: content for name, content in FILES.items() if len(content) <= 97}
    assert by_the_batch


async def test_all_or_nothing(tmp_path, server, listed, by_the_batch):
    server.script(ODD, Fault(status=404))
    with pytest.raises(IngestError, match="404"):
        await ingest(listed, tmp_path / "set", all_or_nothing=True, **OPTIONS)
    assert by_the_batch
    assert list(tmp_path.iterdir()) == []
    report = await ingest(listed, tmp_path / "set", all_or_nothing=True, **OPTIONS)
    assert (contents(tmp_path / "set"), len(report.done)) == (FILES, len(FILES))


async def test_the_progress_adds_up(tmp_path, listed, by_the_batch):
    async with ingesting(listed, tmp_path, **OPTIONS) as run:
        await run.wait()
    assert (run.progress.files_done, run.progress.bytes_done) == (len(FILES), sum(map(len, FILES.values())))
    assert by_the_batch


@pytest.mark.parametrize(
    ("moment", "number"), [*itertools.product(["request", "write"], [9, 30, 60, 99]), ("sync", 10)]
)
async def test_a_cancellation_leaves_only_what_is_reported(tmp_path, server, listed, disk_faults, moment, number):
    loop = asyncio.get_running_loop()
    calls, runs = [], []

    def cancel_in_turn(call):
        calls.append(call)
        if len(calls) == number:
            loop.call_soon_threadsafe(task.cancel)
            return Fault(delay=math.inf) if moment == "request" else None

    async def work():
        async with session.ingesting(listed, tmp_path / "first", concurrency=4) as run:
            runs.append(run)
            await run.wait()
            await asyncio.Event().wait()

    if moment == "request":
        for name in FILES:
            server.always(name, cancel_in_turn)
    else:
        disk_faults.before(moment, cancel_in_turn)
    async with Session(engine="fast") as session:
        task = asyncio.create_task(work())
        with pytest.raises(asyncio.CancelledError):
            await task
        done = [result.source.path for result in runs[0].report.done]
        assert contents(tmp_path / "first") == {name: FILES[name] for name in done}
        assert open_files(tmp_path) == []
        await session.ingest(listed, tmp_path / "second", concurrency=4, durable=False)
    assert contents(tmp_path / "second") == FILES
    assert open_sockets(port_of(server)) == []
