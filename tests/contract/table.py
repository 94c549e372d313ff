"""The table: a row for each public async function, block and blocking twin. `Row` explains the fields.

In a row, `f` is what its name names, and `s` is the `Scene`.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, aclosing, closing
from pathlib import Path

import httpx

import cleanstop.fs
from cleanstop import (
    AdaptiveLimit,
    Bulkhead,
    Cache,
    CircuitBreaker,
    RateLimiter,
    TempManager,
    fallback,
    run_in_thread,
    timeout,
)
from cleanstop.integrations.httpx import RetryTransport, SyncRetryTransport

from .row import block, call, settled
from .scene import CONTENT, PATIENCE

INDEX = b'{"version": 2, "shards": []}'
STORED = json.loads((Path(__file__).parents[1] / "stored/7adba04.json").read_bytes())
FEW = {"concurrency": 4}
RESUMABLE = {"max_records": 1, "marker": "DONE", "if_exists": "resume"}
FETCH = """
import socket
with socket.create_connection(("127.0.0.1", {})) as server:
    server.sendall(b"GET / HTTP/1.0\\r\\n\\r\\n")
    server.makefile("rb").read()
"""
ATTEMPT = "function on_retry cleanup on_giveup"


async def drain(items, s):
    """Take every item, or just the first if the block is about to be left."""
    if s.blocking:
        for _ in items:
            s.on_arrival()
            if s.leaving:
                break
    else:
        async for _ in items:
            s.on_arrival()
            if s.leaving:
                break


async def write(file, s):
    for _ in range(s.count):
        await settled(file.write(CONTENT))
        s.on_arrival()


async def write_pages(out, s):
    for page in range(s.count):
        await settled(out.write_many([CONTENT], state=page + 1))
        s.on_arrival()


def write_in_thread(file, s):
    return file.write(CONTENT) if s.blocking else run_in_thread(file.write, CONTENT)


def fill(folder, s):
    (folder / "model.bin").write_bytes(CONTENT)


def itself(f, s):
    return f


def invoke(f, s):
    return f()


def decorate(decorator, s):
    return decorator(s.attempt)()


def generator(items, s):
    return closing(items) if s.blocking else aclosing(items)


async def attempts(policy, s):
    if s.blocking:
        for attempt in policy:
            with attempt:
                s.attempt()
    else:
        async for attempt in policy:
            with attempt:
                await s.attempt()


async def save_steps(run, s):
    for step in range(s.count):
        await settled(run.save_later(step, lambda folder: s.thread_function() or fill(folder, s)))


async def save_one(run, s):
    await settled(run.save_later(0, lambda folder: fill(folder, s)))


async def save_behind(run, s):
    async with AsyncExitStack() as stack:
        folder = stack.enter_context(run.save(0)) if s.blocking else await stack.enter_async_context(run.save(0))
        pool = stack.enter_context(ThreadPoolExecutor(1))
        run.publish_after(pool.submit(fill, folder, s))


async def use_temp_files(manager, s):
    async with AsyncExitStack() as stack:
        await write(await stack.enter_async_context(manager.file()), s)
        fill(await stack.enter_async_context(manager.directory()), s)


async def open_and_close(open, s):
    file = await open(s.file(), "rb")
    await file.close()


async def lines_of(lines, s):
    """`lines` is given its chunks already open, so closing them is the caller's job."""
    async with AsyncExitStack() as stack:
        chunks = generator(s.rows(), s)
        chunks = stack.enter_context(chunks) if s.blocking else await stack.enter_async_context(chunks)
        await drain(lines(chunks), s)


def limiter(s):
    made = RateLimiter(1e6)
    if s.place == "queue":
        made.pause(PATIENCE)
    return made


def shared_limiter(s):
    return RateLimiter(1e6, shared=s.new())


def cache(s):
    return Cache(s.new())


def transport(api, s):
    kind = SyncRetryTransport if s.blocking else RetryTransport
    inner = httpx.HTTPTransport if s.blocking else httpx.AsyncHTTPTransport
    return kind(inner(verify=False), retry=s.policy(), guards=[s.once(Bulkhead, 1, queue=0)])


async def request(send, s):
    reply = await settled(send(httpx.Request("GET", s.url())))
    try:
        await settled(reply.read() if s.blocking else reply.aread())
    finally:
        await settled(reply.close() if s.blocking else reply.aclose())


def send(transport, s):
    return request(transport.handle_request if s.blocking else transport.handle_async_request, s)


