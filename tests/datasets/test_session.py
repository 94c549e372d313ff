"""What the calls of a session share, what they do not, and how it ends."""

import asyncio
import contextvars
import gc
import inspect
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import anyio
import httpx
import pytest
from support.ingestion import QUICK, contents, noise
from support.loops import on_every_loop, on_virtual_clock

import cleanstop
from cleanstop import Cache, Session, Source, SourceError, retrying, run_in_thread, sync
from cleanstop.testing import Fault, FlakyServer

DATA = noise(5000)
ONCE = QUICK.replace(attempts=1)
METHODS = ["download", "ingest", "ingesting", "stream", "upload"]


@pytest.fixture
def url(server):
    server.put("a", DATA)
    return server.url("a")


@pytest.fixture
def stalling(server):
    server.put("slow", DATA)
    server.always("slow", Fault(stall_after=100))
    return server.url("slow")


async def happened(event):
    assert await run_in_thread(event.wait, 10)


async def read(block):
    async with block as chunks:
        return b"".join([chunk async for chunk in chunks])


@pytest.mark.parametrize("api", [cleanstop, sync])
@pytest.mark.parametrize("name", METHODS)
def test_a_method_has_the_signature_of_its_function(api, name):
    assert inspect.signature(getattr(api.Session(), name)) == inspect.signature(getattr(api, name))


async def test_all_calls_go_over_one_connection_which_ends_with_the_block(server, url, engine, tmp_path):
    open_at_request = []
    server.always("a", lambda request: open_at_request.append(server.connections))
    async with Session(engine=engine) as session:
        await session.download(url, tmp_path / "one")
        await session.ingest(url, tmp_path)
        async with session.ingesting(Source(url, "two"), tmp_path) as run:
            await run.wait()
        assert await read(session.stream(url)) == DATA
        assert not server.idle.is_set()
    await happened(server.idle)
    assert open_at_request == [1] * 4
    assert contents(tmp_path) == dict.fromkeys(["a", "one", "two"], DATA)


async def test_a_call_with_another_engine_or_client_leaves_the_sessions_connection_alone(server, url):
    async with Session(engine="fast") as session, httpx.AsyncClient(headers={"x-own": "1"}) as client:
        await read(session.stream(url))
        await read(session.stream(url, engine="httpx"))
        await read(session.stream(url, client=client))
        await read(session.stream(url))
    assert ["x-own" in request.headers for request in server.requests] == [False, False, True, False]
    await happened(server.idle)


@pytest.mark.parametrize("ours", [{"X-A": "session", "X-B": "session"}, lambda: {"x-a": "session", "x-b": "session"}])
async def test_headers_are_merged_and_no_call_leaves_its_own_or_a_cookie_behind(server, url, engine, ours):
    server.script("a", Fault(headers={"set-cookie": "user=1"}))
    async with Session(headers=ours, engine=engine) as session:
        await read(session.stream(url, headers={"x-B": "call", "x-c": "call"}))
        await read(session.stream(url))
    sent = [[request.headers.get(name) for name in ("x-a", "x-b", "x-c", "cookie")] for request in server.requests]
    assert sent == [["session", "call", "call", None], ["session", "session", None, None]]


async def test_the_sessions_policy_is_a_default(server, url, tmp_path):
    server.script("a", Fault(status=500), Fault(status=500))
    async with Session(retry=ONCE) as session:
        with pytest.raises(SourceError, match="1 attempt"):
            await session.download(url, tmp_path / "a")
        assert (await session.download(url, tmp_path / "a", retry=QUICK)).attempts == 2


async def test_the_cache_serves_later_calls_and_stands_in_for_a_host_that_has_gone(tmp_path):
    async with Session(cache=Cache(tmp_path / "cache"), retry=ONCE) as session:
        async with FlakyServer({"a": DATA}) as server:
            url = server.url("a")
            await session.download(url, tmp_path / "one")
        result = await session.download(url, tmp_path / "two")
    assert result.path.read_bytes() == DATA
    assert "cannot be reached" in result.notes[0]


@on_virtual_clock("asyncio")
async def test_max_rate_is_for_all_calls_together_and_none_can_raise_it():
    async def chunks(offset):
        for _ in range(50):
            yield bytes(100)

    began = anyio.current_time()
    async with Session(max_rate=1000) as session:
        await asyncio.gather(*(read(session.stream(Source.from_stream(chunks, "f"), max_rate=10**6)) for _ in "ab"))
    assert anyio.current_time() - began == pytest.approx(10, abs=0.5)


