"""A generator shares its consumer's task and context. Its blocks must not reach the consumer."""

import asyncio
import gc
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress

import anyio
import pytest
from support import on_every_loop, on_virtual_clock

from cleanstop import Bulkhead, retrying, timeout

ANY_ERROR = retrying(on=Exception, attempts=4, wait=0)


async def calls_of_a_bare_function(kind=ValueError):
    calls = []

    @retrying
    async def fail():
        calls.append(1)
        raise kind

    with suppress(kind):
        await fail()
    return len(calls)


@asynccontextmanager
async def wrapped(manager):
    async with manager as entered:
        yield entered


@asynccontextmanager
async def stacked(manager):
    async with AsyncExitStack() as stack:
        yield await stack.enter_async_context(manager)


every_entry = pytest.mark.parametrize("enter", [lambda manager: manager, wrapped, stacked])


@every_entry
@on_every_loop
async def test_a_blocks_policy_holds_in_its_generator_and_not_in_the_consumer(enter):
    async def counts():
        async with enter(ANY_ERROR):
            for _ in range(2):
                yield await calls_of_a_bare_function()

    assert [(inside, await calls_of_a_bare_function()) async for inside in counts()] == [(4, 1), (4, 1)]


@on_every_loop("asyncio")
async def test_a_task_that_the_generator_awaits_takes_its_policy():
    async def counts():
        async with ANY_ERROR:
            yield await asyncio.create_task(calls_of_a_bare_function())

    assert [count async for count in counts()] == [4]


@every_entry
@on_every_loop
async def test_a_context_manager_lends_its_block_to_its_caller(enter):
    async with enter(ANY_ERROR):
        assert await calls_of_a_bare_function() == 4
    assert await calls_of_a_bare_function() == 1


@on_every_loop
async def test_a_generators_attempt_does_not_switch_off_the_consumers_retries():
    async def lines(retry):
        async for attempt in retry:
            with attempt:
                yield await calls_of_a_bare_function()

    async with ANY_ERROR as retry:
        assert [(inside, await calls_of_a_bare_function()) async for inside in lines(retry)] == [(1, 4)]


@every_entry
@pytest.mark.parametrize("policy", [ANY_ERROR, ANY_ERROR.replace(timeout=60)])
@on_every_loop("asyncio")
async def test_generators_that_share_a_policy_end_in_any_order_and_in_any_task(enter, policy):
    async def pages(count):
        async with enter(policy) as retry:
            for page in range(count):
                yield await retry(asyncio.sleep, 0, page)

    async def rest(generator):
        return [page async for page in generator]

    short, long = pages(1), pages(3)
    assert [await anext(short), await anext(long)] == [0, 0]
    assert await rest(short) == []
    assert await asyncio.create_task(rest(long)) == [1, 2]


@on_every_loop("asyncio")
async def test_a_task_that_an_attempt_started_is_retried_once_the_attempt_is_over():
    async def later():
        await over.wait()
        return await calls_of_a_bare_function()

    async def start():
        return [asyncio.create_task(later())]

    over = asyncio.Event()
    async with ANY_ERROR as retry:
        [task] = await retry(start)
        over.set()
        assert await task == 4


async def numbers(start):
    for number in range(start, 100):
        yield number


@every_entry
@pytest.mark.parametrize(
    "block",
    [
        lambda: retrying().iterate(numbers),
        lambda: retrying(timeout=1, attempt_timeout=1).iterate(numbers),
        lambda: retrying(timeout=1),
        lambda: timeout(1),
        lambda: Bulkhead(1),
    ],
)
@on_virtual_clock("asyncio")
async def test_dropping_a_generator_does_not_cancel_its_consumer(enter, block):
    closed = []

    async def rows():
        try:
            async with enter(block()) as items:
                yield await anext(items) if hasattr(items, "__anext__") else 0
        finally:
            closed.append(True)

    async with timeout(100):
        async for _ in rows():
            break
        gc.collect()
        await asyncio.sleep(60)
    assert closed


@pytest.mark.parametrize("block", [retrying(timeout=1), timeout(1)])
@on_virtual_clock("asyncio")
async def test_a_generators_time_out_waits_for_the_generator(block):
    async def rows():
        async with block:
            yield
            await asyncio.sleep(0.001)

    async with aclosing(rows()) as generator:
        await anext(generator)
        await asyncio.sleep(2)
        with pytest.raises(TimeoutError):
            await anext(generator)


@on_every_loop
async def test_iterate_in_a_generator_closes_its_iterator_when_cancelled():
    closed = []

    async def source(start):
        try:
            yield 1
        finally:
            await anyio.sleep(0)
            closed.append(True)

    async def rows():
        async with retrying().iterate(source) as items:
            async for item in items:
                yield item

    with anyio.CancelScope() as scope:
        async with aclosing(rows()) as generator:
            await anext(generator)
            scope.cancel()
    assert closed