def policy(s):
    return s.policy()


def a_policy(api, s):
    return s.policy()


def a_run(api, s):
    return api.checkpoints(s.new())


def a_remote_run(api, s):
    return api.checkpoints(s.new(), remote=s.new_object(), **s.s3)


def a_stored_run(api, s):
    """An empty folder, and a bucket with steps 1 to 3."""
    prefix = s.new().name
    for key, text in STORED["bucket_checkpoints"]["objects"].items():
        s.store.objects[prefix + key] = text.encode()
    return api.checkpoints(s.new(), remote=f"s3://bucket/{prefix}run", best=("loss", "min"), **s.s3)


def a_rank(api, s):
    """If the call is to be held, the other rank never comes."""
    return api.checkpoints(s.new(), world_size=2 if s.place else 1)


def a_resumable_writer(api, s):
    return api.shard_writer(s.new() / "{}.csv", **RESUMABLE)


def an_ingest(api, s):
    return api.ingesting(s.sources(), s.new(), **FEW)


def a_session(api, s):
    return api.Session()


def download_on(session, s):
    return session.download(s.source(), s.new())


def on_session(kind, name, start, **details):
    return kind(f"Session.{name}", f"sync.Session.{name}", start, inside=a_session, **details)


def guard(name, make, at=""):
    """A guard's rows: as a block and as a decorator."""
    return [
        *block(f"{name}.__aenter__", f"{name}.__enter__", itself, of=make, at=at),
        *call(f"{name}.__call__", f"{name}.__call__", decorate, of=make, at=f"function {at}"),
    ]


def fs(name, start, **details):
    return call(f"fs.{name}", f"fs.sync.{name}", start, **details)


def file_methods(name, twin, mode, data):
    """The rows of a temp file's own methods."""
    spooled = {"inside": lambda api, s: api.temp_file(mode, spool="1MB", dir=s.temp), "at": "start"}
    return [
        *call(f"{name}.write", None, lambda f, s: f(data), **spooled),
        *call(f"{name}.writelines", None, lambda f, s: f([data] * s.count), **spooled),
        *call(f"{name}.rollover", f"{twin}.rollover", invoke, **spooled),
        *call(f"{name}.commit", f"{twin}.commit", lambda f, s: f(s.new()), **spooled | {"at": "disk"}),
        *call(None, f"{twin}.close", invoke, **spooled),
    ]


