import asyncio
import gc

import anyio
import pytest
from support import names_under, on_every_loop, open_files

from cleanstop import Source, ingesting, stream, timeout


@pytest.mark.parametrize("kind", ["stream", "ingesting"])
@pytest.mark.parametrize("progress", [False, True])
@on_every_loop("asyncio", "uvloop", "eager")
async def test_dropping_a_generator_stops_its_transfer_and_spares_its_consumer(tmp_path, kind, progress):
    closed, left = asyncio.Event(), asyncio.Event()

    async def endless(offset):
        try:
            yield b"first"
            started.set()
            await anyio.sleep_forever()
        finally:
            closed.set()

    async def short(offset):
        await started.wait()
        yield b"whole"

    async def relay():
        sources = [Source.from_stream(endless, "endless"), Source.from_stream(short, "short")]
        block = (
            stream(sources[0], progress=progress)
            if kind == "stream"
            else ingesting(sources, tmp_path, progress=progress)
        )
        try:
            async with block as items:
                async for item in items:
                    yield item
        finally:
            left.set()

    started = asyncio.Event()
    async with timeout(60):
        async for _ in relay():
            break
        gc.collect()
        await left.wait()
        await asyncio.sleep(0)
    assert closed.is_set()
    assert not asyncio.current_task().cancelling()
    assert await asyncio.to_thread(names_under, tmp_path) == ([] if kind == "stream" else ["short"])
    assert not await asyncio.to_thread(open_files, tmp_path)
