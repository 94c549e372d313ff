import io
import sys

import anyio
from support.loops import on_every_loop

from cleanstop import Result, Source, ingest
from cleanstop._transfer import bar
from cleanstop._transfer.progress import Tally
from cleanstop.testing import Fault


def test_unknown_sizes_are_estimated_and_an_unknown_count_gives_no_total():
    for expected, text in [(3, "1/3 files, 100 B/~300 B, "), (0, "1 files, 100 B, ")]:
        tally = Tally()
        tally.expect(expected)
        tally.plan([None])
        tally.end(tally.begin(None), Result(Source("a"), None, "done", 100))
        assert bar._describe(tally).startswith(text)


@on_every_loop
async def test_a_cancelled_run_is_no_longer_among_the_bars(server, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stderr", io.StringIO())  # a log would get lines, not a bar
    server.put("a", bytes(300))
    server.script("a", Fault(stall_after=100))
    async with anyio.create_task_group() as group:
        group.start_soon(lambda: ingest(server.url("a"), tmp_path, progress=True))
        with anyio.fail_after(60):
            while not bar.bars:
                await anyio.sleep(0.01)
        group.cancel_scope.cancel()
    assert bar.bars == []