# One row a line reads as a table, which the formatter would break up.
# fmt: off
TRANSFERS = [
    *call("download", "sync.download", lambda f, s: f(s.source(), s.new()), at="server disk from_stream"),
    *call("download", "sync.download", lambda f, s: f(s.object(), s.new(), **s.s3),
          at="server", unused="headers on_event transform", label="from a bucket"),
    *call("download", "sync.download", lambda f, s: f(s.source(), s.new_object(), **s.s3),
          at="server from_stream", label="to a bucket"),
    *call("download", None, lambda f, s: f(s.url(), s.new(), cache=s.once(Cache, s.folder / "cache")),
          at="server disk", label="through a cache"),
    *call("ingest", "sync.ingest", lambda f, s: f(s.sources(), s.new(), **FEW),
          at="server disk from_stream sources", many=True),
    *call("ingest", None, lambda f, s: f(s.prefix(), s.new(), **FEW, **s.s3),
          at="server disk", unused="headers", many=True, label="from a bucket"),
    *call("ingest", None, lambda f, s: f(s.sources(), s.new_object("/"), **FEW, **s.s3),
          at="server from_stream sources", many=True, label="to a bucket"),
    *call("ingest", "sync.ingest", lambda f, s: f(s.sources(), s.new(), server_names=True, **FEW),
          at="server sources", many=True, label="with server names"),
    *call("ingest", None, lambda f, s: f(s.sources(), s.new(), delete=True, write_manifest=s.new(), **FEW),
          at="server disk", many=True, label="as a recorded mirror"),
    *block("ingesting", "sync.ingesting", lambda f, s: f(s.sources(), s.new(), **FEW),
           use=drain, at="server disk from_stream sources", many=True, background=True),
    *call("Run.wait", "sync.Run.wait", invoke, inside=an_ingest, at="start"),
    *call("Run.__aiter__", "sync.Run.__iter__", drain, inside=an_ingest, at="start"),
    *block("stream", "sync.stream", lambda f, s: f(s.source()),
           use=drain, at="server from_stream", background=True, opens_first=True),
    *call("Reply.__aiter__", "sync.Reply.__iter__", drain, inside=lambda api, s: api.stream(s.url()), at="start"),
    *block("stream", None, lambda f, s: f(s.object(), **s.s3),
           use=drain, at="server", unused="headers on_event transform", label="from a bucket"),
    *block("prefetching", "sync.prefetching", lambda f, s: f(s.sources(), budget=1000, dir=s.temp, **FEW),
           use=drain, at="server disk from_stream sources", many=True, background=True),
    *block("prefetching", None,
           lambda f, s: f(s.sources(), budget=1000, dir=s.temp, cache=s.once(Cache, s.folder / "cache"), **FEW),
           use=drain, at="server disk", background=True, label="through a cache"),
    *block("prefetching", None, lambda f, s: f(s.prefix(bytes(100)), budget=1000, dir=s.temp, **FEW, **s.s3),
           use=drain, at="server", unused="headers", background=True, label="from a bucket"),
    *call("PrefetchedFiles.__aiter__", "sync.PrefetchedFiles.__iter__", drain, at="start",
          inside=lambda api, s: api.prefetching(s.url(), budget=1000, dir=s.temp)),
    *call("upload", "sync.upload", lambda f, s: f(s.tree(), s.new_url("/"), **FEW), at="server", many=True),
    *call("upload", "sync.upload", lambda f, s: f(s.tree(), s.new_object("/"), marker="DONE", **FEW, **s.s3),
          at="server", unused="headers", many=True, label="to a bucket"),
    *call("upload", None, lambda f, s: f(s.tree(), s.new(), **FEW),
          at="disk", unused="headers retry", many=True, label="to a folder"),
    *block("Session.__aenter__", None, lambda f, s: cleanstop.Session(), use=download_on, at="server"),
    *block(None, "sync.Session.__enter__", lambda f, s: cleanstop.sync.Session(), use=download_on, at="server"),
    *on_session(call, "download", lambda f, s: f(s.source(), s.new()), at="server disk from_stream"),
    *on_session(call, "ingest", lambda f, s: f(s.sources(), s.new(), **FEW), at="server disk sources", many=True),
    *on_session(block, "ingesting", lambda f, s: f(s.sources(), s.new(), **FEW),
                use=drain, at="server disk", many=True, background=True),
    *on_session(block, "stream", lambda f, s: f(s.source()), use=drain, at="server", background=True, opens_first=True),
    *on_session(call, "upload", lambda f, s: f(s.tree(), s.new_object("/"), **FEW, **s.s3),
                at="server", unused="headers", many=True, label="to a bucket"),
    *call(None, "read_manifest", lambda f, s: f(s.url(b"a.csv\n", ".txt")), at="server"),
    *call("hub.snapshot_download", "sync.snapshot_download", lambda f, s: f(**s.repo(), keep_partial=False, **FEW),
          at="server disk", many=True),
    *call("mds.merge_index", None, lambda f, s: f([s.url(INDEX, "/index.json")], s.tree(0)), at="server disk"),
    *call("mds.merge_index", "compat.streaming.merge_index",
          lambda f, s: f(s.prefix(INDEX, "index.json"), **FEW, **s.s3),
          at="server", unused="headers", many=True, label="in a bucket"),
    *block("Cache.open", "Cache.open", lambda f, s: f(s.url()), of=cache, at="server disk"),
    *block("CachedFile.__aenter__", "CachedFile.__enter__", lambda f, s: f.open(s.file()), of=cache),
    *call("Cache.entries", None, invoke, of=cache, at="start"),
    *call("Cache.prune", None, lambda f, s: f(max_size=0), of=cache, at="start"),
]

