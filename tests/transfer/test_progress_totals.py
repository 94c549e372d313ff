import io
import sys

import anyio
from support.loops import on_every_loop

from cleanstop import Event, Result, Source, ingest
from cleanstop._transfer.monitoring import progress
from cleanstop.testing import Fault


def test_unknown_sizes_are_estimated_and_an_unknown_count_gives_no_total():
    source = Source("a")
    for expected, text in [(3, "1/3 files, 100 B/~300 B, 10 B/s, 0:20 left"), (None, "1 files, 100 B, 10 B/s")]:
        tally = progress.ProgressTotals(expected)
        tally.add(Event("done", source, 100, 100, Result(source, None, "done")))
        assert tally.describe(10) == text


@on_every_loop
async def test_a_cancelled_run_is_no_longer_among_the_bars(server, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stderr", io.StringIO())  # a log would get lines, not a bar
    server.put("a", bytes(300))
    server.script("a", Fault(stall_after=100))
    async with anyio.create_task_group() as group:
        group.start_soon(lambda: ingest(server.url("a"), tmp_path, progress=True))
        with anyio.fail_after(60):
            while not progress.bars:
                await anyio.sleep(0.01)
        group.cancel_scope.cancel()
    assert progress.bars == []
