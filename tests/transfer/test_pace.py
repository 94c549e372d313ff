import math

import anyio
import pytest
from support.ingestion import QUICK, chunks_of, noise
from support.loops import on_virtual_clock
from support.web import ranges

from cleanstop import Source, SourceError, ingest
from cleanstop.testing import Fault

DATA = noise(100_000)


@pytest.fixture
def short_window(sizes):
    sizes(stall_window=0.3)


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
@pytest.mark.slow
async def test_max_rate_is_shared_by_the_whole_run(tmp_path):
    sources = [Source.from_stream(chunks_of(DATA[:4000], 2000), name) for name in "abc"]
    began = anyio.current_time()
    await ingest(sources, tmp_path, max_rate=100, durable=False)
    assert anyio.current_time() - began == pytest.approx(120, abs=1)


@pytest.mark.slow
async def test_max_rate_holds_back_http_without_tripping_min_rate(get, server, sizes):
    sizes(stall_window=1)
    server.put("f.bin", DATA)
    began = anyio.current_time()
    assert await get(max_rate=70_000, min_rate="1GiB") == DATA
    assert anyio.current_time() - began > 1.2
    assert get.result.attempts == 1


@pytest.mark.parametrize(
    "drip",
    [Fault(rate=50), Fault(delay=0.03, cut_after=1), Fault(delay=0.03, range_limit=1)],
    ids=["slow", "cut", "short"],
)
async def test_a_drip_below_min_rate_ends_though_each_attempt_gets_further(get, server, sizes, drip):
    sizes(stall_window=0.2)
    server.put("f.bin", DATA)
    server.script("f.bin", Fault(cut_after=1))
    server.always("f.bin", drip)
    with pytest.raises(SourceError, match="no attempts left"):
        await get(min_rate="10KiB", retry=QUICK.replace(attempts=3))


async def test_stalls_after_good_progress_cost_no_attempts(get, server, sizes):
    sizes(stall_window=0.3)
    server.put("f.bin", DATA)
    server.always("f.bin", Fault(stall_after=30_000))
    assert await get(min_rate="10KiB", retry=QUICK.replace(attempts=2)) == DATA