async def test_a_wait_that_a_host_announced_holds_for_later_calls_whose_policy_allows_it(server, url):
    server.script("a", Fault(status=429, headers={"retry-after": "50"}))
    async with Session(retry=ONCE) as session:
        with pytest.raises(SourceError):
            await read(session.stream(url))
        with anyio.move_on_after(0.1):
            await read(session.stream(url))
        for impatient in (ONCE.replace(timeout=10), ONCE.replace(give_up_after=10)):
            with pytest.raises(SourceError, match="told us to wait") as raised:
                await read(session.stream(url, retry=impatient))
            assert raised.value.status == 429
            assert 10 < int(raised.value.headers["retry-after"]) <= 50
        assert len(server.requests) == 1
        assert await read(session.stream(url, retry=ONCE.replace(max_retry_after=1))) == DATA


async def test_an_open_stream_keeps_no_call_from_a_host_that_takes_one_at_a_time(server, url, stalling):
    server.script("a", *[Fault(status=429)] * 3)
    async with Session(retry=ONCE) as session:
        for _ in range(3):
            with pytest.raises(SourceError):
                await read(session.stream(url))
        with anyio.fail_after(10):
            async with session.stream(stalling), session.stream(stalling), session.stream(stalling) as chunks:
                await anext(chunks)
                assert await read(session.stream(url)) == DATA


async def test_cancelling_one_call_disturbs_no_other(server, stalling, engine, tmp_path):
    async with Session(engine=engine) as session:
        tasks = [asyncio.create_task(session.download(stalling, tmp_path / name)) for name in "abc"]
        while len(server.requests) < 3:
            await asyncio.sleep(0.005)
        tasks[0].cancel()
        await asyncio.wait(tasks[:1])
        while not all(task.done() for task in tasks):
            server.release()
            await asyncio.sleep(0.005)
        assert [task.result().attempts for task in tasks[1:]] == [1, 1]
    assert contents(tmp_path) == {"b": DATA, "c": DATA}


@on_every_loop
@pytest.mark.parametrize("name", METHODS)
async def test_leaving_the_block_ends_the_calls_of_other_tasks_and_waits_for_them(server, stalling, tmp_path, name):
    (tmp_path / "file").write_bytes(DATA)
    server.always("up", Fault(delay=float("inf")))
    out = tmp_path / "out"
    raised = []

    async def use(session):
        with pytest.raises(RuntimeError, match="session's block has ended") as caught:
            if name == "stream":
                await read(session.stream(stalling))
            elif name == "ingesting":
                async with session.ingesting(stalling, out) as run:
                    await run.wait()
            elif name == "upload":
                await session.upload(tmp_path / "file", server.url("up"))
            else:
                await getattr(session, name)(stalling, out / "f")
        raised.append(caught.value)

    async with anyio.create_task_group() as group:
        async with Session() as session:
            group.start_soon(use, session)
            await happened(server.stalled)
            if name == "upload":  # a reply that may confirm the file is waited for
                threading.Timer(0.05, server.release).start()
        assert not out.exists()
    assert len(raised) == 1
    await happened(server.idle)


@pytest.mark.parametrize("turns", range(6))
async def test_a_call_that_has_hardly_begun_is_ended_too(server, stalling, engine, tmp_path, turns):
    async with Session(engine=engine) as session:
        calls = [session.download(stalling, tmp_path / "out/f"), read(session.stream(stalling))]
        ended = asyncio.gather(*calls, return_exceptions=True)
        for _ in range(turns):
            await asyncio.sleep(0)
    assert [(type(error), "block has ended" in str(error)) for error in await ended] == [(RuntimeError, True)] * 2
    assert not os.listdir(tmp_path)
    await happened(server.idle)


@on_every_loop
async def test_use_in_the_wrong_place_is_an_error(server, url, tmp_path):
    session = Session()
    with pytest.raises(RuntimeError, match="not open yet"):
        await session.download(url, tmp_path / "a")
    async with session:
        with pytest.raises(RuntimeError, match="only on the event loop that opened it"):
            await run_in_thread(lambda: asyncio.run(session.download(url, tmp_path / "a")))
        with pytest.raises(TypeError, match=r"Session\.download\(\) got an unexpected keyword argument 'network'"):
            await session.download(url, tmp_path / "a", network=None)
        late = session.stream(url)
    with pytest.raises(RuntimeError, match="block has ended"):
        await read(late)
    with pytest.raises(RuntimeError, match="block has ended"):
        await session.ingest(url, tmp_path)
    with pytest.raises(RuntimeError, match="only once"):
        await session.__aenter__()
    assert not server.requests and not os.listdir(tmp_path)


@pytest.mark.parametrize("api", [cleanstop, sync])
@pytest.mark.parametrize("wrong", [{"max_rate": "fast"}, {"retry": 3}, {"cache": 1}, {"headers": {"a b": "c"}}])
def test_a_wrong_setting_is_refused_at_once(api, wrong):
    with pytest.raises((TypeError, ValueError), match=next(iter(wrong))):
        api.Session(**wrong)


