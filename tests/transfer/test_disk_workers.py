import asyncio
import gzip
import os
import stat
import threading
import time

import pytest
from support import on_every_loop
from support.ingestion import QUICK, chunks_of, contents, noise, sha256

from cleanstop import Source, check_cancelled, download, ingest


@on_every_loop
async def test_the_syncs_of_small_files_overlap(tmp_path, disk_faults):
    together = threading.Barrier(8, timeout=60)

    def meet(call):
        if stat.S_ISREG(os.fstat(call.args[0]).st_mode):
            together.wait()

    disk_faults.before("sync", meet)
    await ingest([Source.from_stream(chunks_of(b"data"), str(number)) for number in range(8)], tmp_path)
    assert contents(tmp_path) == {str(number): b"data" for number in range(8)}


@pytest.mark.skipif(os.name == "nt", reason="it looks at the offsets of writes")
async def test_the_writes_of_many_large_files_overlap_on_a_slow_disk(tmp_path, disk_faults, sizes):
    sizes(batch=1000)
    together = threading.Barrier(8, timeout=60)
    disk_faults.before("write", lambda call: call.args[2:] == (0,) and together.wait())
    content = noise(20_000)
    await ingest([Source.from_stream(chunks_of(content), str(number)) for number in range(8)], tmp_path)
    assert contents(tmp_path) == {str(number): content for number in range(8)}


async def test_writes_that_hang_hold_up_no_other_calls_decoding(tmp_path, disk_faults, sizes):
    sizes(batch=1000)
    hanging, released = threading.Event(), threading.Event()

    def hang(call):
        if bytes(call.args[1]).startswith(b"hang"):
            hanging.set()
            released.wait(60)

    disk_faults.before("write", hang)
    stuck = [Source.from_stream(chunks_of(b"hang" * 5000), str(number)) for number in range(8)]
    task = asyncio.create_task(ingest(stuck, tmp_path / "stuck"))
    await asyncio.to_thread(hanging.wait)
    packed = Source.from_stream(chunks_of(gzip.compress(noise(200_000))), "a.gz")
    await ingest(packed, tmp_path / "free", decompress=True)
    assert not task.done()
    released.set()
    await task
    assert contents(tmp_path / "free") == {"a": noise(200_000)}


@pytest.mark.skipif(os.name == "nt", reason="it looks at the offsets of writes")
async def test_bytes_that_were_hashed_ahead_of_a_timed_out_write_count_once(tmp_path, server, disk_faults, sizes):
    sizes(batch=20_000)
    held = []

    def hold_once(call):
        if call.args[2:] > (1 << 20,) and not held:
            held.append(call)
            while True:
                check_cancelled()
                time.sleep(0.001)

    disk_faults.before("write", hold_once)
    server.put("f", content := noise(3 << 20))
    retry = QUICK.replace(attempt_timeout=0.3, attempts=None)
    result = await download(server.url("f"), tmp_path / "f", retry=retry, segments=1)
    assert (result.checksum, contents(tmp_path)) == (sha256(content), {"f": content})
    assert held
