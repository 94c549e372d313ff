import anyio
import pytest
from support.loops import on_every_loop, on_virtual_clock

from cleanstop import retrying, run_in_thread
from cleanstop.testing import instant_retries


def refuse():
    raise ConnectionError


async def fail(**options):
    @retrying(**options)
    async def job():
        refuse()

    with pytest.raises(ConnectionError):
        await job()


@on_virtual_clock
async def test_it_holds_in_its_own_task_and_block_only():
    took, entered = {}, anyio.Event()

    async def timed(name, wait):
        start = anyio.current_time()
        await fail(attempts=2, wait=wait)
        took[name] = round(anyio.current_time() - start)

    async def sibling():
        await entered.wait()
        await timed("sibling", 5)

    async with anyio.create_task_group() as group:
        group.start_soon(sibling)
        with instant_retries() as waits:
            entered.set()
            await timed("inside", 7)
            await anyio.sleep(10)
        await timed("after", 9)
    assert (took, waits) == ({"sibling": 5, "inside": 0, "after": 9}, [7])


@on_every_loop
async def test_it_reaches_thread_calls_and_nests():
    with instant_retries() as outer:
        with instant_retries() as inner:
            await fail(attempts=2, wait=100)
        with pytest.raises(ConnectionError):
            await run_in_thread(retrying(attempts=2, wait=200)(refuse))
    assert (inner, outer) == ([100], [200])


@on_every_loop
async def test_skipped_waits_count_towards_the_timeout():
    with instant_retries() as waits:
        await fail(attempts=None, wait=100, timeout=350)
    assert waits == [100] * 3
