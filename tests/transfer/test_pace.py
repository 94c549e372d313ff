import math

import anyio
import pytest
from support.ingestion import QUICK, chunks_of, noise
from support.loops import on_virtual_clock
from support.web import ranges

from cleanstop import Source, SourceError, ingest
from cleanstop._backends.base import TransientError
from cleanstop._core import sizes
from cleanstop._transfer import stall
from cleanstop.testing import Fault

DATA = noise(100_000)


@pytest.fixture
def short_window(monkeypatch):
    monkeypatch.setattr(sizes, "STALL_WINDOW", 0.3)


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


@pytest.mark.parametrize("fault", [Fault(stall_after=4000), Fault(rate=500), Fault(delay=math.inf)])
async def test_a_stall_or_a_trickle_reconnects_and_resumes(get, server, short_window, fault):
    server.put("f.bin", DATA)
    server.script("f.bin", Fault(cut_after=1000), fault)
    assert await get(min_rate="10KiB") == DATA
    assert len(server.requests) >= 3 and ranges(server)[-1] is not None


async def test_a_server_that_never_answers_is_given_up(get_any, server, short_window):
    server.always("f.bin", Fault(delay=math.inf))
    with pytest.raises(SourceError, match="less than min_rate"):
        await get_any(retry=QUICK.replace(attempts=1))


@on_virtual_clock(patience=0.02)
async def test_max_rate_is_shared_by_the_whole_run(tmp_path):
    sources = [Source.from_stream(chunks_of(DATA[:4000], 2000), name) for name in "abc"]
    began = anyio.current_time()
    await ingest(sources, tmp_path, max_rate=100, durable=False)
    assert anyio.current_time() - began == pytest.approx(120, abs=1)


async def test_max_rate_holds_back_http_without_tripping_min_rate(get, server, monkeypatch):
    monkeypatch.setattr(sizes, "STALL_WINDOW", 1)
    server.put("f.bin", DATA)
    began = anyio.current_time()
    assert await get(max_rate=70_000, min_rate="1GiB") == DATA
    assert anyio.current_time() - began > 1.2
    assert get.result.attempts == 1
