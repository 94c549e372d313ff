import asyncio
import gc
import random
import threading
import time
import traceback
from contextlib import nullcontext, suppress

import anyio
import httpx
import pytest
from support import on_every_loop, on_virtual_clock

from cleanstop import check_cancelled, hedge, retrying, timeout

on_asyncio = on_every_loop("asyncio", "uvloop", "eager")


async def guard(seconds, fn):
    return await timeout(seconds)(fn)()


async def guard_block(seconds, fn):
    async with timeout(seconds):
        return await fn()


async def whole_call(seconds, fn):
    return await retrying(timeout=seconds).call(fn)


async def whole_block(seconds, fn):
    async with retrying(timeout=seconds) as retry:
        return await retry(fn)


async def one_attempt(seconds, fn):
    return await retrying(attempts=1, attempt_timeout=seconds).call(fn)


async def attempt_block(seconds, fn):
    async with retrying(attempts=1, attempt_timeout=seconds) as retry:
        async for attempt in retry:
            with attempt:
                return await fn()


async def one_item(seconds, fn):
    async def items(start):
        yield await fn()

    async with retrying(attempts=1, attempt_timeout=seconds).iterate(items) as iterator:
        return await anext(iterator)


every_limit = pytest.mark.parametrize(
    "limited", [guard, guard_block, whole_call, whole_block, one_attempt, attempt_block, one_item]
)


def slow_to_clean_up(log, seconds=1):
    async def work():
        try:
            await asyncio.sleep(1000)
        finally:
            await asyncio.sleep(seconds)
            log.append("cleaned up")

    return work


@every_limit
@on_virtual_clock("asyncio")
async def test_clean_up_that_awaits_is_not_cancelled(limited):
    with pytest.raises(TimeoutError):
        await limited(1, slow_to_clean_up(log := []))
    assert (log, anyio.current_time(), asyncio.current_task().cancelling()) == (["cleaned up"], 2, 0)


@every_limit
@on_virtual_clock("asyncio")
async def test_a_body_that_runs_on_is_cancelled_again_every_5_seconds(limited):
    moments = []

    async def stubborn():
        for _ in range(2):
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(1000)
            moments.append(anyio.current_time())
        await asyncio.sleep(1000)

    with pytest.raises(TimeoutError):
        await limited(1, stubborn)
    assert [*moments, anyio.current_time()] == [1, 6, 11]
    assert asyncio.current_task().cancelling() == 0


@every_limit
@on_virtual_clock
async def test_a_shield_holds_the_cancellation_back_until_it_is_left(limited):
    async def work():
        with anyio.CancelScope(shield=True):
            await anyio.sleep(20.01)  # the virtual clock would stand still if anything spun
        await anyio.sleep(0.001)

    start = anyio.current_time()
    with pytest.raises(TimeoutError):
        await limited(1, work)
    assert anyio.current_time() - start == pytest.approx(20.01, abs=1e-4)


@every_limit
@pytest.mark.parametrize("busy", ["a queue that is never empty", "a lock that is always free"])
@on_virtual_clock("asyncio")
async def test_a_task_that_is_never_safe_to_cancel_is_cancelled_all_the_same(limited, busy):
    queue, lock, steps = asyncio.Queue(), anyio.Lock(), 0

    async def produce():
        while True:
            queue.put_nowait(1)
            await asyncio.sleep(0)

    async def work():
        nonlocal steps
        with anyio.CancelScope(shield=True):
            await anyio.sleep(2)  # the virtual clock stands still from here on
            producer = asyncio.create_task(produce())
        try:
            while steps < 10_000:
                steps += 1
                if "queue" in busy:
                    await queue.get()
                else:
                    async with lock:
                        pass
        finally:
            producer.cancel()

    with pytest.raises(TimeoutError):
        await limited(1, work)
    assert steps < 200


async def handle_a_task_groups_error():
    async def fail():
        raise KeyError

    try:
        async with asyncio.TaskGroup() as group:
            group.create_task(fail())
    except* KeyError:
        pass


@every_limit
@on_virtual_clock("asyncio")
async def test_it_is_a_time_out_also_after_a_task_group_has_left_its_mark(limited):
    async def work():
        await handle_a_task_groups_error()
        await asyncio.sleep(5)

    with pytest.raises(TimeoutError):
        await limited(1, work)


@every_limit
@pytest.mark.parametrize("through", ["await", "task", "gather"])
@on_virtual_clock("asyncio")
async def test_a_time_out_during_the_clean_up_after_a_cancellation_does_not_swallow_it(limited, through):
    async def slow_to_close():
        try:
            await asyncio.sleep(5)
        finally:
            await asyncio.sleep(5)

    async def work():
        wrap = {"await": lambda work: work, "task": asyncio.create_task, "gather": asyncio.gather}[through]
        await wrap(slow_to_close())

    task = asyncio.create_task(limited(1, work))
    await asyncio.sleep(0.5)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()


