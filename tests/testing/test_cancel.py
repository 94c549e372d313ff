import asyncio
import gc
import itertools
import os
import socket
import threading
import time

import anyio
import pytest
import support
from blockbuster import BlockingError
from support import LOOPS, on_every_loop, on_virtual_clock

import cleanstop
from cleanstop.testing import cancel_everywhere

ASYNCIO = ("asyncio", "uvloop", "eager")


def nothing():
    pass


async def three_steps():
    for _ in range(3):
        await anyio.sleep(0.001)


async def swallow():
    try:
        await anyio.sleep(0.005)
    except (anyio.get_cancelled_exc_class(), KeyboardInterrupt):
        return


@on_every_loop
async def test_every_way_reaches_every_point(loop_name):
    stopped_at = []

    async def fn():
        for point in range(4):
            try:
                await anyio.lowlevel.checkpoint()
            except anyio.get_cancelled_exc_class():
                stopped_at.append(point)
                raise

    assert await cancel_everywhere(fn, nothing) == len(stopped_at)
    passes = 1 + sum(later < earlier for earlier, later in itertools.pairwise(stopped_at))
    assert passes == (1 if loop_name == "trio" else 5)
    assert all(stopped_at.count(point) >= passes for point in range(4))


@on_every_loop
async def test_points_in_child_tasks_count():
    stopped_at = set()

    async def child():
        for point in range(10):
            try:
                await anyio.lowlevel.checkpoint()
            except anyio.get_cancelled_exc_class():
                stopped_at.add(point)
                raise

    async def fn():
        async with anyio.create_task_group() as group:
            group.start_soon(child)

    await cancel_everywhere(fn, nothing)
    assert stopped_at == set(range(10))


@on_every_loop(*ASYNCIO)
async def test_a_writer_that_outlives_the_call_is_caught(tmp_path):
    release, opened = threading.Event(), threading.Event()

    def write():
        with open(tmp_path / "partial", "wb"):
            opened.set()
            release.wait()

    async def fn():
        writer = asyncio.ensure_future(asyncio.to_thread(write))
        try:
            await writer
        finally:
            writer.cancel()

    def check():
        if opened.wait(0.01):
            assert not support.open_files(tmp_path)

    try:
        with pytest.raises(AssertionError, match=r"Cancelled by task\.cancel\(\) at point \d+"):
            await cancel_everywhere(fn, check)
    finally:
        release.set()


@on_every_loop(*ASYNCIO)
async def test_clean_up_under_an_anyio_shield_falls_to_the_repeated_cancel():
    held = []

    async def fn():
        held.append("file")
        try:
            await anyio.lowlevel.checkpoint()
        except asyncio.CancelledError:
            with anyio.CancelScope(shield=True):
                await anyio.lowlevel.checkpoint()
            held.pop()
            raise
        held.pop()

    def check():
        assert not held

    with pytest.raises(AssertionError, match="again and again"):
        await cancel_everywhere(fn, check)


@on_every_loop
async def test_a_swallowed_cancellation_is_caught():
    with pytest.raises(AssertionError, match="swallowed"):
        await cancel_everywhere(swallow, nothing)
    with pytest.raises(AssertionError, match="swallowed"):
        await support.cancel_at_random(swallow, nothing, trials=50)


@on_every_loop
async def test_an_async_check_runs_to_its_end_with_the_collector_off():
    collecting = []

    async def check():
        await anyio.sleep(0.001)
        collecting.append(gc.isenabled())

    assert await cancel_everywhere(three_steps, check) == collecting.count(False) > 0
    assert gc.isenabled()


@on_every_loop
async def test_the_calls_own_error_comes_through():
    async def fn():
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        await cancel_everywhere(fn, nothing)


@on_every_loop
async def test_random_instants_cancel_a_sound_call():
    assert await support.cancel_at_random(three_steps, nothing, trials=30) > 0


@pytest.mark.parametrize("loop_name", LOOPS)
def test_ctrl_c_interrupts_a_sound_call_and_catches_a_deaf_one(loop_name):
    assert support.ctrl_c_everywhere(three_steps, nothing, loop_name) >= 3
    assert support.ctrl_c_at_random(three_steps, nothing, loop_name, trials=20) > 0
    with pytest.raises(AssertionError, match="swallowed"):
        support.ctrl_c_everywhere(swallow, nothing, loop_name)


@on_virtual_clock
async def test_the_virtual_clock_jumps():
    start = anyio.current_time()
    await anyio.sleep(10**6)
    assert anyio.current_time() - start == pytest.approx(10**6)


@pytest.mark.parametrize("proc", sorted({support.leaks._HAS_PROC, False}))
def test_leak_checks_see_files_and_client_sockets(tmp_path, monkeypatch, proc):
    monkeypatch.setattr(support.leaks, "_HAS_PROC", proc)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        with socket.create_connection(("127.0.0.1", port)), server.accept()[0], open(tmp_path / "a", "wb"):
            assert len(support.open_sockets(port)) == len(support.open_files(tmp_path)) == 1
        assert support.open_sockets(port) == support.open_files(tmp_path) == []


async def test_a_later_write_is_seen(tmp_path):
    asyncio.get_running_loop().call_soon((tmp_path / "late").touch)
    with pytest.raises(AssertionError, match="late"):
        await support.assert_no_later_write(tmp_path)


async def test_only_the_library_is_forbidden_to_block():
    library = os.path.join(os.path.dirname(cleanstop.__file__), "imaginary.py")
    call = eval(compile("lambda fn: fn(0.001)", library, "eval"))
    call(lambda seconds: time.sleep(seconds))
    with pytest.raises(BlockingError):
        call(time.sleep)


def test_the_small_disk_fills_up(small_disk):
    with pytest.raises(OSError, match="No space"):
        (small_disk(2**20) / "big").write_bytes(bytes(2**21))