FILES = [
    *block("temp_file", "sync.temp_file", lambda f, s: f(dir=s.temp), use=write, many=True),
    *block("temp_dir", "sync.temp_dir", lambda f, s: f(dir=s.temp), use=fill, at="disk"),
    *block("atomic_write", "sync.atomic_write", lambda f, s: f(s.new()), use=write, at="disk", many=True),
    *block("atomic_write", "sync.atomic_write", lambda f, s: f(s.new_object(), **s.s3),
           use=write, at="commit", label="to a bucket"),
    *block("atomic_path", "sync.atomic_path", lambda f, s: f(s.new()),
           use=lambda path, s: path.write_bytes(CONTENT), at="disk"),
    *block("atomic_dir", "sync.atomic_dir", lambda f, s: f(s.new()), use=fill, at="disk"),
    *file_methods("AsyncBinaryFile", "BinaryFile", "w+b", b"row"),
    *file_methods("AsyncTextFile", "TextFile", "w+", "row"),
    *call("AsyncBinaryFile.readinto1", None, lambda f, s: f(bytearray(9)),
          inside=lambda api, s: api.temp_file(dir=s.temp), at="start"),
    *block("TempManager.__aenter__", None, lambda f, s: TempManager(s.temp), use=use_temp_files, at="disk"),
    *block("TempManager.file", None, invoke, inside=lambda api, s: TempManager(s.temp), use=write),
    *block("TempManager.directory", None, invoke, inside=lambda api, s: TempManager(s.temp), use=fill, at="disk"),
    *call("sweep", None, lambda f, s: f(s.tree()), at="start"),
    *block("shard_writer", "sync.shard_writer", lambda f, s: f(s.new() / "{}.csv", max_records=1, marker="DONE"),
           use=write, at="disk", many=True),
    *block("shard_writer", "sync.shard_writer", lambda f, s: f(s.new_object() + "/{}.csv", max_records=1, **s.s3),
           use=write, at="commit", many=True, label="to a bucket"),
    *call("ShardWriter.write", "sync.ShardWriter.write", lambda f, s: f(CONTENT),
          inside=lambda api, s: api.shard_writer(s.new() / "{}.csv"), at="disk"),
    *block("shard_writer", "sync.shard_writer", lambda f, s: f(s.new() / "{}.csv", **RESUMABLE),
           use=write_pages, at="disk", many=True, label="resumable"),
    *block("shard_writer", "sync.shard_writer", lambda f, s: f(s.new_object() + "/{}.csv", **RESUMABLE, **s.s3),
           use=write_pages, at="server", many=True, label="resumable in a bucket"),
    *call("ShardWriter.write_many", "sync.ShardWriter.write_many", lambda f, s: f([CONTENT] * 2, state=1),
          inside=a_resumable_writer, at="disk"),
    *block("ShardWriter.shard", "sync.ShardWriter.shard", lambda f, s: f(state=1),
           inside=a_resumable_writer, use=write_in_thread, at="disk"),
    *call("lines", "lines", lines_of, at="function", many=True),

    *block("fs.open", "fs.sync.open", lambda f, s: f(s.new(), "wb"), use=write),
    *block("fs.Opening.__aenter__", None, lambda f, s: f(s.file(), "rb"), of=lambda s: cleanstop.fs.open),
    *call("fs.Opening.__await__", None, open_and_close, of=lambda s: cleanstop.fs.open, at="start"),
    *fs("copy", lambda f, s: f(s.file(), s.new()), at="disk"),
    *fs("move", lambda f, s: f(s.file(), s.new()), at="disk"),
    *fs("rename", lambda f, s: f(s.file(), s.new()), at="disk"),
    *fs("replace", lambda f, s: f(s.file(), s.file()), at="disk"),
    *fs("remove", lambda f, s: f(s.file()), at="start"),
    *fs("remove", lambda f, s: f(s.object(), **s.s3), at="server", label="in a bucket"),
    *fs("rmdir", lambda f, s: f(s.tree(0)), at="disk"),
    *fs("rmtree", lambda f, s: f(s.tree()), at="disk", many=True),
    *fs("rmtree", lambda f, s: f(s.prefix(), **s.s3), at="server", many=True, label="in a bucket"),
    *fs("makedirs", lambda f, s: f(s.new() / "below"), at="start"),
    *fs("listdir", lambda f, s: f(s.tree()), at="start"),
    *fs("listdir", lambda f, s: f(s.prefix(), **s.s3), at="server", label="in a bucket"),
    *fs("exists", lambda f, s: f(s.file()), at="start"),
    *fs("exists", lambda f, s: f(s.object(), **s.s3), at="server", label="in a bucket"),
    *fs("stat", lambda f, s: f(s.file()), at="start"),
    *fs("stat", lambda f, s: f(s.object(), **s.s3), at="server", label="in a bucket"),
    *fs("wait_for_file", lambda f, s: f(s.awaited_file(), timeout=PATIENCE), at="queue"),
    *call(None, "compat.streaming.wait_for_file_to_exist", lambda f, s: f(s.awaited_file(), 0.001, PATIENCE, "late"),
          at="queue"),
]