def in_fork(fn):
    """The text of the RuntimeError that `fn` raises in a forked child."""
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            fn()
        except RuntimeError as error:
            os.write(writing, str(error).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        text = pipe.read()
    os.waitpid(pid, 0)
    return text


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_is_refused_and_the_parent_goes_on(url, tmp_path):
    with asyncio.Runner() as runner, sync.Session() as blocking:
        session = runner.run(Session().__aenter__())
        try:
            assert "forked process" in in_fork(lambda: session.stream(url))
            assert "forked process" in in_fork(lambda: blocking.download(url, tmp_path / "a"))
            assert runner.run(session.download(url, tmp_path / "b")).status == "done"
            assert blocking.download(url, tmp_path / "a").status == "done"
        finally:
            runner.run(session.__aexit__(None, None, None))


def test_any_thread_may_call_a_blocking_session_and_keeps_its_context(server, url, tmp_path):
    user = contextvars.ContextVar("user")

    def fetch(name):
        user.set(name)
        session.download(url, tmp_path / name)
        with session.stream(url) as chunks:
            return b"".join(chunks)

    with sync.Session(headers=lambda: {"x-user": user.get()}) as session, ThreadPoolExecutor(4) as threads:
        assert list(threads.map(fetch, "abcdefgh")) == [DATA] * 8
    assert contents(tmp_path) == dict.fromkeys("abcdefgh", DATA)
    assert sorted(request.headers["x-user"] for request in server.requests) == sorted("abcdefgh" * 2)
    assert server.idle.wait(10)


def test_a_blocking_call_inherits_the_policy_of_the_block_around_it(server, url, tmp_path):
    server.script("a", Fault(status=500))
    with sync.Session() as session, pytest.raises(SourceError, match="1 attempt"), retrying(attempts=1):
        session.download(url, tmp_path / "a")


def test_leaving_a_blocking_session_ends_the_calls_of_other_threads(server, stalling, tmp_path):
    reading, left = threading.Barrier(3), threading.Event()

    def stream(then):
        with session.stream(stalling) as chunks:
            next(chunks)
            reading.wait(10)
            left.wait(10)
            then(chunks)

    session = sync.Session()
    with pytest.raises(RuntimeError, match="not open yet"):
        session.stream(stalling)
    with ThreadPoolExecutor(3) as threads:
        with session:
            download = threads.submit(session.download, stalling, tmp_path / "out/f")
            assert server.stalled.wait(10)
            reads_on, fails = threads.submit(stream, list), threads.submit(stream, lambda _: {}["own"])
            reading.wait(10)
        assert not os.listdir(tmp_path)
        left.set()
    for ended in (download.result, reads_on.result, lambda: session.download(stalling, tmp_path / "f")):
        with pytest.raises(RuntimeError, match="block has ended"):
            ended()
    assert isinstance(fails.exception(), KeyError)
    assert server.idle.wait(10)


async def test_the_hosts_used_longest_ago_are_forgotten_but_none_that_is_in_use(engine, sizes):
    sizes(hosts=2)

    async def is_held_off(server):
        with anyio.move_on_after(0.3) as waited:
            await read(session.stream(server.url("a")))
        return waited.cancelled_caught

    with ExitStack() as stack:
        busy, idle, *others = [stack.enter_context(FlakyServer({"a": DATA})) for _ in range(5)]
        busy.script("a", Fault(stall_after=100, headers={"ratelimit-remaining": "0", "ratelimit-reset": "50"}))
        idle.script("a", Fault(headers={"ratelimit-remaining": "0", "ratelimit-reset": "50"}))
        async with Session(engine=engine, retry=ONCE) as session, session.stream(busy.url("a")):
            assert await read(session.stream(idle.url("a"))) == DATA
            for other in others:
                assert await read(session.stream(other.url("a").replace("127.0.0.1", "localhost"))) == DATA
            assert await is_held_off(busy)
            gc.collect()  # an ended call's cycles may still hold that host
            with anyio.fail_after(20):
                assert await read(session.stream(idle.url("a"))) == DATA
    assert (len(busy.requests), len(idle.requests)) == (1, 2)


async def test_a_bucket_logs_in_once_and_a_failed_login_is_not_for_good(server, tmp_path, sizes):
    sizes(login_pause=0)
    server.put("bucket/a", DATA)
    logins = []

    def provide():
        logins.append(1)
        if len(logins) == 1:
            raise ValueError("not logged in yet")
        return {"access_key_id": "key", "secret_access_key": "secret"}

    options = {"endpoint": server.url(), "region": "us-east-1", "credential_provider": provide}
    async with Session(store_options=options, cache=Cache(tmp_path / "cache")) as session:
        with pytest.raises(SourceError, match="not logged in yet"):
            await read(session.stream("s3://bucket/a"))
        assert await read(session.stream("s3://bucket/a")) == DATA
        await session.download("s3://bucket/a", "s3://bucket/b", if_exists="overwrite")  # which no cache serves
    assert server.files["bucket/b"] == DATA
    assert len(logins) == 2
