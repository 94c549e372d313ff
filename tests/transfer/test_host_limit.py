"""How many requests a host is sent at once."""

import anyio
import pytest

from cleanstop._stores.base import TransientError
from cleanstop._stores.hosts import Host


async def crowd(refuses, requests=400):
    """16 workers against one host. Gives how many requests it was serving as each arrived, and how many it refused."""
    host, left, seen, serving, refused = Host("host", 300), list(range(requests)), [], 0, 0

    async def request():
        nonlocal serving, refused
        seen.append(serving)
        if status := refuses(serving, len(seen)):
            refused += 1
            await anyio.lowlevel.checkpoint()
            raise TransientError("busy", status)
        serving += 1
        for _ in range(10):
            await anyio.lowlevel.checkpoint()
        serving -= 1

    async def worker():
        while left:
            item = left.pop()
            try:
                await host.call(request)
            except TransientError:
                left.append(item)

    async with anyio.create_task_group() as group:
        for _ in range(16):
            group.start_soon(worker)
    return seen, refused


@pytest.mark.parametrize("status", [429, 503])
async def test_the_limit_finds_what_a_host_takes_at_once(status):
    seen, refused = await crowd(lambda serving, count: serving >= 2 and status)
    assert refused < 60
    assert seen[-100:].count(1) > 30


async def test_a_healthy_host_has_no_slow_start_and_stray_503s_cost_no_slot():
    seen, _ = await crowd(lambda serving, count: count % 20 == 0 and 503)
    assert seen[:16] == list(range(16))
    assert max(seen[-40:]) >= 14


async def test_a_cancelled_wait_for_a_slot_loses_none():
    host = Host("host", 300)
    await host.acquire()
    host.release(TransientError("busy", 429))
    await host.acquire()
    with anyio.move_on_after(0.01) as scope:
        await host.acquire()
    assert scope.cancelled_caught
    host.release(None)
    with anyio.fail_after(30):
        await host.acquire()
