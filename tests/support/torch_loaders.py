"""Jobs with DataLoader workers, for `torch_jobs.run`."""

import json
import multiprocessing.forkserver
import os
import subprocess
import sys
from itertools import islice
from pathlib import Path

from cleanstop import sync


def reads_shards(rank, sources, scratch, disk, budget, start_methods, steps):
    """With the dataset of the example."""
    from torch.utils.data import DataLoader

    sys.path.append(str(Path(__file__).parents[2] / "examples"))
    from train_replicated import WORKERS, Shards

    saved = scratch / f"{rank}.json"
    state = json.loads(saved.read_text()) if saved.exists() else {"step": 0, "positions": [(0, 0)] * WORKERS}
    step, positions, read = state["step"], state["positions"], []
    shards = Shards(sources, positions, step, rank=rank, world_size=2, budget=budget, dir=disk)
    loader = DataLoader(shards, batch_size=6, num_workers=WORKERS, multiprocessing_context=start_methods[rank])
    for _, numbers, places in islice(loader, steps):
        read += numbers.flatten().tolist()
        positions[step % WORKERS] = places[-1].tolist()
        step += 1
    saved.write_text(json.dumps({"step": step, "positions": positions, "read": read}))


class Pids:
    """Each sample is its worker's process id. With a file, it is fetched for each."""

    def __init__(self, file=None):
        self.file = file

    def __getitem__(self, index):
        if self.file:
            with sync.prefetching([self.file], budget="1MB", dir=self.file.parent) as files:
                next(files)
        return os.getpid()

    def __len__(self):
        return 8


_alive_at_exit = []


def is_signalled(rank, scratch, start_method, persistent, guard):
    from torch.utils.data import DataLoader

    from cleanstop.integrations.torch import worker_init_fn

    os.setpgid(0, 0)
    (file := scratch / "sample").write_text("sample")
    loader = DataLoader(
        Pids(file if guard == "prefetching" else None),
        num_workers=1,
        multiprocessing_context=start_method,
        persistent_workers=persistent,
        worker_init_fn=worker_init_fn if guard == "worker_init_fn" else None,
    )
    if start_method == "forkserver":  # one of its own, and not that of the tests
        multiprocessing.forkserver._forkserver.__init__()
    elif persistent:  # its worker is then older than the block
        list(loader)
    with sync.checkpoints(scratch / "run") as run:
        batches = iter(loader)
        worker = next(batches).item()
        command = ["bash", "-c", f"kill -TERM -- -{os.getpid()}"]  # from outside, since torch minds who sent it
        subprocess.run(command, process_group=0, check=True)
        assert [batch.item() for batch in islice(batches, 5)] == [worker] * 5  # more than it had read ahead
        assert run.should_stop()
        with run.save(1) as folder:
            (folder / "worker").write_text(str(worker))
    _alive_at_exit.append(batches)  # so the exit has to end the worker, which it does with SIGTERM