CHECKPOINTS = [
    *block("checkpoints", "sync.checkpoints", lambda f, s: f(s.new()),
           use=save_steps, at="disk thread", unused="retry", many=True),
    *block("checkpoints", "sync.checkpoints", lambda f, s: f(s.new(), remote=s.new_object(), **s.s3),
           use=save_one, at="server", label="to a bucket"),
    *block("checkpoints", "sync.checkpoints", lambda f, s: f(s.new()),
           use=save_behind, at="disk", unused="retry", label="with publish_after"),
    *block("CheckpointRun.save", "sync.CheckpointRun.save", lambda f, s: f(1), inside=a_run, use=fill, at="disk"),
    *call("CheckpointRun.save_later", "sync.CheckpointRun.save_later", lambda f, s: f(1, lambda to: fill(to, s)),
          inside=a_run, at="disk"),
    *call("CheckpointRun.latest", "sync.CheckpointRun.latest", invoke, inside=a_remote_run, at="server"),
    *call("CheckpointRun.list", "sync.CheckpointRun.list", invoke, inside=a_stored_run, at="server"),
    *call("CheckpointRun.get", "sync.CheckpointRun.get", lambda f, s: f(2), inside=a_stored_run, at="server disk"),
    *call("CheckpointRun.best", "sync.CheckpointRun.best", invoke, inside=a_stored_run, at="server disk"),
    *call("CheckpointRun.rollback", "sync.CheckpointRun.rollback", lambda f, s: f(2),
          inside=a_stored_run, at="server disk"),
    *call("CheckpointRun.should_stop", "sync.CheckpointRun.should_stop", invoke, inside=a_rank, at="queue"),
]

BULK = [
    *block("concurrently", "sync.concurrently", lambda f, s: f(s.async_function, s.items(), limit=4),
           use=drain, at="function items", many=True, background=True),
    *block("concurrently", "sync.concurrently", lambda f, s: f(s.thread_function, s.items(), limit=4),
           use=drain, at="thread", many=True, background=True, label="in threads"),
    *call("run_in_thread", None, lambda f, s: f(s.thread_function), at="thread"),
    *call("run_in_process", "sync.run_in_process", lambda f, s: f(exec, FETCH.format(s.store.server_port), {}),
          at="server", slow=True),
]

POLICIES = [
    *call("retrying", "retrying", lambda f, s: f(s.function, timeout=60)(), at="function"),
    *call("retrying", None, lambda f, s: f(s.function, attempt_timeout=60)(), at="function", label="attempt_timeout"),
    *call("retrying", "retrying",
          lambda f, s: f(s.failing_function if s.place else s.function, attempts=2, wait=PATIENCE)(),
          at="queue", heeds_deadlines=True, label="waiting"),
    *call("RetryPolicy.__call__", None, decorate, of=policy, at=ATTEMPT),
    *call(None, "RetryPolicy.__call__", decorate, of=policy, at="function"),
    *call("RetryPolicy.call", None, lambda f, s: f(s.attempt), of=policy, at=ATTEMPT),
    *block("RetryPolicy.__aenter__", "RetryPolicy.__enter__", itself, of=policy, use=lambda f, s: f(s.function)),
    *block("RetryPolicy.iterate", None, lambda f, s: f(s.rows), of=policy, use=drain, at="function", many=True),
    *block("RetryPolicy.iterate", None, lambda f, s: f(s.rows, start="first", cursor=len),
           of=policy, use=drain, at="function", many=True, label="by a cursor"),
    *call("RetryBlock.__call__", None, lambda f, s: f(s.attempt), inside=a_policy, at=ATTEMPT),
    *call("RetryBlock.__aiter__", None, attempts, inside=a_policy, at=ATTEMPT),
    *call(None, "SyncRetryBlock.__call__", lambda f, s: f(s.function), inside=a_policy, at="function"),
    *call("Attempt.__enter__", None, attempts, inside=a_policy, at="function"),
    *call(None, "SyncRetryBlock.__iter__", attempts, inside=a_policy, at="function"),
    *call("compat.ray.call_with_retry", "compat.ray.call_with_retry", lambda f, s: f(s.function, "work"),
          at="function"),
    *call("compat.ray.retry", "compat.ray.retry", lambda f, s: decorate(f("work"), s), at="function"),
    *block("compat.ray.iterate_with_retry", "compat.ray.iterate_with_retry",
           lambda f, s: generator(f(s.rows, "read"), s), use=drain, at="function", many=True),
    *call("compat.streaming.retry", "compat.streaming.retry", lambda f, s: decorate(f(), s), at="function"),
    *call("compat.streaming.retry", None, lambda f, s: f(clean_up_fn=s.hook("cleanup"))(s.attempt)(),
          at="cleanup", label="clean_up_fn"),
]

