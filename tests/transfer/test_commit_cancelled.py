"""A cancellation that comes while a store is sent a file, or while its answer is awaited."""

import asyncio
import threading

import anyio
import pytest
from support.cloud_memory import HANG, memory_store

from cleanstop import download, upload

WAYS = ["upload", "download", "http"]


@pytest.fixture
def store():
    with memory_store() as store:
        yield store


def start(way, store, file, **keywords):
    options = store.options("s3")
    if way == "http":
        return asyncio.create_task(upload(file, options["endpoint"] + "/b/a", **keywords))
    send = upload if way == "upload" else download
    return asyncio.create_task(send(file, "s3://b/a", store_options=options, if_exists="overwrite", **keywords))


async def note_of(task):
    with pytest.raises(asyncio.CancelledError) as caught:
        await task
    return caught.value.__notes__[-1]


@pytest.mark.parametrize("way", WAYS)
async def test_a_file_that_was_sent_whole_is_waited_for(store, tmp_path, way):
    (tmp_path / "a").write_bytes(b"a")
    arrived = threading.Event()
    answer = threading.Event()
    act = store.act

    def slowly(*request):
        arrived.set()
        answer.wait(30)
        return act(*request)

    store.act = slowly
    task = start(way, store, tmp_path / "a")
    await anyio.to_thread.run_sync(arrived.wait, 30)
    task.cancel()
    await asyncio.wait([task], timeout=0.1)
    answer.set()
    assert "Kept 1 whole file" in await note_of(task)
    assert store.objects["a"][0] == b"a"


@pytest.mark.parametrize("way", WAYS)
async def test_with_no_answer_the_file_may_be_there(store, tmp_path, sizes, way):
    sizes(answer_grace=0.05)
    (tmp_path / "a").write_bytes(b"a")
    store.faults["put"].append(HANG)
    task = start(way, store, tmp_path / "a")
    while not store.seen["put"]:
        await anyio.sleep(0.005)
    task.cancel()
    assert "1 file went out whole with no answer, and may be in" in await note_of(task)


async def test_a_file_that_is_still_going_out_is_cut_off(store, tmp_path):
    (tmp_path / "a").write_bytes(bytes(200_000))

    def cancel(event):
        if event.kind == "progress":
            task.cancel()

    task = start("http", store, tmp_path / "a", on_event=cancel, max_rate="100kB")
    assert "No file was finished" in await note_of(task)
