import anyio
import pytest
from support.loops import on_virtual_clock

from cleanstop._stores import stall
from cleanstop._stores.base import TransientError


async def flow(watch, each_second, seconds):
    for _ in range(seconds):
        await anyio.sleep(1)
        watch.count(each_second, anyio.current_time())


@on_virtual_clock
async def test_a_trickle_ends_after_one_window_however_good_the_start():
    began = anyio.current_time()
    with pytest.raises(TransientError, match="less than min_rate"), stall.StallTimer("f", 1000) as watch:
        await flow(watch, 1100, 300)
        await flow(watch, 10**9, 1)
        await flow(watch, 900, 300)
    assert anyio.current_time() - began == pytest.approx(331, abs=1)


@on_virtual_clock
async def test_our_own_waits_are_off_the_clock():
    began = anyio.current_time()
    with pytest.raises(TransientError, match="nothing moved"), stall.StallTimer("f", 1000) as watch:
        await anyio.sleep(20)
        await watch.paused(anyio.sleep(500))
        await anyio.sleep(20)
    assert anyio.current_time() - began == pytest.approx(530)


@on_virtual_clock
async def test_a_rate_of_zero_waits_for_ever():
    with anyio.move_on_after(9999) as scope, stall.StallTimer("f", 0) as watch:
        await flow(watch, 1, 1)
        await anyio.sleep_forever()
    assert scope.cancelled_caught