@on_every_loop("asyncio")
async def test_work_that_a_time_out_has_stopped_in_a_thread_is_not_retried():
    attempts, timed_out = [], threading.Event()

    def crunch():
        while True:
            check_cancelled()
            time.sleep(0.001)

    @retrying(attempts=5, wait=0)
    async def converts():
        attempts.append("async")
        try:
            await anyio.to_thread.run_sync(crunch)
        except asyncio.CancelledError as error:
            raise ConnectionError from error

    @retrying(attempts=5, wait=0)
    def plain():
        attempts.append("plain")
        started.set()
        timed_out.wait()
        raise ConnectionError

    with pytest.raises(ConnectionError):
        async with timeout(0.05):
            await converts()

    started = threading.Event()
    with pytest.raises(TimeoutError):
        async with timeout(0.05):
            with anyio.CancelScope(shield=True):
                thread = asyncio.create_task(asyncio.to_thread(plain))
                await asyncio.to_thread(started.wait)
            await asyncio.sleep(5)
    timed_out.set()
    with pytest.raises(ConnectionError):
        await thread
    assert attempts == ["async", "plain"]


@every_limit
@on_virtual_clock
async def test_a_shield_around_the_time_out_does_not_hold_it_back(limited):
    with anyio.CancelScope(shield=True), pytest.raises(TimeoutError):
        await limited(1, lambda: anyio.sleep(2))


@every_limit
@on_virtual_clock("asyncio")
async def test_what_arrives_just_as_time_runs_out_is_not_dropped(limited):
    loop, got = asyncio.get_running_loop(), []
    loop.call_at(1 - 1e-8, (connection := loop.create_future()).set_result, "connection")

    async def work():
        got.append(await connection)
        await asyncio.sleep(1)

    with pytest.raises(TimeoutError):
        await limited(1, work)
    assert got == ["connection"]


@every_limit
@pytest.mark.parametrize(("outer", "inner"), [(1, 1), (1, 1.5), (1.5, 1)])
@on_virtual_clock("asyncio")
async def test_a_second_time_out_does_not_cancel_the_clean_up_of_the_first(limited, outer, inner):
    log = []
    with pytest.raises(TimeoutError):
        await guard(outer, lambda: limited(inner, slow_to_clean_up(log)))
    assert log == ["cleaned up"]
    assert asyncio.current_task().cancelling() == 0


@every_limit
@on_virtual_clock("asyncio")
async def test_clean_up_can_have_time_outs_and_retries_of_its_own(limited):
    calls = []

    @retrying(attempts=2, attempt_timeout=1, wait=1)
    async def roll_back():
        calls.append(anyio.current_time())
        await asyncio.sleep(1000 if len(calls) == 1 else 0)

    async def work():
        try:
            await asyncio.sleep(1000)
        finally:
            await roll_back()

    with pytest.raises(TimeoutError):
        await limited(1, work)
    assert calls == [1, 3]


@every_limit
@pytest.mark.parametrize("moment", [0.5, 1, 1.5])
@on_virtual_clock("asyncio")
async def test_a_real_cancellation_is_never_taken_for_the_time_out(limited, moment):
    task = asyncio.create_task(limited(1, slow_to_clean_up([])))
    asyncio.get_running_loop().call_at(moment, task.cancel)
    await asyncio.wait([task])
    assert task.cancelled()


@every_limit
@pytest.mark.parametrize("return_exceptions", [False, True])
@on_virtual_clock("asyncio")
async def test_around_gather_it_is_a_timeout_error(limited, return_exceptions):
    with pytest.raises(TimeoutError):
        await limited(1, lambda: asyncio.gather(*map(asyncio.sleep, (5, 0)), return_exceptions=return_exceptions))


@pytest.mark.parametrize("form", ["call", "loop"])
@on_virtual_clock("asyncio")
async def test_an_attempt_starts_only_when_all_that_the_last_one_gathered_has_ended(form):
    log = []

    async def attempt():
        log.append("started")
        await asyncio.gather(asyncio.sleep(1000), slow_to_clean_up(log)())

    with pytest.raises(TimeoutError):
        async with retrying(attempts=2, attempt_timeout=1, wait=0) as retry:
            if form == "call":
                await retry(attempt)
            async for each in retry:
                with each:
                    await attempt()
    assert log[:3] == ["started", "cleaned up", "started"]


