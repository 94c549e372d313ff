"""Train on JSON Lines shards that are larger than the disk. Rank 0 saves, and all load.

torchrun --nproc-per-node 2 train_replicated.py 'https://example.com/part-{000..999}.jsonl' DIR s3://bucket/run STEPS

A line is {"x": [four numbers], "y": a number}, and there must be enough of them for STEPS. After SIGTERM it saves and
ends. Run it again, here or on another machine, and it goes on from the very sample where it stopped.
"""

import json
import sys
from itertools import islice

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from cleanstop import sync

WORKERS = 2


class Shards(IterableDataset):
    """Each sample, with the position that follows it. `positions` has a (shard, line) for each worker to start from."""

    def __init__(self, sources, positions, step, *, rank, world_size, budget="5GB", dir=None):
        self.sources, self.positions, self.step = sources, list(positions), step
        self.rank, self.world_size = rank, world_size
        self.budget, self.dir = budget, dir  # of each worker

    def __iter__(self):
        # Workers take turns, and a new loader begins with its first. So that one gets the share whose turn it is.
        share = (get_worker_info().id + self.step) % WORKERS
        first_shard, first_line = self.positions[share]
        with sync.prefetching(
            self.sources,
            budget=self.budget,
            dir=self.dir,
            shuffle=0,
            start=first_shard,
            rank=self.rank * WORKERS + share,
            world_size=self.world_size * WORKERS,
        ) as files:
            for shard, result in enumerate(files, first_shard):
                with result.path.open("rb") as lines:
                    for number, line in islice(enumerate(lines, 1), first_line, None):
                        sample = json.loads(line)
                        yield torch.tensor(sample["x"]), torch.tensor([sample["y"]]), torch.tensor([shard, number])
                first_line = 0


def main(sources, folder, remote, steps):
    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    with sync.checkpoints(folder, keep=2, remote=remote, read_only=rank != 0) as run:
        step, positions = 0, [(0, 0)] * WORKERS
        if found := run.latest():
            state = torch.load(found.path / "state.pt")
            model.module.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optimizer"])
            step, positions = found.step, state["positions"][rank]
        print(f"Rank {rank} starts from step {step}", flush=True)

        shards = Shards(sources, positions, step, rank=rank, world_size=world_size)
        for x, y, places in islice(DataLoader(shards, batch_size=6, num_workers=WORKERS), steps - step):
            torch.nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
            positions[step % WORKERS] = places[-1].tolist()  # workers read ahead, so only the batch can tell
            step += 1

            stop = run.should_stop()
            if step % 10 == 0 or step == steps or stop:
                everyones = [None] * world_size
                dist.all_gather_object(everyones, positions)
                if rank == 0:
                    state = {"model": model.module.state_dict(), "optimizer": optimizer.state_dict()}
                    with run.save(step) as staging:
                        torch.save(state | {"positions": everyones}, staging / "state.pt")
            if stop:
                break
    print(f"Rank {rank} ended at step {step}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:4], int(sys.argv[4]))