GUARDS = [
    *guard("AdaptiveLimit", lambda s: AdaptiveLimit(1, queue=0)),
    *guard("Bulkhead", lambda s: Bulkhead(1, queue=0)),
    *guard("CircuitBreaker", lambda s: CircuitBreaker()),
    *guard("RateLimiter", limiter, at="queue"),
    *call("RateLimiter.acquire", "RateLimiter.acquire_sync", invoke, of=limiter, at="queue"),
    *call("RateLimiter.try_acquire_async", "RateLimiter.try_acquire", invoke, of=shared_limiter, at="start"),
    *block("timeout", None, lambda f, s: f(60)),
    *block("Timeout.__aenter__", None, itself, of=lambda s: timeout(60)),
    *call("Timeout.__call__", None, decorate, of=lambda s: timeout(60), at="function"),
    *call("hedge", None, lambda f, s: decorate(f(60), s), at="function"),
    *call("fallback", None, lambda f, s: f(s.function)(s.failing_function)(), at="function"),
    *call("Fallback.__call__", "Fallback.__call__", decorate, of=lambda s: fallback(repr), at="function"),
    *call("integrations.httpx.RetryTransport.handle_async_request",
          "integrations.httpx.SyncRetryTransport.handle_request", request, inside=transport, at="start"),
    *block("integrations.httpx.RetryTransport.__aenter__", None, lambda f, s: transport(None, s),
           use=send, at="server on_retry cleanup on_giveup"),
    *block(None, "integrations.httpx.SyncRetryTransport.__enter__", lambda f, s: transport(None, s), use=send),
    *call("integrations.httpx.RetryTransport.aclose", "integrations.httpx.SyncRetryTransport.close", invoke,
          inside=transport, at="start"),
]
# fmt: on

ROWS = [*TRANSFERS, *FILES, *CHECKPOINTS, *BULK, *POLICIES, *GUARDS]

# What needs a test bed, and the test there that stops it or makes it fail.
IN_A_TEST_BED = {
    "integrations.ray.ingest": "ray/test_ray.py::test_a_cancelled_driver_returns_once_no_partial_file_is_left",
    "integrations.ray_train.checkpoint_upload_fn": (
        "ray/test_train.py::test_two_workers_merge_their_files_into_one_checkpoint"
    ),
    "integrations.lightning.CheckpointIO": (
        "torch/test_lightning.py::test_a_failed_save_is_raised_and_keeps_the_old_checkpoint"
    ),
    "integrations.torch.CheckpointWriter": (
        "torch/test_distributed_checkpoint.py::test_if_one_rank_fails_the_folder_is_as_it_was"
    ),
    "integrations.torch.CheckpointReader": (
        "torch/test_distributed_checkpoint.py::test_damage_is_noticed_before_any_rank_changes_its_state"
    ),
}

# Plain functions that neither wait nor hold anything, so that there is nothing to cancel. The last two only refuse.
NEVER_WAIT = """
    check_cancelled file_locked keyed throttled time_left transient Backoff.__call__ Source.from_stream StopEvent.is_set
    AdaptiveLimit.statistics Bulkhead.statistics CircuitBreaker.statistics RateLimiter.statistics RetryBudget.statistics
    CircuitBreaker.open CircuitBreaker.reset RateLimiter.pause RateLimiter.refund RetryPolicy.replace Keyed.__iter__
    Keyed.items AsyncBinaryFile.fileno AsyncTextFile.fileno Report.to_dict Result.to_dict
    compat.ray.format_exception compat.ray.matches_error compat.streaming.bytes_to_int compat.streaming.get_list_arg
    compat.streaming.get_import_exception_message compat.streaming.number_abbrev_to_int
    compat.streaming.clean_stale_shared_memory
    integrations.fsspec.install integrations.otel.instrument integrations.otel.uninstrument
    CheckpointRun.publish_after sync.CheckpointRun.publish_after integrations.torch.worker_init_fn
    RetryPolicy.__aiter__ Timeout.__enter__
""".split()  # noqa: SIM905