@every_limit
@on_virtual_clock
async def test_the_traceback_shows_the_await_that_hung(limited):
    async def waiting_for_the_database():
        await anyio.sleep(5)

    with pytest.raises(TimeoutError) as caught:
        await limited(1, waiting_for_the_database)
    assert "in waiting_for_the_database" in "".join(traceback.format_exception(caught.value))


@every_limit
@pytest.mark.parametrize("where", ["here", "in a task"])
@on_virtual_clock("asyncio")
async def test_a_nested_retry_sees_the_deadline(limited, where):
    @retrying(wait=10, on=KeyError)
    async def fail():
        raise KeyError

    with pytest.raises(KeyError):
        await limited(5, fail if where == "here" else lambda: asyncio.gather(fail()))
    assert anyio.current_time() == 0


@on_virtual_clock("asyncio")
async def test_a_task_that_outlives_a_time_out_is_not_bound_by_it():
    calls = []

    @retrying(wait=10, attempts=2)
    async def later():
        await asyncio.sleep(1)
        calls.append(1)
        raise ConnectionError

    async with timeout(5):
        task = asyncio.create_task(later())
    with pytest.raises(ConnectionError):
        await task
    assert len(calls) == 2


def abandoning(fn):
    return anyio.to_thread.run_sync(fn, abandon_on_cancel=True)


async def in_a_scope(fn):
    with anyio.CancelScope():
        await anyio.to_thread.run_sync(fn)


async def in_a_generator(fn):
    async def results():
        yield await anyio.to_thread.run_sync(fn)

    await anext(results())


@pytest.mark.parametrize(
    ("run", "check"),
    [
        (anyio.to_thread.run_sync, check_cancelled),
        (anyio.to_thread.run_sync, anyio.from_thread.check_cancelled),
        (anyio.to_thread.run_sync, lambda: anyio.from_thread.run(anyio.sleep, 30)),
        (in_a_scope, anyio.from_thread.check_cancelled),
        (in_a_generator, anyio.from_thread.check_cancelled),
        (abandoning, anyio.from_thread.check_cancelled),
        (asyncio.to_thread, check_cancelled),
    ],
)
@pytest.mark.parametrize("outer_scope", [False, True])
@on_every_loop("asyncio")
async def test_work_in_other_libraries_threads_notices_the_time_out(run, check, outer_scope):
    noticed, log = threading.Event(), []

    def work():
        try:
            for _ in range(30_000):
                check()
                time.sleep(0.001)
        except BaseException:
            noticed.set()
            raise

    async def call():
        try:
            await run(work)
        finally:
            await asyncio.sleep(0.01)
            log.append("cleaned up")

    with anyio.CancelScope() if outer_scope else nullcontext():
        with pytest.raises(TimeoutError):
            await guard(0.2, call)
        assert await anyio.to_thread.run_sync(noticed.wait, 20)
        await anyio.to_thread.run_sync(anyio.from_thread.check_cancelled)  # later threads are not affected
        await asyncio.to_thread(check_cancelled)
    assert log == ["cleaned up"]


@on_virtual_clock("asyncio")
async def test_a_hedges_losing_copy_cleans_up():
    log = []
    copies = iter([slow_to_clean_up(log), lambda: asyncio.sleep(0, "quick")])
    assert await hedge(1)(lambda: next(copies)())() == "quick"
    assert log == ["cleaned up"]


# However it is cancelled while it connects, httpx leaves that socket to the collector.
@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("shape", ["alone", "gathered"])
@on_every_loop("asyncio")
async def test_httpx_loses_no_pooled_connection_under_random_time_outs(shape):
    async def serve(reader, writer):
        with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            while await reader.readuntil(b"\r\n\r\n"):
                writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")
        writer.close()

    async def requests(rng, typical):
        for _ in range(60):
            with suppress(TimeoutError):
                async with timeout(rng.uniform(0, 2 * typical)):
                    await (client.get(url) if shape == "alone" else asyncio.gather(client.get(url), client.get(url)))
                    outcomes.add("answered")
                continue
            outcomes.add("timed out")

    outcomes = set()
    async with await asyncio.start_server(serve, "127.0.0.1") as server, httpx.AsyncClient() as client:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/"
        await client.get(url)
        start = time.perf_counter()
        await asyncio.gather(*(client.get(url) for _ in range(8)))
        typical = time.perf_counter() - start
        await asyncio.gather(*(requests(random.Random(seed), typical) for seed in range(4)))
        stuck = [each for each in client._transport._pool.connections if not (each.is_idle() or each.is_closed())]
    gc.collect()
    assert not stuck
    assert outcomes == {"answered", "timed out"}
