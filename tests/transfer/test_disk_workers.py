import os
import stat
import threading

from support import on_every_loop
from support.ingestion import chunks_of, contents

from cleanstop import Source, ingest


@on_every_loop
async def test_the_syncs_of_small_files_overlap(tmp_path, disk_faults):
    together = threading.Barrier(8, timeout=60)

    def meet(call):
        if stat.S_ISREG(os.fstat(call.args[0]).st_mode):
            together.wait()

    disk_faults.before("sync", meet)
    await ingest([Source.from_stream(chunks_of(b"data"), str(number)) for number in range(8)], tmp_path)
    assert contents(tmp_path) == {str(number): b"data" for number in range(8)}
