import threading

import anyio
from support import names_under, on_every_loop, open_files
from support.ingestion import bomb

from cleanstop import ingest
from cleanstop._core.threads import pause
from cleanstop._formats.codecs import Decoder


@on_every_loop
async def test_it_is_cancellable_inside_one_member(server, tmp_path, monkeypatch):
    server.put("f.zst", bomb(10_000))
    step, steps, inside = Decoder._step, [], threading.Event()

    def held(self):
        steps.append(self)
        if len(steps) == 3:
            inside.set()
            pause(60)
        return step(self)

    monkeypatch.setattr(Decoder, "_step", held)
    async with anyio.create_task_group() as group:
        group.start_soon(lambda: ingest(server.url("f.zst"), tmp_path, decompress=True))
        assert await anyio.to_thread.run_sync(inside.wait, 60)
        group.cancel_scope.cancel()
    assert len(steps) == 3
    assert names_under(tmp_path) == open_files(tmp_path) == []
