"""`atomic_write` to a store in memory that fails on cue."""

import threading

import anyio
import pytest
from support.cloud_memory import HANG, LOSE, memory_store
from support.ingestion import noise
from support.loops import on_every_loop

from cleanstop import SourceError, atomic_write, sync
from cleanstop.testing import instant_retries

PART, CHUNK = 1000, 100
DATA = noise(6 * PART + 1)
every_store = pytest.mark.parametrize("scheme", ["s3", "gs", "az"])


@pytest.fixture
def store(sizes):
    sizes(part=PART // 2, parts_in_flight=3 * PART, object_chunk=CHUNK)
    with memory_store() as store:
        yield store


async def write(store, scheme, content=DATA, **more):
    with instant_retries():
        async with atomic_write(f"{scheme}://box/a", store_options=store.options(scheme), **more) as f:
            await f.write(content)
    assert f.committed


@on_every_loop("asyncio", "trio")
@every_store
async def test_a_failed_part_is_sent_again_alone(store, scheme):
    store.faults["part"] += [None, 503, LOSE, None, 500]
    await write(store, scheme)
    assert (store.objects["a"][0], len(store.seen["part"]), store.begun) == (DATA, 7 + 3, {})


@every_store
def test_the_blocking_file_retries_with_the_bytes_that_it_was_given(store, scheme):
    store.faults["part"] += [503, LOSE]
    buffer = bytearray()
    with instant_retries(), sync.atomic_write(f"{scheme}://box/a", store_options=store.options(scheme)) as f:
        for start in range(0, len(DATA), 250):
            buffer[:] = DATA[start : start + 250]
            f.write(buffer)
    assert (store.objects["a"][0], len(store.seen["part"])) == (DATA, 7 + 2)


@every_store
@pytest.mark.parametrize("overwrite", [True, False])
async def test_a_lost_reply_to_a_small_write_is_no_failure(store, scheme, overwrite):
    store.faults["put"] += [LOSE]
    await write(store, scheme, b"small", overwrite=overwrite)
    assert store.objects["a"][0] == b"small"


@pytest.mark.parametrize(
    ("scheme", "overwrite"), [("s3", True), ("s3", False), ("gs", True), ("az", True), ("az", False)]
)
async def test_a_lost_reply_to_the_last_request_is_no_failure(store, scheme, overwrite):
    store.faults["complete"] += [LOSE]
    await write(store, scheme, overwrite=overwrite)
    assert (store.objects["a"][0], len(store.seen["part"]), store.begun) == (DATA, 7, {})


@every_store
async def test_an_earlier_write_is_not_taken_for_this_one(store, scheme):
    await write(store, scheme)
    store.faults["complete"] += [404]
    with pytest.raises(SourceError):
        await write(store, scheme, DATA[::-1])
    assert (store.objects["a"][0], store.begun) == (DATA, {})


@every_store
async def test_an_object_that_appears_meanwhile_is_not_overwritten(store, scheme):
    with pytest.raises(FileExistsError):
        async with atomic_write(f"{scheme}://box/a", overwrite=False, store_options=store.options(scheme)) as f:
            await f.write(b"ours")
            await write(store, scheme, b"theirs")
    assert (f.committed, store.objects["a"][0]) == (False, b"theirs")


async def test_gcs_refuses_a_large_write_that_it_could_not_keep_from_overwriting(store):
    await write(store, "gs", DATA[:PART], overwrite=False)
    assert store.objects.pop("a")[0] == DATA[:PART]
    with pytest.raises(SourceError, match="GCS cannot be told not to overwrite"):
        await write(store, "gs", DATA[: PART + 1], overwrite=False)
    assert store.objects == store.begun == {}


@on_every_loop("asyncio", "trio")
async def test_a_writer_waits_for_a_slow_store_and_a_cancellation_leaves_nothing(store):
    store.faults["part"] += [HANG] * 3
    async with anyio.create_task_group() as group:

        async def fill(task_status):
            async with atomic_write("s3://box/a", store_options=store.options("s3")) as f:
                task_status.started(f)
                await f.write(DATA * 10)

        f = await group.start(fill)
        with anyio.fail_after(30):
            while len(store.seen["part"]) < 3:
                await anyio.sleep(0.005)
        await anyio.wait_all_tasks_blocked()
        taken = await f.tell()
        group.cancel_scope.cancel()
    assert 3 * PART <= taken <= 3 * PART + 4 * CHUNK
    assert (f.committed, store.objects, store.begun) == (False, {}, {})


def test_the_blocking_file_is_never_far_ahead_of_the_store(store):
    ahead, act, lock = [], store.act, threading.Lock()

    def measure(kind, *request):
        with lock:
            if kind == "part":
                ahead.append(f.tell() - len(store.parts) * PART)
            return act(kind, *request)

    store.act = measure
    with sync.atomic_write("s3://box/a", store_options=store.options("s3")) as f:
        for _ in range(20 * PART // CHUNK):
            f.write(DATA[:CHUNK])
    assert len(ahead) == 20
    assert max(ahead) <= 3 * PART + 4 * CHUNK


async def test_a_stream_is_taken_no_faster_than_it_is_sent(store):
    store.faults["part"] += [HANG] * 3
    taken = 0
    with anyio.CancelScope() as scope:
        async with anyio.create_task_group() as group:

            async def stop_once_all_parts_hang():
                while len(store.seen["part"]) < 3:
                    await anyio.sleep(0.001)
                await anyio.wait_all_tasks_blocked()
                scope.cancel()

            group.start_soon(stop_once_all_parts_hang)
            async with atomic_write("s3://box/a", store_options=store.options("s3")) as f:
                while True:
                    taken += await f.write(bytes(CHUNK))
    assert 3 * PART <= taken <= 3 * PART + 5 * CHUNK
    assert store.begun == {}


async def test_a_stream_beyond_the_largest_is_refused_and_aborted(store, sizes):
    sizes(most_parts=6)
    await write(store, "s3", DATA[: 6 * PART])
    with pytest.raises(SourceError, match=r"ends at 5\.9 KiB.*max_bytes"):
        await write(store, "s3", DATA)
    assert (store.objects["a"][0], store.begun) == (DATA[: 6 * PART], {})


def test_gcs_takes_a_large_shard_that_may_replace_nothing(store):
    def write_shards(then):
        with sync.shard_writer("gs://box/{}", if_exists="error", store_options=store.options("gs")) as out:
            out.write(DATA)
            then()

    write_shards(lambda: None)
    first = store.objects.pop("0")
    assert first[0] == DATA
    with pytest.raises(FileExistsError):
        write_shards(lambda: store.objects.update({"0": (b"a rival's", {})}))
    assert store.objects["0"][0] == b"a rival's"
