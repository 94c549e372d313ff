from collections import Counter
from contextlib import suppress

import anyio
import pytest
from support import on_virtual_clock

from cleanstop import AdaptiveLimit, SourceError
from cleanstop.testing import cancel_everywhere


def end_with(limit, error):
    with suppress(type(error)), limit:
        raise error


@on_virtual_clock
async def test_it_finds_a_capacity_and_follows_it_down_and_up():
    limit, seen, server = AdaptiveLimit(), Counter(), {"running": 0, "capacity": 0}

    @limit
    async def request():
        if server["running"] >= server["capacity"]:
            seen["refused"] += 1
            await anyio.sleep(0.1)
            raise SourceError("busy", 429)
        seen["served"] += 1
        server["running"] += 1
        try:
            await anyio.sleep(1)
        finally:
            server["running"] -= 1

    async def caller():
        while True:
            with suppress(SourceError):
                await request()

    async with anyio.create_task_group() as group:
        for _ in range(20):
            group.start_soon(caller)
        for server["capacity"] in (12, 6, 12):
            seen.clear()
            await anyio.sleep(50)
            assert seen["served"] >= 0.85 * 50 * server["capacity"]
            assert seen["refused"] < 0.1 * seen.total()
        group.cancel_scope.cancel()


def test_it_stays_between_min_and_max():
    limit = AdaptiveLimit(1, max=2)
    for _ in range(10):
        limit(abs)(1)
    assert limit.limit == 2
    for _ in range(10):
        end_with(limit, SourceError("busy", 503))
    assert (limit.limit, limit.statistics().throttled) == (1, 10)


def test_light_use_and_other_errors_leave_the_limit():
    limit = AdaptiveLimit(8)
    for _ in range(50):
        limit(abs)(1)
        end_with(limit, ConnectionError())
    assert limit.limit == 8


def test_an_on_that_fails_costs_no_slot():
    limit = AdaptiveLimit(on=lambda error: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        end_with(limit, KeyError())
    assert limit.statistics().running == 0


@on_virtual_clock
async def test_a_cancellation_costs_no_slot_and_lowers_no_limit():
    limit = AdaptiveLimit(2, max=2, on=BaseException)

    async def crowd():
        async with anyio.create_task_group() as group:
            for _ in range(3):
                group.start_soon(limit(anyio.sleep), 1)

    def check():
        seen = limit.statistics()
        assert (seen.running, seen.waiting, seen.limit) == (0, 0, 2)

    assert await cancel_everywhere(crowd, check)


def test_it_starts_within_min_and_max():
    assert [AdaptiveLimit(**bounds).limit for bounds in ({}, {"max": 3}, {"min": 8})] == [4, 3, 8]
